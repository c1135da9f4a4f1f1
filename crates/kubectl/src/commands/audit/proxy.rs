//! How a cluster runs kube-proxy, and the mode that it declares.

use proxyshift_cluster::{Error, ProxyDaemonSet, Rest, Split, UnknownConfig, items};
use proxyshift_model::{Flags, Mode, ProxyConfig, Release, Translation, counted};
use proxyshift_rollout::Node;
use serde::Serialize;
use serde_json::json;

use super::{
    check::{Conclusion, State},
    objects::Pod,
    replacement::DaemonSets,
};
use crate::fleet::Fleet;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    DaemonSet,
    StaticPod,
    Embedded,
}

/// kube-proxies that are declared alike.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Source {
    pub form: Form,
    /// A DaemonSet's.
    pub name: Option<String>,
    /// Who would undo a change.
    pub managed_by: Option<&'static str>,
    pub release: Option<Release>,
    pub mode: Option<Mode>,
    pub mode_is_default: bool,
    pub nodes: Option<u64>,
    /// Why there is no mode.
    pub problem: Option<String>,
    #[serde(skip)]
    pub config: Option<ProxyConfig>,
}

#[derive(Debug, thiserror::Error)]
enum NoMode {
    #[error(transparent)]
    Config(#[from] UnknownConfig),
    #[error("its configuration is a file on the node, or is not valid")]
    OnTheNode,
    #[error("the Node does not show its configuration")]
    NotShown,
    #[error("no mode is set, and its release is unknown")]
    UnknownDefault,
}

#[derive(Debug, Default)]
pub struct Declared {
    pub sources: Vec<Source>,
    faults: Vec<String>,
}

pub async fn read(
    api: &Rest,
    sets: Option<&DaemonSets>,
    fleet: Result<&Fleet, &Error>,
    server: Option<Release>,
) -> Result<Declared, Error> {
    let split = Split::read(api).await?;
    let faults = split.faults().into_iter().map(|fault| fault.detail).collect();
    let is_split = split.second.is_some();
    let mut found = Vec::from_iter(split.stock.into_iter().chain(split.second.map(|(_, second)| second)));
    if let (true, Some(sets)) = (found.is_empty(), sets) {
        found = sets.kube_proxies(api).await?;
    }
    let sources = found.iter().map(|set| Source::of_daemon_set(set, server));
    // GKE, and clusters with a replacement, keep a DaemonSet that selects no node.
    let sources = sources.filter(|source| is_split || source.nodes != Some(0)).collect();
    let mut declared = Declared { sources, faults };
    if declared.sources.is_empty() {
        let nodes = &fleet.map_err(Error::clone)?.nodes;
        let take =
            |pod: Pod| declared.count(nodes.get(pod.node()).and_then(|node| Source::of_pod(pod, node)));
        api.each("list Pods in kube-system", "/api/v1/namespaces/kube-system/pods", "", take).await?;
        // A server that runs no kube-proxy tells its agents to run none.
        let is_off = |node: &Node| node.kubelet().contains("+k3s") && Source::of_k3s(node).is_none();
        if !nodes.values().any(is_off) {
            nodes.values().for_each(|node| declared.count(Source::of_k3s(node)));
        }
    }
    Ok(declared)
}

impl Source {
    fn new(form: Form, release: Option<Release>, config: Result<ProxyConfig, NoMode>) -> Source {
        let set = config.as_ref().ok().map(|config| config.mode);
        let mode = set.and_then(|set| set.or(release.map(Release::default_mode)));
        let problem = config.as_ref().err().unwrap_or(&NoMode::UnknownDefault);
        Source {
            form,
            name: None,
            managed_by: None,
            release,
            mode,
            mode_is_default: set == Some(None),
            nodes: None,
            problem: mode.is_none().then(|| problem.to_string()),
            config: config.ok(),
        }
    }

    fn of_daemon_set(set: &ProxyDaemonSet, server: Option<Release>) -> Source {
        let status = &set.object["status"];
        Source {
            name: Some(set.name().to_owned()),
            managed_by: set.manager(),
            nodes: status["observedGeneration"].as_u64().and(status["desiredNumberScheduled"].as_u64()),
            ..Source::new(Form::DaemonSet, set.release().or(server), set.config().map_err(NoMode::from))
        }
    }

    fn of_pod(pod: Pod, node: &Node) -> Option<Source> {
        if !pod.is_mirror()
            || !items(&pod.spec["containers"]).any(|container| container["name"] == "kube-proxy")
        {
            return None;
        }
        let marks = [
            (node.kubelet().contains("+rke2"), "RKE2"),
            (node.kubelet().contains("-gke."), "GKE"),
            (node.label("kops.k8s.io/instancegroup").is_some(), "kOps"),
        ];
        let set =
            ProxyDaemonSet { object: json!({"spec": {"template": {"spec": pod.spec}}}), config_map: None };
        let config = set.config().map_err(|_| NoMode::OnTheNode);
        let source = Source::new(Form::StaticPod, set.release().or(Release::parse(node.kubelet())), config);
        Some(Source { managed_by: marks.into_iter().find(|mark| mark.0).map(|mark| mark.1), ..source })
    }

    /// k3s lists its arguments on the Node, those of its configuration file too.
    fn of_k3s(node: &Node) -> Option<Source> {
        let listed = node.annotation("k3s.io/node-args").and_then(|text| serde_json::from_str(text).ok());
        let flags = listed.map(|words: Vec<String>| {
            // It splits each word that begins with dashes at its first `=`, a value for kube-proxy too.
            let value = |rest: &[String]| match rest {
                [name, value, ..]
                    if name.starts_with("--") && !name.contains('=') && !value.starts_with("--") =>
                {
                    Some(format!("{name}={value}"))
                }
                rest => rest.first().cloned(),
            };
            let places = words.iter().enumerate().filter(|(_, word)| *word == "--kube-proxy-arg");
            let given = places.filter_map(|(at, _)| value(&words[at + 1..]));
            let joined =
                words.iter().filter_map(|word| word.strip_prefix("--kube-proxy-arg=").map(str::to_owned));
            (Flags::parse(&words), Flags::of_k3s(&Vec::from_iter(given.chain(joined))))
        });
        let is_off = flags.as_ref().is_some_and(|(k3s, _)| k3s.switch("disable-kube-proxy") == Some(true));
        if is_off || !node.kubelet().contains("+k3s") {
            return None;
        }
        // The parser's error would quote the annotation.
        let config = flags.filter(|(_, proxy)| proxy.value("config").is_none());
        let config = config.and_then(|(_, proxy)| ProxyConfig::from_flags(&proxy).ok());
        let config = config.ok_or(NoMode::NotShown);
        Some(Source {
            managed_by: Some("k3s"),
            ..Source::new(Form::Embedded, Release::parse(node.kubelet()), config)
        })
    }

    pub fn mode_text(&self) -> String {
        match (self.mode, self.mode_is_default) {
            (Some(mode), true) => format!("{mode} (unset: the release's default)"),
            (Some(mode), false) => mode.to_string(),
            (None, _) => "unknown".to_owned(),
        }
    }

    pub fn form_text(&self) -> String {
        match (self.form, self.managed_by) {
            (Form::DaemonSet, None) => format!("DaemonSet {}", self.name.as_deref().unwrap_or_default()),
            (Form::DaemonSet, Some(manager)) => format!("an add-on managed by {manager}"),
            (Form::StaticPod, None) => "static pods".to_owned(),
            (Form::StaticPod, Some(manager)) => format!("static pods of {manager}"),
            (Form::Embedded, manager) => format!("the {} process", manager.unwrap_or("node's")),
        }
    }

    /// The settings that a change of `mode` alone would lose.
    fn losses(&self) -> Vec<String> {
        let (Some(config), Some(mode)) = (&self.config, self.mode) else { return Vec::new() };
        let essential = Translation::between(config, mode, config, Mode::Nftables).essential;
        essential.iter().map(|setting| format!("{}: {}", setting.path, setting.value)).collect()
    }
}

impl Declared {
    /// One node's kube-proxy.
    fn count(&mut self, source: Option<Source>) {
        let Some(mut source) = source else { return };
        source
            .config
            .iter_mut()
            .for_each(|config| (config.hostname_override, config.bind_address) = (None, None));
        match self.sources.iter_mut().find(|known| Source { nodes: None, ..(*known).clone() } == source) {
            Some(known) => known.nodes = known.nodes.map(|nodes| nodes + 1),
            None => self.sources.push(Source { nodes: Some(1), ..source }),
        }
    }

    pub fn answer(&self, is_replaced: bool) -> Conclusion {
        let sources = || self.sources.iter();
        if self.sources.is_empty() {
            return match is_replaced {
                true => Conclusion::new(State::Ok, "no kube-proxy"),
                false => Conclusion::new(
                    State::Unknown,
                    "the API shows no kube-proxy; an agent would find one on a node",
                ),
            };
        }
        let is_old = sources().any(|source| source.mode.is_some_and(|mode| mode != Mode::Nftables));
        let status = match sources().all(|source| source.mode.is_some()) {
            _ if is_old || !self.faults.is_empty() => State::Attention,
            true => State::Ok,
            false => State::Unknown,
        };
        let lines = sources().map(|source| {
            let nodes = source.nodes.map(|nodes| format!(" on {}", counted(nodes as usize, "node")));
            format!("{} in {}{}", source.mode_text(), source.form_text(), nodes.unwrap_or_default())
        });
        let losses = std::collections::BTreeSet::from_iter(sources().flat_map(Source::losses));
        let mut answer = Conclusion::new(status, Vec::from_iter(lines).join("; "))
            .group("split-faults", "The split is not whole", self.faults.clone())
            .group(
                "unknown-mode",
                "The mode is unknown",
                sources().filter_map(|source| source.problem.clone()),
            )
            .group("settings", "nftables mode needs these settings to masquerade as now", losses);
        answer.advice = sources().find_map(|source| match source.mode? {
            Mode::Ipvs => Some("ipvs mode is deprecated: it is planned to be off in 1.40, and gone in 1.43."),
            Mode::Iptables if source.mode_is_default => {
                Some("The default is planned to become nftables in 1.40: set the mode, or an upgrade will switch it.")
            }
            _ => None,
        });
        answer
    }
}

#[cfg(test)]
mod tests {
    use super::{super::objects::parsed, *};

    fn node(kubelet: &str, arguments: &str) -> Node {
        let metadata = json!({"annotations": {"k3s.io/node-args": arguments}});
        serde_json::from_value(
            json!({"metadata": metadata, "status": {"nodeInfo": {"kubeletVersion": kubelet}}}),
        )
        .unwrap()
    }

    #[test]
    fn k3s_declares_its_mode_on_the_node() {
        for (kubelet, arguments, expected) in [
            ("v1.34.1+k3s1", r#"["agent"]"#, Some("iptables")),
            ("v1.40.0+k3s1", r#"["agent","--kube-proxy-arg","proxy-mode-=ipvs"]"#, Some("iptables")),
            ("v1.34.1+k3s1", r#"["agent","--kube-proxy-arg","--proxy-mode","ipvs"]"#, Some("ipvs")),
            ("v1.34.1+k3s1", r#"["agent","--kube-proxy-arg","proxy-mode=ipvs"]"#, Some("ipvs")),
            ("v1.34.1+k3s1", r#"["agent","--kube-proxy-arg","--proxy-mode=ipvs"]"#, Some("ipvs")),
            ("v1.34.1+k3s1", r#"["agent","--kube-proxy-arg=proxy-mode=nftables"]"#, Some("nftables")),
            ("v1.34.1+k3s1", r#"["agent","--kube-proxy-arg","config=/etc/proxy"]"#, Some("unknown")),
            ("v1.34.1+k3s1", "not JSON", Some("unknown")),
            ("v1.34.1+k3s1", r#"["server","--disable-kube-proxy"]"#, None),
            ("v1.34.1", "", None),
        ] {
            let mode = Source::of_k3s(&node(kubelet, arguments)).map(|source| source.mode_text());
            assert_eq!(mode.as_deref(), expected, "{arguments}");
        }
    }

    #[test]
    fn static_pods_that_differ_only_by_node_are_one_source() {
        let mut declared = Declared::default();
        for (annotation, flags) in [
            ("kubernetes.io/config.mirror", "--proxy-mode=ipvs --hostname-override=a"),
            ("kubernetes.io/config.mirror", "--proxy-mode=ipvs --hostname-override=b"),
            ("kubernetes.io/config.mirror", "--config=/etc/proxy"),
            ("other", "--proxy-mode=nftables"),
        ] {
            let spec =
                format!("{{containers: [{{name: kube-proxy, command: [sh, -c, 'kube-proxy {flags}']}}]}}");
            let pod = parsed(&format!("{{metadata: {{annotations: {{{annotation}: x}}}}, spec: {spec}}}"));
            declared.count(Source::of_pod(pod, &node("v1.34.1+rke2r1", "")));
        }
        let expected = "ipvs in static pods of RKE2 on 2 nodes; unknown in static pods of RKE2 on 1 node";
        assert_eq!(declared.answer(false).summary, expected);
    }

    #[test]
    fn no_kube_proxy_is_fine_only_beside_a_replacement() {
        let states = [true, false].map(|is_replaced| Declared::default().answer(is_replaced).status);
        assert_eq!(states, [State::Ok, State::Unknown]);
    }
}
