//! Why a handover does not begin, turns back, or cannot end.

use std::{fmt, net::IpAddr, time::Duration};

use humantime::format_duration;
use proxyshift_model::{Mode, Phase, Postmortem, Signal, Step, counted};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Failure {
    #[error("no kube-proxy is running, so there is nothing to hand over")]
    NoKubeProxy,
    #[error("could not check: {0}")]
    KubeProxyUnknown(String),
    #[error("kube-proxy was restarted while the move was being checked")]
    RestartedMeanwhile,
    #[error("no handover has moved this node: name the mode, with migrate --to")]
    NeverMoved,
    #[error("kube-proxy's process cannot be seen, so its restart could not be either")]
    ProcessHidden,
    #[error(
        "a handover from {from} to {to} mode is unfinished, at step {step}, and its standby may serve; if nothing runs it, finish it with `{}`, or abort",
        if .from == .to { "restart".to_owned() } else { format!("migrate --to {}", .to) }
    )]
    Unfinished { from: Mode, to: Mode, step: Step },
    #[error(
        "could not check: {0}. Any standby goes on serving: run `proxyshift abort` once kube-proxy has synced each IP family"
    )]
    Damaged(Fault),

    #[error("aborted")]
    Aborted,
    #[error("a move back was asked for")]
    MoveBackAsked,
    #[error("it was interrupted")]
    Interrupted,
    /// As an earlier process wrote it in the journal.
    #[error("{0}")]
    Recorded(String),

    #[error("nothing here can restart kube-proxy")]
    CannotRestart,
    #[error("no standby can be written, and without one a restart of kube-proxy would cut the Services off")]
    NoStandby,
    #[error("the earlier switch command, pid {0}, is still running")]
    CommandRuns(i32),
    #[error("waited {} in vain for {awaited}", format_duration(*.limit))]
    Timeout { limit: Duration, awaited: Awaited },
    #[error("kube-proxy came back in {found} mode, not {goal}")]
    WrongMode { found: Mode, goal: Mode },
    #[error("kube-proxy keeps restarting in {0} mode")]
    CrashLoop(Mode),
    #[error("no kube-proxy has started in {0} mode")]
    NeverStarted(Mode),
    #[error("kube-proxy started in {0} mode and ended before its first sync")]
    EndedEarly(Mode),
    #[error("kube-proxy no longer runs synced in {0} mode")]
    NoLongerSynced(Mode),
    #[error("{0}, and no kube-proxy runs")]
    NoneRuns(Fault),
    #[error("{0}, and kube-proxy has ended meanwhile")]
    EndedMeanwhile(Box<Failure>),
    #[error("{failure}{postmortem}")]
    Explained { failure: Box<Failure>, postmortem: Postmortem },

    #[error("parity is unchecked, as this in the new rules is not understood: {0}")]
    NotUnderstood(String),
    #[error("{mode} mode routes {} differently: {first}", counted(*.wrong, "frontend"))]
    RoutesDiffer { mode: Mode, wrong: usize, first: String },
    #[error("{0} mode routes no frontend as before, and there is no API to confirm that")]
    NothingLeft(Mode),
    #[error("real traffic that was answered no longer is: {}", .0.join(", "))]
    Unanswered(Vec<String>),
    #[error("NodePorts no longer answer on {0}, as the switch has changed nodePortAddresses")]
    DarkAddress(IpAddr),
    #[error("probes that passed before fail {situation}: {}", .probes.join(", "))]
    ProbesFail { situation: String, probes: Vec<String> },
    #[error("{} regressed from {} to {}", .0.name, .0.before, .0.after)]
    Regressed(Signal),
    #[error("kube-proxy no longer runs in {0} mode")]
    LeftMode(Mode),

    #[error(transparent)]
    Effect(#[from] Fault),
}

/// An effect has failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub kind: FaultKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// It would not be safe. Nothing was changed.
    Refused,
    /// Whether it is safe cannot be told. Nothing was changed.
    Unchecked,
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Awaited {
    Restart(Mode),
    Sync(Mode),
}

impl Failure {
    /// Of a request that ends with it.
    pub fn phase(&self) -> Phase {
        if self.kind() == FaultKind::Failed { Phase::Failed } else { Phase::Blocked }
    }

    pub fn kind(&self) -> FaultKind {
        use Failure::*;
        match self {
            NoKubeProxy | RestartedMeanwhile | ProcessHidden | NeverMoved | Unfinished { .. } => {
                FaultKind::Refused
            }
            KubeProxyUnknown(_) | Damaged(_) => FaultKind::Unchecked,
            Effect(fault) => fault.kind,
            _ => FaultKind::Failed,
        }
    }

    /// With kube-proxy's exit status and last words, if it is the cause or has ended unasked.
    pub(crate) fn explained_by(self, postmortem: Postmortem) -> Failure {
        use Failure::*;
        let failure = match self {
            Timeout { awaited: Awaited::Sync(_), .. }
            | CrashLoop(_)
            | NeverStarted(_)
            | EndedEarly(_)
            | NoLongerSynced(_)
            | NoneRuns(_)
            | LeftMode(_) => self,
            _ if postmortem.ending.is_some() => EndedMeanwhile(Box::new(self)),
            _ => return self,
        };
        Explained { failure: Box::new(failure), postmortem }
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Awaited::Restart(mode) => write!(f, "kube-proxy to be restarted in {mode} mode"),
            Awaited::Sync(mode) => write!(f, "a complete sync in {mode} mode"),
        }
    }
}
