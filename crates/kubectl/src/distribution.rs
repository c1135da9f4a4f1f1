//! Which distribution a cluster is, and its recipe. The manual's pages are the source of the recipes.

use proxyshift_cluster::{ProxyDaemonSet, Rest};
use proxyshift_model::Mode;
use proxyshift_rollout::Node;
use serde::{Serialize, Serializer};
use serde_json::json;

#[derive(Clone, Copy, Debug)]
pub struct Distribution {
    pub name: &'static str,
    page: &'static str,
    is_its_node: fn(&Node) -> bool,
}

macro_rules! distribution {
    ($name:literal, $page:literal, $is_its_node:expr) => {
        Distribution {
            name: $name,
            page: include_str!(concat!("../../../docs/distributions/", $page, ".md")),
            is_its_node: $is_its_node,
        }
    };
}

const ALL: [Distribution; 12] = [
    distribution!("kubeadm", "kubeadm", |_| false),
    distribution!("kubespray", "kubespray", |_| false),
    distribution!("k3s", "k3s", |node| node.kubelet().contains("+k3s")),
    distribution!("RKE2", "k3s", |node| node.kubelet().contains("+rke2")),
    distribution!("k0s", "k0s", |node| node.kubelet().contains("+k0s")),
    distribution!("Talos", "talos", |node| node.os_image().starts_with("Talos")),
    distribution!("MicroK8s", "microk8s", |node| node.label("microk8s.io/cluster").is_some()),
    distribution!("kOps", "kops", |node| node.label("kops.k8s.io/instancegroup").is_some()),
    distribution!("Gardener", "gardener", |node| node.label("worker.gardener.cloud/pool").is_some()),
    distribution!("EKS", "eks", |node| node.kubelet().contains("-eks-")),
    distribution!("AKS", "aks", |node| node.label("kubernetes.azure.com/cluster").is_some()),
    distribution!("GKE", "gke", |node| node.kubelet().contains("-gke.")),
];

impl Distribution {
    pub fn named(name: &str) -> Option<Distribution> {
        ALL.into_iter().find(|one| one.name == name)
    }

    /// `manager` is whoever has marked kube-proxy as theirs.
    pub async fn find<'a>(
        api: &Rest,
        manager: Option<&str>,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Option<Distribution> {
        let map = api
            .get("read kubeadm's ConfigMap", &format!("{}/kubeadm-config", ProxyDaemonSet::CONFIG_MAPS))
            .await;
        let map = map.ok().flatten();
        Distribution::of(
            manager,
            map.as_ref().and_then(|map| map["data"]["ClusterConfiguration"].as_str()),
            nodes,
        )
    }

    /// kubeadm also runs kubelets that a cloud has built, so its ConfigMap counts for more than those.
    fn of<'a>(
        manager: Option<&str>,
        kubeadm: Option<&str>,
        mut nodes: impl Iterator<Item = &'a Node>,
    ) -> Option<Distribution> {
        // kubespray leaves no mark but its place for certificates.
        let installer = kubeadm.map(|text| {
            if text.contains("certificatesDir: /etc/kubernetes/ssl") { "kubespray" } else { "kubeadm" }
        });
        let named = manager.into_iter().chain(installer).find_map(Distribution::named);
        named.or_else(|| nodes.find_map(|node| ALL.into_iter().find(|one| (one.is_its_node)(node))))
    }

    /// Every command of a move to nftables mode, in order. Pasted whole, it never changes the mode of unarmed nodes.
    pub fn recipe(self) -> String {
        let all = commands(self.page);
        let Some(change) = self.change_of_mode(Mode::Nftables) else { return all };
        let quoted = String::from_iter(change.lines().map(|line| format!("#     {line}\n")));
        all.replace(
            &change,
            &format!("# Only when it says that they are armed, in another terminal:\n{quoted}"),
        )
    }

    /// What changes the mode of every kube-proxy at once, where that is the way.
    pub fn change_of_mode(self, to: Mode) -> Option<String> {
        self.section("Change the mode", to)
    }

    /// What keeps its next upgrade from undoing a move, where it would.
    pub fn to_keep(self, mode: Mode) -> Option<String> {
        self.section("Keep the mode", mode)
    }

    fn section(self, heading: &str, mode: Mode) -> Option<String> {
        let text = commands(self.page.split("\n## ").find(|section| section.starts_with(heading))?);
        Some(text.replace("nftables", mode.as_str()).replace("NFTABLES", &mode.as_str().to_uppercase()))
    }
}

fn commands(markdown: &str) -> String {
    markdown.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

impl Serialize for Distribution {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        json!({ "name": self.name, "recipe": self.recipe() }).serialize(serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_is_known_by_its_marks() {
        let spray = Some("certificatesDir: /etc/kubernetes/ssl\n");
        for (manager, kubeadm, kubelet, image, label, expected) in [
            (None, None, "v1.34.3", "Debian", "a", None),
            (None, Some(""), "v1.34.3-eks-1", "", "a", Some("kubeadm")),
            (None, spray, "v1.34.3", "", "a", Some("kubespray")),
            (Some("the add-on manager"), None, "v1.34.3-gke.1", "", "a", Some("GKE")),
            (Some("AKS"), None, "v1.34.3", "", "a", Some("AKS")),
            (None, None, "v1.34.3-eks-1", "", "a", Some("EKS")),
            (None, None, "v1.34.3+k3s1", "", "a", Some("k3s")),
            (None, None, "v1.34.3+rke2r1", "", "a", Some("RKE2")),
            (None, None, "v1.34.3+k0s", "", "a", Some("k0s")),
            (None, None, "v1.34.3", "Talos (v1.12.6)", "a", Some("Talos")),
            (None, None, "v1.34.3", "", "microk8s.io/cluster", Some("MicroK8s")),
            (None, None, "v1.34.3", "", "kops.k8s.io/instancegroup", Some("kOps")),
        ] {
            let info = json!({"kubeletVersion": kubelet, "osImage": image});
            let node = serde_json::from_value(
                json!({"metadata": {"labels": {label: "a"}}, "status": {"nodeInfo": info}}),
            )
            .unwrap();
            assert_eq!(Distribution::of(manager, kubeadm, [&node].into_iter()).map(|one| one.name), expected);
        }
    }

    #[test]
    fn every_recipe_is_valid_shell_and_a_provider_can_go_back() {
        for one in ALL {
            let parsed = std::process::Command::new("sh").args(["-n", "-c", &one.recipe()]).status().unwrap();
            assert!(parsed.success() && !one.recipe().is_empty(), "{}", one.name);
        }
        for name in ["EKS", "AKS", "Talos", "k0s", "Gardener"] {
            let back = Distribution::named(name).unwrap().change_of_mode(Mode::Ipvs).unwrap().to_lowercase();
            assert!(back.contains("ipvs") && !back.contains("nftables"), "{back}");
            let recipe = Distribution::named(name).unwrap().recipe();
            let last = recipe.lines().rfind(|line| !line.starts_with('#'));
            assert_eq!(last, Some("kubectl proxyshift check && kubectl proxyshift rollout"));
        }
        let eks = Distribution::named("EKS").unwrap().change_of_mode(Mode::Nftables).unwrap();
        assert!(eks.ends_with("rollout restart daemonset kube-proxy\n)\n"), "{eks}");
    }
}
