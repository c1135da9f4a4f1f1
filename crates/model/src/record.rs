//! What an agent keeps on its Node for the fleet, whichever request came last.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{ConntrackUse, History, Mode, P99, Phase, Preflight, Severity, Status, clipped, printable};

const SCHEMA: u32 = 1;
const LONGEST_TEXT: usize = 240;

/// The value of the agent annotation. Nothing in it changes on an idle node.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    pub version: String,
    /// The agent has a command that restarts kube-proxy.
    pub exec: bool,
    pub observe_only: bool,
    /// How many run. `None` when that cannot be told.
    pub kube_proxies: Option<usize>,
    /// The mode that kube-proxy would take at its next start.
    pub configured: Option<Mode>,
    /// Why a table of ours may be in the kernel.
    pub tables: Option<String>,
    /// Those that do not pass, for a move to nftables mode.
    pub findings: Vec<Raised>,
    pub moved: Option<Ended<Move>>,
    pub verified: Option<Ended<Verification>>,
    #[serde(skip_serializing_if = "History::is_empty")]
    pub history: History,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Raised {
    pub id: String,
    pub status: Severity,
    #[serde(default)]
    pub summary: String,
}

/// A request's end, with the part of its summary that is worth keeping.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ended<T> {
    #[serde(default)]
    pub request: String,
    pub phase: Phase,
    pub finished: Timestamp,
    pub message: String,
    #[serde(flatten)]
    pub summary: T,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    pub from: Mode,
    pub to: Mode,
    pub parity: Option<String>,
    pub probes_before: Option<String>,
    pub probes_after: Option<String>,
    #[serde(default)]
    pub signals: Vec<ComparedSignal>,
}

/// A [`Signal`](crate::Signal), read back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ComparedSignal {
    pub name: String,
    pub before: String,
    pub after: String,
    pub verdict: crate::SignalVerdict,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verification {
    pub frontends: usize,
    pub api_differences: Option<usize>,
    pub probes: String,
    #[serde(default)]
    pub sync: P99,
    #[serde(default)]
    pub programming: P99,
    pub conntrack: Option<ConntrackUse>,
}

impl<T: serde::de::DeserializeOwned> Ended<T> {
    /// `None` for a request that runs, or is of another kind.
    pub fn of(status: &Status) -> Option<Ended<T>> {
        Some(Ended {
            request: status.request.clone(),
            phase: status.phase,
            finished: status.finished?,
            message: clipped(&status.message, LONGEST_TEXT),
            summary: T::deserialize(&status.summary).ok()?,
        })
    }
}

impl Raised {
    /// A summary holds counters, so it stays as it is in `shown` until its finding's status changes.
    pub fn all_of(preflight: &Preflight, shown: &[Raised]) -> Vec<Raised> {
        let raised = preflight.findings.iter().filter(|finding| finding.status != Severity::Pass);
        raised
            .map(|finding| {
                let same = shown.iter().find(|old| (&old.id, old.status) == (&finding.id, finding.status));
                same.cloned().unwrap_or_else(|| Raised {
                    id: finding.id.clone(),
                    status: finding.status,
                    summary: clipped(&printable(&finding.summary), LONGEST_TEXT),
                })
            })
            .collect()
    }
}

impl NodeRecord {
    pub fn to_annotation(&self) -> String {
        let mut object = json!(self);
        object["schema"] = json!(SCHEMA);
        object.to_string()
    }

    /// `None` for anything but a record of this schema.
    pub fn from_annotation(text: &str) -> Option<NodeRecord> {
        let object: serde_json::Value = serde_json::from_str(text).ok()?;
        (object["schema"] == SCHEMA).then(|| NodeRecord::deserialize(object).ok())?
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Finding;

    #[test]
    fn a_counter_in_a_summary_changes_nothing() {
        let scan = |status, summary: &str| {
            let finding = Finding { id: "residue".into(), ..Finding::new(status, summary) };
            Preflight::new(Mode::Nftables, vec![finding], Default::default(), true)
        };
        let first = Raised::all_of(&scan(Severity::Warn, "1 packet"), &[]);
        assert_eq!(Raised::all_of(&scan(Severity::Warn, "2 packets"), &first), first);
        assert_eq!(Raised::all_of(&scan(Severity::Block, "3 packets"), &first)[0].summary, "3 packets");
        assert_eq!(Raised::all_of(&scan(Severity::Pass, ""), &first), []);
    }

    #[test]
    fn a_record_keeps_a_move_and_reads_back() {
        let summary = json!({"from": "ipvs", "to": "nftables", "parity": "equal", "steps": []});
        let running = Status { summary: summary.clone(), ..Status::begin("migrate", Timestamp::UNIX_EPOCH) };
        assert_eq!(Ended::<Move>::of(&running), None);
        let done = running.finish(Phase::Succeeded, "Moved.".into(), summary, Timestamp::UNIX_EPOCH);
        assert_eq!(Ended::<Verification>::of(&done), None);
        let record = NodeRecord { moved: Ended::of(&done), ..NodeRecord::default() };
        assert_eq!(record.moved.as_ref().unwrap().summary.from, Mode::Ipvs);
        assert_eq!(NodeRecord::from_annotation(&record.to_annotation()), Some(record));
        assert_eq!(NodeRecord::from_annotation("{\"schema\":2}"), None);
    }
}
