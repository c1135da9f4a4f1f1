//! Whether a node is as good after a move as it was before.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{ProbeResult, ProbeStatus, counted};

/// Over less, one burst would pass for a rate.
pub const SHORTEST_RATE: Duration = Duration::from_secs(10);
const OWN_ROW: [&str; 3] = ["affinity", "hairpin", "masquerade"];

/// A figure regresses by passing both its ratio and its slack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Criteria {
    pub min_samples: u64,
    pub latency_ratio: f64,
    pub latency_slack: Duration,
    pub conntrack_ratio: f64,
    pub entries_slack: u64,
    /// Per second.
    pub rate_slack: f64,
}

impl Default for Criteria {
    fn default() -> Criteria {
        Criteria {
            min_samples: 100,
            latency_ratio: 2.0,
            latency_slack: Duration::from_millis(500),
            conntrack_ratio: 2.0,
            entries_slack: 10_000,
            rate_slack: 1.0,
        }
    }
}

/// The histogram bucket that holds the 99th percentile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct P99 {
    pub samples: u64,
    /// The bucket's upper bound, unless it has none.
    pub seconds: f64,
    pub is_lower_bound: bool,
}

impl P99 {
    /// `buckets` are rising upper bounds with cumulative counts.
    pub fn of(buckets: &[(f64, u64)]) -> P99 {
        let samples = buckets.last().map_or(0, |(_, count)| *count);
        let mut finite = buckets.iter().filter(|(bound, _)| bound.is_finite());
        match finite.clone().find(|(_, count)| *count >= samples - samples / 100) {
            Some(&(seconds, _)) => P99 { samples, seconds, is_lower_bound: false },
            None => {
                P99 { samples, seconds: finite.next_back().map_or(0.0, |top| top.0), is_lower_bound: true }
            }
        }
    }
}

impl fmt::Display for P99 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = if self.is_lower_bound { "more than" } else { "at most" };
        match self.samples {
            0 => f.write_str("no samples"),
            samples => write!(f, "{bound} {} s ({})", self.seconds, counted(samples as usize, "sample")),
        }
    }
}

/// The table's size at one moment, and what it lost in the `period` up to then.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConntrackUse {
    pub entries: u64,
    pub drops: u64,
    pub failed_inserts: u64,
    pub period: Duration,
}

/// One side of the comparison.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub sync: P99,
    pub programming: P99,
    pub conntrack: Option<ConntrackUse>,
    pub probes: Vec<ProbeResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SignalVerdict {
    Pass,
    Regressed,
    #[serde(rename = "not enough data")]
    NotEnoughData,
}

impl fmt::Display for SignalVerdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            SignalVerdict::Pass => "pass",
            SignalVerdict::Regressed => "regressed",
            SignalVerdict::NotEnoughData => "not enough data",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Signal {
    pub name: &'static str,
    pub before: String,
    pub after: String,
    pub verdict: SignalVerdict,
}

impl Signal {
    /// `6 passed, 0 regressed, 3 without enough data`
    pub fn tally(signals: &[Signal]) -> String {
        let [passed, regressed, unknown] =
            [SignalVerdict::Pass, SignalVerdict::Regressed, SignalVerdict::NotEnoughData]
                .map(|verdict| signals.iter().filter(|signal| signal.verdict == verdict).count());
        format!("{passed} passed, {regressed} regressed, {unknown} without enough data")
    }
}

impl Criteria {
    pub fn compare(&self, before: &Reading, after: &Reading) -> Vec<Signal> {
        let tables = [before.conntrack, after.conntrack];
        let rate = |name, count: fn(ConntrackUse) -> u64| {
            let rates = tables.map(|table| {
                let table = table.filter(|table| table.period >= SHORTEST_RATE)?;
                Some(count(table) as f64 / table.period.as_secs_f64())
            });
            self.conntrack(name, rates, self.rate_slack, |rate| format!("{rate:.2}/s"))
        };
        let entries = tables.map(|table| Some(table?.entries as f64));
        let mut signals = vec![
            self.latency("sync-p99", before.sync, after.sync),
            self.latency("programming-p99", before.programming, after.programming),
            self.conntrack("conntrack-entries", entries, self.entries_slack as f64, |n| n.to_string()),
            rate("conntrack-drops", |table| table.drops),
            rate("conntrack-failed-inserts", |table| table.failed_inserts),
        ];
        signals.extend(OWN_ROW.map(|name| probes(name, [before, after], |id| id == name)));
        signals.push(probes("other-probes", [before, after], |id| !OWN_ROW.contains(&id)));
        signals
    }

    fn latency(&self, name: &'static str, before: P99, after: P99) -> Signal {
        let slack = self.latency_slack.as_secs_f64();
        let verdict = match judge(before.seconds, after.seconds, self.latency_ratio, slack) {
            _ if before.samples.min(after.samples) < self.min_samples.max(1) => SignalVerdict::NotEnoughData,
            // The true figure may lie anywhere above a lower bound.
            SignalVerdict::Pass if after.is_lower_bound => SignalVerdict::NotEnoughData,
            SignalVerdict::Regressed if before.is_lower_bound => SignalVerdict::NotEnoughData,
            verdict => verdict,
        };
        Signal { name, before: before.to_string(), after: after.to_string(), verdict }
    }

    fn conntrack(
        &self,
        name: &'static str,
        figures: [Option<f64>; 2],
        slack: f64,
        show: fn(f64) -> String,
    ) -> Signal {
        let verdict = match figures {
            [Some(before), Some(after)] => judge(before, after, self.conntrack_ratio, slack),
            _ => SignalVerdict::NotEnoughData,
        };
        let [before, after] = figures.map(|figure| figure.map_or("not measured".to_owned(), show));
        Signal { name, before, after, verdict }
    }
}

fn judge(before: f64, after: f64, ratio: f64, slack: f64) -> SignalVerdict {
    if after > before * ratio && after > before + slack {
        SignalVerdict::Regressed
    } else {
        SignalVerdict::Pass
    }
}

fn probes(name: &'static str, readings: [&Reading; 2], belongs: impl Fn(&str) -> bool) -> Signal {
    let [before, after] = readings
        .map(|reading| Vec::from_iter(reading.probes.iter().filter(|probe| belongs(&probe.id)).cloned()));
    let passed = |results: &[ProbeResult]| {
        Vec::from_iter(
            results.iter().filter(|probe| probe.status == ProbeStatus::Pass).map(ProbeResult::name),
        )
    };
    let (then, now) = (passed(&before), passed(&after));
    let verdict = if !ProbeResult::regressions(&before, &after).is_empty() {
        SignalVerdict::Regressed
    } else if !then.is_empty() && then.iter().all(|name| now.contains(name)) {
        SignalVerdict::Pass
    } else {
        SignalVerdict::NotEnoughData
    };
    let show = |results: &[ProbeResult], passed: usize| match results
        .iter()
        .filter(|probe| probe.status != ProbeStatus::Skipped)
        .count()
    {
        0 => "not run".to_owned(),
        ran => format!("{passed} of {ran} passed"),
    };
    Signal { name, before: show(&before, then.len()), after: show(&after, now.len()), verdict }
}

#[cfg(test)]
mod tests {
    use super::{SignalVerdict::*, *};
    use crate::Family;

    const CRITERIA: Criteria = Criteria {
        min_samples: 100,
        latency_ratio: 2.0,
        latency_slack: Duration::from_millis(500),
        conntrack_ratio: 2.0,
        entries_slack: 10_000,
        rate_slack: 1.0,
    };

    fn verdict(name: &str, [before, after]: [Reading; 2]) -> SignalVerdict {
        CRITERIA.compare(&before, &after).iter().find(|signal| signal.name == name).unwrap().verdict
    }

    #[test]
    fn the_p99_is_a_buckets_bound() {
        for ([low, high, all], expected) in [
            ([0, 0, 0], "no samples"),
            ([99, 99, 100], "at most 0.5 s (100 samples)"),
            ([98, 99, 100], "at most 1 s (100 samples)"),
            ([98, 98, 100], "more than 1 s (100 samples)"),
            ([9, 10, 10], "at most 1 s (10 samples)"),
        ] {
            assert_eq!(P99::of(&[(0.5, low), (1.0, high), (f64::INFINITY, all)]).to_string(), expected);
        }
        assert_eq!(P99::of(&[]).samples, 0);
    }

    #[test]
    fn latency_needs_samples_a_ratio_and_a_real_difference() {
        for (before, after, expected) in [
            ((100, 1.024, false), (100, 2.048, false), Pass),
            ((100, 1.024, false), (100, 4.096, false), Regressed),
            ((100, 0.004, false), (100, 0.256, false), Pass),
            ((99, 1.024, false), (100, 4.096, false), NotEnoughData),
            ((100, 1.024, false), (99, 4.096, false), NotEnoughData),
            ((100, 1.024, false), (99, 0.001, false), NotEnoughData),
            ((100, 1.024, false), (100, 16.384, true), Regressed),
            ((100, 8.192, false), (100, 16.384, true), NotEnoughData),
            ((100, 16.384, true), (100, 16.384, true), NotEnoughData),
            ((100, 16.384, true), (100, 60.0, false), NotEnoughData),
            ((100, 16.384, true), (100, 1.024, false), Pass),
        ] {
            let readings = [before, after].map(|(samples, seconds, is_lower_bound)| Reading {
                sync: P99 { samples, seconds, is_lower_bound },
                ..Reading::default()
            });
            assert_eq!(verdict("sync-p99", readings), expected, "{before:?} to {after:?}");
        }
    }

    #[test]
    fn conntrack_is_judged_by_size_and_by_rates() {
        for (name, before, after, expected) in [
            ("entries", (10, 0, 0, 99), (9_000, 0, 0, 0), Pass),
            ("entries", (50_000, 0, 0, 99), (90_000, 0, 0, 0), Pass),
            ("entries", (50_000, 0, 0, 99), (110_000, 0, 0, 0), Regressed),
            ("drops", (0, 0, 0, 99), (0, 10, 99, 10), Pass),
            ("drops", (0, 0, 0, 99), (0, 11, 0, 10), Regressed),
            ("drops", (0, 0, 0, 99), (0, 999, 0, 9), NotEnoughData),
            ("failed-inserts", (0, 0, 1_000, 100), (0, 0, 150, 10), Pass),
            ("failed-inserts", (0, 0, 1_000, 100), (0, 0, 250, 10), Regressed),
        ] {
            let readings = [before, after].map(|(entries, drops, failed_inserts, seconds)| {
                let table =
                    ConntrackUse { entries, drops, failed_inserts, period: Duration::from_secs(seconds) };
                Reading { conntrack: Some(table), ..Reading::default() }
            });
            assert_eq!(verdict(&format!("conntrack-{name}"), readings), expected, "{before:?} to {after:?}");
        }
    }

    #[test]
    fn a_probe_counts_only_if_it_passed_before_and_ran_after() {
        use ProbeStatus::{Fail, Pass as Passed, Skipped};
        for (before, after, expected) in [
            (Passed, Passed, Pass),
            (Passed, Fail, Regressed),
            (Passed, Skipped, NotEnoughData),
            (Fail, Fail, NotEnoughData),
            (Skipped, Passed, NotEnoughData),
        ] {
            let readings = [before, after].map(|status| {
                let (id, family) = ("hairpin".to_owned(), Some(Family::V4));
                let probe = ProbeResult { id, family, status, detail: String::new(), seconds: 0.0 };
                Reading { probes: vec![probe], ..Reading::default() }
            });
            assert_eq!(verdict("hairpin", readings.clone()), expected);
            assert_eq!(verdict("other-probes", readings), NotEnoughData);
        }
    }

    #[test]
    fn nothing_measured_is_no_pass() {
        let signals = CRITERIA.compare(&Reading::default(), &Reading::default());
        assert_eq!(Signal::tally(&signals), "0 passed, 0 regressed, 9 without enough data");
    }
}
