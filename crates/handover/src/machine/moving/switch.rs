//! The steps in which kube-proxy is replaced.

use std::time::Duration;

use humantime::format_duration;
use proxyshift_model::{Family, Mode, Observation, ProcessId, Step, counted};

use super::{Context, Move, Progress, Task};
use crate::{
    Awaited, Effect, Event, Failure, Fault, Journal, Look, Removal, Request, SwitchStatus, startup::Startup,
};

const POLL: Duration = Duration::from_millis(50);
/// A timeout that was too short for the way there must not strand the node.
const LEAST_FOR_THE_WAY_BACK: Duration = Duration::from_secs(120);
/// How long an earlier command may go on, and a standby be missing, once a switch is due.
const GRACE: Duration = Duration::from_secs(5);
/// A command can return before the restart that it asked for. After so long, none is coming.
const QUIET: Duration = Duration::from_secs(10);
/// A wait that has lasted so long is announced.
const NOTICEABLE: Duration = Duration::from_secs(3);

pub(super) struct Replacement {
    /// The kube-proxy that is in the way.
    old: Option<(Mode, Option<ProcessId>)>,
    was_goal: bool,
    began: Duration,
    done_since: Option<Duration>,
    waiting: Waiting,
}

pub(super) struct Waiting {
    awaited: Awaited,
    announce_at: Option<Duration>,
}

impl Waiting {
    pub(super) fn for_sync(journal: &Journal, cx: &Context) -> Waiting {
        Waiting { awaited: Awaited::Sync(journal.goal()), announce_at: Some(cx.now.clock + NOTICEABLE) }
    }
}

impl Replacement {
    fn process(&self) -> Option<ProcessId> {
        self.old?.1
    }
}

impl Move {
    pub(super) fn begin_switch(&mut self, cx: &mut Context) -> Progress {
        self.deadline = cx.now.clock.saturating_add(self.patience(cx));
        self.felix.get_or_insert_with(|| cx.felix.clone());
        let Journal { foreign_servers, old_process, .. } = &self.journal;
        if !foreign_servers.is_empty() && self.journal.involves(Mode::Nftables) {
            cx.attempt(Effect::KeepServers { servers: foreign_servers.clone(), old_process: *old_process });
        }
        cx.perform([Effect::FindSwitch { is_restart: self.journal.is_restart() }]);
        cx.observe_after(Duration::ZERO, self.journal.is_turning_back(), self.orphan);
        self.awaiting(Task::RequestSwitch)
    }

    pub(super) fn request_switch(&mut self, look: Look, cx: &mut Context) -> Progress {
        let (goal, is_way_back) = (self.journal.goal(), self.journal.is_turning_back());
        let (is_there, waited) = (look.shows_goal(&self.journal), self.time_in_step(cx));
        // Unasked, a restart that has not helped is not tried for ever.
        let may_repeat = cx.can_restart && !(self.journal.is_restart() && cx.request == Request::Settle);
        // A command from before a crash could otherwise switch the node once the standby has gone. On the
        // way there, one that stays may be kube-proxy's own parent.
        self.orphan = self.orphan.filter(|_| look.is_alive && (is_way_back || !is_there || waited <= GRACE));
        match self.orphan {
            Some((pid, _)) if waited > GRACE && (!cx.can_restart || waited > 2 * GRACE) => {
                return Err(Failure::CommandRuns(pid));
            }
            Some(orphan) => cx.perform((waited > GRACE).then_some(Effect::KillCommand(orphan))),
            // A command that ran may have changed the configuration, or have a restart still coming.
            None if is_there && !(is_way_back && self.journal.switched && may_repeat) => {
                return self.complete(format!("kube-proxy runs in {goal} mode"), cx);
            }
            None if is_way_back && !cx.can_restart => return Err(Failure::CannotRestart),
            None if look.has_standby || (is_there && !self.journal.is_restart()) => {
                return self.switch(&look, cx);
            }
            None if waited <= GRACE => cx.attempt(self.serve()),
            // There is nothing to lose. Even a dead kube-proxy's rules are better than a restart's gap.
            None if look.is_dark && is_way_back => return self.switch(&look, cx),
            None => return Err(Failure::NoStandby),
        }
        cx.observe_after(4 * POLL, true, self.orphan);
        self.awaiting(Task::RequestSwitch)
    }

    fn switch(&mut self, look: &Look, cx: &mut Context) -> Progress {
        let (mode, announce_at) = (self.journal.goal(), cx.can_restart.then(|| cx.now.clock + NOTICEABLE));
        let waiting = Waiting { awaited: Awaited::Restart(mode), announce_at };
        let replacement = Replacement {
            old: look.identity(),
            was_goal: look.shows_goal(&self.journal),
            began: cx.now.clock,
            done_since: None,
            waiting,
        };
        self.old_seen = Some(cx.now.clock);
        if cx.can_restart {
            cx.perform([Effect::PrepareSwitch { mode, is_way_back: self.journal.is_turning_back() }]);
        } else {
            let until = cx.now.date.checked_add(self.deadline.saturating_sub(cx.now.clock)).ok();
            cx.announce(Event::Armed { instructions: instructions(&look.observation, &self.journal), until });
            cx.observe_after(Duration::ZERO, false, replacement.process());
        }
        self.awaiting(Task::Replace(replacement))
    }

    /// If the journal cannot say so first, there is no switch, and so none to undo.
    pub(super) fn record_switch(
        &mut self,
        replacement: Replacement,
        process: Option<ProcessId>,
        cx: &mut Context,
    ) -> Progress {
        self.journal.switch_process = process;
        let was_switched = std::mem::replace(&mut self.journal.switched, true);
        self.save(cx);
        self.journal.switched = was_switched;
        self.then(Task::Replace(replacement), [], cx)
    }

    pub(super) fn start_switch(&mut self, mut replacement: Replacement, cx: &mut Context) -> Progress {
        (self.journal.switched, replacement.began) = (true, cx.now.clock);
        cx.perform([Effect::StartSwitch]);
        cx.observe_after(Duration::ZERO, false, replacement.process());
        self.awaiting(Task::Replace(replacement))
    }

    /// Ends when the kube-proxy that is in the way has gone.
    pub(super) fn await_replacement(
        &mut self,
        mut replacement: Replacement,
        look: Look,
        cx: &mut Context,
    ) -> Progress {
        let (goal, is_same) = (self.journal.goal(), look.identity() == replacement.old);
        let is_quiet = look.switch != SwitchStatus::Working
            && cx.since(*replacement.done_since.get_or_insert(cx.now.clock)) > QUIET;
        // On a full disk, the journal does not tell of an earlier way back's command.
        let may_be_earlier = replacement.old.is_none() || self.journal.is_turning_back();
        let is_replaced = match replacement.old {
            // One that comes up now may be an earlier switch's, and this switch about to replace it.
            _ if may_be_earlier
                && look.switch == SwitchStatus::Working
                && cx.since(replacement.began) < 2 * GRACE =>
            {
                false
            }
            _ if !is_same && look.mode() == Some(goal) => true,
            // On the way back, a failed command is no matter if kube-proxy is where it should be.
            Some(_) if replacement.was_goal => {
                is_quiet || (is_same && matches!(look.switch, SwitchStatus::Failed(_)))
            }
            Some((_, Some(_))) => cx.can_restart && !look.is_alive,
            Some((_, None)) => cx.can_restart && look.observation == Observation::Absent,
            None => cx.can_restart && look.switch == SwitchStatus::Done,
        };
        if !is_replaced && look.mode().is_some() && !look.shows_goal(&self.journal) {
            self.old_seen = Some(cx.now.clock);
        } else {
            self.mark_switched(cx);
        }
        if is_replaced {
            let detail = match replacement.process().filter(|_| !look.is_alive) {
                Some((pid, _)) => format!("the old kube-proxy, pid {pid}, has ended"),
                None => format!("asked for {goal} mode"),
            };
            return self.complete(detail, cx);
        }
        if let SwitchStatus::Failed(fault) = look.switch {
            return Err(fault.into());
        }
        self.keep_waiting(&mut replacement.waiting, cx)?;
        cx.follow(&self.journal, &look);
        cx.observe_after(if cx.can_restart { POLL } else { 4 * POLL }, false, replacement.process());
        self.awaiting(Task::Replace(replacement))
    }

    /// kube-proxy takes minutes over this at scale, before it starts to sync. Whatever is missed here,
    /// because it is deleting too, goes when the residue does.
    pub(super) fn remove(&mut self, look: &Look, cx: &mut Context) -> Progress {
        match look.mode() {
            Some(mode) if mode != self.journal.goal() => {
                self.complete("skipped, as kube-proxy runs in another mode".into(), cx)
            }
            _ if !look.has_standby => self.complete("skipped, as no standby serves".into(), cx),
            // ipvs and iptables modes share chains, so it takes the synced kube-proxy to tell what is left over.
            _ => {
                self.remove_objects(self.journal.involves(Mode::Nftables).then(|| self.journal.leaving()), cx)
            }
        }
    }

    pub(super) fn remove_objects(&mut self, mode: Option<Mode>, cx: &mut Context) -> Progress {
        cx.perform([Effect::Remove { mode, spared: self.journal.foreign_servers.clone() }]);
        self.awaiting(Task::Remove)
    }

    /// The new mode routes rightly by the last removal, so residue that will not go is reported, not fought over.
    pub(super) fn count_removal(&mut self, result: Result<Removal, Fault>, cx: &mut Context) -> Progress {
        cx.report.removed += result.as_ref().map_or(0, |removal| removal.removed);
        let detail = match (result, self.journal.step == Step::Tidy) {
            (Ok(Removal { removed, kept: kept @ 1.., reasons }), true) => {
                cx.report.kept = reasons;
                format!("{}, {kept} kept", counted(removed, "object"))
            }
            (Ok(Removal { removed, .. }), _) => counted(removed, "object"),
            (Err(fault), false) => format!("left for later ({fault})"),
            (Err(fault), true) => {
                cx.caution(format!("residue remains: {fault}"));
                "residue remains".to_owned()
            }
        };
        self.complete(detail, cx)
    }

    pub(super) fn await_sync(
        &mut self,
        mut startup: Startup,
        mut waiting: Waiting,
        look: Look,
        cx: &mut Context,
    ) -> Progress {
        let (goal, is_way_back) = (self.journal.goal(), self.journal.is_turning_back());
        self.new_seen = look.shows_goal(&self.journal).then(|| self.new_seen.unwrap_or(cx.now.clock));
        if look.shows_arrival(&self.journal) {
            let took = self.old_seen.take().filter(|_| !is_way_back).map(|seen| cx.since(seen).as_secs_f64());
            cx.report.first_sync_seconds = cx.report.first_sync_seconds.or(took);
            let families = Vec::from_iter(look.families.into_iter().map(Family::as_str)).join(" and ");
            let families = if families.is_empty() { "with no Services" } else { &families };
            return self.complete(format!("{goal} mode has synced {families}"), cx);
        }
        let is_switch_done = match &look.switch {
            SwitchStatus::Failed(fault) if look.observation == Observation::Absent => {
                return Err(Failure::NoneRuns(fault.clone()));
            }
            SwitchStatus::Failed(fault) if !look.shows_goal(&self.journal) => {
                return Err(fault.clone().into());
            }
            // Someone else's restart takes as long as it takes.
            status => *status != SwitchStatus::Working && cx.can_restart,
        };
        startup.judge(&look.observation, is_switch_done, cx.now.clock)?;
        self.keep_waiting(&mut waiting, cx)?;
        // Someone else may have restarted kube-proxy in the old mode, with the switch still to come.
        if !is_way_back {
            cx.follow(&self.journal, &look);
        }
        // A long sync needs the CPU more than we need to see its end.
        cx.observe_after((self.time_in_step(cx) / 20).clamp(2 * POLL, 5 * POLL), true, None);
        self.awaiting(Task::Sync(startup, waiting))
    }

    fn keep_waiting(&self, Waiting { awaited, announce_at }: &mut Waiting, cx: &mut Context) -> Progress {
        self.check_course(cx)?;
        self.mind_traffic(cx)?;
        let limit = self.patience(cx);
        if announce_at.take_if(|moment| cx.now.clock > *moment).is_some() {
            cx.notice(format!(
                "Waiting up to {} for {awaited}. The standby serves meanwhile.",
                format_duration(limit)
            ));
        }
        if cx.now.clock > self.deadline { Err(Failure::Timeout { limit, awaited: *awaited }) } else { Ok(()) }
    }

    fn mark_switched(&mut self, cx: &mut Context) {
        if !std::mem::replace(&mut self.journal.switched, true) {
            self.save(cx);
        }
    }

    fn patience(&self, cx: &Context) -> Duration {
        cx.options.timeout.max(if self.journal.is_turning_back() {
            LEAST_FOR_THE_WAY_BACK
        } else {
            Duration::ZERO
        })
    }
}

fn instructions(observation: &Observation, journal: &Journal) -> String {
    const ARMED: &str = "The node is armed: traffic flows whatever happens to kube-proxy.";
    if journal.is_restart() {
        return format!("{ARMED} Restart it.");
    }
    let goal = journal.goal();
    let stored = observation.proxy().and_then(|proxy| proxy.stored.as_ref());
    let setting = match stored.map(|stored| (stored.document.is_none(), &stored.file)) {
        Some((false, Some(file))) => {
            format!("`mode: {goal}` in {} (or the ConfigMap or add-on behind it)", file.display())
        }
        Some((true, Some(file))) => format!("`proxy-mode={goal}` in {}", file.display()),
        Some((_, None)) => format!("`--proxy-mode={goal}` on its command line"),
        None => format!("its mode to {goal}"),
    };
    format!("{ARMED} Set {setting}, and restart kube-proxy.")
}
