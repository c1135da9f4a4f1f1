//! From a request to a handover: the one place that decides whether to begin, go on, or lead back.

use std::{net::IpAddr, time::Duration};

use proxyshift_model::{
    KubeProxy, Mode, Observation, Phase, ProbeResult, ProbeStatus, ProbeTally, Step, Verdict, counted,
};

use super::context::{Context, Transition};
use crate::{
    Attempt, Baseline, Copied, Direction, Effect, Event, Failure, Fault, Input, Journal, LastMove, Look,
    Records, Request, Span,
};

/// A kube-proxy in a long sync may miss a question.
const LOOKS: u8 = 4;
/// After a reboot the agent may be up before kube-proxy is.
const PROXY_START: Duration = Duration::from_secs(60);
/// Should kube-proxy be replaced while a handover is settled, nobody has asked for the node to stay armed.
const UNASKED_TIMEOUT: Duration = Duration::from_secs(5);
const SLOT_POLL: Duration = Duration::from_millis(100);

/// What it goes on to. `None` while it is still starting.
type Next = Result<Option<Transition>, Failure>;

#[derive(Default)]
pub(super) struct Start {
    task: Task,
    /// Of this boot.
    journal: Option<Journal>,
    /// Of an earlier boot. The kernel has forgotten all that it is about.
    cut_short: Option<Journal>,
    damage: Option<Fault>,
    history: Option<Result<LastMove, Fault>>,
    frontends: usize,

    began: Duration,
    looks: u8,
    /// An earlier run began this very request.
    is_repeated: bool,
    has_seen_goal: bool,
    is_rollback: bool,
    proxy: Option<KubeProxy>,
    node_port_addresses: Vec<IpAddr>,
    /// What this move cannot keep, to be said once the step has ended.
    foreseen: Vec<String>,
    /// What it has last said that it waits for.
    obstacle: Option<String>,
}

#[derive(Clone, Copy, Default)]
enum Task {
    #[default]
    Decide,
    DiscardDamaged,
    /// The handover that an earlier run of this request began has ended, one way or another.
    LearnOutcome(Mode),
    Begin(Mode),
    AwaitSlot,
    Copy,
    Measure,
    Save,
}

impl Start {
    pub fn on(&mut self, input: Input, cx: &mut Context) -> Next {
        match (self.task, input) {
            (_, Input::Failed(fault)) => return Err(fault.into()),
            (_, Input::Start) => cx.perform([Effect::Load]),
            (_, Input::Loaded(records)) => self.load(*records, cx),
            (Task::Decide, Input::Observed(look)) => return self.decide(look, cx),
            (Task::DiscardDamaged, Input::Elapsed) => self.decide_again(cx),
            (Task::LearnOutcome(to), Input::Observed(look)) => return self.learn_outcome(to, look, cx),
            (Task::Begin(to), Input::Observed(look)) => return self.begin(to, look, cx),
            (_, Input::Checked(preflight, addresses)) => {
                let (verdict, headline) = (preflight.verdict, preflight.headline());
                (cx.report.preflight, self.node_port_addresses) = (Some(preflight), addresses);
                match verdict {
                    Verdict::Ready if cx.options.dry_run => self.look_for(Task::Copy, cx),
                    Verdict::Ready => cx.perform([Effect::TakeSlot { is_rollback: self.is_rollback }]),
                    _ => return Ok(Some(cx.finish_with_report(Phase::Blocked, headline))),
                }
            }
            (_, Input::Slot(obstacle)) => return Ok(self.await_slot(obstacle, cx)),
            (Task::AwaitSlot, Input::Elapsed) => {
                cx.perform([Effect::TakeSlot { is_rollback: self.is_rollback }])
            }
            (Task::Copy, Input::Observed(look)) => self.copy(look, cx)?,
            (_, Input::Copied(copied)) => self.draft_journal(copied, cx),
            (_, Input::Probed(results)) => return Ok(self.end_preparing(results, cx)),
            (Task::Measure, Input::Elapsed) => self.save(cx),
            (Task::Save, Input::Elapsed) => {
                return Ok(self.journal.take().map(Box::new).map(Transition::Move));
            }
            _ => {}
        }
        Ok(None)
    }

    fn load(
        &mut self,
        Records { boot_id, journal, history, baseline, frontends }: Records,
        cx: &mut Context,
    ) {
        (self.history, self.frontends) = (history.transpose(), frontends);
        match journal {
            Ok(Some(journal)) if journal.boot_id != boot_id => self.cut_short = Some(journal),
            Ok(journal) => self.journal = journal,
            Err(damage) => self.damage = Some(damage),
        }
        (cx.boot_id, cx.baseline, self.began) = (boot_id, baseline, cx.now.clock);
        let is_unfinished = self.journal.is_some() || self.damage.is_some();
        if is_unfinished && !cx.options.dry_run {
            // Before anything slow, as its packets are held. The steps try again, and fail if it does.
            cx.attempt(Effect::FinishCarrying);
        }
        let is_restart = self.journal.as_ref().is_some_and(Journal::is_restart);
        cx.perform((cx.request == Request::Settle).then_some(Effect::FindSwitch { is_restart }));
        let command = self.journal.as_ref().and_then(|journal| journal.switch_process);
        cx.observe_after(Duration::ZERO, is_unfinished || cx.options.earlier.is_some(), command);
    }

    fn decide(&mut self, look: Look, cx: &mut Context) -> Next {
        if cx.request == Request::Guard {
            // Before the standby's first write, and after its last, there is nothing to mind.
            let journal = self.journal.take().filter(|journal| {
                look.has_standby || (journal.step > Step::Serve && journal.step < Step::Yield)
            });
            let guard = journal.map(Box::new).map(Transition::Guard);
            return Ok(
                guard.or_else(|| Some(cx.finish_plainly(Phase::Succeeded, "No standby is left.".into())))
            );
        }
        if let Some(damage) = self.damage.take() {
            // It cannot be taken up, but a synced kube-proxy needs no standby.
            if cx.options.dry_run || !look.is_synced {
                return Err(Failure::Damaged(damage));
            }
            cx.notice(format!("Removing the standby beside the synced kube-proxy, as {damage}."));
            cx.perform_and_go_on([
                Effect::FinishCarrying,
                Effect::RemoveStandby,
                Effect::Drain,
                Effect::RemoveJournal,
            ]);
            self.task = Task::DiscardDamaged;
            return Ok(None);
        }
        if let Some(Attempt { to, standby_since }) = cx.options.earlier.take() {
            self.is_repeated = true;
            // The way back from a failed soak has a standby of its own.
            let is_same =
                |now: &mut Journal| now.started == standby_since || (now.to == to && now.is_turning_back());
            match self
                .journal
                .as_mut()
                .map(|now| (is_same(now), now.goal() != to || (now.is_restart() && now.is_turning_back())))
            {
                // It had turned back, and asking again would send it forward.
                Some((true, true)) => return Ok(self.resume(None, &look, cx)),
                Some((true, _)) => {}
                _ => return self.learn_outcome(to, look, cx),
            }
        }
        match &self.journal {
            Some(journal) => {
                let direction = direction_for(journal, &look, cx)?;
                // The node looks as if it had arrived, and the way back's command is about to change that.
                let is_reversed = journal.is_turning_back() && direction == Direction::Forward;
                match journal.switch_process.filter(|_| look.is_alive && look.mode() == Some(journal.to)) {
                    Some((pid, _)) if is_reversed => Err(Failure::CommandRuns(pid)),
                    _ => Ok(self.resume(Some(direction), &look, cx)),
                }
            }
            None => self.decide_afresh(look, cx),
        }
    }

    fn decide_again(&mut self, cx: &mut Context) {
        self.task = Task::Decide;
        cx.observe(true);
    }

    /// A way back keeps its first cause.
    fn resume(&mut self, direction: Option<Direction>, look: &Look, cx: &mut Context) -> Option<Transition> {
        let mut journal = self.journal.take()?;
        let Journal { from, to, step, .. } = journal;
        if let Some(new) = direction.filter(|new| *new == Direction::Forward || !journal.is_turning_back()) {
            journal.direction = new;
            journal.reject(look.process().filter(|_| journal.switched));
        }
        cx.notice(format!("Taking up the handover from {from} to {to}, which stopped at {step}."));
        cx.report.frontends_before = self.frontends;
        (cx.report.from, cx.report.to, cx.report.probes_before) = (from, to, journal.probes.clone());
        Some(Transition::Resume(Box::new(journal), look.clone()))
    }

    fn decide_afresh(&mut self, look: Look, cx: &mut Context) -> Next {
        let due = cx.baseline.clone().filter(|baseline| baseline.soak_due);
        let (phase, message) = match (cx.request, due) {
            (Request::Migrate(_) | Request::Restart, Some(Baseline { from, to, reading, .. }))
                if cx.request == if from == to { Request::Restart } else { Request::Migrate(to) }
                    && (from != to || self.is_repeated)
                    && look.mode() == Some(to)
                    && !cx.options.dry_run =>
            {
                if !look.is_synced {
                    return self.learn_outcome(to, look, cx);
                }
                cx.begin_report(from, to);
                cx.report.probes_before = reading.probes;
                return Ok(Some(Transition::Soak(format!("kube-proxy had {}.", cx.report.change()))));
            }
            (Request::Migrate(to), _) => return self.begin(to, look, cx),
            // With no kube-proxy it is refused, whatever the mode.
            (Request::Restart, _) => return self.begin(look.mode().unwrap_or(Mode::Nftables), look, cx),
            (Request::Rollback, _) => {
                // A handover that a reboot cut short counts, if kube-proxy came up in its new mode.
                let (from, to, is_rollback) = match self
                    .cut_short
                    .take()
                    .filter(|last| look.mode() == Some(last.to) && !last.is_restart())
                {
                    Some(last) => (last.from, last.to, last.is_rollback),
                    None => self
                        .history
                        .take()
                        .ok_or(Failure::NeverMoved)?
                        .map(|last| (last.from, last.to, last.is_rollback))?,
                };
                self.is_rollback = true;
                return self.begin(if is_rollback { to } else { from }, look, cx);
            }
            (Request::Settle | Request::Guard, _) => {
                (Phase::Succeeded, "No handover is unfinished any more.".to_owned())
            }
            (Request::Abort { interrupted }, due) => {
                // If it cannot be written, the abort has failed.
                let closed = due.clone().map(|baseline| Baseline { soak_due: false, ..baseline });
                cx.perform(closed.map(|baseline| Effect::SaveBaseline(Some(baseline))));
                match (interrupted, due) {
                    (Some((from, to)), _) if from == to => {
                        (Phase::Succeeded, "The restart has ended.".to_owned())
                    }
                    (Some((_, to)), _) if look.mode() == Some(to) => (
                        Phase::Failed,
                        format!("The handover to {to} mode had already finished: use rollback."),
                    ),
                    (Some((from, _)), _) => (
                        Phase::Succeeded,
                        format!("The handover has turned back: kube-proxy is in {from} mode."),
                    ),
                    (None, Some(Baseline { from, to, .. })) => (
                        Phase::Succeeded,
                        format!(
                            "The soak of {to} mode has ended with no verdict. The mode was left alone: use rollback for {from} mode."
                        ),
                    ),
                    (None, None) => (Phase::Succeeded, "No handover is running.".to_owned()),
                }
            }
        };
        Ok(Some(cx.finish_plainly(phase, message)))
    }

    fn learn_outcome(&mut self, to: Mode, look: Look, cx: &mut Context) -> Next {
        let (waited, is_soak_due) =
            (cx.since(self.began), cx.baseline.as_ref().is_some_and(|due| due.soak_due && due.to == to));
        self.has_seen_goal |= look.mode() == Some(to);
        // One in a long first sync may miss a question.
        let (phase, result) = match look.mode().or(self.has_seen_goal.then_some(to)) {
            _ if look.is_synced_in(to) && is_soak_due => return self.decide(look, cx),
            _ if look.is_synced_in(to) && cx.request == Request::Restart => {
                (Phase::Failed, "nothing shows whether it was turned back: run verify".to_owned())
            }
            _ if look.is_synced_in(to) => (Phase::Succeeded, format!("kube-proxy runs in {to} mode")),
            Some(mode) if mode != to => {
                (Phase::RolledBack, format!("kube-proxy runs in {mode} mode, not in {to} mode"))
            }
            Some(_) if waited > cx.options.timeout || cx.is_abort_asked => {
                (Phase::Failed, format!("kube-proxy has not synced its Services in {to} mode: see its log"))
            }
            None if waited > PROXY_START => (Phase::Failed, "no kube-proxy shows its mode".to_owned()),
            _ => {
                self.task = Task::LearnOutcome(to);
                cx.observe_after(Duration::from_secs(1), true, None);
                return Ok(None);
            }
        };
        Ok(Some(cx.finish_plainly(phase, format!("The handover had ended meanwhile, and {result}."))))
    }

    fn look_for(&mut self, task: Task, cx: &mut Context) {
        (self.task, self.looks) = (task, 0);
        cx.observe(false);
    }

    fn must_look_again(&mut self, look: &Look, cx: &mut Context) -> bool {
        self.looks += 1;
        let must = look.last_sync().is_none() && self.looks < LOOKS;
        if must {
            cx.observe(false);
        }
        must
    }

    fn begin(&mut self, to: Mode, look: Look, cx: &mut Context) -> Next {
        self.task = Task::Begin(to);
        if self.must_look_again(&look, cx) {
            return Ok(None);
        }
        let proxy = match look.observation {
            Observation::Running(proxy) => self.proxy.insert(*proxy),
            Observation::Absent => return Err(Failure::NoKubeProxy),
            Observation::Unknown(reason) => return Err(Failure::KubeProxyUnknown(reason)),
        };
        let is_restart = cx.request == Request::Restart;
        let to = if is_restart { proxy.mode } else { to };
        cx.begin_report(proxy.mode, to);
        self.began = cx.now.clock;
        if is_restart && proxy.process.is_none() {
            return Err(Failure::ProcessHidden);
        } else if proxy.mode == to && !is_restart {
            return Ok(Some(
                cx.finish_with_report(Phase::Succeeded, format!("kube-proxy already runs in {to} mode.")),
            ));
        }
        cx.announce(Event::Began { step: Step::Prepare, attempt: None, is_turning_back: false });
        // The watch begins this early so that its list is there when the rules are copied.
        cx.perform([Effect::FindSwitch { is_restart }, Effect::WatchServices]);
        if !cx.options.dry_run && !self.is_rollback {
            // The check's seconds show what is usual.
            cx.attempt(Effect::StartWitness);
        }
        cx.perform([Effect::Check { to, is_rollback: self.is_rollback }]);
        Ok(None)
    }

    fn await_slot(&mut self, obstacle: Option<String>, cx: &mut Context) -> Option<Transition> {
        match (std::mem::replace(&mut self.obstacle, obstacle.clone()), obstacle) {
            (None, None) => self.look_for(Task::Copy, cx),
            // What was read before the wait is stale.
            (Some(_), None) => self.look_for(Task::Begin(cx.report.to), cx),
            _ if cx.is_abort_asked => {
                return Some(
                    cx.finish_with_report(Phase::RolledBack, "Aborted while it waited for a slot.".into()),
                );
            }
            (before, Some(obstacle)) => {
                if before.as_ref() != Some(&obstacle) {
                    cx.notice(format!("Waiting for {obstacle}."));
                }
                self.task = Task::AwaitSlot;
                cx.perform([Effect::Wait(SLOT_POLL)]);
            }
        }
        None
    }

    /// The rehearsal took seconds, in which kube-proxy has gone on.
    fn copy(&mut self, look: Look, cx: &mut Context) -> Result<(), Failure> {
        if !self.must_look_again(&look, cx) {
            let checked = self.proxy.as_ref().map(|proxy| (proxy.mode, proxy.process_id()));
            (look.identity() == checked).then_some(()).ok_or(Failure::RestartedMeanwhile)?;
            cx.followed = (look.last_sync(), checked.and_then(|(_, process)| process));
            cx.copy_rules(cx.report.to);
        }
        Ok(())
    }

    fn draft_journal(&mut self, Copied { frontends, foreign_servers, cautions }: Copied, cx: &mut Context) {
        let is_waived = |id| cx.options.waived.contains(id);
        self.node_port_addresses.retain(|_| !is_waived("nodeport-addresses"));
        self.journal = self.proxy.as_ref().map(|proxy| Journal {
            carry_over_waived: is_waived("config-carry-over"),
            node_port_addresses: self.node_port_addresses.clone(),
            is_rollback: self.is_rollback,
            ..cx.new_journal(proxy, foreign_servers)
        });
        (cx.report.frontends_before, self.foreseen) = (frontends, cautions);
        cx.perform([Effect::Probe]);
    }

    fn end_preparing(&mut self, probes: Vec<ProbeResult>, cx: &mut Context) -> Option<Transition> {
        let probed = match ProbeTally::of(&probes) {
            _ if probes.iter().all(|probe| probe.status == ProbeStatus::Skipped) => "no probes".to_owned(),
            tally if probes.iter().all(|probe| probe.family.is_none()) => {
                format!("no fixtures, probes: {tally}")
            }
            tally => format!("probes: {tally}"),
        };
        let frontends = counted(cx.report.frontends_before, "frontend");
        cx.end_step(Step::Prepare, self.began, true, format!("{}, {frontends}, {probed}", Verdict::Ready));
        self.foreseen.drain(..).for_each(|caution| cx.caution(caution));
        cx.report.probes_before = probes;
        if cx.options.dry_run {
            return Some(cx.finish_with_report(Phase::Succeeded, "Nothing was changed.".into()));
        }
        self.task = Task::Measure;
        cx.perform_and_go_on([Effect::Measure(Span::SinceStart)]);
        None
    }

    fn save(&mut self, cx: &mut Context) {
        let (Some(journal), probes) = (&mut self.journal, &cx.report.probes_before) else { return };
        // Only a probe that passes now can show later that something broke.
        journal.probes = probes.iter().filter(|probe| probe.status == ProbeStatus::Pass).cloned().collect();
        journal.started = cx.now.date;
        cx.reading.probes.clone_from(probes);
        cx.baseline = cx.options.soak.filter(|_| !self.is_rollback).map(|soak| Baseline {
            from: journal.from,
            to: journal.to,
            reading: cx.reading.clone(),
            soak_due: !soak.period.is_zero(),
        });
        self.task = Task::Save;
        let (baseline, journal) = (cx.baseline.clone(), Box::new(journal.clone()));
        cx.perform_and_go_on([
            Effect::SaveBaseline(baseline),
            Effect::SaveRoutes,
            Effect::SaveJournal(journal),
        ]);
    }
}

/// Where the request sends an unfinished handover.
fn direction_for(journal: &Journal, look: &Look, cx: &mut Context) -> Result<Direction, Failure> {
    let unfinished = Failure::Unfinished { from: journal.from, to: journal.to, step: journal.step };
    let wanted = match cx.request {
        _ if cx.options.dry_run => return Err(unfinished),
        Request::Abort { .. } => return Ok(Direction::Back(Failure::Aborted)),
        Request::Restart if journal.is_restart() => return Ok(Direction::Forward),
        Request::Migrate(mode) if journal.involves(mode) && !journal.is_restart() => mode,
        Request::Migrate(_) | Request::Restart | Request::Guard => return Err(unfinished),
        Request::Rollback if journal.is_restart() => return Err(unfinished),
        Request::Rollback if journal.is_rollback => journal.to,
        Request::Rollback => journal.from,
        Request::Settle => {
            // The soak is left to whoever asked for it.
            cx.options.soak = None;
            if !cx.can_restart {
                cx.options.timeout = cx.options.timeout.min(UNASKED_TIMEOUT);
            }
            let must_leave = journal.is_turning_back() && cx.can_restart;
            return match look.last_sync().and(look.mode()) {
                Some(_) if journal.is_restart() && (must_leave || look.process() == journal.old_process) => {
                    Ok(Direction::Back(Failure::Interrupted))
                }
                Some(mode) if mode == journal.to && !must_leave => Ok(Direction::Forward),
                synced if synced == Some(journal.from) || cx.can_restart => {
                    Ok(Direction::Back(Failure::Interrupted))
                }
                _ => Err(unfinished),
            };
        }
    };
    cx.wants_way_back = wanted != journal.to;
    Ok(if cx.wants_way_back { Direction::Back(Failure::MoveBackAsked) } else { Direction::Forward })
}
