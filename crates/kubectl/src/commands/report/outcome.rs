//! Where one node stands.

use jiff::Timestamp;
use proxyshift_cluster::Split;
use proxyshift_model::{Mode, NodeRecord, Phase, Request, Severity, Verdict, keys};
use proxyshift_rollout::{Agent, Node};
use serde::Serialize;

use super::{
    document::Tone,
    measures::{Grade, Sample},
};
use crate::fleet::{drift, pending_mode};

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeOutcome {
    Failed,
    RolledBack,
    Regressed,
    /// Its next kube-proxy would start in another mode.
    Reverting,
    Blocked,
    /// In the mode, with a fault that no measure of its move shows.
    NeedsAttention,
    StaleAgent,
    NoAgent,
    Moving,
    NotMoved,
    /// In the mode, with no move on record: a new node, say.
    Unrecorded,
    NoKubeProxy,
    Moved,
}

impl NodeOutcome {
    /// Follows a number.
    pub fn label(self) -> &'static str {
        match self {
            NodeOutcome::Failed => "failed",
            NodeOutcome::RolledBack => "rolled back",
            NodeOutcome::Regressed => "regressed",
            NodeOutcome::Reverting => "about to revert",
            NodeOutcome::Blocked => "blocked",
            NodeOutcome::NeedsAttention => "in need of attention",
            NodeOutcome::StaleAgent => "with a stale agent",
            NodeOutcome::NoAgent => "without an agent",
            NodeOutcome::Moving => "moving",
            NodeOutcome::NotMoved => "not moved",
            NodeOutcome::Unrecorded => "with no move on record",
            NodeOutcome::NoKubeProxy => "without kube-proxy",
            NodeOutcome::Moved => "moved",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            NodeOutcome::Failed
            | NodeOutcome::RolledBack
            | NodeOutcome::Regressed
            | NodeOutcome::Reverting => Tone::Bad,
            NodeOutcome::NoKubeProxy => Tone::Plain,
            NodeOutcome::Moved => Tone::Good,
            _ => Tone::Open,
        }
    }

    /// With the reason.
    pub fn of(
        node: &Node,
        record: &NodeRecord,
        samples: &[Sample],
        to: Mode,
        split: &Split,
        now: Timestamp,
    ) -> (NodeOutcome, String) {
        let mode = node.mode();
        let seen = mode.map_or("no mode".to_owned(), |mode| format!("{mode} mode"));
        match node.agent(now) {
            Agent::None => return (NodeOutcome::NoAgent, "Its mode is unknown.".into()),
            Agent::Stale => return (NodeOutcome::StaleAgent, format!("It last showed {seen}.")),
            Agent::Live => {}
        }
        let request = node.status().filter(|status| {
            status.request.parse().is_ok_and(|request: Request| request.action.is_handover())
                && !node.is_unblocked()
        });
        let moved =
            record.moved.as_ref().filter(|moved| [moved.summary.from, moved.summary.to].contains(&to));
        let in_phase = |phase| request.as_ref().filter(|status| status.phase == phase);
        if let Some(status) = in_phase(Phase::Running) {
            return (NodeOutcome::Moving, format!("At step {}.", status.step));
        }
        if let Some(moved) = moved.filter(|moved| moved.phase == Phase::Failed) {
            return (NodeOutcome::Failed, moved.message.clone());
        }
        if let Some(status) = in_phase(Phase::Failed).filter(|_| record.tables.is_some()) {
            return (NodeOutcome::Failed, status.message.clone());
        }
        if mode == Some(to) {
            if let Some(next) = pending_mode(node, split) {
                return (NodeOutcome::Reverting, format!("Its next kube-proxy would start in {next} mode."));
            }
            let failures = samples.iter().filter(|sample| sample.grade == Grade::Failed);
            let names = Vec::from_iter(failures.map(|sample| &*sample.name)).join(", ");
            return match fault(node, record, samples, split) {
                _ if !names.is_empty() => (NodeOutcome::Regressed, format!("In {names}.")),
                Some(fault) => (NodeOutcome::NeedsAttention, fault),
                _ if moved.is_some_and(|moved| moved.summary.to == to) => (NodeOutcome::Moved, String::new()),
                _ => {
                    (NodeOutcome::Unrecorded, format!("It runs {seen}; there is nothing to compare it with."))
                }
            };
        }
        let blockers = record.findings.iter().filter(|finding| finding.status == Severity::Block);
        let blockers = Vec::from_iter(blockers.map(|finding| &*finding.id)).join(", ");
        match (in_phase(Phase::Failed), in_phase(Phase::Blocked), moved) {
            (Some(status), ..) => (NodeOutcome::Failed, status.message.clone()),
            (_, Some(status), _) => (NodeOutcome::Blocked, status.message.clone()),
            (.., Some(_)) if mode.is_none() => {
                (NodeOutcome::Failed, "No kube-proxy shows its mode since the move.".into())
            }
            (.., Some(moved)) if moved.phase == Phase::RolledBack || moved.summary.from == to => {
                (NodeOutcome::RolledBack, moved.message.clone())
            }
            (.., Some(_)) => (NodeOutcome::RolledBack, format!("It runs {seen} again.")),
            _ if node.verdict() == Some(Verdict::NotApplicable) => {
                (NodeOutcome::NoKubeProxy, "Something else serves its Services.".into())
            }
            _ if to == Mode::Nftables && !blockers.is_empty() => {
                (NodeOutcome::Blocked, format!("By {blockers}."))
            }
            _ => (NodeOutcome::NotMoved, format!("It shows {seen}.")),
        }
    }
}

fn fault(node: &Node, record: &NodeRecord, samples: &[Sample], split: &Split) -> Option<String> {
    let residue = node.condition(keys::RESIDUE_CONDITION);
    let plain = [
        (node.is_not_ready(), "It is not Ready."),
        (
            residue.is_some_and(|it| it.reason == "ResidueCatchesPackets"),
            "Old rules catch packets: clean them up.",
        ),
        (samples.iter().any(Sample::has_failed_probes), "Probes fail, as they did before the move."),
    ];
    (plain.into_iter().find_map(|(holds, words)| holds.then(|| words.to_owned())))
        .or_else(|| Some(format!("Drift: {}.", drift(node, split)?)))
        .or_else(|| Some(format!("A table of proxyshift's may be left: {}.", record.tables.as_ref()?)))
}
