//! The steps in which kube-proxy is replaced.

use std::{
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use proxyshift_cleanup::{Cleaner, Selection};
use proxyshift_model::{Family, Mode, Observation, counted};

use super::{POLL, Run};
use crate::{
    Error, Event, bystanders,
    switch::GRACE,
    watch::{Startup, identify, is_alive, process_of},
};

/// A timeout that was too short for the way there must not strand the node.
const LEAST_FOR_THE_WAY_BACK: Duration = Duration::from_secs(120);

/// A command can return before the restart that it asked for. After so long, none is coming.
const QUIET: Duration = Duration::from_secs(10);
/// A wait that has lasted so long is announced.
const NOTICEABLE: Duration = Duration::from_secs(3);

impl Run<'_, '_> {
    /// Ends when the kube-proxy that is in the way has gone.
    pub(super) fn switch(&mut self, goal: Mode) -> Result<String, Error> {
        let (acts, going_back) = (self.node.switch.acts(), self.journal.failure.is_some());
        self.deadline = Instant::now() + *self.patience().get_ref();
        if self.bystanders.is_none()
            && !self.journal.bystanders.is_empty()
            && [self.journal.from, self.journal.to].contains(&Mode::Nftables)
        {
            self.bystanders =
                bystanders::Guard::start(self.journal.bystanders.clone(), self.journal.old_process);
        }
        self.outlast_orphaned_command(goal)?;
        let first = (self.node.observe)();
        match (first.running_mode() == Some(goal), acts) {
            // A command that ran may have changed the configuration, or have a restart still coming.
            (true, true) if going_back && self.journal.switched => {}
            (true, _) => return Ok(format!("kube-proxy runs in {goal} mode")),
            (false, false) if going_back => {
                return Err(Error::Failed("nothing here can restart kube-proxy".to_owned()));
            }
            (false, _) => {}
        }

        self.old_seen = Some(Instant::now());
        if acts {
            self.mark_switched()?;
            self.journal.switch_process = self.node.switch.request(goal)?.and_then(identify);
            self.record()?;
        } else {
            (self.node.on_event)(Event::Notice(&instructions(&first, goal)));
        }
        self.await_replacement(&first, goal)?;
        self.mark_switched()?;
        Ok(match first.proxy().and_then(process_of).filter(|&process| !is_alive(process)) {
            Some((pid, _)) => format!("the old kube-proxy, pid {pid}, has ended"),
            None => format!("asked for {goal} mode"),
        })
    }

    /// A command from before a crash could otherwise switch the node once the standby has gone.
    fn outlast_orphaned_command(&mut self, goal: Mode) -> Result<(), Error> {
        let Some(orphan) = self.orphan.take() else { return Ok(()) };
        let start = Instant::now();
        // On the way there, a command that stays may be kube-proxy's own parent.
        while is_alive(orphan)
            && (self.journal.failure.is_some() || (self.node.observe)().running_mode() != Some(goal))
        {
            match (start.elapsed() > GRACE, self.node.switch.acts()) {
                (true, true) => _ = killpg(Pid::from_raw(orphan.0), Signal::SIGKILL),
                (true, false) => {
                    return Err(Error::Failed(format!(
                        "the earlier switch command, pid {}, is still running",
                        orphan.0
                    )));
                }
                (false, _) => {}
            }
            thread::sleep(POLL);
        }
        Ok(())
    }

    fn await_replacement(&mut self, first: &Observation, goal: Mode) -> Result<(), Error> {
        let acts = self.node.switch.acts();
        let was = first.proxy().map(|proxy| (proxy.mode, process_of(proxy)));
        let (mut done_since, mut wait) =
            (None, Wait::new(format!("kube-proxy to be restarted in {goal} mode"), acts));
        loop {
            let (observation, done) = ((self.node.observe)(), self.node.switch.is_done());
            let now = observation.proxy().map(|proxy| (proxy.mode, process_of(proxy)));
            let is_quiet =
                !matches!(done, Ok(false)) && done_since.get_or_insert_with(Instant::now).elapsed() > QUIET;
            let is_replaced = match was {
                _ if now != was && observation.running_mode() == Some(goal) => true,
                // On the way back, a failed command is no matter if kube-proxy is where it should be.
                Some((mode, _)) if mode == goal => is_quiet || (now == was && done.is_err()),
                Some((_, Some(process))) => acts && !is_alive(process),
                Some((_, None)) => acts && observation == Observation::Absent,
                None => acts && matches!(done, Ok(true)),
            };
            if is_replaced {
                return Ok(());
            }
            if now.is_some_and(|(mode, _)| mode != goal) {
                self.old_seen = Some(Instant::now());
            } else {
                self.mark_switched()?;
            }
            done?;
            self.keep_waiting(&mut wait)?;
            self.follow(&observation)?;
            thread::sleep(if acts { POLL } else { 4 * POLL });
        }
    }

    fn keep_waiting(&mut self, wait: &mut Wait) -> Result<(), Error> {
        self.check_course()?;
        if wait.announce_at.take_if(|moment| Instant::now() > *moment).is_some() {
            (self.node.on_event)(Event::Notice(&format!(
                "Waiting up to {} for {}. The standby serves meanwhile.",
                self.patience(),
                wait.what
            )));
        }
        match Instant::now() > self.deadline {
            true => Err(Error::Failed(format!("waited {} in vain for {}", self.patience(), wait.what))),
            false => Ok(()),
        }
    }

    fn mark_switched(&mut self) -> Result<(), Error> {
        if std::mem::replace(&mut self.journal.switched, true) { Ok(()) } else { self.record() }
    }

    /// kube-proxy takes minutes over this at scale, before it starts to sync. Whatever is missed
    /// here, because it is deleting too, goes when the residue does.
    pub(super) fn remove(&mut self, mode: Mode, goal: Mode) -> Result<String, Error> {
        if (self.node.observe)().running_mode().is_some_and(|running| running != goal) {
            return Ok("skipped, as kube-proxy runs in another mode".to_owned());
        }
        let selection = Selection {
            modes: vec![mode],
            without_proxy: true,
            behind_standby: true,
            ..Selection::default()
        };
        // A kube-proxy that is starting cannot be asked anything, and the standby serves whatever it does.
        let cleaner = Cleaner {
            host_root: self.node.host_root,
            state: self.node.state,
            observe: &|| Observation::Absent,
        };
        Ok(match cleaner.apply_sparing(self.lock, &selection, &self.journal.bystanders) {
            Ok(done) => {
                self.report.removed += done.plan.remove.len();
                counted(done.plan.remove.len(), "object")
            }
            Err(error) => format!("left for later ({error})"),
        })
    }

    pub(super) fn wait_for_sync(&mut self, goal: Mode) -> Result<String, Error> {
        let (mut startup, mut wait) =
            (Startup::new(goal), Wait::new(format!("a complete sync in {goal} mode"), true));
        let start = Instant::now();
        loop {
            let observation = (self.node.observe)();
            if self.is_synced(&observation, goal) {
                let took = self.old_seen.take().map(|seen| seen.elapsed().as_secs_f64());
                self.report.first_sync_seconds =
                    self.report.first_sync_seconds.or(took.filter(|_| self.journal.failure.is_none()));
                let families = Vec::from_iter(self.served.families().into_iter().map(Family::as_str));
                return Ok(format!(
                    "{goal} mode has synced {}",
                    if families.is_empty() { "with no Services".to_owned() } else { families.join(" and ") }
                ));
            }
            let done = match self.node.switch.is_done() {
                Err(_) if observation.running_mode() == Some(goal) => true,
                // Someone else's restart takes as long as it takes.
                done => done? && self.node.switch.acts(),
            };
            if let Some(reason) = startup.judge(&observation, done, Instant::now()) {
                return Err(Error::Failed(reason));
            }
            self.keep_waiting(&mut wait)?;
            // Someone else may have restarted kube-proxy in the old mode, with the switch still to come.
            if self.journal.failure.is_none() {
                self.follow(&observation)?;
            }
            // A long sync needs the CPU more than we need to see its end.
            thread::sleep((start.elapsed() / 20).clamp(2 * POLL, Duration::from_secs(1)));
        }
    }

    fn patience(&self) -> humantime::FormattedDuration {
        let least = if self.journal.failure.is_some() { LEAST_FOR_THE_WAY_BACK } else { Duration::ZERO };
        humantime::format_duration(self.node.timeout.max(least))
    }
}

struct Wait {
    what: String,
    announce_at: Option<Instant>,
}

impl Wait {
    fn new(what: String, announce: bool) -> Wait {
        Wait { what, announce_at: announce.then(|| Instant::now() + NOTICEABLE) }
    }
}

fn instructions(observation: &Observation, goal: Mode) -> String {
    let stored = observation.proxy().and_then(|proxy| proxy.stored.as_ref());
    let setting = match stored.map(|stored| (stored.document.is_none(), &stored.file)) {
        Some((false, Some(file))) => {
            format!("`mode: {goal}` in {} (or the ConfigMap or add-on behind it)", file.display())
        }
        Some((true, Some(file))) => format!("`proxy-mode={goal}` in {}", file.display()),
        Some((_, None)) => format!("`--proxy-mode={goal}` on its command line"),
        None => format!("its mode to {goal}"),
    };
    format!(
        "The node is armed: traffic flows whatever happens to kube-proxy. Set {setting}, and restart kube-proxy."
    )
}
