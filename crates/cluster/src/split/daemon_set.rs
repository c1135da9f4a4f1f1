//! What one of kube-proxy's DaemonSets runs, and who owns it.

use proxyshift_model::{Flags, Mode, ProxyConfig, Release};
use serde_json::Value;

use super::owner;
use crate::{Error, Rest, items};

#[derive(Debug, thiserror::Error)]
pub enum UnknownConfig {
    #[error("no ConfigMap gives DaemonSet {name} its {file}")]
    NoConfigMap { name: String, file: String },
    #[error("the configuration of DaemonSet {name} cannot be read: {cause}")]
    Unreadable { name: String, cause: proxyshift_model::ConfigError },
    #[error("DaemonSet {0} sets no mode, and its image names no release")]
    NoMode(String),
}

/// Whole objects, so that a change keeps the fields that this release does not know.
#[derive(Clone, Debug, PartialEq)]
pub struct ProxyDaemonSet {
    pub object: Value,
    /// The one that holds its `--config` file.
    pub config_map: Option<Value>,
}

/// Where a `--config` file comes from.
pub(super) struct ConfigSource<'a> {
    pub volume: usize,
    pub config_map: &'a str,
    pub key: String,
}

impl ProxyDaemonSet {
    pub const PATH: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    pub const PODS: &str = "/api/v1/namespaces/kube-system/pods";
    pub const REVISION_LABEL: &str = "controller-revision-hash";
    pub const CONFIG_MAPS: &str = "/api/v1/namespaces/kube-system/configmaps";

    pub(super) async fn read(api: &Rest, name: &str) -> Result<Option<ProxyDaemonSet>, Error> {
        let path = format!("{}/{name}", ProxyDaemonSet::PATH);
        let Some(object) = api.get("read kube-proxy's DaemonSet", &path).await? else { return Ok(None) };
        let mut set = ProxyDaemonSet { object, config_map: None };
        if let Some(source) = set.config_source() {
            let path = format!("{}/{}", ProxyDaemonSet::CONFIG_MAPS, source.config_map);
            set.config_map = api.get("read kube-proxy's ConfigMap", &path).await?;
        }
        Ok(Some(set))
    }

    pub fn name(&self) -> &str {
        self.object["metadata"]["name"].as_str().unwrap_or_default()
    }

    pub fn image(&self) -> &str {
        self.container()["image"].as_str().unwrap_or_default()
    }

    /// From the image's tag.
    pub fn release(&self) -> Option<Release> {
        Release::parse(self.image().split('@').next()?.rsplit_once(':')?.1)
    }

    /// The distribution or cloud that would undo a change to it.
    pub fn manager(&self) -> Option<&'static str> {
        owner::provider(&self.object)
    }

    /// The tool that would undo a change to it or to its ConfigMap.
    pub fn gitops_tool(&self) -> Option<&'static str> {
        owner::tool(&self.object).or(self.config_map.as_ref().and_then(owner::tool))
    }

    /// Whether a change of its template leaves the running pods alone.
    pub fn is_on_delete(&self) -> bool {
        self.object["spec"]["updateStrategy"]["type"] == "OnDelete"
    }

    /// For its pods, and those of a second DaemonSet. A static pod may have the same labels, but never a revision.
    pub fn pod_selector(&self) -> String {
        let labels = self.object["spec"]["selector"]["matchLabels"].as_object().into_iter().flatten();
        let labels = labels.map(|(key, value)| format!("{key}={},", value.as_str().unwrap_or_default()));
        String::from_iter(labels) + ProxyDaemonSet::REVISION_LABEL
    }

    /// The ConfigMap's key, and the text under it. `None` where flags alone configure kube-proxy.
    pub fn config_file(&self) -> Option<(String, &str)> {
        let key = self.config_source()?.key;
        let text = self.config_map.as_ref()?["data"][&key].as_str()?;
        Some((key, text))
    }

    pub fn config(&self) -> Result<ProxyConfig, UnknownConfig> {
        let (name, flags) = (self.name(), self.flags());
        let config = match (self.config_file(), flags.value("config")) {
            (Some((_, text)), _) => ProxyConfig::from_file(text.as_bytes()),
            (None, None) => ProxyConfig::from_flags(&flags),
            (None, Some(file)) => {
                return Err(UnknownConfig::NoConfigMap { name: name.into(), file: file.into() });
            }
        };
        config.map_err(|cause| UnknownConfig::Unreadable { name: name.into(), cause })
    }

    /// The mode that a new pod would take.
    pub fn mode(&self) -> Result<Mode, UnknownConfig> {
        let unset = || UnknownConfig::NoMode(self.name().into());
        self.config()?.mode.or(self.release().map(Release::default_mode)).ok_or_else(unset)
    }

    pub(super) fn pod(&self) -> &Value {
        &self.object["spec"]["template"]["spec"]
    }

    fn container(&self) -> &Value {
        let containers = &self.pod()["containers"];
        items(containers).find(|container| container["name"] == "kube-proxy").unwrap_or(&containers[0])
    }

    /// A command may be one `sh -c` line.
    fn flags(&self) -> Flags {
        let parts = items(&self.container()["command"]).chain(items(&self.container()["args"]));
        let words = parts.filter_map(Value::as_str).flat_map(str::split_whitespace);
        Flags::parse(&Vec::from_iter(words.skip_while(|word| !word.starts_with("--"))))
    }

    pub(super) fn config_source(&self) -> Option<ConfigSource<'_>> {
        let flags = self.flags();
        let (directory, file) = flags.value("config")?.rsplit_once('/')?;
        let mount = items(&self.container()["volumeMounts"]).find(|mount| {
            mount["mountPath"].as_str().is_some_and(|path| path.trim_end_matches('/') == directory)
        })?;
        let (volume, found) =
            items(&self.pod()["volumes"]).enumerate().find(|(_, volume)| volume["name"] == mount["name"])?;
        let renamed = items(&found["configMap"]["items"]).find(|item| item["path"] == file);
        let key = renamed.and_then(|item| item["key"].as_str()).unwrap_or(file).to_owned();
        Some(ConfigSource { volume, config_map: found["configMap"]["name"].as_str()?, key })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{super::tests::stock, *};

    #[test]
    fn the_mode_comes_from_the_file_the_flags_or_the_release() {
        let with = |config, command: Value, image: &str| {
            let mut set = stock(config);
            let container = &mut set.object["spec"]["template"]["spec"]["containers"][0];
            (container["command"], container["image"]) = (command, json!(image));
            set.mode().ok()
        };
        let file = json!(["sh", "-c", "kube-proxy --v=2 --config /var/lib/kube-proxy/config.conf"]);
        assert_eq!(with("mode: ipvs", file.clone(), "p"), Some(Mode::Ipvs));
        assert_eq!(with("", file.clone(), "host:5000/p:v1.34.3-eksbuild.2@sha256:ab"), Some(Mode::Iptables));
        assert_eq!(with("", file.clone(), "p:v1.40.0"), Some(Mode::Nftables));
        assert_eq!(with("", file, "p:latest"), None);
        assert_eq!(
            with("mode: ipvs", json!(["kube-proxy", "--proxy-mode=nftables"]), "p"),
            Some(Mode::Nftables)
        );
        assert_eq!(with("mode: ipvs", json!(["kube-proxy", "--config=/etc/elsewhere"]), "p:v1.34.3"), None);
    }

    #[test]
    fn only_a_manager_that_reconciles_counts() {
        for (labels, manager) in [
            (json!({"k8s-app": "kube-proxy"}), None),
            (json!({"addonmanager.kubernetes.io/mode": "EnsureExists"}), None),
            (
                json!({"addonmanager.kubernetes.io/mode": "Reconcile", "kubernetes.azure.com/managedby": "aks"}),
                Some("AKS"),
            ),
        ] {
            let mut set = stock("");
            set.object["metadata"]["labels"] = labels;
            assert_eq!(set.manager(), manager);
        }
    }
}
