//! kube-proxy's DaemonSet, and the second one that splits a cluster between two modes.

mod daemon_set;
mod placement;

use proxyshift_model::{Mode, keys::KUBE_PROXY_LABEL};
use serde::Serialize;

use crate::{Error, Rest};
pub use daemon_set::{ProxyDaemonSet, UnknownConfig};

/// The DaemonSets that run kube-proxy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Split {
    /// The distribution's own, for every node that the second does not take.
    pub stock: Option<ProxyDaemonSet>,
    /// Ours, for the nodes whose label names its mode.
    pub second: Option<(Mode, ProxyDaemonSet)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FaultKind {
    Erased,
    Images,
    Config,
}

/// Something that makes a flip of the label unsafe.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Fault {
    pub kind: FaultKind,
    pub detail: String,
}

impl FaultKind {
    pub const ALL: [FaultKind; 3] = [FaultKind::Erased, FaultKind::Images, FaultKind::Config];

    pub fn as_str(self) -> &'static str {
        match self {
            FaultKind::Erased => "erased",
            FaultKind::Images => "images",
            FaultKind::Config => "config",
        }
    }
}

impl Split {
    /// The first that keeps a node from flipping to `mode`. After an upgrade the stock image is the newer
    /// one, and no reason to keep a node from going back.
    pub fn fault_towards(&self, mode: Mode) -> Option<Fault> {
        let to_second = self.second.as_ref().is_some_and(|(second, _)| *second == mode);
        self.faults().into_iter().find(|fault| to_second || fault.kind != FaultKind::Images)
    }

    pub const STOCK: &str = "kube-proxy";

    /// Of the second DaemonSet, and of its ConfigMap.
    pub fn second_name(mode: Mode) -> String {
        format!("{}-{mode}", Split::STOCK)
    }

    /// A name proves nothing: an operator's own copy may have it.
    pub fn is_ours(object: &serde_json::Value) -> bool {
        object["metadata"]["labels"][KUBE_PROXY_LABEL].is_string()
    }

    pub async fn read(api: &Rest) -> Result<Split, Error> {
        Ok(Split {
            second: Split::read_second(api).await?,
            stock: ProxyDaemonSet::read(api, Split::STOCK).await?,
        })
    }

    /// `None` if the cluster is not split. It then reads nothing of the distribution's.
    pub async fn find(api: &Rest) -> Result<Option<Split>, Error> {
        let Some(second) = Split::read_second(api).await? else { return Ok(None) };
        Ok(Some(Split { second: Some(second), stock: ProxyDaemonSet::read(api, Split::STOCK).await? }))
    }

    async fn read_second(api: &Rest) -> Result<Option<(Mode, ProxyDaemonSet)>, Error> {
        for mode in Mode::ALL.into_iter().rev() {
            let found = ProxyDaemonSet::read(api, &Split::second_name(mode)).await?;
            if let Some(second) = found.filter(|set| Split::is_ours(&set.object)) {
                return Ok(Some((mode, second)));
            }
        }
        Ok(None)
    }

    /// The one that runs on a node with this value of the label.
    pub fn serving(&self, label: Option<&str>) -> Option<&ProxyDaemonSet> {
        match &self.second {
            Some((mode, second)) if label == Some(mode.as_str()) => Some(second),
            _ => self.stock.as_ref(),
        }
    }

    /// The one that would bring a node to `mode`.
    pub fn running(&self, mode: Mode) -> Option<&ProxyDaemonSet> {
        self.serving(Some(mode.as_str())).filter(|set| set.mode().is_ok_and(|own| own == mode))
    }

    pub fn faults(&self) -> Vec<Fault> {
        let Some((mode, second)) = &self.second else { return Vec::new() };
        let (name, mut faults) = (second.name(), Vec::new());
        let mut add = |kind, detail| faults.push(Fault { kind, detail });
        if !second.takes_only(*mode) {
            add(
                FaultKind::Erased,
                format!("DaemonSet {name} has lost its nodeSelector or its anti-affinity"),
            );
        }
        match second.mode() {
            Ok(named) if named == *mode => {}
            Ok(named) => add(FaultKind::Config, format!("the ConfigMap of {name} names {named} mode")),
            Err(why) => add(FaultKind::Config, why.to_string()),
        }
        let Some(stock) = &self.stock else {
            add(FaultKind::Erased, "DaemonSet kube-proxy is gone".into());
            return faults;
        };
        if !stock.leaves_out(*mode) {
            let detail = format!(
                "DaemonSet kube-proxy does not leave out the nodes with {KUBE_PROXY_LABEL}={mode}, as happens when kubeadm applies it again"
            );
            add(FaultKind::Erased, detail);
        }
        if stock.image() != second.image() {
            add(
                FaultKind::Images,
                format!("kube-proxy has image {}, but {name} has {}", stock.image(), second.image()),
            );
        }
        match stock.mode() {
            Ok(named) if named == *mode => {
                add(FaultKind::Config, format!("both DaemonSets' ConfigMaps name {mode} mode"));
            }
            Ok(_) => {}
            Err(why) => add(FaultKind::Config, why.to_string()),
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub(super) fn stock(config: &str) -> ProxyDaemonSet {
        let object = json!({
            "metadata": {"name": "kube-proxy"},
            "spec": {"selector": {"matchLabels": {"k8s-app": "kube-proxy"}}, "template": {
                "metadata": {"labels": {"k8s-app": "kube-proxy"}},
                "spec": {
                    "containers": [{
                        "name": "kube-proxy",
                        "image": "kube-proxy:v1.34.3",
                        "command": ["/usr/local/bin/kube-proxy", "--config=/var/lib/kube-proxy/config.conf"],
                        "volumeMounts": [{"name": "settings", "mountPath": "/var/lib/kube-proxy"}],
                    }],
                    "volumes": [{"name": "settings", "configMap": {"name": "kube-proxy"}}],
                },
            }},
        });
        ProxyDaemonSet { object, config_map: Some(config_map(config)) }
    }

    fn config_map(config: &str) -> Value {
        json!({"data": {"config.conf": format!("kind: KubeProxyConfiguration\n{config}")}})
    }

    fn whole() -> Split {
        let (stock, mode) = (stock(""), Mode::Nftables);
        let second =
            ProxyDaemonSet { object: stock.second_for(mode), config_map: Some(config_map("mode: nftables")) };
        Split {
            stock: Some(ProxyDaemonSet { object: stock.without(mode), ..stock }),
            second: Some((mode, second)),
        }
    }

    #[test]
    fn the_label_chooses_the_daemon_set() {
        let split = whole();
        assert_eq!(split.faults(), []);
        let names =
            [None, Some("iptables"), Some("nftables")].map(|label| split.serving(label).unwrap().name());
        assert_eq!(names, ["kube-proxy", "kube-proxy", "kube-proxy-nftables"]);
        let names = Mode::ALL.map(|mode| split.running(mode).map(ProxyDaemonSet::name));
        assert_eq!(names, [Some("kube-proxy"), None, Some("kube-proxy-nftables")]);
    }

    #[test]
    fn each_kind_of_drift_is_a_fault() {
        fn second(split: &mut Split) -> &mut ProxyDaemonSet {
            &mut split.second.as_mut().unwrap().1
        }
        type Change = fn(&mut Split);
        let changes: [(Change, _); 7] = [
            (|split| split.stock = Some(stock("")), FaultKind::Erased),
            (|split| split.stock = None, FaultKind::Erased),
            (
                |split| second(split).object["spec"]["template"]["spec"]["affinity"] = json!({}),
                FaultKind::Erased,
            ),
            (
                |split| {
                    second(split).object["spec"]["template"]["spec"]["containers"][0]["image"] = json!("old")
                },
                FaultKind::Images,
            ),
            (|split| second(split).config_map = Some(config_map("mode: ipvs")), FaultKind::Config),
            (|split| second(split).config_map = None, FaultKind::Config),
            (
                |split| split.stock.as_mut().unwrap().config_map = Some(config_map("mode: nftables")),
                FaultKind::Config,
            ),
        ];
        for (n, (change, kind)) in changes.into_iter().enumerate() {
            let mut split = whole();
            change(&mut split);
            assert_eq!(Vec::from_iter(split.faults().iter().map(|fault| fault.kind)), [kind], "change {n}");
        }
    }
}
