//! What is wrong with one node's kube-proxy, as far as the API shows it.

use proxyshift_cluster::Split;
use proxyshift_model::{Verdict, keys};

use super::Node;

/// `None` during a handover, which passes through all of these.
pub fn drift(node: &Node, split: &Split) -> Option<String> {
    if node.is_changing() {
        return None;
    }
    let record = node.record();
    let declared = split.serving(node.label(keys::KUBE_PROXY_LABEL)).and_then(|set| set.mode().ok());
    match (record.kube_proxies, node.mode()) {
        (Some(0), _) if node.verdict() != Some(Verdict::NotApplicable) => Some("no kube-proxy runs".into()),
        (Some(count @ 2..), _) => Some(format!("{count} kube-proxies run")),
        (_, Some(running)) => {
            let next = declared.into_iter().chain(record.configured).find(|&next| next != running)?;
            Some(format!("kube-proxy runs in {running} mode, but its next start would be in {next} mode"))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Mode, NodeRecord};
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
