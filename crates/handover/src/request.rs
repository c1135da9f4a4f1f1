//! What a run of the machine is asked to do.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use proxyshift_model::{Criteria, Mode};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// With an unfinished handover, continues that or leads it back.
    Migrate(Mode),
    /// A handover to another kube-proxy of the same mode.
    Restart,
    /// To the mode that the node had before the last handover.
    Rollback,
    /// Leads an unfinished handover back. `interrupted` has the two modes of one that another process
    /// was running when the abort came.
    Abort { interrupted: Option<(Mode, Mode)> },
    /// Ends a handover that nobody runs, in whichever of its two modes kube-proxy has synced.
    Settle,
    /// Keeps the standby of a handover that nobody runs current, until it can yield to a healthy kube-proxy or
    /// is aborted. It switches nothing, and leaves the journal as it is.
    Guard,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub waived: BTreeSet<String>,
    /// Prepare, and stop there.
    pub dry_run: bool,
    /// For the switch and the first sync together. The way back gets as long again, and two minutes at least.
    pub timeout: Duration,
    /// What a move is judged by. With none, it is not.
    pub soak: Option<Soak>,
    /// Set if an earlier run began this very request.
    pub earlier: Option<Attempt>,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Soak {
    /// With zero the signals are compared once, and only reported.
    pub period: Duration,
    /// How long real traffic is watched before the journal ends. With zero it is only reported.
    pub watch: Duration,
    /// How long a signal must stay regressed to count.
    pub breach_for: Duration,
    pub criteria: Criteria,
}

impl Soak {
    const WATCH: Duration = Duration::from_secs(5);

    /// With no period, the soak is the watch alone.
    pub fn lasting(self, period: Option<Duration>) -> Soak {
        Soak {
            period: period.unwrap_or_default(),
            watch: period.unwrap_or(Soak::WATCH).min(Soak::WATCH),
            ..self
        }
    }
}

/// Which handover a request runs, and where to. With it, a restarted agent can tell a handover that
/// has ended from one that never began.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub to: Mode,
    /// The epoch, for a request that only takes up a soak.
    pub standby_since: Timestamp,
}
