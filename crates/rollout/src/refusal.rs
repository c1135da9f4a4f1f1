use proxyshift_model::Mode;

/// Why a rollout or a rollback does not begin, or stops. Each list of nodes is from [`some_of`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("these nodes have no agent, or a stale one: {0}. Install it there, or leave them out with -l")]
    NoAgent(String),
    #[error("these nodes' agents only observe: {0}. Turn the chart's observeOnly off")]
    OnlyObserving(String),
    #[error("kube-proxy's DaemonSet is not split: run `kubectl proxyshift prepare --to {0}` first")]
    NotSplit(Mode),
    #[error("the cluster is split, so agents would flip their labels: leave --arm-all out")]
    Split,
    #[error("the split is not whole: {0}. Run `kubectl proxyshift prepare`")]
    BrokenSplit(String),
    #[error("neither of kube-proxy's DaemonSets runs {0} mode: finalize, then prepare --to {0}")]
    NoDaemonSet(Mode),
    #[error(
        "these nodes breached a criterion in their soak, and have not gone back: {0}. Run rollback for them first"
    )]
    Breached(String),
    #[error(
        "these nodes are not Ready, and their move may be why: {0}. Mend them, or leave them out with -l"
    )]
    DownSinceMove(String),
    #[error("one change restarts every kube-proxy here, and these nodes would not be armed: {0}")]
    Unarmed(String),
    #[error("a failed handover's standby still serves on {0}: see `status -o wide`")]
    Stranded(String),
    #[error("some of these nodes came from {0} mode and some from {1} mode: choose with -l")]
    MixedModes(Mode, Mode),
    #[error("{node}: {outcome}. {message}")]
    NodeFailed { node: String, outcome: String, message: String },
    #[error("{0} is not Ready since its move")]
    NotReady(String),
    #[error("{0} no longer shows {1} mode")]
    LeftMode(String, Mode),
}

/// `a, b, c and 4 more`
pub fn some_of<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(5).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
