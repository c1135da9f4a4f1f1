use std::io;

use proxyshift_handover::{Fault, FaultKind};
use proxyshift_model::Mode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the agent runs with --standalone")]
    Standalone,
    #[error("this node's name is not known: set NODE_NAME")]
    NoNodeName,
    #[error(transparent)]
    Api(#[from] proxyshift_cluster::Error),
    #[error("namespace {0} has no Lease proxyshift-slot-0 that the agent may read: install the chart again")]
    NoSlots(String),

    #[error("kube-proxy's DaemonSet is no longer split")]
    NotSplit,
    #[error("the split is not whole: {0}. See `kubectl proxyshift status`")]
    BrokenSplit(String),
    #[error("neither of kube-proxy's DaemonSets runs {0} mode")]
    NoDaemonSet(Mode),
    #[error("this node's DaemonSet already names {0} mode, so no flip of its label would restart kube-proxy")]
    NothingToFlip(Mode),
    #[error("the switch command cannot be started: {0}")]
    CommandNotStarted(io::Error),
    #[error("the switch command failed ({status}){last_words}")]
    CommandFailed { status: std::process::ExitStatus, last_words: String },

    #[error("no kube-proxy is running")]
    NoKubeProxy,
    #[error("kube-proxy has not completed a sync in {0} mode")]
    NotSynced(Mode),
    #[error("this is not understood: {0}")]
    NotUnderstood(String),
    #[error("the unfinished handover's routes are missing")]
    NoRoutes,
    #[error("real traffic is not counted, for which Linux 5.12 is needed: {0}")]
    NoWitness(proxyshift_standby::Error),
    #[error("cannot start a thread: {0}")]
    Thread(io::Error),
    #[error(transparent)]
    Standby(#[from] proxyshift_standby::Error),
    #[error(transparent)]
    CarryOver(#[from] proxyshift_carry_over::Error),
    #[error(transparent)]
    Cleanup(#[from] proxyshift_cleanup::Error),
    #[error(transparent)]
    State(#[from] proxyshift_state::Error),
    #[error(transparent)]
    Kernel(#[from] proxyshift_kernel::Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Fault {
        use Error::*;
        use proxyshift_standby::Error::{NotUnderstood, Unread};
        let kind = match error {
            NoSlots(_)
            | NotSplit
            | BrokenSplit(_)
            | NoDaemonSet(_)
            | NothingToFlip(_)
            | NoKubeProxy
            | NotSynced(_)
            | Standby(NotUnderstood(_)) => FaultKind::Refused,
            Api(_) | Standby(Unread(_)) => FaultKind::Unchecked,
            _ => FaultKind::Failed,
        };
        let preface = if kind == FaultKind::Unchecked { "could not check: " } else { "" };
        Fault { kind, message: format!("{preface}{error}") }
    }
}
