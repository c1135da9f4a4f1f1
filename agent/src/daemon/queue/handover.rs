//! The requests that the runner runs, and how an abort gets through to them.

use proxyshift_driver::{pending, request_abort};
use proxyshift_handover::{self as handover, Attempt, Event, Options};
use proxyshift_model::{Action, Mode, Phase, Request, RequestStep, Status, Step, clipped, keys, printable};
use proxyshift_state::Error;
use serde_json::json;
use tracing::warn;

use super::{Queue, Waiting, asker, same_request};
use crate::{
    daemon::runner::Runner,
    requests::{Conclusion, Try, ended},
};

const LONGEST_NOTICES: usize = 2000;

impl Queue<'_> {
    pub fn is_in_handover(&self) -> bool {
        self.in_handover
    }

    pub fn note_progress(&mut self, event: &Event) {
        let Some(mut status) = self.ledger.latest().filter(|_| self.in_handover).cloned() else { return };
        // The latest comes first, so that it is never the one cut off.
        let after =
            |text: &str, earlier: &str| clipped(format!("{text} {earlier}").trim_end(), LONGEST_NOTICES);
        match event {
            Event::Began { step, attempt, is_turning_back } => {
                (status.step, status.turning_back, status.armed_until) =
                    (RequestStep::Handover(*step), *is_turning_back, None);
                // It prepares again after a wait for a slot, whose advice no longer holds.
                if *step == Step::Prepare {
                    status.message.clear();
                }
                if let (None, Some(attempt)) = (attempt_of(&status), attempt) {
                    status.summary = json!(attempt);
                }
            }
            Event::Ended(_) => return,
            Event::Notice(text) => status.message = after(text, &status.message),
            Event::Armed { instructions, until } => {
                (status.message, status.armed_until) = (after(instructions, &status.message), *until)
            }
            Event::TurnedBack(reason) => {
                (status.message, status.turning_back) =
                    (after(&format!("Turning back: {reason}."), ""), true);
                self.view
                    .send_modify(|view| view.announce(true, "HandoverTurningBack", status.message.clone()));
            }
        }
        self.show(status);
    }

    pub fn end_handover(&mut self, outcome: Conclusion, refresh: impl FnOnce()) {
        self.in_handover = false;
        if let Some(status) = self.ledger.latest().cloned() {
            self.conclude(status, outcome, refresh);
        }
    }

    /// An abort takes effect as it arrives. Its own turn only confirms that.
    pub(super) fn interrupt_for(&mut self, value: &str, shown: Option<&Status>, runner: &Runner) {
        if self.is_new_abort(value, shown) {
            self.interrupted =
                pending(&self.host.state).ok().flatten().map(|journal| (journal.from, journal.to));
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
            && self
                .waiting
                .iter()
                .any(|Waiting { value, shown, .. }| self.is_new_abort(value, shown.as_ref()))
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
    ) -> Option<Try> {
        let (earlier, gives_way) = (attempt_of(status), self.gives_way(status));
        if gives_way && earlier.is_none() {
            return Some(Try::Done(withdrawn()));
        }
        let soak = match status.soak.as_deref().map(proxyshift_model::period).transpose() {
            Err(problem)
                if matches!(request.action, Action::Migrate | Action::Restart) && earlier.is_none() =>
            {
                let message = format!("{} is no duration such as 10m: {problem}", keys::SOAK_ANNOTATION);
                return Some(Try::Done(ended(Phase::Rejected, message)));
            }
            soak => soak.unwrap_or_default(),
        };
        let aborts = request.action == Action::Abort;
        let lock = match self.host.state.lock() {
            Ok(lock) if !runner.is_running() => lock,
            Ok(_) | Err(Error::Busy(_)) => {
                if aborts && let Err(error) = self.abort_anothers() {
                    return Some(Try::Done(ended(Phase::Failed, error.to_string())));
                }
                return Some(Try::Busy);
            }
            Err(error) => return Some(Try::Done(ended(Phase::Failed, error.to_string()))),
        };
        let request = match request.action {
            Action::Abort => handover::Request::Abort { interrupted: self.interrupted.take() },
            Action::Restart => handover::Request::Restart,
            Action::Rollback => handover::Request::Rollback,
            _ => handover::Request::Migrate(request.mode.unwrap_or(Mode::Nftables)),
        };
        let options = Options {
            waived: status.waived.clone(),
            earlier: earlier.filter(|_| !aborts),
            ..Options::default()
        };
        runner.start(lock, request, options, soak, room, asker(status));
        if gives_way {
            runner.abort();
        }
        self.in_handover = true;
        self.show(Status { step: RequestStep::Running, message: String::new(), ..status.clone() });
        None
    }

    /// Asks whoever holds the lock to turn back, unless it already has.
    fn abort_anothers(&mut self) -> Result<(), proxyshift_driver::Error> {
        let running = pending(&self.host.state)?;
        if running.as_ref().is_none_or(|running| !running.is_turning_back()) {
            request_abort(&self.host.state)?;
        }
        self.interrupted = running.map(|journal| (journal.from, journal.to)).or(self.interrupted.take());
        Ok(())
    }
}

pub(super) fn withdrawn() -> Conclusion {
    ended(Phase::RolledBack, "Aborted while it waited for its turn.".into())
}

fn is_abort(value: &str) -> bool {
    value.parse::<Request>().is_ok_and(|request| request.action == Action::Abort)
}

fn attempt_of(status: &Status) -> Option<Attempt> {
    serde_json::from_value(status.summary.clone()).ok()
}
