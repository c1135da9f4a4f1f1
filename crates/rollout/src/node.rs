//! A Node, cut down to what the fleet needs: a list may have thousands.

use std::{collections::BTreeMap, sync::OnceLock};

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{
    Action, Mode, NodeRecord, Phase, Request, Severity, SignalVerdict, Status, Verdict, clipped, keys,
};
use serde::{Deserialize, Serialize};

use crate::{
    Member,
    turn::{TURN_ANNOTATION, Turn},
};

/// The agent's heartbeat is due every five minutes.
const STALE: SignedDuration = SignedDuration::from_mins(7);
/// Set on a Node that a rollout has cordoned, so that a later one uncordons it.
pub const CORDONED_ANNOTATION: &str = "proxyshift.dev/cordoned";
const LONGEST_MESSAGE: usize = 400;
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
    #[serde(skip)]
    member: OnceLock<Box<Member>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    creation_timestamp: Option<Timestamp>,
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
    os_image: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub reason: String,
    last_heartbeat_time: Option<Timestamp>,
    last_transition_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Agent {
    Live,
    /// What the Node shows may be out of date.
    Stale,
    None,
}

impl Agent {
    pub(crate) fn of(heartbeat: Option<Timestamp>, now: Timestamp) -> Agent {
        match heartbeat {
            Some(beat) if now.duration_since(beat) < STALE => Agent::Live,
            Some(_) => Agent::Stale,
            None => Agent::None,
        }
    }
}

impl From<Node> for Member {
    fn from(node: Node) -> Member {
        node.decode()
    }
}

impl Node {
    pub fn member(&self) -> &Member {
        self.member.get_or_init(|| Box::new(self.decode()))
    }

    fn decode(&self) -> Member {
        let record = self.record();
        let failed_move = record.moved.map(|last| last.summary.to).filter(|&to| self.has_failed(to));
        let blockers = record
            .findings
            .into_iter()
            .filter(|one| matches!(one.status, Severity::Block | Severity::Unknown));
        let not_ready = self.condition("Ready").filter(|_| self.is_not_ready());
        Member {
            name: self.name().to_owned(),
            uid: self.metadata.uid.clone(),
            version: self.version().to_owned(),
            created: self.metadata.creation_timestamp,
            labels: self.metadata.labels.clone(),
            pool: self.pool(None).to_owned(),
            is_control_plane: self.is_control_plane(),
            not_ready_since: not_ready.map(|ready| ready.last_transition_time.unwrap_or_default()),
            heartbeat: self.heartbeat(),
            observe_only: record.observe_only,
            exec: record.exec,
            mode: self.mode(),
            mode_before: self.mode_before(),
            failed_move,
            has_breached: failed_move.is_some_and(|to| self.has_breached(to)),
            verdict: self.verdict(),
            blockers: blockers.map(|finding| finding.id).collect(),
            request: self.annotation(keys::REQUEST_ANNOTATION).map(str::to_owned),
            waive: self.annotation(keys::WAIVE_ANNOTATION).unwrap_or_default().to_owned(),
            status: self.status().map(|status| Status {
                message: clipped(&status.message, LONGEST_MESSAGE),
                summary: serde_json::Value::Null,
                ..status
            }),
            turn: self.annotation(TURN_ANNOTATION).and_then(Turn::from_annotation),
        }
    }

    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn version(&self) -> &str {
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

    pub fn os_image(&self) -> &str {
        &self.status.node_info.os_image
    }

    /// kube-proxy on Windows has one mode, a virtual node runs no DaemonSet, and EKS Auto Mode's no kube-proxy pod.
    pub fn is_linux_host(&self) -> bool {
        self.label("kubernetes.io/os") != Some("windows")
            && !matches!(self.label("eks.amazonaws.com/compute-type"), Some("fargate" | "auto"))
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
        Agent::of(self.heartbeat(), now)
    }

    fn heartbeat(&self) -> Option<Timestamp> {
        let conditions = [keys::BLOCKED_CONDITION, keys::RESIDUE_CONDITION];
        conditions.into_iter().filter_map(|kind| self.condition(kind)?.last_heartbeat_time).max()
    }

    /// Findings blocked its last request, and they have been fixed or waived since.
    pub fn is_unblocked(&self) -> bool {
        let by_findings =
            |status: Status| status.phase == Phase::Blocked && status.summary["target"] == "nftables";
        self.verdict() == Some(Verdict::Ready) && self.status().is_some_and(by_findings)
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

    /// The request that its agent is running.
    pub fn running(&self) -> Option<Request> {
        self.status().filter(|status| !status.phase.is_final())?.request.parse().ok()
    }

    /// Another request would wait, or would hide this one's outcome from whoever waits for it.
    pub fn is_busy(&self) -> bool {
        self.running().is_some() || self.member().is_in_turn()
    }

    pub fn is_changing(&self) -> bool {
        self.running().is_some_and(|request| request.action.changes_node())
    }

    /// The request of a move to `to` that an earlier run began.
    pub fn under_way(&self, to: Mode) -> Option<String> {
        self.running().filter(|request| {
            request.action == Action::Migrate && request.mode.unwrap_or(Mode::Nftables) == to
        })?;
        Some(self.status()?.request)
    }

    /// A node that shows `to` may have ended its soak without a verdict, or still have its standby.
    pub fn has_failed(&self, to: Mode) -> bool {
        let last = self.record().moved.filter(|last| last.summary.to == to && last.phase != Phase::Succeeded);
        // A later request to move there has settled it.
        let is_settling = |status: Status| {
            status.phase == Phase::Succeeded && action(&status.request) == Some(Action::Migrate)
        };
        last.is_some() && !(self.mode() == Some(to) && self.status().is_some_and(is_settling))
    }

    /// Asking it again would succeed at once, with no soak.
    pub(crate) fn has_breached(&self, to: Mode) -> bool {
        let mut signals = self.record().moved.into_iter().flat_map(|last| last.summary.signals);
        self.mode() == Some(to)
            && self.has_failed(to)
            && signals.any(|signal| signal.verdict == SignalVerdict::Regressed)
    }

    /// `None` if the node has not moved, or is back already.
    pub(crate) fn mode_before(&self) -> Option<Mode> {
        let last = self.record().moved?;
        let before =
            if action(&last.request)? == Action::Rollback { last.summary.to } else { last.summary.from };
        (self.mode() != Some(before)).then_some(before)
    }

    /// Empty if its agent has written none.
    pub fn record(&self) -> NodeRecord {
        self.annotation(keys::AGENT_ANNOTATION).and_then(NodeRecord::from_annotation).unwrap_or_default()
    }
}

fn action(request: &str) -> Option<Action> {
    request.parse::<Request>().ok().map(|request| request.action)
}
