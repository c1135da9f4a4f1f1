//! `migrate`, `restart`, `rollback` and `abort` as requests.

use proxyshift_handover::{Failure, Report};
use proxyshift_model::{Phase, ProbeTally, clipped};
use serde_json::{Value, json};

use super::{Conclusion, KEPT_SHOWN, check, ended};

pub struct Ending {
    pub outcome: Conclusion,
    /// Only if a handover ran.
    pub report: Option<Report>,
}

impl From<Conclusion> for Ending {
    fn from(outcome: Conclusion) -> Ending {
        Ending { outcome, report: None }
    }
}

impl Ending {
    pub fn of(result: Result<proxyshift_handover::Outcome, Failure>, room: usize) -> Ending {
        let proxyshift_handover::Outcome { phase, message, report } = match result {
            Ok(outcome) => outcome,
            Err(failure) => return ended(failure.phase(), failure.to_string()).into(),
        };
        let outcome = match (phase, &report) {
            (Phase::Blocked, Some(Report { preflight: Some(preflight), .. })) => {
                Conclusion { phase, ..check::outcome(preflight, room) }
            }
            (_, report) => Conclusion { phase, message, summary: report.as_ref().map_or(json!({}), summary) },
        };
        Ending {
            outcome,
            report: report.filter(|report| report.from != report.to || !report.steps.is_empty()),
        }
    }
}

fn summary(report: &Report) -> Value {
    fn first<'a>(lines: impl IntoIterator<Item = &'a String>) -> Value {
        lines.into_iter().take(KEPT_SHOWN).map(|line| clipped(line, 300)).collect()
    }
    let mut summary = json!(report);
    summary["preflight"] = json!(report.preflight.as_ref().map(|preflight| preflight.headline()));
    summary["parity"] = json!(report.parity.as_ref().map(ToString::to_string));
    summary["differences"] =
        first(report.parity.iter().flat_map(|parity| parity.failures.iter().chain(&parity.warnings)));
    for (name, probes) in [("probes_before", &report.probes_before), ("probes_after", &report.probes_after)] {
        summary[name] = json!((!probes.is_empty()).then(|| ProbeTally::of(probes).to_string()));
    }
    summary["kept"] = first(&report.kept);
    if let Some(fields) = summary.as_object_mut() {
        fields.retain(|name, value| !value.is_null() && name != "phase" && name != "message");
    }
    summary
}
