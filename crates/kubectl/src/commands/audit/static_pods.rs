//! Static pods that refer to API objects.
//!
//! The API server refuses most such mirror pods, and a kubelet that refuses the pod makes none. So
//! mirror pods can show a fault, but only an agent, which reads the files, can show that there is none.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest, items};
use proxyshift_model::{Severity, counted};
use proxyshift_rollout::{Agent, Node};
use serde_json::Value;

use super::{
    check::{Conclusion, State},
    objects::Pod,
    pools::findings_of,
};

const FINDING: &str = "static-pod-references";
/// Wherever one of these is in a pod's spec, it names an API object or needs one.
const REFERENCES: &str = "azureFile clusterTrustBundle configMap configMapKeyRef configMapRef csi ephemeral \
    glusterfs imagePullSecrets persistentVolumeClaim podCertificate resourceClaims secret secretKeyRef secretRef \
    serviceAccountName serviceAccountToken";

#[derive(Default)]
struct Seen {
    mirrors: usize,
    referring: Vec<String>,
    /// Nodes whose agent found a reference.
    raised: Vec<String>,
    /// Nodes whose files nobody has read. `None` if the Nodes are unknown.
    unread: Option<usize>,
}

pub async fn check(
    api: &Rest,
    nodes: Option<&BTreeMap<String, Node>>,
    now: Timestamp,
) -> Result<Conclusion, Error> {
    let mut seen = Seen { unread: nodes.filter(|nodes| !nodes.is_empty()).map(|_| 0), ..Seen::default() };
    let take = |pod: Pod| {
        if pod.is_mirror() && nodes.is_none_or(|nodes| nodes.contains_key(pod.node())) {
            seen.take_mirror(&pod);
        }
    };
    api.each("list Pods", "/api/v1/pods", "", take).await?;
    nodes.into_iter().flat_map(BTreeMap::values).for_each(|node| seen.take_node(node, now));
    Ok(seen.answer())
}

impl Seen {
    fn take_mirror(&mut self, pod: &Pod) {
        self.mirrors += 1;
        let found = Vec::from_iter(references(&pod.spec));
        self.referring
            .extend((!found.is_empty()).then(|| format!("{} ({})", pod.metadata.path(), found.join(", "))));
    }

    fn take_node(&mut self, node: &Node, now: Timestamp) {
        let findings = findings_of(node).filter(|_| node.agent(now) == Agent::Live);
        match findings.map(|all| all.iter().find(|raised| raised.id == FINDING).map(|raised| raised.status)) {
            Some(None) => {}
            None | Some(Some(Severity::Unknown)) => self.unread = self.unread.map(|unread| unread + 1),
            Some(Some(_)) => self.raised.push(node.name().to_owned()),
        }
    }

    fn answer(self) -> Conclusion {
        let mirrors =
            format!("API references in {} of {}", self.referring.len(), counted(self.mirrors, "mirror pod"));
        let files = match (self.raised.len(), self.unread) {
            (0, Some(0)) => "agents found none in the files".to_owned(),
            (0, Some(unread)) => format!("no agent has read the files of {}", counted(unread, "node")),
            (0, None) => "the nodes' files were not read".to_owned(),
            (raised, _) => format!("agents found some on {}", counted(raised, "node")),
        };
        let summary = format!("{mirrors}; {files}");
        match (self.referring.is_empty() && self.raised.is_empty(), self.unread) {
            (true, Some(0)) => Conclusion::new(State::Ok, summary),
            (true, _) => Conclusion::new(State::Unknown, summary)
                .advice("One that refers to an API object seldom has a mirror pod. An agent, or proxyshift check, finds it."),
            (false, _) => Conclusion::new(State::Attention, summary)
                .group("mirror-pods", "Mirror pods", self.referring)
                .group("nodes", "Nodes where proxyshift check names the files", self.raised)
                .advice("The kubelet refuses them by default from 1.34, and always from 1.37. Use hostPath, or a DaemonSet."),
        }
    }
}

fn references(value: &Value) -> BTreeSet<&str> {
    let mut found = BTreeSet::from_iter(items(value).flat_map(references));
    for (key, inner) in value.as_object().into_iter().flatten() {
        match &**key {
            // Their keys are anyone's.
            "nodeSelector" | "matchLabels" | "options" | "resources" => {}
            key if REFERENCES.split_whitespace().any(|known| known == key) => _ = found.insert(key),
            _ => found.extend(references(inner)),
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{NodeRecord, Raised};

    use super::{
        super::{
            objects::parsed,
            pools::tests::{NOW, node},
        },
        *,
    };

    #[test]
    fn references_are_found_and_lookalikes_are_not() {
        for (spec, expected) in [
            ("serviceAccountName: a", "serviceAccountName"),
            ("initContainers: [{envFrom: [{configMapRef: {name: a}}]}]", "configMapRef"),
            ("volumes: [{csi: {}}, {projected: {sources: [{downwardAPI: {}}, {secret: {}}]}}]", "csi secret"),
            ("{nodeSelector: {secret: a}, volumes: [{name: secret, hostPath: {path: configMap}}]}", ""),
            ("containers: [{env: [{name: secretRef, valueFrom: {fieldRef: {}}}]}]", ""),
        ] {
            assert_eq!(Vec::from_iter(references(&parsed(spec))).join(" "), expected);
        }
    }

    #[test]
    fn only_an_agent_can_clear_a_node() {
        for (age, finding, expected) in [
            (None, None, State::Unknown),
            (Some(60), None, State::Unknown),
            (Some(1), Some(Severity::Unknown), State::Unknown),
            (Some(1), Some(Severity::Warn), State::Attention),
            (Some(1), None, State::Ok),
        ] {
            let findings = Vec::from_iter(finding.map(|status| Raised {
                id: FINDING.into(),
                status,
                summary: "".into(),
            }));
            let mut seen = Seen { unread: Some(0), ..Seen::default() };
            seen.take_node(&node("a", "", age, "", &NodeRecord { findings, ..Default::default() }), NOW);
            assert_eq!(seen.answer().status, expected, "{age:?} {finding:?}");
        }
    }
}
