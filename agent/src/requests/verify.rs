//! `verify` as a request. The summary is short, so that it fits the status annotation.

use proxyshift_driver::{Host, Probes, signals_so_far, verification::Verdict};
use proxyshift_model::{Phase, ProbeResult, ProbeStatus, ProbeTally, clipped};
use serde_json::json;

use super::Conclusion;

const FAILURES_SHOWN: usize = 8;

pub fn outcome(host: &Host) -> Conclusion {
    let probes = Probes::find(host);
    probes.await_rules(host);
    let found = probes.verify(host, &host.targets, false);
    let reading = signals_so_far(host.finder.observe_with_latency().1);
    let passed = found.probes.iter().filter(|probe| probe.status == ProbeStatus::Pass).map(ProbeResult::name);
    let phase = match found.verdict {
        Verdict::Fine => Phase::Succeeded,
        Verdict::Wrong => Phase::Failed,
        Verdict::Unknown => Phase::Blocked,
    };
    let failed = found
        .probes
        .iter()
        .filter(|probe| probe.status == ProbeStatus::Fail)
        .take(FAILURES_SHOWN)
        .map(|probe| clipped(&format!("{}: {}", probe.name(), probe.detail), 300));
    let summary = json!({
        "verdict": found.verdict,
        "frontends": found.frontends,
        "parity": found.parity.as_ref().map(ToString::to_string),
        "api_differences": found.api.as_ref().map(|api| api.wrong),
        "probes": ProbeTally::of(&found.probes).to_string(),
        "failed_probes": failed.collect::<Vec<_>>(),
        "passed_probes": passed.collect::<Vec<_>>(),
        "sync": reading.sync,
        "programming": reading.programming,
        "conntrack": reading.conntrack,
    });
    Conclusion { phase, message: clipped(&found.message, 1024), summary }
}
