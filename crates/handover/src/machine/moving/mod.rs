//! One handover on its way. Every step looks at the node before it acts, so taking up an interrupted
//! handover, and turning back, are both just the same steps again.

mod arrive;
mod switch;
mod watch;

use std::{collections::BTreeSet, time::Duration};

use proxyshift_model::{Form, Mode, Phase, ProcessId, Step, counted};

use self::{
    arrive::Comparisons,
    switch::{Replacement, Waiting},
    watch::Watch,
};
use super::context::{Context, Transition};
use crate::{
    Attempt, Direction, Effect, Event, Failure, Input, Journal, LastMove, Look, SwitchStatus,
    startup::Startup,
};

pub(super) struct Move {
    journal: Journal,
    task: Task,
    /// When the step began. `None` between steps.
    began: Option<Duration>,
    /// For the switch and the first sync.
    deadline: Duration,
    /// When the kube-proxy that is being replaced was last seen.
    old_seen: Option<Duration>,
    /// When the next was first seen.
    new_seen: Option<Duration>,
    /// How kube-proxy runs here, once one has been seen.
    form: Option<Form>,
    /// A switch command that an earlier run started.
    orphan: Option<ProcessId>,
    /// Calico's, from before the switch.
    felix: Option<BTreeSet<i32>>,
    /// When the standby last began or ceased to serve.
    handed_over: Duration,
}

/// What the next input is for.
enum Task {
    ChooseFirstStep,
    Serve,
    Served,
    Probe {
        is_second: bool,
    },
    Carried,
    RequestSwitch,
    Replace(Replacement),
    Remove,
    Sync(Startup, Waiting),
    Compare(Comparisons),
    AffinityCarried {
        summary: String,
    },
    Yield,
    Yielded,
    Watch(Watch),
    Diagnose(Failure),
    /// With the reason, if it has arrived nowhere.
    End(Option<Failure>),
}

type Progress = Result<(), Failure>;

impl Move {
    pub fn begin(journal: Journal, cx: &mut Context) -> Box<Move> {
        Move::at(Step::Serve, journal, cx)
    }

    pub fn resume(journal: Journal, look: &Look, cx: &mut Context) -> Box<Move> {
        if !journal.is_rollback && !journal.is_turning_back() {
            cx.attempt(Effect::StartWitness);
        }
        // After a crash in the last steps the standby may be long gone, and must not come back with what
        // is now a stale copy.
        Move::at(first_step(&journal, journal.step >= Step::Yield, look), journal, cx)
    }

    fn at(step: Step, journal: Journal, cx: &mut Context) -> Box<Move> {
        let (orphan, task, deadline) = (journal.switch_process, Task::ChooseFirstStep, cx.now.clock);
        let mut moving = Move {
            journal,
            task,
            began: None,
            deadline,
            old_seen: None,
            new_seen: None,
            form: None,
            orphan,
            felix: None,
            handed_over: deadline,
        };
        if let Err(failure) = moving.enter(step, cx) {
            moving.fail(failure, cx);
        }
        Box::new(moving)
    }

    /// Gives the next activity, once this one has ended.
    pub fn on(&mut self, input: Input, cx: &mut Context) -> Option<Transition> {
        let progress = match (std::mem::replace(&mut self.task, Task::ChooseFirstStep), input) {
            (Task::End(failure), Input::Observed(look)) => return Some(self.conclude(failure, &look, cx)),
            (Task::Diagnose(failure), _) => {
                self.give_up(failure.explained_by(std::mem::take(&mut cx.postmortem)), cx);
                Ok(())
            }
            (_, Input::Failed(fault)) => Err(fault.into()),
            (task, input) => self.advance(task, input, cx),
        };
        progress.unwrap_or_else(|failure| self.fail(failure, cx));
        None
    }

    fn advance(&mut self, task: Task, input: Input, cx: &mut Context) -> Progress {
        match (task, input) {
            (
                Task::Replace(_) | Task::Sync(..),
                Input::Observed(Look { switch: SwitchStatus::Refused(fault), .. }),
            ) => Err(fault.into()),
            (Task::ChooseFirstStep, Input::Observed(look)) => {
                self.journal.reject(look.process());
                self.enter(first_step(&self.journal, false, &look), cx)
            }
            (Task::Serve, Input::Observed(look)) => {
                self.form = look
                    .observation
                    .proxy()
                    .and_then(|proxy| Some(proxy.process.as_ref()?.form))
                    .or(self.form);
                cx.follow(&self.journal, &look);
                // The probes and the carry-over leave no time to look at the rules.
                cx.follow_api(true);
                self.handed_over = cx.now.clock;
                self.mind_traffic(cx)?;
                self.then(Task::Served, [self.serve()], cx)
            }
            (Task::Served | Task::Yielded, Input::Elapsed) => self.probe(cx),
            (Task::Probe { is_second }, Input::Probed(results)) => self.judge_probes(results, is_second, cx),
            (Task::Carried, Input::Elapsed) => self.complete(carried(cx), cx),
            (Task::RequestSwitch, Input::Observed(look)) => self.request_switch(look, cx),
            (Task::Replace(replacement), Input::SwitchPrepared(process)) => {
                self.record_switch(replacement, process, cx)
            }
            (Task::Replace(replacement), Input::Elapsed) => self.start_switch(replacement, cx),
            (Task::Replace(replacement), Input::Observed(look)) => {
                self.await_replacement(replacement, look, cx)
            }
            (Task::Remove, Input::Observed(look)) => self.remove(&look, cx),
            (Task::Remove, Input::Removed(result)) => self.count_removal(result, cx),
            (Task::Sync(startup, waiting), Input::Observed(look)) => {
                self.await_sync(startup, waiting, look, cx)
            }
            (Task::Compare(so_far), Input::Elapsed) => {
                self.check_course(cx).and_then(|()| self.compare(so_far, cx))
            }
            (Task::Compare(so_far), Input::Compared(comparison)) => {
                self.judge_routes(so_far, *comparison, cx)
            }
            (Task::Compare(so_far), Input::Probed(results)) => self.judge_by_probes(so_far, &results, cx),
            (Task::Compare(so_far), Input::Observed(look)) => self.await_catching_up(so_far, &look, cx),
            (Task::AffinityCarried { summary }, Input::Elapsed) => self.complete(summary, cx),
            (Task::Yield, Input::Observed(look)) => self.yield_traffic(&look, cx),
            (Task::Watch(watch), Input::Observed(look)) => self.watch(watch, &look, cx),
            (task, _) => self.awaiting(task),
        }
    }

    fn awaiting(&mut self, task: Task) -> Progress {
        self.task = task;
        Ok(())
    }

    /// Performs effects that give no input of their own.
    fn then(&mut self, task: Task, effects: impl IntoIterator<Item = Effect>, cx: &mut Context) -> Progress {
        cx.perform_and_go_on(effects);
        self.awaiting(task)
    }

    fn enter(&mut self, step: Step, cx: &mut Context) -> Progress {
        self.began = None;
        if step < Step::Yield {
            self.check_course(cx)?;
        }
        (self.journal.step, self.began) = (step, Some(cx.now.clock));
        self.save(cx);
        let attempt = Some(Attempt { to: self.journal.goal(), standby_since: self.journal.started });
        cx.announce(Event::Began { step, attempt, is_turning_back: self.journal.is_turning_back() });
        if step > Step::Switch {
            cx.follow_api(true);
        }
        let task = match step {
            Step::Prepare | Step::Serve | Step::Soak => {
                cx.perform([Effect::FinishCarrying]);
                cx.perform(self.felix.is_none().then_some(Effect::FindFelix));
                Task::Serve
            }
            Step::Carry => return self.then(Task::Carried, [Effect::CarryFlows], cx),
            Step::Switch => return self.begin_switch(cx),
            Step::Remove => Task::Remove,
            Step::Sync => {
                Task::Sync(Startup::new(self.journal.goal(), self.form), Waiting::for_sync(&self.journal, cx))
            }
            Step::Compare => return self.compare(Comparisons::default(), cx),
            Step::Tidy => return self.remove_objects(None, cx),
            Step::Yield => Task::Yield,
            Step::Watch => {
                cx.attempt(Effect::JudgeTraffic { has_yielded: true });
                Task::Watch(Watch::new(self.felix.clone().unwrap_or_default(), &self.journal))
            }
        };
        cx.observe(matches!(step, Step::Sync | Step::Yield));
        self.awaiting(task)
    }

    fn time_in_step(&self, cx: &Context) -> Duration {
        self.began.map_or(Duration::ZERO, |began| cx.since(began))
    }

    fn complete(&mut self, detail: String, cx: &mut Context) -> Progress {
        self.began
            .take()
            .into_iter()
            .for_each(|began| cx.end_step(self.journal.step, began, true, detail.clone()));
        self.go_on(cx)
    }

    fn go_on(&mut self, cx: &mut Context) -> Progress {
        let Journal { from, to, is_rollback, step, .. } = self.journal;
        let is_way_back = self.journal.is_turning_back();
        let is_judged =
            !is_way_back && !is_rollback && cx.options.soak.is_some_and(|soak| !soak.watch.is_zero());
        let later = Step::between(self.journal.leaving(), self.journal.goal(), is_judged)
            .into_iter()
            .skip_while(|&one| one != step);
        // A node that was only armed is left as it was found.
        if let Some(next) =
            later.skip(1).find(|&next| next != Step::Tidy || !is_way_back || self.journal.switched)
        {
            return self.enter(next, cx);
        }
        if !is_way_back && from != to {
            cx.attempt(Effect::SaveLastMove(LastMove { from, to, is_rollback, finished: cx.now.date }));
        }
        cx.attempt(Effect::Drain);
        cx.attempt(Effect::RemoveJournal);
        self.end(None, cx);
        Ok(())
    }

    /// A full disk stops the way there, but must not stop the way back.
    fn save(&mut self, cx: &mut Context) {
        self.journal.old_process = cx.followed.1.or(self.journal.old_process);
        let save = Effect::SaveJournal(Box::new(self.journal.clone()));
        if self.journal.is_turning_back() || self.journal.step >= Step::Yield {
            cx.attempt(save)
        } else {
            cx.perform([save])
        }
    }

    /// Fails if the node has to turn back. On the way back there is nowhere to turn.
    fn check_course(&self, cx: &mut Context) -> Progress {
        match cx.standby_lost.take() {
            lost if self.journal.is_turning_back() => {
                lost.into_iter().for_each(|lost| cx.caution(lost.message))
            }
            _ if cx.is_abort_asked => return Err(Failure::Aborted),
            lost => lost.map_or(Ok(()), Err)?,
        }
        Ok(())
    }

    fn serve(&self) -> Effect {
        Effect::Serve { with_ipvs: self.journal.involves(Mode::Ipvs) }
    }

    fn fail(&mut self, failure: Failure, cx: &mut Context) {
        let began = self.began.take();
        began.into_iter().for_each(|began| cx.end_step(self.journal.step, began, false, failure.to_string()));
        if self.journal.is_turning_back() && self.journal.step < Step::Switch {
            // The switch sees for itself whether a standby serves.
            self.go_on(cx).unwrap_or_else(|failure| self.give_up(failure, cx));
        } else {
            cx.perform_and_go_on([Effect::Diagnose]);
            self.task = Task::Diagnose(failure);
        }
    }

    fn give_up(&mut self, failure: Failure, cx: &mut Context) {
        // The new rules may be what fails the traffic, so not even a look comes first.
        if self.journal.step >= Step::Yield && self.journal.switched {
            cx.attempt(self.serve());
        }
        if self.journal.is_turning_back() {
            // They have not been accepted after all.
            if self.journal.step > Step::Compare {
                self.journal.step = Step::Compare;
                self.save(cx);
            }
            return self.end(Some(failure), cx);
        }
        cx.perform([Effect::CancelSwitch]);
        cx.announce(Event::TurnedBack(failure.clone()));
        (self.journal.direction, self.task) = (Direction::Back(failure), Task::ChooseFirstStep);
        cx.observe(!self.journal.switched);
    }

    fn end(&mut self, failure: Option<Failure>, cx: &mut Context) {
        cx.attempt(Effect::LetGo);
        cx.observe(false);
        self.task = Task::End(failure);
    }

    fn conclude(&self, failure: Option<Failure>, look: &Look, cx: &mut Context) -> Transition {
        let Journal { from, to, .. } = self.journal;
        let configured = look.observation.proxy().and_then(|proxy| Some(proxy.configured.as_ref()?.mode));
        if let Some(mode) = configured.filter(|&mode| failure.is_none() && mode != self.journal.goal()) {
            cx.caution(format!(
                "kube-proxy's configuration names {mode} mode, which it will take at its next start"
            ));
        }
        match (&self.journal.direction, failure) {
            (Direction::Forward, _) => {
                let message = format!("kube-proxy {}.", cx.report.change());
                if self.journal.is_rollback {
                    cx.finish_with_report(Phase::Succeeded, message)
                } else {
                    Transition::Soak(message)
                }
            }
            (Direction::Back(cause), None) => {
                cx.close_soak();
                let message = match (self.journal.is_restart(), look.process() != self.journal.old_process) {
                    (true, true) => format!(
                        "kube-proxy was restarted once more, and routes as before; real traffic was not judged again. The restart ended: {cause}."
                    ),
                    (true, false) => format!("kube-proxy runs as before. The restart ended: {cause}."),
                    _ => format!(
                        "kube-proxy is in {from} mode as before. The move to {to} mode ended: {cause}."
                    ),
                };
                cx.finish_with_report(Phase::RolledBack, message)
            }
            (Direction::Back(cause), Some(failure)) => {
                let standby = if look.has_standby {
                    "The standby goes on serving the Services"
                } else {
                    "No standby serves"
                };
                let (what, how) = match self.journal.is_restart() {
                    true => ("restart".to_owned(), "as it was before".to_owned()),
                    false => (format!("move to {to} mode"), format!("in {from} mode")),
                };
                let message = format!(
                    "The {what} failed: {cause}. The way back did too: {failure}. {standby}. \
                     Restart kube-proxy {how}, then run `proxyshift abort`; a running agent does that by itself."
                );
                cx.finish_with_report(Phase::Failed, message)
            }
        }
    }
}

/// A node that was only armed needs nothing more than its standby gone.
fn first_step(journal: &Journal, has_arrived: bool, look: &Look) -> Step {
    let is_nearly_there = has_arrived || (journal.is_turning_back() && !journal.switched);
    // The guard has yielded, and its copy may be weeks old.
    let was_left = !look.has_standby && !journal.is_turning_back() && journal.step >= Step::Switch;
    match look.shows_arrival(journal) {
        true if is_nearly_there => Step::Yield,
        true if was_left => Step::Compare,
        _ => Step::Serve,
    }
}

fn carried(Context { report, .. }: &Context) -> String {
    let lost = if report.flows_lost == 0 { String::new() } else { format!(", {} lost", report.flows_lost) };
    let (flows, held) = (counted(report.flows_carried, "flow"), report.longest_hold.as_secs_f64());
    format!("{flows}{lost}, held for at most {held:.2} s")
}
