//! What has been done to a node.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{FlowCount, Mode, Phase, RequestStep, clipped, printable};

const ON_THE_NODE: usize = 100;
/// Every kubelet and controller that watches the Node reads these bytes.
const IN_THE_API: usize = 6 << 10;
const LONGEST_MESSAGE: usize = 1200;
const MOST_STEPS: usize = 32;

/// One move, restart, cleanup or their undoing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub action: String,
    pub asked_by: String,
    pub started: Timestamp,
    /// `None` while it runs, and for good if its process died.
    pub finished: Option<Timestamp>,
    pub phase: Phase,
    /// With the cause of a failure or a turn back.
    pub message: String,
    /// From and to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub modes: Option<[Mode; 2]>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub waived: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<TimedStep>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rehearsed: Option<FlowCount>,
    /// What the witness saw.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub traffic: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TimedStep {
    pub step: RequestStep,
    pub seconds: f64,
    pub ok: bool,
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History(pub Vec<HistoryEntry>);

impl HistoryEntry {
    pub fn begin(action: &str, asked_by: &str, now: Timestamp) -> HistoryEntry {
        HistoryEntry {
            action: action.to_owned(),
            asked_by: clipped(&printable(asked_by), 160),
            started: now,
            finished: None,
            phase: Phase::Running,
            message: String::new(),
            modes: None,
            waived: BTreeSet::new(),
            steps: Vec::new(),
            rehearsed: None,
            traffic: None,
        }
    }

    pub fn end(&mut self, phase: Phase, message: &str) {
        (self.phase, self.message) = (phase, clipped(&printable(message), LONGEST_MESSAGE));
    }

    /// Whether it adds nothing to `last` but a later time. Retries must not push out what they retry.
    fn repeats(&self, last: &HistoryEntry) -> bool {
        let is_same_refusal = last.message == self.message && last.steps.len() <= 1;
        (&last.action, &last.asked_by) == (&self.action, &self.asked_by)
            && self.finished.is_some()
            && ![self.phase, last.phase].contains(&Phase::Succeeded)
            && (is_same_refusal || (self.action == "recover" && last.phase != Phase::RolledBack))
    }

    /// `migrate, ipvs to nftables`
    pub fn subject(&self) -> String {
        match self.modes {
            Some([from, to]) if from != to => format!("{}, {from} to {to}", self.action),
            _ => self.action.clone(),
        }
    }

    pub fn outcome(&self) -> String {
        match self.finished {
            Some(end) => {
                format!("{} after {:.1} s", self.phase, end.duration_since(self.started).as_secs_f64())
            }
            None => "Running, or interrupted".to_owned(),
        }
    }
}

impl TimedStep {
    pub fn describe(&self) -> String {
        format!("{} {:.1} s{}", self.step.title(), self.seconds, if self.ok { "" } else { " (failed)" })
    }
}

impl History {
    /// Adds an entry, or brings it up to date. An attempt that only repeats the one before takes its place.
    pub fn put(&mut self, mut entry: HistoryEntry) {
        entry.steps.truncate(MOST_STEPS);
        self.0.retain(|known| known.started != entry.started);
        self.0.pop_if(|last| entry.repeats(last));
        self.0.push(entry);
        self.0.drain(..self.0.len().saturating_sub(ON_THE_NODE));
    }

    /// The latest entries that fit the Node object. Those that it shows stay if the node's disk has lost them.
    pub fn for_the_api(&self, shown: &History) -> History {
        let is_lost = |entry: &&HistoryEntry| {
            self.0.first().is_none_or(|own| entry.started < own.started && !own.repeats(entry))
        };
        let (all, mut size) = (shown.0.iter().filter(is_lost).chain(&self.0), 0);
        let latest = all.rev().take_while(|entry| {
            size += json!(entry).to_string().len() + 1;
            size < IN_THE_API
        });
        let mut latest = Vec::from_iter(latest.cloned());
        latest.reverse();
        History(latest)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ended(second: i64, phase: Phase, message: &str) -> HistoryEntry {
        let time = Timestamp::from_second(second).unwrap();
        let mut entry = HistoryEntry { finished: Some(time), ..HistoryEntry::begin("migrate", "a", time) };
        entry.end(phase, message);
        entry
    }

    fn seconds(history: &History) -> Vec<i64> {
        history.0.iter().map(|entry| entry.started.as_second()).collect()
    }

    #[test]
    fn an_end_replaces_its_beginning_and_a_repeated_refusal_the_last() {
        let mut history = History::default();
        let (done, blocked) = (Phase::Succeeded, Phase::Blocked);
        for (second, phase, message) in
            [(1, done, "a"), (2, done, "a"), (3, blocked, "b"), (4, blocked, "b"), (5, blocked, "c")]
        {
            let entry = ended(second, phase, message);
            history.put(HistoryEntry::begin("migrate", "a", entry.started));
            history.put(entry);
        }
        assert_eq!(seconds(&history), [1, 2, 4, 5]);
        for (second, message) in [(6, "d"), (7, "e")] {
            history.put(HistoryEntry { action: "recover".into(), ..ended(second, Phase::Failed, message) });
        }
        assert_eq!(seconds(&history), [1, 2, 4, 5, 7]);
        let [shown, own] = [1, 2].map(|second| History(vec![ended(second, blocked, "b")]));
        assert_eq!(own.for_the_api(&shown), own);
    }

    #[test]
    fn it_is_bounded_on_the_node_and_in_the_api_and_outlives_a_lost_disk() {
        let mut history = History::default();
        (0..300).for_each(|second| history.put(ended(second, Phase::Succeeded, &"\"\n".repeat(4000))));
        assert_eq!(seconds(&history), Vec::from_iter(200..300));
        let shown = history.for_the_api(&History::default());
        assert!(json!(shown).to_string().len() <= IN_THE_API && shown.0.last() == history.0.last());
        assert_eq!(history.for_the_api(&shown), shown);

        let fresh = History(vec![ended(400, Phase::Failed, "")]);
        assert!(seconds(&fresh.for_the_api(&shown)).ends_with(&[299, 400]));
    }
}
