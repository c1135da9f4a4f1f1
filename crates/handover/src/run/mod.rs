//! One handover on its way. Every step looks at the node before it acts, so taking up an
//! interrupted handover, and turning back, are both just the same steps again.

mod arm;
mod arrive;
mod probes;
mod restart;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_model::{Mode, Observation, Phase};
use proxyshift_state::Lock;

use crate::{
    Error, Event, Handover, Report, Served, Step, Timing, abort,
    baseline::Baseline,
    bystanders, felix,
    health::Responder,
    journal::{History, Journal},
    keeper::Keeper,
    watch::ProcessId,
};

const POLL: Duration = Duration::from_millis(50);

pub(crate) struct Run<'a, 'l> {
    node: Handover<'a>,
    lock: &'l Lock,
    journal: Journal,
    served: Arc<Served>,
    /// While the standby should be there.
    keeper: Option<Keeper>,
    report: Report,
    responder: Option<Responder>,
    bystanders: Option<bystanders::Guard>,
    /// The old kube-proxy's sync that the standby copies.
    followed: Option<Timestamp>,
    deadline: Instant,
    /// When the kube-proxy that is being replaced was last seen.
    old_seen: Option<Instant>,
    felix: BTreeSet<i32>,
    /// A switch command that an earlier run started.
    orphan: Option<ProcessId>,
}

impl<'a, 'l> Run<'a, 'l> {
    pub fn new(node: Handover<'a>, lock: &'l Lock, journal: Journal, served: Served, report: Report) -> Self {
        let (responder, deadline) = (Responder::start().ok(), Instant::now());
        Run {
            orphan: journal.switch_process,
            node,
            lock,
            journal,
            served: Arc::new(served),
            keeper: None,
            report,
            responder,
            bystanders: None,
            followed: None,
            deadline,
            old_seen: None,
            felix: felix::processes(),
        }
    }

    pub fn following(self, sync: Option<Timestamp>) -> Self {
        Run { followed: sync, ..self }
    }

    pub fn finish(mut self, resumed: bool) -> Report {
        let (from, to) = (self.journal.from, self.journal.to);
        if resumed {
            // Before anything slow, as its packets are held. The steps try again, and fail if it does.
            let _ = self.finish_interrupted_slice();
        }
        let mut result = self.travel(resumed);
        if let (Err(error), None) = (&result, &self.journal.failure) {
            let reason = error.to_string();
            (self.node.on_event)(Event::TurnedBack(&reason));
            self.journal.failure = Some(reason);
            result = self.travel(false);
        }
        self.keeper = None;
        self.stop_guarding_bystanders();
        let observation = (self.node.observe)();
        if let Some(configured) = observation.proxy().and_then(|proxy| proxy.configured.as_ref())
            && result.is_ok()
            && configured.mode != self.journal.goal()
        {
            self.caution(format!(
                "kube-proxy's configuration names {} mode, which it will take at its next start",
                configured.mode
            ));
        }
        let (phase, message) = match (result, &self.journal.failure) {
            (Ok(()), None) => (Phase::Succeeded, format!("kube-proxy moved from {from} to {to} mode.")),
            (Ok(()), Some(reason)) => (
                Phase::RolledBack,
                format!("kube-proxy is in {from} mode as before. The move to {to} mode ended: {reason}."),
            ),
            (Err(error), reason) => (
                Phase::Failed,
                format!(
                    "The move to {to} mode failed: {}. The way back did too: {error}. The standby goes on serving the Services as they were. \
                     Restart kube-proxy in {from} mode, then run `proxyshift abort`; a running agent does that by itself.",
                    reason.as_deref().unwrap_or_default()
                ),
            ),
        };
        if phase == Phase::RolledBack
            && let Some(baseline) = Baseline::if_due(self.node.state)
        {
            let _ = baseline.close(self.node.state);
        }
        let (node, report) = (self.node, self.report.ended(phase, message));
        drop(self.responder);
        node.switch.release();
        if self.journal.is_rollback { report } else { node.judge(self.lock, report) }
    }

    /// Takes the steps towards the journal's goal.
    fn travel(&mut self, resumed: bool) -> Result<(), Error> {
        let (goal, other) = match self.journal.failure {
            None => (self.journal.to, self.journal.from),
            Some(_) => (self.journal.from, self.journal.to),
        };
        let going_back = self.journal.failure.is_some();
        // A node that was only armed needs nothing more. After a crash in the last step the standby
        // may be long gone, and must not come back with what is now a stale copy.
        let nearly_there =
            (going_back && !self.journal.switched) || (resumed && self.journal.step == Step::Yield);
        let first = if nearly_there && self.is_synced(&(self.node.observe)(), goal) {
            Step::Yield
        } else {
            Step::Serve
        };
        for step in Step::between(other, goal).filter(|&step| step >= first) {
            match self.take(step, goal, other) {
                // Getting the old mode back matters more than how gently.
                Err(_) if going_back && step < Step::Switch => {}
                result => result?,
            }
        }
        if goal == self.journal.to {
            let Journal { from, to, is_rollback, .. } = self.journal;
            self.note_if_failed(
                History { from, to, is_rollback, finished: Timestamp::now() }.write(self.node.state),
            );
        }
        self.note_if_failed(Journal::end(self.node.state));
        let _ = abort::clear(self.node.state);
        Ok(())
    }

    fn take(&mut self, step: Step, goal: Mode, other: Mode) -> Result<(), Error> {
        if step < Step::Tidy {
            self.check_course()?;
        }
        self.journal.step = step;
        self.record()?;
        (self.node.on_event)(Event::Began(step));
        let start = Instant::now();
        let result = match step {
            Step::Prepare | Step::Soak => Ok(String::new()),
            Step::Serve => self.serve(),
            Step::Carry => self.carry(),
            Step::Switch => self.switch(goal),
            Step::Remove => self.remove(other, goal),
            Step::Sync => self.wait_for_sync(goal),
            Step::Compare => self.compare(goal),
            Step::Tidy => self.tidy(),
            Step::Yield => self.yield_traffic(),
        };
        let detail = result.as_ref().map_or_else(Error::to_string, Clone::clone);
        let timing = Timing { step, took: start.elapsed(), ok: result.is_ok(), detail };
        (self.node.on_event)(Event::Ended(&timing));
        self.report.steps.push(timing);
        result.map(drop)
    }

    /// A full disk stops the way there, but must not stop the way back.
    fn record(&mut self) -> Result<(), Error> {
        match self.journal.write(self.node.state) {
            Err(error) if self.journal.failure.is_none() && self.journal.step < Step::Tidy => Err(error),
            result => {
                self.note_if_failed(result);
                Ok(())
            }
        }
    }

    fn note_if_failed<T>(&mut self, result: Result<T, impl ToString>) -> Option<T> {
        result.map_err(|error| self.caution(error.to_string())).ok()
    }

    fn caution(&mut self, text: String) {
        if !self.report.cautions.contains(&text) {
            (self.node.on_event)(Event::Notice(&format!("Caution: {text}.")));
            self.report.cautions.push(text);
        }
    }

    /// Fails if the node has to turn back. On the way back there is nowhere to turn.
    fn check_course(&mut self) -> Result<(), Error> {
        let kept = self.keeper.as_mut().map_or(Ok(()), Keeper::check);
        if self.journal.failure.is_some() {
            self.note_if_failed(kept);
            return Ok(());
        }
        if self.node.is_abort_asked() { Err(Error::Aborted) } else { kept }
    }

    /// Whether kube-proxy has synced, in `mode`, every family that the standby serves.
    fn is_synced(&self, observation: &Observation, mode: Mode) -> bool {
        self.node.is_synced(observation, mode, &self.served.families())
    }

    fn stop_guarding_bystanders(&mut self) {
        if let Some(guard) = self.bystanders.take()
            && let Some(Some(gone)) = self.note_if_failed(guard.finish())
        {
            self.report.foreign_ipvs_gone_seconds =
                Some(gone.as_secs_f64().max(self.report.foreign_ipvs_gone_seconds.unwrap_or(0.0)));
        }
    }
}
