//! Real traffic has the last word: rules can be right, and a firewall still be in their way.

use proxyshift_model::{ProbeResult, ProbeStatus};

use super::Run;
use crate::{Error, Event};

impl Run<'_, '_> {
    /// Runs the probes, on the way there only. One that passed before fails the step by failing twice.
    pub(super) fn probe(&self, situation: &str) -> (Vec<ProbeResult>, Result<(), Error>) {
        let before = &self.journal.probes;
        if before.is_empty() || self.journal.failure.is_some() {
            return (Vec::new(), Ok(()));
        }
        let mut results = (self.node.probe)();
        if !ProbeResult::regressions(before, &results).is_empty() {
            results = (self.node.probe)();
        }
        let is_skipped = |then: &&ProbeResult| {
            !results.iter().any(|now| now.name() == then.name() && now.status != ProbeStatus::Skipped)
        };
        if let Some(probe) = before.iter().find(is_skipped) {
            let caution = format!("Caution: {} passed before, and cannot be run {situation}.", probe.name());
            (self.node.on_event)(Event::Notice(&caution));
        }
        let verdict = match ProbeResult::regressions(before, &results)[..] {
            [] => Ok(()),
            [first, ref others @ ..] => {
                let others: String =
                    others.iter().take(5).map(|probe| format!(", {}", probe.name())).collect();
                Err(Error::Failed(format!(
                    "probes that passed before fail {situation}: {} ({}){others}",
                    first.name(),
                    first.detail
                )))
            }
        };
        (results, verdict)
    }

    /// Whether probes of kube-proxy's own Services can still be run, and so stand in for parity.
    pub(super) fn can_probe(&self) -> bool {
        let (results, _) = self.probe("now");
        results.iter().any(|probe| probe.family.is_some() && probe.status == ProbeStatus::Pass)
    }
}

pub(super) fn tallied(results: &[ProbeResult]) -> String {
    if results.is_empty() { String::new() } else { format!("; probes: {}", ProbeResult::tally(results)) }
}
