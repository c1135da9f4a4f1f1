//! What the machine has its driver do.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;
use proxyshift_model::{Mode, Parity, ProcessId, Step, VirtualServer};

use crate::{Attempt, Baseline, Failure, Journal, LastMove, Outcome, Timing};

/// The effects of one step are performed in order. The last one gives the next [`Input`](crate::Input),
/// and those before it give at most [`Fact`](crate::Fact)s. One that fails gives `Input::Failed`, and the
/// rest are dropped.
#[derive(Clone, Debug)]
pub enum Effect {
    Announce(Event),
    /// Its failure is only a caution.
    Try(Box<Effect>),
    /// Gives `Elapsed`, at once when an abort comes.
    Wait(Duration),
    Finish(Box<Result<Outcome, Failure>>),

    /// Gives `Loaded`.
    Load,
    SaveJournal(Box<Journal>),
    RemoveJournal,
    SaveLastMove(LastMove),
    SaveBaseline(Option<Baseline>),
    SaveRoutes,

    /// Gives `Observed`, after the pause. Only `with_rules` does it read the kernel's rules, which is slow on a large node.
    Observe {
        pause: Duration,
        with_rules: bool,
        process: Option<ProcessId>,
    },
    /// The preflight, with its rehearsal. Gives `Checked`.
    Check {
        to: Mode,
        is_rollback: bool,
    },
    /// Decodes the rules of the kube-proxy that was last observed. Gives `Copied`.
    CopyRules {
        to: Mode,
    },
    /// Gives `Probed`.
    Probe,
    Measure(Span),
    /// Gives `Compared`.
    Compare {
        modes: (Mode, Mode),
        carry_over_waived: bool,
        addresses: Vec<IpAddr>,
        earlier: Option<Parity>,
    },
    /// Once is enough: it goes on until the run ends.
    WatchServices,
    /// The same. It counts the traffic to the frontends of the kube-proxy that was last observed.
    StartWitness,
    JudgeTraffic {
        has_yielded: bool,
    },
    FindFelix,
    /// Learns why the kube-proxy that the switch started does not work.
    Diagnose,

    /// No label restarts kube-proxy in its own mode.
    FindSwitch {
        is_restart: bool,
    },
    /// Gives `Slot`. A rollback waits only for nodes that are seen to be moving.
    TakeSlot {
        is_rollback: bool,
    },
    ReleaseSlot,
    /// Restarts nothing yet, so that its process can be journalled first. Gives `SwitchPrepared`.
    PrepareSwitch {
        mode: Mode,
        is_way_back: bool,
    },
    StartSwitch,
    /// One that is still being tried is not tried again.
    CancelSwitch,
    KillCommand(ProcessId),

    /// Writes the standby, and keeps it there until `RemoveStandby` or `LetGo`.
    Serve {
        with_ipvs: bool,
    },
    /// Takes the last observed sync into the copy, and into a standby that serves.
    Follow {
        then_carry: bool,
    },
    /// Whether the copy takes the API's changes, as they come.
    FollowApi(bool),
    /// The copy stays, and stays current.
    RemoveStandby,
    /// Holds packets, and releases them before it ends.
    CarryFlows,
    /// Those that a crash left held.
    FinishCarrying,
    CarryAffinity,
    Drain,
    /// Puts them back whenever kube-proxy wipes them, until `LetGo`.
    KeepServers {
        servers: Vec<VirtualServer>,
        old_process: Option<ProcessId>,
    },
    LetGo,
    /// One mode's objects, or with `None` all residue. Gives `Removed`.
    Remove {
        mode: Option<Mode>,
        spared: Vec<VirtualServer>,
    },
}

/// What a reading of the signals covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    SinceStart,
    Instant,
    /// Since the first reading of this kind.
    Soak(Mode),
}

/// What happens, as it happens.
#[derive(Clone, Debug)]
pub enum Event {
    /// There is no attempt until the handover has a journal.
    Began {
        step: Step,
        attempt: Option<Attempt>,
        is_turning_back: bool,
    },
    Ended(Timing),
    /// Something that the operator must know now.
    Notice(String),
    /// Someone else must restart kube-proxy, before `until`.
    Armed {
        instructions: String,
        until: Option<Timestamp>,
    },
    TurnedBack(Failure),
}
