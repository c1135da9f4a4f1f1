//! A preflight as a request's outcome.

use std::cmp::Reverse;

use proxyshift_model::{Finding, Phase, Preflight, Severity, Verdict, clipped, printable};
use serde_json::{Value, json};

use super::Conclusion;

const LONGEST_SUMMARY: usize = 600;

/// The message and the summary together take at most `room` bytes of JSON.
pub fn outcome(report: &Preflight, room: usize) -> Conclusion {
    let phase = match report.verdict {
        Verdict::Ready | Verdict::NotApplicable => Phase::Succeeded,
        Verdict::Blocked | Verdict::Unknown => Phase::Blocked,
    };
    let message = report.headline();
    Conclusion { phase, summary: summary(report, room.saturating_sub(message.len())), message }
}

/// Every raised finding is named. Their texts follow by worth, each whole or not at all: half a fix is
/// not safe to paste.
fn summary(report: &Preflight, room: usize) -> Value {
    let mut raised: Vec<_> =
        report.findings.iter().filter(|finding| finding.status != Severity::Pass).collect();
    raised.sort_by_key(|finding| Reverse(finding.status));
    let named: Value =
        raised.iter().map(|finding| json!({"id": finding.id, "status": finding.status})).collect();
    let mut summary =
        json!({"target": report.target, "verdict": report.verdict, "findings": named, "truncated": false});
    let mut room = room.saturating_sub(summary.to_string().len());

    let numbered = || raised.iter().enumerate();
    let essentials = numbered().flat_map(|(n, finding)| {
        let text = json!(clipped(&printable(&finding.summary), LONGEST_SUMMARY));
        [(n, "summary", text), (n, "fix", fix(finding))]
    });
    let evidence = numbered().map(|(n, finding)| {
        (n, "evidence", finding.evidence.iter().map(|line| printable(line)).collect::<Value>())
    });
    for (n, field, value) in essentials.chain(evidence) {
        match room.checked_sub(json!([field, value]).to_string().len()) {
            Some(left) => (room, summary["findings"][n][field]) = (left, value),
            None => summary["truncated"] = json!(true),
        }
    }
    summary
}

fn fix(finding: &Finding) -> Value {
    json!(finding.fix.as_ref().map(|fix| fix.lines().map(printable).collect::<Vec<_>>().join("\n")))
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Mode;

    use super::*;

    #[test]
    fn what_fits_is_the_gravest_and_whole() {
        let fix = "echo \"x\"\n".repeat(100) + "true";
        let findings = Severity::ALL.map(|status| Finding {
            id: status.to_string(),
            ..Finding::new(status, "why").fix(&fix).evidence(["e".repeat(500)])
        });
        let report = Preflight::new(Mode::Nftables, findings.into(), Default::default(), true);
        for room in (400..9000).step_by(37) {
            let Conclusion { message, summary, .. } = outcome(&report, room);
            assert!(message.len() + summary.to_string().len() <= room, "{room}");
            let shown = summary["findings"].as_array().unwrap();
            assert!(shown.iter().map(|finding| &finding["id"]).eq(["block", "unknown", "warn", "waived"]));
            let whole = shown.iter().take_while(|finding| finding["fix"] == fix).count();
            assert!(shown[whole..].iter().all(|finding| finding["fix"].is_null()), "{room}");
            assert!(whole > 0 || room < 1800, "{room}");
            let complete = whole == 4 && shown.iter().all(|finding| finding["evidence"].is_array());
            assert!(summary["truncated"] != complete && (complete || room < 8000), "{room}");
        }
    }
}
