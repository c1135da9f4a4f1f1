//! `migrate`, `rollback` and `abort` as requests.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_handover::{Error, Handover, Order, Pending, Report, abandon_soak, pending, soak_due};
use proxyshift_model::{Action, Mode, Phase, ProbeResult, Request, clipped};
use proxyshift_state::Lock;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{KEPT_SHOWN, Outcome, check, ended};

/// After a reboot the agent may be up before kube-proxy is.
const PROXY_START: Duration = Duration::from_secs(60);

/// Which handover a request runs, and where to. It is the summary of a running status, so that a
/// restart can tell a handover that has ended from one that never began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Course {
    to: Mode,
    standby_since: Timestamp,
}

impl Course {
    /// For a request that only takes up a soak, and so has no standby.
    pub fn of_soak(to: Mode) -> Course {
        Course { to, standby_since: Timestamp::UNIX_EPOCH }
    }

    pub fn of(handover: &Pending) -> Course {
        let to = if handover.failure.is_some() { handover.from } else { handover.to };
        Course { to, standby_since: handover.started }
    }
}

pub struct Task {
    pub request: Request,
    pub waived: BTreeSet<String>,
    pub room: usize,
    /// Set if an earlier run of the agent began it.
    pub course: Option<Course>,
    /// For an abort: the handover that was running when it came.
    pub interrupted: Option<Pending>,
}

pub struct Ending {
    pub outcome: Outcome,
    /// Only if a handover ran.
    pub report: Option<Report>,
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Ending {
        Ending { outcome, report: None }
    }
}

impl Ending {
    fn of(result: Result<Report, Error>, room: usize) -> Ending {
        let report = match result {
            Ok(report) => report,
            Err(error @ (Error::Refused(_) | Error::Unchecked(_))) => {
                return ended(Phase::Blocked, error.to_string()).into();
            }
            Err(error) => return ended(Phase::Failed, error.to_string()).into(),
        };
        let outcome = match (report.phase, &report.preflight) {
            (Phase::Blocked, Some(preflight)) => {
                Outcome { phase: Phase::Blocked, ..check::outcome(preflight, room) }
            }
            (phase, _) => Outcome { phase, message: report.message.clone(), summary: summary(&report) },
        };
        Ending { outcome, report: Some(report).filter(|report| report.from != report.to) }
    }
}

pub fn is_handover(action: Action) -> bool {
    matches!(action, Action::Migrate | Action::Rollback | Action::Abort)
}

/// Safe to repeat after a crash.
pub fn run(handover: Handover<'_>, lock: &Lock, task: Task) -> Ending {
    if task.request.action == Action::Abort {
        return abort(handover, lock, &task);
    }
    if let (Some(course), Ok(now)) = (task.course, pending(handover.state)) {
        // The way back from a failed soak has a standby of its own.
        let is_same = |now: &&Pending| {
            now.started == course.standby_since || (now.to == course.to && now.failure.is_some())
        };
        match now.as_ref().filter(is_same).map(Course::of) {
            None => {
                let outcome = ended_meanwhile(&handover, course.to);
                if outcome.phase != Phase::Succeeded || soak_due(handover.state) != Some(course.to) {
                    return outcome.into();
                }
            }
            // It had turned back, and asking again would send it forward.
            Some(now) if now.to != course.to => {
                let gone = || Err(Error::Failed("the handover's journal has gone".into()));
                return Ending::of(handover.abort(lock).transpose().unwrap_or_else(gone), task.room);
            }
            Some(_) => {}
        }
    }
    let order = Order { waived: task.waived, dry_run: false };
    let result = match task.request.action {
        Action::Rollback => handover.rollback(lock, &order),
        _ => handover.migrate(lock, task.request.mode.unwrap_or(Mode::Nftables), &order),
    };
    Ending::of(result, task.room)
}

/// Ends a handover that nobody runs.
pub fn settle(handover: Handover<'_>, lock: &Lock) -> Ending {
    match handover.settle(lock).transpose() {
        Some(result) => Ending::of(result, 0),
        None => ended(Phase::Succeeded, "No handover is unfinished any more.".into()).into(),
    }
}

fn abort(handover: Handover<'_>, lock: &Lock, task: &Task) -> Ending {
    let (observe, state) = (handover.observe, handover.state);
    if let Some(result) = handover.abort(lock).transpose() {
        let mut ending = Ending::of(result, task.room);
        if ending.outcome.phase == Phase::RolledBack {
            ending.outcome.phase = Phase::Succeeded;
        }
        return ending;
    }
    let abandoned = match abandon_soak(state, lock) {
        Ok(abandoned) => abandoned,
        Err(error) => return Ending::of(Err(error), task.room),
    };
    match &task.interrupted {
        Some(was) if observe().running_mode() == Some(was.to) => ended(
            Phase::Failed,
            format!("The handover to {} mode had already finished: use rollback.", was.to),
        ),
        Some(was) => ended(
            Phase::Succeeded,
            format!("The handover has turned back: kube-proxy is in {} mode.", was.from),
        ),
        None => ended(Phase::Succeeded, abandoned.unwrap_or_else(|| "No handover is running.".into())),
    }
    .into()
}

fn ended_meanwhile(handover: &Handover<'_>, to: Mode) -> Outcome {
    let start = Instant::now();
    let (phase, result) = loop {
        match (handover.observe)().running_mode() {
            Some(mode) if mode == to && handover.await_sync(to) => {
                break (Phase::Succeeded, format!("kube-proxy runs in {to} mode"));
            }
            Some(mode) if mode == to => {
                break (
                    Phase::Failed,
                    format!("kube-proxy has not synced its Services in {to} mode: see its log"),
                );
            }
            Some(mode) => {
                break (Phase::RolledBack, format!("kube-proxy runs in {mode} mode, not in {to} mode"));
            }
            None if start.elapsed() > PROXY_START => {
                break (Phase::Failed, "no kube-proxy shows its mode".into());
            }
            None => thread::sleep(Duration::from_secs(1)),
        }
    };
    ended(phase, format!("The handover had ended meanwhile, and {result}."))
}

fn summary(report: &Report) -> Value {
    fn first<'a>(lines: impl IntoIterator<Item = &'a String>) -> Value {
        lines.into_iter().take(KEPT_SHOWN).map(|line| clipped(line, 300)).collect()
    }
    let mut summary = json!(report);
    summary["preflight"] = json!(report.preflight.as_ref().map(|preflight| preflight.headline()));
    summary["parity"] = json!(report.parity.as_ref().map(ToString::to_string));
    summary["differences"] =
        first(report.parity.iter().flat_map(|parity| parity.failures.iter().chain(&parity.warnings)));
    for (name, probes) in [("probes_before", &report.probes_before), ("probes_after", &report.probes_after)] {
        summary[name] = json!((!probes.is_empty()).then(|| ProbeResult::tally(probes)));
    }
    summary["kept"] = first(&report.kept);
    if let Some(fields) = summary.as_object_mut() {
        fields.retain(|name, value| !value.is_null() && name != "phase" && name != "message");
    }
    summary
}
