//! The requests that the runner runs, and how an abort gets through to them.

use proxyshift_handover::{Step, pending, request_abort};
use proxyshift_model::{Action, Phase, Request, Status, clipped, keys, printable};
use proxyshift_state::Error;
use serde_json::json;
use tracing::warn;

use super::{Queue, same_request};
use crate::{
    daemon::runner::{Progress, Runner},
    requests::{
        Attempt, Outcome, ended,
        handover::{self, Course, Task},
    },
};

const LONGEST_NOTICES: usize = 2000;

impl Queue<'_> {
    pub fn is_in_handover(&self) -> bool {
        self.in_handover
    }

    pub fn note_progress(&mut self, progress: &Progress) {
        let Some(mut status) = self.ledger.latest().filter(|_| self.in_handover).cloned() else { return };
        match progress {
            Progress::Began(step, course) => {
                status.step = step.to_string();
                // It prepares again after a wait for a slot, whose advice no longer holds.
                if *step == Step::Prepare {
                    status.message.clear();
                }
                if let (None, Some(course)) = (course_of(&status), course) {
                    status.summary = json!(course);
                }
            }
            Progress::Ended(_) => return,
            // The latest comes first, so that it is never the one cut off.
            Progress::Notice(text) => {
                status.message = clipped(format!("{text} {}", status.message).trim_end(), LONGEST_NOTICES);
            }
            Progress::TurnedBack(text) => status.message = clipped(text, LONGEST_NOTICES),
        }
        self.show(status);
    }

    pub fn end_handover(&mut self, outcome: Outcome, refresh: impl FnOnce()) {
        self.in_handover = false;
        if let Some(status) = self.ledger.latest().cloned() {
            self.conclude(status, outcome, refresh);
        }
    }

    /// An abort takes effect as it arrives. Its own turn only confirms that.
    pub(super) fn interrupt_for(&mut self, value: &str, shown: Option<&Status>, runner: &Runner) {
        if self.is_new_abort(value, shown) {
            self.interrupted = pending(&self.host.state).ok().flatten();
            runner.abort();
        } else if is_abort(value)
            && self.in_handover
            && self.ledger.latest().is_some_and(|latest| !same_request(&latest.request, value))
        {
            let message = format!("{value} has already run, and aborts nothing now: give it a new @ID");
            warn!("{}", printable(&message));
            self.view.send_modify(|view| view.announce(true, "AbortIgnored", message));
        }
    }

    /// Whether an abort waits behind this request.
    pub(super) fn gives_way(&self, status: &Status) -> bool {
        !is_abort(&status.request)
            && self.waiting.iter().any(|(value, shown)| self.is_new_abort(value, shown.as_ref()))
    }

    fn is_new_abort(&self, value: &str, shown: Option<&Status>) -> bool {
        let is_shown =
            shown.is_some_and(|shown| shown.phase.is_final() && same_request(&shown.request, value));
        is_abort(value) && self.ledger.find(value).is_none() && !is_shown
    }

    /// `None` once the runner has it.
    pub(super) fn hand_over(
        &mut self,
        status: &Status,
        request: Request,
        room: usize,
        runner: &mut Runner,
    ) -> Option<Attempt> {
        let (course, gives_way) = (course_of(status), self.gives_way(status));
        if gives_way && course.is_none() {
            return Some(Attempt::Done(withdrawn()));
        }
        let soak = match status.soak.as_deref().map(proxyshift_model::period).transpose() {
            Err(problem) if request.action == Action::Migrate && course.is_none() => {
                let message = format!("{} is no duration such as 10m: {problem}", keys::SOAK_ANNOTATION);
                return Some(Attempt::Done(ended(Phase::Rejected, message)));
            }
            soak => soak.unwrap_or_default(),
        };
        let aborts = request.action == Action::Abort;
        let lock = match self.host.state.lock() {
            Ok(lock) if !runner.is_running() => lock,
            Ok(_) | Err(Error::Busy(_)) => {
                if aborts && let Err(error) = self.abort_anothers() {
                    return Some(Attempt::Done(ended(Phase::Failed, error.to_string())));
                }
                return Some(Attempt::Busy);
            }
            Err(error) => return Some(Attempt::Done(ended(Phase::Failed, error.to_string()))),
        };
        let interrupted = self.interrupted.take_if(|_| aborts);
        let task = Task { request, waived: status.waived.clone(), room, course, interrupted };
        runner.start(lock, soak, move |node, lock| handover::run(node, lock, task));
        if gives_way {
            runner.abort();
        }
        self.in_handover = true;
        self.show(Status { step: "running".into(), message: String::new(), ..status.clone() });
        None
    }

    /// Asks whoever holds the lock to turn back, unless it already has.
    fn abort_anothers(&mut self) -> Result<(), proxyshift_handover::Error> {
        let running = pending(&self.host.state)?;
        if running.as_ref().is_none_or(|running| running.failure.is_none()) {
            request_abort(&self.host.state)?;
        }
        self.interrupted = running.or(self.interrupted.take());
        Ok(())
    }
}

pub(super) fn withdrawn() -> Outcome {
    ended(Phase::RolledBack, "Aborted while it waited for its turn.".into())
}

fn is_abort(value: &str) -> bool {
    value.parse::<Request>().is_ok_and(|request| request.action == Action::Abort)
}

fn course_of(status: &Status) -> Option<Course> {
    serde_json::from_value(status.summary.clone()).ok()
}
