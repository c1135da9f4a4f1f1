//! A ProxyRollout's status. Its conditions follow kstatus.

use jiff::Timestamp;
use proxyshift_model::{clipped, printable};
use serde::{Deserialize, Serialize};

use crate::{Goal, Spec};

const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    pub observed_generation: i64,
    pub phase: Reason,
    pub message: String,
    pub stage: String,
    /// `done/total`, for `kubectl get`.
    pub progress: String,
    pub nodes: Counts,
    /// The first few.
    pub attention: Vec<Attention>,
    pub conditions: Vec<Condition>,
    pub run: Run,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reason {
    #[default]
    Progressing,
    Complete,
    Paused,
    AwaitingApproval,
    OutsideWindow,
    GateClosed,
    /// kube-proxy's DaemonSets are not as the target needs them.
    NotPrepared,
    NoCanary,
    NodesUnavailable,
    /// Another ProxyRollout is active.
    Queued,
    NodesBlocked,
    NodesFailed,
    InvalidSpec,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub total: usize,
    pub done: usize,
    pub moving: usize,
    pub waiting: usize,
    pub unavailable: usize,
    pub blocked: usize,
    pub failed: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attention {
    pub node: String,
    pub state: String,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    status: String,
    reason: Reason,
    message: String,
    last_transition_time: Timestamp,
}

/// What the Nodes cannot remember. A new goal, or a retry, begins a new one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Run {
    pub goal: String,
    pub retry: String,
    pub started: Timestamp,
    /// A node that is younger has had the new pod from its start.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepared: Option<Timestamp>,
    pub passed: Vec<String>,
    /// They count until they arrive, even once deleted: auto-repair must not refill the budget.
    pub failures: Vec<Failure>,
    /// It was complete when another rollout took over. Were it to wake, every stage would count as passed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub superseded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub node: String,
    pub uid: String,
    pub message: String,
}

impl Run {
    pub fn is_for(&self, goal: &Goal, spec: &Spec) -> bool {
        (&self.goal, &self.retry) == (&goal.to_string(), &spec.retry)
    }
}

impl Reason {
    /// Only a person can get it going again.
    fn is_stalled(self) -> bool {
        matches!(self, Reason::NodesBlocked | Reason::NodesFailed | Reason::InvalidSpec)
    }
}

impl RolloutStatus {
    /// With the conditions that follow from `phase`.
    pub fn saying(self, phase: Reason, message: &str, now: Timestamp) -> RolloutStatus {
        let message = clipped(&printable(message), LONGEST_MESSAGE);
        let (is_ready, is_stalled) = (phase == Reason::Complete, phase.is_stalled());
        let condition = |(kind, holds): (&str, bool)| {
            let status = if holds { "True" } else { "False" };
            let same = self.conditions.iter().find(|old| old.r#type == kind && old.status == status);
            let this_second = Timestamp::from_second(now.as_second()).unwrap_or(now);
            Condition {
                r#type: kind.into(),
                status: status.into(),
                reason: phase,
                message: message.clone(),
                last_transition_time: same.map_or(this_second, |old| old.last_transition_time),
            }
        };
        let conditions =
            [("Ready", is_ready), ("Reconciling", !is_ready && !is_stalled), ("Stalled", is_stalled)];
        RolloutStatus { conditions: conditions.map(condition).into(), phase, message, ..self }
    }
}
