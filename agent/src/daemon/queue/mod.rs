//! Runs each request value once, in the order of arrival.

mod handover;

use std::{collections::VecDeque, sync::Arc};

use jiff::Timestamp;
use proxyshift_driver::Host;
use proxyshift_model::{Action, Mode, Phase, Request, RequestStep, Status, printable};
use proxyshift_state::Error;
use tokio::sync::watch;
use tracing::{error, info, warn};

use super::{
    View,
    ledger::{Ledger, same_request},
    runner::Runner,
};
use crate::requests::{self, Conclusion, Context, Try, Waivers, ended};

const FILE: &str = "requests";
const MOST_WAITING: usize = 16;
/// Left free in a status for its end time, and for what a resumed or repeated one says first.
const SPARE_BYTES: usize = 400;

struct Waiting {
    value: String,
    asked_by: Option<String>,
    /// The status that the Node carried with it.
    shown: Option<Status>,
}

pub struct Queue<'a> {
    host: &'a Host,
    view: &'a watch::Sender<View>,
    ledger: Ledger,
    /// Why the ledger on disk must not be replaced.
    frozen: Option<Arc<Error>>,
    unsaved: bool,
    waiting: VecDeque<Waiting>,
    /// Set while the latest request is one that an earlier run began: what to say before its outcome.
    preface: Option<String>,
    /// The runner has the latest request.
    in_handover: bool,
    /// The modes of the handover that was under way when an abort came.
    interrupted: Option<(Mode, Mode)>,
}

impl<'a> Queue<'a> {
    pub fn open(host: &'a Host, view: &'a watch::Sender<View>) -> Queue<'a> {
        let (ledger, frozen) = match host.state.read::<Ledger>(FILE) {
            Ok(ledger) => (ledger.unwrap_or_default(), None),
            Err(error) => {
                error!(%error, "earlier requests are known only from the Node's status");
                (Ledger::default(), matches!(error, Error::TooNew { .. }).then(|| Arc::new(error)))
            }
        };
        let interrupted = ledger.latest().is_some_and(|status| !status.phase.is_final());
        let preface = interrupted.then(|| "Resumed after the agent restarted. ".to_owned());
        view.send_modify(|view| {
            view.status = ledger.latest().cloned();
            ledger.all().iter().for_each(|status| view.remember(status));
        });
        Queue {
            host,
            view,
            ledger,
            frozen,
            unsaved: false,
            waiting: VecDeque::new(),
            preface,
            in_handover: false,
            interrupted: None,
        }
    }

    pub fn offer(&mut self, value: String, asked_by: Option<String>, shown: Option<Status>, runner: &Runner) {
        self.interrupt_for(&value, shown.as_ref(), runner);
        self.waiting.push_back(Waiting { value, asked_by, shown });
        if self.waiting.len() > MOST_WAITING
            && let Some(Waiting { value, .. }) = self.waiting.pop_front()
        {
            let message = format!("{value}: dropped, as {MOST_WAITING} later requests are waiting");
            warn!("{}", printable(&message));
            self.view.send_modify(|view| view.announce(true, "RequestDropped", message));
        }
    }

    /// The change that was recovered is the interrupted request's work, which a second run will not see.
    pub fn note_recovery(&mut self, recovered: &str) {
        if let Some(preface) = &mut self.preface {
            *preface += &format!("{}. Then: ", recovered.trim_end_matches('.'));
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.ledger.latest().is_none_or(|status| status.phase.is_final())
    }

    /// Takes one step, and says whether it got anywhere. `refresh` runs before an outcome is shown.
    pub fn advance(&mut self, runner: &mut Runner, refresh: impl FnOnce()) -> bool {
        if self.unsaved {
            let _ = self.save();
        }
        if self.in_handover {
            return false;
        }
        if let Some(status) = self.ledger.latest().filter(|status| !status.phase.is_final()) {
            return self.attempt(status.clone(), runner, refresh);
        }
        let Some(Waiting { value, asked_by, shown }) = self.waiting.pop_front() else { return false };
        self.admit(self.with_waivers(Status { asked_by, ..Status::begin(&value, Timestamp::now()) }), shown);
        true
    }

    /// Until the Node has been seen, a resumed request keeps the waivers and the soak that it had.
    fn with_waivers(&self, status: Status) -> Status {
        let view = self.view.borrow();
        match view.waivers.clone() {
            Some(Waivers { ids, error }) => {
                Status { waived: ids, waiver_error: error, soak: view.soak.clone(), ..status }
            }
            None => status,
        }
    }

    fn admit(&mut self, status: Status, shown: Option<Status>) {
        let shown =
            shown.filter(|shown| shown.phase.is_final() && same_request(&shown.request, &status.request));
        if self.ledger.latest().is_some_and(|latest| latest.request == status.request) {
            return;
        }
        if let Some(earlier) = self.ledger.find(&status.request).cloned() {
            info!(request = %printable(&status.request), "request has already run");
            return self.show(repeated(earlier, status.request));
        }
        if let Some(shown) = shown {
            // The state directory is new, but the Node remembers.
            return self.show(Status { request: status.request, ..shown });
        }
        let request = match status.request.parse::<Request>() {
            Ok(request) => request,
            Err(error) => return self.conclude(status, ended(Phase::Rejected, error.to_string()), || ()),
        };
        self.ledger.put(status.clone());
        match self.save() {
            Err(problem) if request.action.changes_node() && request.action != Action::Abort => {
                let message = format!("Nothing was changed, as the request cannot be recorded: {problem}");
                self.conclude(status, ended(Phase::Failed, message), || ());
            }
            _ => {
                info!(%request, "request started");
                self.view.send_modify(|view| view.status = Some(status));
            }
        }
    }

    fn attempt(&mut self, status: Status, runner: &mut Runner, refresh: impl FnOnce()) -> bool {
        let status = self.with_waivers(status);
        let waivers = Waivers { ids: status.waived.clone(), error: status.waiver_error.clone() };
        let room = status.summary_room().saturating_sub(SPARE_BYTES);
        let attempt = match status.request.parse::<Request>() {
            Ok(request) if self.host.observe_only && request.action.changes_node() => Try::Done(ended(
                Phase::Blocked,
                format!("The agent runs with --observe-only, so it refuses {}.", request.action),
            )),
            Ok(request) if request.action.is_handover() => {
                match self.hand_over(&status, request, room, runner) {
                    Some(attempt) => attempt,
                    None => return false,
                }
            }
            Ok(request) => requests::run(
                &Context { host: self.host, waivers: &waivers, asked_by: &asker(&status), room },
                &request,
            ),
            Err(error) => Try::Done(ended(Phase::Rejected, format!("{error}"))),
        };
        let attempt = match attempt {
            Try::Busy if self.gives_way(&status) => Try::Done(handover::withdrawn()),
            attempt => attempt,
        };
        match attempt {
            Try::Done(outcome) => {
                self.conclude(status, outcome, refresh);
                return true;
            }
            Try::Busy if status.step == RequestStep::Waiting && self.ledger.latest() == Some(&status) => {}
            Try::Busy => {
                info!(request = status.request, "request waits for another change to end");
                let message = "Another proxyshift is changing this node".into();
                self.show(Status { step: RequestStep::Waiting, message, ..status });
            }
        }
        false
    }

    fn conclude(&mut self, status: Status, outcome: Conclusion, refresh: impl FnOnce()) {
        let message = self.preface.take().unwrap_or_default() + &outcome.message;
        let status = status.finish(outcome.phase, message, outcome.summary, Timestamp::now());
        info!(request = %printable(&status.request), phase = %status.phase, result = status.message, "request ended");
        self.keep(status.clone());
        refresh();
        let action = status.request.parse::<Request>().ok().map(|request| request.action);
        self.view.send_modify(|view| {
            *view.requests.entry((action, status.phase)).or_default() += 1;
            let message = format!("{}: {}", status.request, status.message);
            view.announce(status.phase != Phase::Succeeded, format!("Request{}", status.phase), message);
            view.remember(&status);
            view.status = Some(status);
        });
    }

    fn show(&mut self, status: Status) {
        self.keep(status.clone());
        self.view.send_modify(|view| view.status = Some(status));
    }

    fn keep(&mut self, status: Status) {
        self.ledger.put(status);
        if let Err(error) = self.save() {
            warn!(%error, "cannot record the request yet");
        }
    }

    fn save(&mut self) -> Result<(), Arc<Error>> {
        let saved = match &self.frozen {
            Some(reason) => Err(reason.clone()),
            None => self.host.state.write(FILE, &self.ledger).map_err(Arc::new),
        };
        self.unsaved = saved.is_err();
        saved
    }
}

fn asker(status: &Status) -> String {
    status.asked_by.clone().unwrap_or("an annotation".into())
}

/// An earlier outcome, marked so that nobody takes it for a new one.
fn repeated(earlier: Status, request: String) -> Status {
    if earlier.step == RequestStep::Repeated || earlier.phase == Phase::Rejected {
        return Status { request, ..earlier };
    }
    let message =
        format!("Not run again: give it a new @ID for that. At {:.0}: {}", earlier.started, earlier.message);
    Status { request, step: RequestStep::Repeated, message, ..earlier }
}
