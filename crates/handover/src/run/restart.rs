//! The steps in which kube-proxy is replaced.

use std::{
    thread,
    time::{Duration, Instant},
};

use proxyshift_cleanup::{Cleaner, Selection};
use proxyshift_model::{Mode, Observation, counted};

use super::{POLL, Run};
use crate::{
    Error, Event, bystanders,
    watch::{ProcessId, Startup, process_of},
};

/// A timeout that was too short for the way there must not strand the node.
const LEAST_FOR_THE_WAY_BACK: Duration = Duration::from_secs(120);

impl Run<'_, '_> {
    /// Ends when the kube-proxy that is in the way has gone.
    pub(super) fn switch(&mut self, goal: Mode) -> Result<String, Error> {
        let (acts, going_back) = (self.node.switch.acts(), self.journal.failure.is_some());
        self.deadline = Instant::now() + *self.patience().get_ref();
        if self.bystanders.is_none()
            && !self.journal.bystanders.is_empty()
            && (goal == Mode::Nftables || self.journal.to == Mode::Nftables)
        {
            self.bystanders = bystanders::Guard::start(self.journal.bystanders.clone());
        }
        let first = (self.node.observe)();
        let is_untouched = first.proxy().is_some_and(|proxy| process_of(proxy) == self.journal.old_process);
        let in_the_way = first.proxy().filter(|proxy| proxy.mode != goal).map(process_of);
        match (first.running_mode() == Some(goal), acts) {
            // A command that ran may have changed the configuration, even if nothing restarted.
            (true, true) if going_back && self.journal.switched => {}
            (true, _) if is_untouched => return Ok("kube-proxy was never stopped".to_owned()),
            (true, _) => return Ok(format!("kube-proxy runs in {goal} mode")),
            (false, false) if going_back => {
                return Err(Error::Failed("nothing here can restart kube-proxy".to_owned()));
            }
            (false, _) => {}
        }

        self.old_seen = Some(Instant::now());
        if acts {
            self.mark_switched()?;
            self.node.switch.request(goal)?;
        } else {
            (self.node.on_event)(Event::Notice(&instructions(&first, goal)));
        }
        loop {
            let observation = (self.node.observe)();
            let done = self.node.switch.is_done();
            let arrived = observation.running_mode() == Some(goal);
            match in_the_way {
                // On the way back a failed command is no matter if kube-proxy is where it should be.
                _ if arrived && (in_the_way.is_some() || !matches!(done, Ok(false))) => break,
                Some(Some(process)) if acts && !is_alive(process) => break,
                Some(None) if acts && observation == Observation::Absent => break,
                None if acts && done.as_ref().is_ok_and(|done| *done) => break,
                _ => {}
            }
            if observation.proxy().is_some_and(|proxy| proxy.mode != goal) {
                self.old_seen = Some(Instant::now());
            } else if !going_back {
                self.mark_switched()?;
            }
            done?;
            self.check_abort()?;
            if Instant::now() > self.deadline {
                return Err(Error::Failed(format!(
                    "kube-proxy was not restarted in {goal} mode within {}",
                    self.patience()
                )));
            }
            self.follow(&observation)?;
            thread::sleep(if acts { POLL } else { 4 * POLL });
        }
        self.mark_switched()?;
        Ok(match in_the_way {
            Some(Some((pid, _))) => format!("the old kube-proxy, pid {pid}, has ended"),
            _ => format!("asked for {goal} mode"),
        })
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
        let selection = Selection { modes: vec![mode], without_proxy: true, ..self.selection() };
        // A kube-proxy that is starting cannot be asked anything, and the standby serves whatever it does.
        let cleaner = Cleaner {
            host_root: self.node.host_root,
            state: self.node.state,
            observe: &|| Observation::Absent,
        };
        Ok(match cleaner.apply(self.lock, &selection) {
            Ok(done) => {
                self.report.removed += done.plan.remove.len();
                counted(done.plan.remove.len(), "object")
            }
            Err(error) => format!("left for later ({error})"),
        })
    }

    pub(super) fn selection(&self) -> Selection {
        Selection {
            exclude_cidrs: self.journal.exclude_cidrs.clone(),
            behind_standby: true,
            ..Selection::default()
        }
    }

    pub(super) fn wait_for_sync(&mut self, goal: Mode) -> Result<String, Error> {
        let mut startup = Startup::new(goal);
        loop {
            let observation = (self.node.observe)();
            if self.is_synced(&observation, goal) {
                let took = self.old_seen.take().map(|seen| seen.elapsed().as_secs_f64());
                self.report.first_sync_seconds =
                    self.report.first_sync_seconds.or(took.filter(|_| self.journal.failure.is_none()));
                let families: Vec<&str> =
                    self.served.maps.iter().map(|(plane, _)| plane.family.as_str()).collect();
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
            self.check_abort()?;
            if Instant::now() > self.deadline {
                return Err(Error::Failed(format!(
                    "kube-proxy did not complete a sync in {goal} mode within {}",
                    self.patience()
                )));
            }
            self.follow(&Observation::Absent)?;
            thread::sleep(2 * POLL);
        }
    }

    fn patience(&self) -> humantime::FormattedDuration {
        let least = if self.journal.failure.is_some() { LEAST_FOR_THE_WAY_BACK } else { Duration::ZERO };
        humantime::format_duration(self.node.timeout.max(least))
    }
}

fn is_alive((pid, start_ticks): ProcessId) -> bool {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat());
    stat.is_ok_and(|stat| stat.starttime == start_ticks && stat.state != 'Z')
}

fn instructions(observation: &Observation, goal: Mode) -> String {
    let stored = observation.proxy().and_then(|proxy| proxy.stored.as_ref());
    let setting = match stored.map(|stored| (stored.as_flags, &stored.file)) {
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
