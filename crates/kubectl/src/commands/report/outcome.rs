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
pub enum Outcome {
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

impl Outcome {
    /// Follows a number.
    pub fn label(self) -> &'static str {
        match self {
            Outcome::Failed => "failed",
            Outcome::RolledBack => "rolled back",
            Outcome::Regressed => "regressed",
            Outcome::Reverting => "about to revert",
            Outcome::Blocked => "blocked",
            Outcome::NeedsAttention => "in need of attention",
            Outcome::StaleAgent => "with a stale agent",
            Outcome::NoAgent => "without an agent",
            Outcome::Moving => "moving",
            Outcome::NotMoved => "not moved",
            Outcome::Unrecorded => "with no move on record",
            Outcome::NoKubeProxy => "without kube-proxy",
            Outcome::Moved => "moved",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            Outcome::Failed | Outcome::RolledBack | Outcome::Regressed | Outcome::Reverting => Tone::Bad,
            Outcome::NoKubeProxy => Tone::Plain,
            Outcome::Moved => Tone::Good,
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
    ) -> (Outcome, String) {
        let mode = node.mode();
        let seen = mode.map_or("no mode".to_owned(), |mode| format!("{mode} mode"));
        match node.agent(now) {
            Agent::None => return (Outcome::NoAgent, "Its mode is unknown.".into()),
            Agent::Stale => return (Outcome::StaleAgent, format!("It last showed {seen}.")),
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
            return (Outcome::Moving, format!("At step {}.", status.step));
        }
        if let Some(moved) = moved.filter(|moved| moved.phase == Phase::Failed) {
            return (Outcome::Failed, moved.message.clone());
        }
        if let Some(status) = in_phase(Phase::Failed).filter(|_| record.tables.is_some()) {
            return (Outcome::Failed, status.message.clone());
        }
        if mode == Some(to) {
            if let Some(next) = pending_mode(node, split) {
                return (Outcome::Reverting, format!("Its next kube-proxy would start in {next} mode."));
            }
            let failures = samples.iter().filter(|sample| sample.grade == Grade::Failed);
            let names = Vec::from_iter(failures.map(|sample| &*sample.name)).join(", ");
            return match fault(node, record, samples, split) {
                _ if !names.is_empty() => (Outcome::Regressed, format!("In {names}.")),
                Some(fault) => (Outcome::NeedsAttention, fault),
                _ if moved.is_some_and(|moved| moved.summary.to == to) => (Outcome::Moved, String::new()),
                _ => (Outcome::Unrecorded, format!("It runs {seen}; there is nothing to compare it with.")),
            };
        }
        let blockers = record.findings.iter().filter(|finding| finding.status == Severity::Block);
        let blockers = Vec::from_iter(blockers.map(|finding| &*finding.id)).join(", ");
        match (in_phase(Phase::Failed), in_phase(Phase::Blocked), moved) {
            (Some(status), ..) => (Outcome::Failed, status.message.clone()),
            (_, Some(status), _) => (Outcome::Blocked, status.message.clone()),
            (.., Some(_)) if mode.is_none() => {
                (Outcome::Failed, "No kube-proxy shows its mode since the move.".into())
            }
            (.., Some(moved)) if moved.phase == Phase::RolledBack || moved.summary.from == to => {
                (Outcome::RolledBack, moved.message.clone())
            }
            (.., Some(_)) => (Outcome::RolledBack, format!("It runs {seen} again.")),
            _ if node.verdict() == Some(Verdict::NotApplicable) => {
                (Outcome::NoKubeProxy, "Something else serves its Services.".into())
            }
            _ if to == Mode::Nftables && !blockers.is_empty() => {
                (Outcome::Blocked, format!("By {blockers}."))
            }
            _ => (Outcome::NotMoved, format!("It shows {seen}.")),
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
