//! Parity, probes and signals: each node's, and a pool's together.

use proxyshift_model::{
    Ended, Mode, Move, NodeRecord, Parity, Phase, ProbeTally, SignalVerdict, Verification,
};
use serde::Serialize;

pub const PARITY: &str = "parity";
pub const PROBES: &str = "probes";
pub const VERIFY: &str = "verify";
/// Each signal's name, and its title.
pub const SIGNALS: [(&str, &str); 9] = [
    ("sync-p99", "Sync latency, p99"),
    ("programming-p99", "Programming latency, p99"),
    ("conntrack-entries", "Conntrack entries"),
    ("conntrack-drops", "Conntrack drops"),
    ("conntrack-failed-inserts", "Conntrack failed inserts"),
    ("affinity", "Affinity probes"),
    ("hairpin", "Hairpin probes"),
    ("masquerade", "Masquerade probes"),
    ("other-probes", "Other probes"),
];
const UNMEASURED: &str = "not measured";

/// In the order in which a node stands for its pool: figures say more than their absence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grade {
    NoData,
    Passed,
    Failed,
}

/// One measure on one node.
#[derive(Clone, Debug, Serialize)]
pub struct Sample {
    #[serde(skip)]
    pub name: String,
    pub grade: Grade,
    pub before: String,
    pub after: String,
    /// Higher is worse.
    #[serde(skip)]
    figure: Option<f64>,
}

/// One measure across a pool.
#[derive(Debug, Serialize)]
pub struct Measure {
    pub name: String,
    pub passed: usize,
    pub failed: usize,
    pub no_data: usize,
    pub worst_node: String,
    pub worst: Sample,
}

impl Sample {
    pub fn has_failed_probes(&self) -> bool {
        self.name == PROBES && self.figure > Some(0.0)
    }

    fn new(name: &str, grade: Grade, before: &str, after: &str) -> Sample {
        let figure = after.split([' ', '/']).find_map(|word| word.parse().ok());
        Sample { name: name.to_owned(), grade, before: before.to_owned(), after: after.to_owned(), figure }
    }

    /// Empty for a node that neither is in mode `to` nor has tried to get there.
    pub fn all(record: &NodeRecord, mode: Option<Mode>, to: Mode) -> Vec<Sample> {
        let moved = record.moved.as_ref().filter(|moved| moved.summary.to == to);
        if moved.is_none() && mode != Some(to) {
            return Vec::new();
        }
        // An earlier one was of the old mode.
        let is_current = |verified: &&Ended<Verification>| {
            mode == Some(to) && record.moved.as_ref().is_none_or(|moved| moved.finished <= verified.finished)
        };
        let (moved, verified) =
            (moved.map(|moved| &moved.summary), record.verified.as_ref().filter(is_current));
        let mut samples =
            vec![parity(moved), probes(moved, verified.map(|verified| &*verified.summary.probes))];
        samples.extend(verified.map(|Ended { phase, message, .. }| {
            let grade = match phase {
                Phase::Succeeded => Grade::Passed,
                Phase::Failed => Grade::Failed,
                _ => Grade::NoData,
            };
            Sample::new(VERIFY, grade, "", message)
        }));
        let signals = moved.map_or(&[][..], |moved| &moved.signals);
        let missing = SIGNALS.iter().filter(|(name, _)| !signals.iter().any(|signal| signal.name == *name));
        samples.extend(signals.iter().map(|signal| {
            let grade = match signal.verdict {
                SignalVerdict::Pass => Grade::Passed,
                SignalVerdict::Regressed => Grade::Failed,
                SignalVerdict::NotEnoughData => Grade::NoData,
            };
            Sample::new(&signal.name, grade, &signal.before, &signal.after)
        }));
        samples.extend(missing.map(|(name, _)| {
            let after = verified.and_then(|verified| read_by(&verified.summary, name));
            Sample::new(name, Grade::NoData, UNMEASURED, after.as_deref().unwrap_or(UNMEASURED))
        }));
        samples
    }

    fn rank(&self) -> (Grade, f64) {
        (self.grade, self.figure.unwrap_or(-1.0))
    }
}

fn read_by(verified: &Verification, signal: &str) -> Option<String> {
    match signal {
        "sync-p99" => Some(verified.sync.to_string()),
        "programming-p99" => Some(verified.programming.to_string()),
        "conntrack-entries" => Some(verified.conntrack?.entries.to_string()),
        _ => None,
    }
}

fn parity(moved: Option<&Move>) -> Sample {
    let text = moved.and_then(|moved| moved.parity.as_deref());
    let tally = text.and_then(Parity::read);
    let grade = match &tally {
        Some(Parity { wrong: 1.., .. }) => Grade::Failed,
        Some(Parity { frontends: 1.., unconfirmed: 0, .. }) => Grade::Passed,
        _ => Grade::NoData,
    };
    let figure = tally.map(|tally| tally.frontends.saturating_sub(tally.identical) as f64);
    Sample { figure, ..Sample::new(PARITY, grade, "", text.unwrap_or("not compared")) }
}

/// Those of a later verify stand in where the move ran none.
fn probes(moved: Option<&Move>, verified: Option<&str>) -> Sample {
    let ran = |text: Option<&str>| text.map(ProbeTally::read).filter(|tally| tally.has_run());
    let before = ran(moved.and_then(|moved| moved.probes_before.as_deref()));
    let after = ran(moved.and_then(|moved| moved.probes_after.as_deref())).or(ran(verified));
    let failed = after.map(|tally| tally.failed);
    let grade = match failed {
        Some(0) => Grade::Passed,
        Some(now) if now > before.unwrap_or_default().failed => Grade::Failed,
        _ => Grade::NoData,
    };
    let [before, after] = [before, after].map(|tally| tally.map_or("no probes".into(), |it| it.to_string()));
    Sample { figure: failed.map(|failed| failed as f64), ..Sample::new(PROBES, grade, &before, &after) }
}

impl Measure {
    pub fn add(measures: &mut Vec<Measure>, node: &str, sample: &Sample) {
        let at = measures.iter().position(|measure| measure.name == sample.name).unwrap_or_else(|| {
            let (name, worst_node, worst) = (sample.name.clone(), node.to_owned(), sample.clone());
            measures.push(Measure { name, passed: 0, failed: 0, no_data: 0, worst_node, worst });
            measures.len() - 1
        });
        let measure = &mut measures[at];
        match sample.grade {
            Grade::Passed => measure.passed += 1,
            Grade::Failed => measure.failed += 1,
            Grade::NoData => measure.no_data += 1,
        }
        if sample.rank() > measure.worst.rank() {
            (measure.worst_node, measure.worst) = (node.to_owned(), sample.clone());
        }
    }
}
