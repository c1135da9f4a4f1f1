//! A Node, cut down to what the fleet needs: a list may have thousands.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Mode, NodeRecord, Request, Status, Verdict, keys};
use serde::{Deserialize, Serialize};

/// The agent's heartbeat is due every five minutes.
const STALE: SignedDuration = SignedDuration::from_mins(7);
/// Set on a Node that a rollout has cordoned, so that a later one uncordons it.
pub const CORDONED_ANNOTATION: &str = "proxyshift.dev/cordoned";
const POOL_LABELS: [&str; 12] = [
    "cloud.google.com/gke-nodepool",
    "eks.amazonaws.com/nodegroup",
    "karpenter.sh/nodepool",
    "kubernetes.azure.com/agentpool",
    "kops.k8s.io/instancegroup",
    "worker.gardener.cloud/pool",
    "doks.digitalocean.com/node-pool",
    "agentpool",
    "node-pool",
    "nodepool",
    "node-group",
    "pool",
];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: Metadata,
    spec: Spec,
    status: Observed,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Observed {
    conditions: Vec<Condition>,
    node_info: NodeInfo,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kernel_version: String,
    kubelet_version: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    last_heartbeat_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Agent {
    Live,
    /// What the Node shows may be out of date.
    Stale,
    None,
}

impl Node {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub(super) fn version(&self) -> &str {
        &self.metadata.resource_version
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    /// Its label keys, and its annotation keys.
    pub fn keys(&self) -> [impl Iterator<Item = &str>; 2] {
        [&self.metadata.labels, &self.metadata.annotations].map(|map| map.keys().map(String::as_str))
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.r#type == kind)
    }

    pub fn kernel(&self) -> &str {
        &self.status.node_info.kernel_version
    }

    pub fn kubelet(&self) -> &str {
        &self.status.node_info.kubelet_version
    }

    /// kube-proxy on Windows has one mode, and a virtual node runs no DaemonSet.
    pub(super) fn is_linux_host(&self) -> bool {
        self.label("kubernetes.io/os") != Some("windows")
            && self.label("eks.amazonaws.com/compute-type") != Some("fargate")
            && self.label("type") != Some("virtual-kubelet")
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable
    }

    /// A Node that no kubelet has reported on is not held against.
    pub fn is_not_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status != "True")
    }

    pub fn is_control_plane(&self) -> bool {
        self.label("node-role.kubernetes.io/control-plane").is_some()
    }

    /// By `label`, or else by the labels that providers set.
    pub fn pool(&self, label: Option<&str>) -> &str {
        let known = || POOL_LABELS.iter().find_map(|key| self.label(key));
        match label {
            Some(label) => self.label(label).unwrap_or("(none)"),
            None => known().unwrap_or(if self.is_control_plane() { "control-plane" } else { "(none)" }),
        }
    }

    pub fn agent(&self, now: Timestamp) -> Agent {
        let conditions = [keys::BLOCKED_CONDITION, keys::RESIDUE_CONDITION];
        match conditions.into_iter().filter_map(|kind| self.condition(kind)?.last_heartbeat_time).max() {
            Some(beat) if now.duration_since(beat) < STALE => Agent::Live,
            Some(_) => Agent::Stale,
            None => Agent::None,
        }
    }

    /// The mode that its agent last saw running.
    pub fn mode(&self) -> Option<Mode> {
        self.label(keys::MODE_LABEL)?.parse().ok()
    }

    /// For a move to nftables mode.
    pub fn verdict(&self) -> Option<Verdict> {
        Some(match &*self.condition(keys::BLOCKED_CONDITION)?.reason {
            "MigrationReady" => Verdict::Ready,
            "MigrationBlocked" => Verdict::Blocked,
            "MigrationNotApplicable" => Verdict::NotApplicable,
            _ => Verdict::Unknown,
        })
    }

    pub fn status(&self) -> Option<Status> {
        Status::from_annotation(self.annotation(keys::STATUS_ANNOTATION)?)
    }

    /// Whether its agent is running a request that changes the node.
    pub fn is_changing(&self) -> bool {
        let running = self.status().filter(|status| !status.phase.is_final());
        running
            .and_then(|status| status.request.parse::<Request>().ok())
            .is_some_and(|request| request.action.changes_node())
    }

    /// Empty if its agent has written none.
    pub fn record(&self) -> NodeRecord {
        self.annotation(keys::AGENT_ANNOTATION).and_then(NodeRecord::from_annotation).unwrap_or_default()
    }
}
