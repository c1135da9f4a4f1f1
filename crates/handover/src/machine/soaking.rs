//! Compares the node with its baseline once the standby has gone, and acts on a lasting breach.

use std::{collections::BTreeMap, time::Duration};

use humantime::format_duration;
use jiff::Timestamp;
use proxyshift_model::{KubeProxy, Phase, ProbeStatus, Reading, Signal, SignalVerdict, Step};

use super::context::{Context, Transition};
use crate::{Attempt, Direction, Effect, Event, Failure, Input, Journal, Look, Soak, Span};

/// Its rules outlive it, so no signal would show that it has gone.
const KUBE_PROXY: &str = "kube-proxy";

pub(super) struct Soaking {
    soak: Soak,
    before: Reading,
    /// What to say of the move itself.
    message: String,
    began: Duration,
    breaches: Breaches,
    /// Set once the node must go back.
    breach: Option<Failure>,
    proxy: Option<KubeProxy>,
    journal: Option<Journal>,
}

/// The signals that are regressed now, and since when.
#[derive(Default)]
struct Breaches(BTreeMap<&'static str, Duration>);

#[derive(Debug, PartialEq)]
enum Judgement {
    Open,
    Passed,
    Breached(&'static str),
}

impl Breaches {
    /// A breach that is open at the period's end is seen out.
    fn judge(&mut self, soak: &Soak, at: Duration, regressed: &[&'static str]) -> Judgement {
        self.0.retain(|name, _| regressed.contains(name));
        if at < soak.period + soak.breach_for {
            regressed.iter().for_each(|name| _ = self.0.entry(name).or_insert(at));
        }
        match self.0.iter().find(|(_, since)| at - **since >= soak.breach_for) {
            Some((name, _)) => Judgement::Breached(name),
            None if at >= soak.period && self.0.is_empty() => Judgement::Passed,
            None => Judgement::Open,
        }
    }
}

impl Soaking {
    /// For a move that has arrived. `None` if there is nothing to measure, and the run has ended.
    pub fn begin(message: String, cx: &mut Context) -> Option<Box<Soaking>> {
        let (from, to) = (cx.report.from, cx.report.to);
        let baseline = cx.baseline.clone().filter(|baseline| (baseline.from, baseline.to) == (from, to));
        let (soak, before) = match (cx.options.soak, baseline) {
            (Some(soak), Some(baseline)) => (soak, baseline.reading),
            (Some(soak), None) if !soak.period.is_zero() => {
                let message =
                    format!("{message} It cannot be soaked, as its baseline is missing or damaged.");
                cx.finish_with_report(Phase::Failed, message);
                return None;
            }
            _ => {
                cx.finish_with_report(Phase::Succeeded, message);
                return None;
            }
        };
        let (began, breaches) = (cx.now.clock, Breaches::default());
        let soaking =
            Soaking { soak, before, message, began, breaches, breach: None, proxy: None, journal: None };
        cx.perform([Effect::ReleaseSlot]);
        if soak.period.is_zero() {
            cx.perform_and_go_on([Effect::Measure(Span::Instant)]);
        } else {
            let attempt = Some(Attempt { to, standby_since: Timestamp::UNIX_EPOCH });
            cx.announce(Event::Began { step: Step::Soak, attempt, is_turning_back: false });
            cx.perform([Effect::Measure(Span::Soak(to))]);
            cx.notice(format!("Soaking {to} mode for {}.", format_duration(soak.period)));
            soaking.pause(cx);
        }
        Some(Box::new(soaking))
    }

    pub fn on(&mut self, input: Input, cx: &mut Context) -> Option<Transition> {
        if let Some(breach) = self.breach.clone() {
            let breach = breach.explained_by(cx.postmortem.clone());
            return self.turn_back(&breach, input, cx).unwrap_or_else(|why| {
                cx.close_soak();
                let message = format!(
                    "The soak failed: {breach}. The node was not rolled back ({why}). \
                     To undo the move, run `proxyshift rollback` and have kube-proxy restarted in {} mode.",
                    cx.report.from
                );
                Some(cx.finish_with_report(Phase::Failed, message))
            });
        }
        match input {
            Input::Observed(look) => return self.judge(&look, cx),
            _ if self.soak.period.is_zero() => {
                self.compare(cx);
                cx.close_soak();
                return Some(cx.finish_with_report(Phase::Succeeded, self.message.clone()));
            }
            _ if cx.is_abort_asked => {
                cx.end_step(Step::Soak, self.began, false, Failure::Aborted.to_string());
                let message = format!(
                    "The soak was stopped with no verdict, and kube-proxy stays in {} mode. Migrate again to soak it, or use rollback.",
                    cx.report.to
                );
                return Some(cx.finish_with_report(Phase::Failed, message));
            }
            Input::Elapsed if self.before.probes.iter().any(|probe| probe.status == ProbeStatus::Pass) => {
                cx.perform([Effect::Probe]);
                return None;
            }
            Input::Probed(results) => cx.report.probes_after = results,
            _ => {}
        }
        cx.perform([Effect::Measure(Span::Soak(cx.report.to))]);
        cx.judge_traffic(true);
        cx.observe(false);
        None
    }

    fn pause(&self, cx: &mut Context) {
        let Soak { period, breach_for, .. } = self.soak;
        let pause = (period.min(breach_for) / 6).clamp(Duration::from_secs(1), Duration::from_secs(10));
        cx.perform([Effect::Wait(pause.min(period))]);
    }

    fn compare(&self, cx: &mut Context) {
        cx.reading.probes.clone_from(&cx.report.probes_after);
        cx.report.signals = self.soak.criteria.compare(&self.before, &cx.reading);
        cx.report.signals.push(cx.report.traffic.clone().unwrap_or_default().signal());
    }

    fn judge(&mut self, look: &Look, cx: &mut Context) -> Option<Transition> {
        self.compare(cx);
        let (to, signals) = (cx.report.to, cx.report.signals.clone());
        let mut regressed = signals.iter().filter(|signal| signal.verdict == SignalVerdict::Regressed);
        let names = regressed
            .clone()
            .map(|signal| signal.name)
            .chain((look.mode() != Some(to)).then_some(KUBE_PROXY));
        let judgement = self.breaches.judge(&self.soak, cx.since(self.began), &Vec::from_iter(names));
        // The witness has waited for itself.
        let breach = match (cx.check_traffic(), judgement) {
            (Err(unanswered), _) => unanswered,
            (_, Judgement::Breached(name)) => regressed
                .find(|signal| signal.name == name)
                .cloned()
                .map_or(Failure::LeftMode(to), Failure::Regressed),
            (_, Judgement::Open) => {
                self.pause(cx);
                return None;
            }
            (_, Judgement::Passed) => {
                let (period, tally) = (format_duration(self.soak.period), Signal::tally(&signals));
                let message = format!("{} Signals after a soak of {period}: {tally}.", self.message);
                cx.end_step(Step::Soak, self.began, true, tally);
                cx.close_soak();
                return Some(cx.finish_with_report(Phase::Succeeded, message));
            }
        };
        cx.end_step(Step::Soak, self.began, false, self.breach.insert(breach).to_string());
        cx.perform([Effect::Diagnose, Effect::FindSwitch { is_restart: cx.report.from == to }]);
        cx.observe(false);
        None
    }

    /// Behind a new standby. No finding or probe stops that.
    fn turn_back(
        &mut self,
        breach: &Failure,
        input: Input,
        cx: &mut Context,
    ) -> Result<Option<Transition>, Failure> {
        let to = cx.report.to;
        match (input, &self.proxy) {
            (Input::Failed(fault), _) => return Err(fault.into()),
            (Input::Observed(_), _) if !cx.can_restart => return Err(Failure::CannotRestart),
            (Input::Observed(look), _) => {
                let proxy = look.observation.proxy().filter(|proxy| proxy.mode == to);
                self.proxy = Some(proxy.ok_or(Failure::LeftMode(to))?.clone());
                cx.followed = (None, None);
                cx.copy_rules(cx.report.from);
            }
            (Input::Copied(copied), Some(proxy)) => {
                let direction = Direction::Back(breach.clone());
                let rejected_process = proxy.process_id().filter(|_| cx.report.from == to);
                let journal = Journal {
                    direction,
                    switched: true,
                    rejected_process,
                    ..cx.new_journal(proxy, copied.foreign_servers)
                };
                cx.announce(Event::TurnedBack(breach.clone()));
                copied.cautions.into_iter().for_each(|caution| cx.caution(caution));
                let save = Effect::SaveJournal(Box::new(self.journal.insert(journal).clone()));
                cx.perform_and_go_on([Effect::SaveRoutes, save]);
            }
            _ => {
                cx.close_soak();
                return Ok(self.journal.take().map(Box::new).map(Transition::Move));
            }
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_breach_that_lasts_counts() {
        let soak =
            Soak { period: Duration::from_secs(5), breach_for: Duration::from_secs(2), ..Soak::default() };
        // One check a second, and the signal that it finds regressed.
        for (checks, expected) in [
            ("..........", (5, Judgement::Passed)),
            (".aaa......", (3, Judgement::Breached("a"))),
            ("aa.aa.....", (5, Judgement::Passed)),
            (".....aaa..", (7, Judgement::Breached("a"))),
            (".....aa...", (7, Judgement::Passed)),
            ("ababababab", (7, Judgement::Passed)),
        ] {
            let mut breaches = Breaches::default();
            let outcome = (0..checks.len()).find_map(|at| {
                let regressed = Vec::from_iter(Some(&checks[at..=at]).filter(|name| *name != "."));
                Some((at, breaches.judge(&soak, Duration::from_secs(at as u64), &regressed)))
                    .filter(|(_, so)| *so != Judgement::Open)
            });
            assert_eq!(outcome, Some(expected), "{checks}");
        }
    }
}
