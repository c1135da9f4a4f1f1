//! DaemonSets that serve Services in kube-proxy's place, or run it under another name.

use proxyshift_cluster::{Error, ProxyDaemonSet, Rest, items};
use proxyshift_model::{Flags, first_document};
use serde_json::Value;

use super::check::{Conclusion, State};

const FELIX: &str = "/apis/crd.projectcalico.org/v1/felixconfigurations/default";
const CONTAINERS: [&str; 7] = [
    "cilium-agent",
    "calico-node",
    "kube-router",
    "antrea-agent",
    "ovnkube-node",
    "ovnkube-controller",
    "kube-proxy",
];

/// Those with one of [`CONTAINERS`].
pub struct DaemonSets(Vec<Value>);

impl DaemonSets {
    pub async fn list(api: &Rest) -> Result<DaemonSets, Error> {
        let mut sets = Vec::new();
        let keep = |set: Value| {
            let is_known = CONTAINERS.iter().any(|name| container(&set, name).is_some());
            sets.extend(is_known.then_some(set));
        };
        api.each("list DaemonSets", "/apis/apps/v1/daemonsets", "", keep).await?;
        Ok(DaemonSets(sets))
    }

    fn with(&self, name: &str) -> impl Iterator<Item = (&Value, &Value)> {
        self.0.iter().filter_map(move |set| Some((set, container(set, name)?)))
    }

    pub async fn replacements(&self, api: &Rest) -> Result<Vec<&'static str>, Error> {
        let mut found = Vec::new();
        for (set, _) in self.with("cilium-agent") {
            let config = api.get("read Cilium's ConfigMap", &config_map(set, "cilium-config")).await?;
            found.extend(cilium_replaces(&config.unwrap_or_default()).then_some("Cilium"));
        }
        for (_, calico) in self.with("calico-node") {
            let felix = api.get("read Calico's FelixConfiguration", FELIX).await?;
            found.extend(calico_replaces(calico, &felix.unwrap_or_default()).then_some("Calico eBPF"));
        }
        found.extend(
            self.with("kube-router").any(|(_, router)| router_replaces(router)).then_some("kube-router"),
        );
        for (set, _) in self.with("antrea-agent").filter(|(set, _)| !is_for_windows(set)) {
            // Older releases add a hash to the name.
            for name in mounted_config_maps(set).filter(|name| name.starts_with("antrea-config")) {
                let config = api.get("read Antrea's ConfigMap", &config_map(set, name)).await?;
                found.extend(antrea_replaces(&config.unwrap_or_default()).then_some("Antrea"));
            }
        }
        let ovn = self.with("ovnkube-node").chain(self.with("ovnkube-controller")).next();
        found.extend(ovn.map(|_| "OVN-Kubernetes"));
        found.dedup();
        Ok(found)
    }

    /// Gardener, for one, has a DaemonSet for each pool.
    pub async fn kube_proxies(&self, api: &Rest) -> Result<Vec<ProxyDaemonSet>, Error> {
        let mut found = Vec::new();
        for (object, _) in self.with("kube-proxy").filter(|(set, _)| !is_for_windows(set)) {
            let mut set = ProxyDaemonSet { object: object.clone(), config_map: None };
            for name in mounted_config_maps(object) {
                if set.config().is_err() {
                    set.config_map =
                        api.get("read kube-proxy's ConfigMap", &config_map(object, name)).await?;
                }
            }
            found.push(set);
        }
        Ok(found)
    }
}

pub fn answer(found: &[&str]) -> Conclusion {
    match found {
        [] => Conclusion::new(
            State::Ok,
            "none of Cilium, Calico eBPF, kube-router, Antrea or OVN-Kubernetes replaces kube-proxy",
        ),
        _ => Conclusion::new(
            State::Attention,
            format!(
                "{} {} Services in kube-proxy's place",
                found.join(" and "),
                if found.len() == 1 { "serves" } else { "serve" }
            ),
        )
        .advice("Where it does, there is no mode to move."),
    }
}

fn container<'a>(set: &'a Value, name: &str) -> Option<&'a Value> {
    items(&set["spec"]["template"]["spec"]["containers"]).find(|container| container["name"] == name)
}

fn is_for_windows(set: &Value) -> bool {
    set["spec"]["template"]["spec"]["nodeSelector"]["kubernetes.io/os"] == "windows"
}

fn mounted_config_maps(set: &Value) -> impl Iterator<Item = &str> {
    items(&set["spec"]["template"]["spec"]["volumes"])
        .filter_map(|volume| volume["configMap"]["name"].as_str())
}

/// The path of one in the DaemonSet's namespace.
fn config_map(set: &Value, name: &str) -> String {
    format!(
        "/api/v1/namespaces/{}/configmaps/{name}",
        set["metadata"]["namespace"].as_str().unwrap_or_default()
    )
}

fn cilium_replaces(config_map: &Value) -> bool {
    matches!(config_map["data"]["kube-proxy-replacement"].as_str(), Some("true" | "strict"))
}

fn antrea_replaces(config_map: &Value) -> bool {
    let text = config_map["data"]["antrea-agent.conf"].as_str().unwrap_or_default();
    let config = first_document(text.as_bytes()).ok().flatten().unwrap_or_default();
    config["antreaProxy"]["proxyAll"] == true && config["antreaProxy"]["enable"] != false
}

/// Felix's environment wins over its resource.
fn calico_replaces(container: &Value, felix: &Value) -> bool {
    let variable = items(&container["env"]).find(|variable| variable["name"] == "FELIX_BPFENABLED");
    let set = variable.and_then(|variable| variable["value"].as_str());
    set.map_or(felix["spec"]["bpfEnabled"] == true, |value| value.eq_ignore_ascii_case("true"))
}

/// Its service proxy is on unless it is switched off.
fn router_replaces(container: &Value) -> bool {
    let words = items(&container["command"]).chain(items(&container["args"])).filter_map(Value::as_str);
    Flags::parse(&Vec::from_iter(words.flat_map(str::split_whitespace))).switch("run-service-proxy")
        != Some(false)
}

#[cfg(test)]
mod tests {
    use super::{super::objects::parsed, *};

    #[test]
    fn a_network_plugin_alone_replaces_nothing() {
        for (level, expected) in [("'true'", true), ("strict", true), ("'false'", false), ("partial", false)]
        {
            let config_map = parsed(&format!("data: {{kube-proxy-replacement: {level}}}"));
            assert_eq!(cilium_replaces(&config_map), expected, "{level}");
        }
        for (proxy, expected) in [
            ("proxyAll: true", true),
            ("proxyAll: false", false),
            ("proxyAll: true, enable: false", false),
            ("[", false),
        ] {
            let config_map = parsed(&format!("data: {{antrea-agent.conf: 'antreaProxy: {{{proxy}}}'}}"));
            assert_eq!(antrea_replaces(&config_map), expected, "{proxy}");
        }
        for (container, felix, expected) in [
            ("{}", "{}", false),
            ("{}", "spec: {bpfEnabled: true}", true),
            ("env: [{name: FELIX_BPFENABLED, value: 'true'}]", "{}", true),
            ("env: [{name: FELIX_BPFENABLED, value: 'false'}]", "spec: {bpfEnabled: true}", false),
        ] {
            assert_eq!(calico_replaces(&parsed(container), &parsed(felix)), expected, "{container} {felix}");
        }
        for (container, expected) in
            [("args: [--run-router]", true), ("args: [--run-service-proxy=false]", false)]
        {
            assert_eq!(router_replaces(&parsed(container)), expected, "{container}");
        }
    }
}
