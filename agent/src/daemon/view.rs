use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_cluster::{Condition, Event, NodeState, NodeUpdate};
use proxyshift_dataplane::Plane;
use proxyshift_driver::{KnownSplit, UnknownResidue};
use proxyshift_model::{
    Action, Family, Mode, NodeRecord, Observation, Phase, Preflight, ResidueCount, Status, counted, keys,
};

use super::series::{Handovers, Latencies};
use crate::requests::Waivers;

/// While the API is away, older Events are dropped.
const EVENTS_KEPT: usize = 32;

/// All that the agent knows. The Node and the metrics are both drawn from it.
#[derive(Clone, Debug, Default)]
pub struct View {
    /// `None` until measured, as is `residue`.
    pub observation: Option<Observation>,
    pub residue: Option<Result<Vec<ResidueCount>, UnknownResidue>>,
    /// With nothing waived, so that a change of the waivers needs no scan.
    pub preflight: Option<Arc<Preflight>>,
    /// `None` until the Node has been seen.
    pub waivers: Option<Waivers>,
    /// The Node's soak annotation.
    pub soak: Option<String>,
    pub split: KnownSplit,
    /// The fields that follow from no other part of the view.
    pub record: NodeRecord,
    /// `None` until measured, and while part of the kernel cannot be read.
    pub programmed: Option<Vec<Plane>>,
    /// Of the running kube-proxy. The family is `None` in releases that do not tell the two apart.
    pub last_queued: BTreeMap<Option<Family>, Timestamp>,
    pub latencies: Latencies,
    pub handovers: Handovers,
    pub status: Option<Status>,
    /// The latest Events, numbered from 1.
    pub events: VecDeque<(u64, Event)>,
    /// The action is `None` where a request could not be parsed.
    pub requests: BTreeMap<(Option<Action>, Phase), u64>,
    pub scans: u64,
    pub scan_time: Duration,
    pub observed_at: Option<Instant>,
}

impl View {
    pub fn announce(&mut self, warning: bool, reason: impl Into<String>, message: String) {
        let number = self.events.back().map_or(1, |(last, _)| last + 1);
        self.events
            .push_back((number, Event { time: Timestamp::now(), warning, reason: reason.into(), message }));
        if self.events.len() > EVENTS_KEPT {
            self.events.pop_front();
        }
    }

    /// What has not been measured yet stays as the last run left it, so that a restart changes nothing.
    pub fn update(&self, node: &NodeState) -> NodeUpdate {
        let mut update = NodeUpdate::default();
        if let Some(observation) = &self.observation {
            update.labels.insert(keys::MODE_LABEL, observation.running_mode().map(|mode| mode.to_string()));
        }
        if let Some(status) = &self.status {
            update.annotations.insert(keys::STATUS_ANNOTATION, Some(status.to_annotation()));
        }
        if let Some(record) = self.record(node) {
            update.annotations.insert(keys::AGENT_ANNOTATION, Some(record.to_annotation()));
        }
        if self.residue.is_some() || !node.has_condition(keys::RESIDUE_CONDITION) {
            update.conditions.push(self.residue_condition());
        }
        if self.preflight.is_some() || !node.has_condition(keys::BLOCKED_CONDITION) {
            update.conditions.push(self.blocked_condition());
        }
        update
    }

    pub fn residue_condition(&self) -> Condition {
        let (holds, reason, message) = match &self.residue {
            None => (None, "NotMeasured", "The agent has not read this node yet".into()),
            Some(Err(reason)) => (None, "CouldNotCheck", reason.to_string()),
            Some(Ok(counts)) if counts.iter().all(|count| count.objects == 0) => {
                (Some(false), "NoResidue", "No earlier kube-proxy mode has left anything behind".into())
            }
            Some(Ok(counts)) => {
                let catching = counts.iter().any(|count| count.catching > 0);
                (
                    Some(true),
                    if catching { "ResidueCatchesPackets" } else { "InertResidue" },
                    describe(counts),
                )
            }
        };
        Condition { kind: keys::RESIDUE_CONDITION, holds, reason, message }
    }
}

fn describe(counts: &[ResidueCount]) -> String {
    let of_mode = |mode: Mode| {
        let (objects, catching) = (counts.iter().filter(|count| count.mode == mode))
            .fold((0, 0), |(objects, catching), count| (objects + count.objects, catching + count.catching));
        (objects > 0)
            .then(|| format!("{mode} mode left {} ({catching} catching packets)", counted(objects, "object")))
    };
    let modes: Vec<_> = Mode::ALL.into_iter().filter_map(of_mode).collect();
    format!("{}. Preview the cleanup with the annotation {}=plan", modes.join("; "), keys::REQUEST_ANNOTATION)
}

#[cfg(test)]
mod tests {
    use proxyshift_model::ObjectKind;

    use super::*;

    #[test]
    fn the_condition_is_false_only_when_measured_and_clean() {
        let count =
            |objects, catching| ResidueCount { mode: Mode::Ipvs, kind: ObjectKind::Chain, objects, catching };
        for (residue, holds, reason) in [
            (None, None, "NotMeasured"),
            (Some(Err(UnknownResidue("no rights".into()))), None, "CouldNotCheck"),
            (Some(Ok(vec![count(0, 0)])), Some(false), "NoResidue"),
            (Some(Ok(vec![count(2, 0)])), Some(true), "InertResidue"),
            (Some(Ok(vec![count(2, 0), count(1, 1)])), Some(true), "ResidueCatchesPackets"),
        ] {
            let condition = View { residue, ..View::default() }.residue_condition();
            assert_eq!((condition.holds, condition.reason), (holds, reason));
        }
        assert!(
            describe(&[count(2, 0), count(1, 1)])
                .starts_with("ipvs mode left 3 objects (1 catching packets). ")
        );
    }
}
