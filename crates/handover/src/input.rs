//! What the driver tells the machine.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use jiff::Timestamp;
use proxyshift_model::{
    Family, Mode, Observation, Parity, Postmortem, Preflight, ProbeResult, ProcessId, Reading, SyncState,
    Traffic, VirtualServer,
};

use crate::{Baseline, Fault, Journal, LastMove};

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub date: Timestamp,
    /// From any fixed moment. Unlike the date, it never jumps.
    pub clock: Duration,
}

#[derive(Clone, Debug)]
pub enum Input {
    Start,
    /// The only input that leaves the machine waiting for what it was waiting for.
    Fact(Fact),
    Failed(Fault),
    Elapsed,
    Loaded(Box<Records>),
    Observed(Look),
    /// With the addresses on which NodePorts answered after the rehearsal.
    Checked(Preflight, Vec<IpAddr>),
    /// What is in the way. `None` once this node may go ahead.
    Slot(Option<String>),
    Copied(Copied),
    Probed(Vec<ProbeResult>),
    /// With its process, if that would outlive a crash of ours.
    SwitchPrepared(Option<ProcessId>),
    Removed(Result<Removal, Fault>),
    Compared(Box<Compared>),
}

#[derive(Clone, Debug)]
pub enum Fact {
    AbortAsked,
    Caution(String),
    /// It was flushed, and cannot be written again.
    StandbyLost(Fault),
    Switch {
        can_restart: bool,
    },
    /// With the number of stuck connections that it has released.
    Serving(usize),
    /// The copy now has this sync, of this process.
    Followed {
        sync: Option<Timestamp>,
        process: Option<ProcessId>,
    },
    Carried(Carried),
    AffinityCarried(usize),
    Draining(usize),
    /// The longest that other programs' virtual servers can have been gone.
    ServersRestored(Duration),
    Felix(BTreeSet<i32>),
    Traffic(Traffic),
    Measured(Reading),
    Diagnosed(Postmortem),
}

/// The state directory.
#[derive(Clone, Debug)]
pub struct Records {
    pub boot_id: String,
    /// Of any boot. An error if it, or the routes that go with it, cannot be used.
    pub journal: Result<Option<Journal>, Fault>,
    pub history: Result<Option<LastMove>, Fault>,
    pub baseline: Option<Baseline>,
    pub frontends: usize,
}

#[derive(Clone, Debug)]
pub struct Look {
    pub observation: Observation,
    /// It has synced each family that the copy has, and those rules are in the kernel.
    pub is_synced: bool,
    /// Those of the copy.
    pub families: Vec<Family>,
    pub has_standby: bool,
    /// In some family, neither the standby nor any mode's rules have a frontend. Needs the rules.
    pub is_dark: bool,
    /// The process that was asked about.
    pub is_alive: bool,
    pub switch: SwitchStatus,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SwitchStatus {
    Working,
    /// Also if it was never started.
    Done,
    Failed(Fault),
    /// It has failed, and an earlier switch is known to stand.
    Refused(Fault),
}

#[derive(Clone, Debug, Default)]
pub struct Copied {
    pub frontends: usize,
    pub foreign_servers: Vec<VirtualServer>,
    /// What this move cannot keep.
    pub cautions: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Carried {
    pub flows: usize,
    /// Why each lost flow could not be created again.
    pub lost: Vec<String>,
    pub longest_hold: Duration,
    /// The kernel could not queue them.
    pub has_dropped_datagrams: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Removal {
    pub removed: usize,
    pub kept: usize,
    pub reasons: Vec<String>,
}

/// The running kube-proxy's routes, against the copy.
#[derive(Clone, Debug, Default)]
pub struct Compared {
    pub parity: Parity,
    pub frontends: usize,
    pub not_understood: Option<String>,
    /// One of the addresses that were asked about, on which NodePorts do not answer.
    pub dark_address: Option<IpAddr>,
    pub sync: Option<SyncState>,
    /// kube-proxy has changes that it has not synced.
    pub has_queued: bool,
}

impl Look {
    pub(crate) fn mode(&self) -> Option<Mode> {
        self.observation.running_mode()
    }

    pub(crate) fn is_synced_in(&self, mode: Mode) -> bool {
        self.is_synced && self.mode() == Some(mode)
    }

    pub(crate) fn shows_goal(&self, journal: &Journal) -> bool {
        self.observation.proxy().is_some_and(|proxy| journal.is_goal(proxy))
    }

    pub(crate) fn shows_arrival(&self, journal: &Journal) -> bool {
        self.is_synced && self.shows_goal(journal)
    }

    pub(crate) fn last_sync(&self) -> Option<Timestamp> {
        self.observation.proxy()?.sync.latest()
    }

    pub(crate) fn process(&self) -> Option<ProcessId> {
        self.observation.proxy()?.process_id()
    }

    /// Tells one kube-proxy from the next.
    pub(crate) fn identity(&self) -> Option<(Mode, Option<ProcessId>)> {
        self.observation.proxy().map(|proxy| (proxy.mode, proxy.process_id()))
    }
}
