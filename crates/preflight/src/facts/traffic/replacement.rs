use std::path::Path;

use proxyshift_kube_proxy::ProcessView;
use serde_json::Value;

const RUNTIME_CONFIG: &str = "/run/cilium/state/agent-runtime-config.json";

/// `None` where the file is missing, or lacks the setting.
pub(super) fn cilium_replaces(host: &ProcessView) -> Option<bool> {
    let (bytes, _) = host.read(Path::new(RUNTIME_CONFIG)).ok()?;
    match serde_json::from_slice::<Value>(&bytes).ok()?.get("KubeProxyReplacement")? {
        Value::Bool(replaces) => Some(*replaces),
        Value::String(level) => Some(level == "true" || level == "strict"),
        _ => None,
    }
}
