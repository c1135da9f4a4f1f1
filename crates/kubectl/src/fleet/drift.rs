//! What is wrong with one node's kube-proxy, as far as the API shows it.

use proxyshift_cluster::Split;
use proxyshift_model::{Mode, Verdict, keys};
use proxyshift_rollout::Node;

/// `None` during a handover, which passes through all of these.
pub fn drift(node: &Node, split: &Split) -> Option<String> {
    if node.is_changing() {
        return None;
    }
    match node.record().kube_proxies {
        Some(0) if node.verdict() != Some(Verdict::NotApplicable) => Some("no kube-proxy runs".into()),
        Some(count @ 2..) => Some(format!("{count} kube-proxies run")),
        _ => {
            let (running, next) = node.mode().zip(pending_mode(node, split))?;
            Some(format!("kube-proxy runs in {running} mode, but its next start would be in {next} mode"))
        }
    }
}

/// Another mode than it runs in, which kube-proxy would take at its next start.
pub fn pending_mode(node: &Node, split: &Split) -> Option<Mode> {
    let running = node.mode()?;
    let declared = split.serving(node.label(keys::KUBE_PROXY_LABEL)).and_then(|set| set.mode().ok());
    declared.into_iter().chain(node.record().configured).find(|&next| next != running)
}

#[cfg(test)]
mod tests {
    use proxyshift_model::NodeRecord;
    use serde_json::json;

    use super::*;

    #[test]
    fn none_two_and_another_configuration_are_drift() {
        for (kube_proxies, running, configured, expected) in [
            (Some(1), "nftables", Mode::Nftables, ""),
            (None, "", Mode::Nftables, ""),
            (Some(0), "", Mode::Nftables, "no kube-proxy runs"),
            (Some(2), "", Mode::Nftables, "2 kube-proxies run"),
            (
                Some(1),
                "nftables",
                Mode::Ipvs,
                "kube-proxy runs in nftables mode, but its next start would be in ipvs mode",
            ),
        ] {
            let record = NodeRecord { kube_proxies, configured: Some(configured), ..NodeRecord::default() };
            let annotations = json!({keys::AGENT_ANNOTATION: record.to_annotation()});
            let node =
                json!({"metadata": {"labels": {keys::MODE_LABEL: running}, "annotations": annotations}});
            let found = drift(&serde_json::from_value(node).unwrap(), &Split::default());
            assert_eq!(found.unwrap_or_default(), expected);
        }
    }
}
