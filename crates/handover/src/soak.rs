//! Compares the node with its baseline once the standby has gone, and acts on a lasting breach.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use proxyshift_model::{Criteria, Phase, ProbeStatus, Signal, SignalVerdict};
use proxyshift_state::Lock;

use crate::{Error, Event, Handover, Report, Step, Timing, abort, baseline::Baseline, measure::Window};

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Soak {
    /// With zero the signals are compared once, and only reported.
    pub period: Duration,
    /// How long a signal must stay regressed to count.
    pub breach_for: Duration,
    pub criteria: Criteria,
}

/// The signals that are regressed now, and since when.
#[derive(Default)]
struct Breaches(BTreeMap<&'static str, Duration>);

impl Breaches {
    /// The outcome, once there is one. A breach that is open at the period's end is seen out.
    fn judge(
        &mut self,
        soak: &Soak,
        at: Duration,
        regressed: &[&'static str],
    ) -> Option<Result<(), &'static str>> {
        self.0.retain(|name, _| regressed.contains(name));
        if at < soak.period + soak.breach_for {
            regressed.iter().for_each(|name| _ = self.0.entry(name).or_insert(at));
        }
        match self.0.iter().find(|(_, since)| at - **since >= soak.breach_for) {
            Some((name, _)) => Some(Err(name)),
            None => (at >= soak.period && self.0.is_empty()).then_some(Ok(())),
        }
    }
}

impl Handover<'_> {
    /// Adds the signals to the report of a move that has arrived.
    pub(crate) fn judge(self, lock: &Lock, mut report: Report) -> Report {
        let (state, from, to) = (self.state, report.from, report.to);
        let (Some(soak), Phase::Succeeded) = (self.soak, report.phase) else { return report };
        let baseline = match Baseline::read(state) {
            Ok(Some(baseline)) if (baseline.from, baseline.to) == (from, to) => baseline,
            _ if soak.period.is_zero() => return report,
            _ => {
                let message =
                    format!("{} It cannot be soaked, as its baseline is missing or damaged.", report.message);
                return report.ended(Phase::Failed, message);
            }
        };
        let result = if soak.period.is_zero() {
            let now = Window::open().read(None, report.probes_after.clone());
            report.signals = soak.criteria.compare(&baseline.reading, &now);
            Ok(())
        } else {
            self.take_soak(&soak, &baseline, &mut report)
        };

        let report = match result {
            Ok(()) => report,
            Err(Error::Aborted) => {
                let message = format!(
                    "The soak was stopped with no verdict, and kube-proxy stays in {to} mode. Migrate again to soak it, or use rollback."
                );
                return report.ended(Phase::Failed, message);
            }
            Err(breach) => {
                let back = match self.switch.acts() {
                    true => self.turn_back(lock, report.clone(), breach.to_string()),
                    false => Err(Error::Failed("nothing here can restart kube-proxy".into())),
                };
                back.unwrap_or_else(|why| {
                    let message = format!(
                        "The soak failed: {breach}. The node was not rolled back ({why}). \
                         To undo the move, run `proxyshift rollback` and have kube-proxy restarted in {from} mode."
                    );
                    report.ended(Phase::Failed, message)
                })
            }
        };
        if baseline.soak_due {
            // At worst the node is soaked once more.
            let _ = baseline.close(state);
        }
        report
    }

    fn take_soak(&self, soak: &Soak, baseline: &Baseline, report: &mut Report) -> Result<(), Error> {
        let period = humantime::format_duration(soak.period);
        (self.on_event)(Event::Began(Step::Soak));
        let mut window = Window::open();
        window.read((self.latency)(), Vec::new());
        (self.on_event)(Event::Notice(&format!("Soaking {} mode for {period}.", baseline.to)));
        let result = self.watch(soak, baseline, &mut window, report);
        let detail = result.as_ref().map_or_else(Error::to_string, |()| Signal::tally(&report.signals));
        if result.is_ok() {
            report.message += &format!(" Signals after a soak of {period}: {detail}.");
        }
        let timing = Timing { step: Step::Soak, took: window.opened.elapsed(), ok: result.is_ok(), detail };
        (self.on_event)(Event::Ended(&timing));
        report.steps.push(timing);
        let _ = abort::clear(self.state);
        result
    }

    fn watch(
        &self,
        soak: &Soak,
        baseline: &Baseline,
        window: &mut Window,
        report: &mut Report,
    ) -> Result<(), Error> {
        let pause =
            (soak.period.min(soak.breach_for) / 6).clamp(Duration::from_secs(1), Duration::from_secs(10));
        let has_probes = baseline.reading.probes.iter().any(|probe| probe.status == ProbeStatus::Pass);
        let mut breaches = Breaches::default();
        loop {
            let next = Instant::now() + pause.min(soak.period);
            while Instant::now() < next {
                if self.is_abort_asked() {
                    return Err(Error::Aborted);
                }
                thread::sleep(POLL);
            }
            if has_probes {
                report.probes_after = (self.probe)();
            }
            let latency = (self.latency)().filter(|latency| latency.mode == baseline.to);
            let now = window.read(latency, report.probes_after.clone());
            report.signals = soak.criteria.compare(&baseline.reading, &now);
            let regressed = report.signals.iter().filter(|signal| signal.verdict == SignalVerdict::Regressed);
            let mut names: Vec<_> = regressed.clone().map(|signal| signal.name).collect();
            // Its rules outlive it, so no signal would show that it has gone.
            names.extend(((self.observe)().running_mode() != Some(baseline.to)).then_some("kube-proxy"));
            let Some(outcome) = breaches.judge(soak, window.opened.elapsed(), &names) else { continue };
            return outcome.map_err(|name| {
                Error::Failed(match regressed.clone().find(|signal| signal.name == name) {
                    Some(Signal { before, after, .. }) => {
                        format!("{name} regressed from {before} to {after}")
                    }
                    None => format!("kube-proxy no longer runs in {} mode", baseline.to),
                })
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_breach_that_lasts_counts() {
        let criteria = Criteria {
            min_samples: 1,
            latency_ratio: 1.0,
            latency_slack: Duration::ZERO,
            conntrack_ratio: 1.0,
            entries_slack: 0,
            rate_slack: 0.0,
        };
        let soak = Soak { period: Duration::from_secs(5), breach_for: Duration::from_secs(2), criteria };
        // One check a second, and the signal that it finds regressed.
        for (checks, expected) in [
            ("..........", (5, Ok(()))),
            (".aaa......", (3, Err("a"))),
            ("aa.aa.....", (5, Ok(()))),
            (".....aaa..", (7, Err("a"))),
            (".....aa...", (7, Ok(()))),
            ("ababababab", (7, Ok(()))),
        ] {
            let mut breaches = Breaches::default();
            let outcome = (0..checks.len()).find_map(|at| {
                let regressed = Vec::from_iter(Some(&checks[at..=at]).filter(|name| *name != "."));
                Some((at, breaches.judge(&soak, Duration::from_secs(at as u64), &regressed)?))
            });
            assert_eq!(outcome, Some(expected), "{checks}");
        }
    }
}
