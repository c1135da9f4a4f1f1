use std::fmt;

use std::net::IpAddr;

use ipnet::IpNet;
use jiff::Timestamp;
use proxyshift_kernel::{ipvs::VirtualServer, sysctl};
use proxyshift_model::{Mode, ProbeResult};
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{Error, Step};

const FILE: &str = "handover.journal";
const HISTORY_FILE: &str = "handover.last";

/// Exists from before the standby serves until it has gone. It never holds a command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub boot_id: String,
    pub from: Mode,
    pub to: Mode,
    pub step: Step,
    pub started: Timestamp,
    /// Why it turned back. From then on the goal is `from`.
    pub failure: Option<String>,
    /// Something was asked to restart kube-proxy, so its configuration may have changed.
    pub switched: bool,
    /// The switch's latest process: its pid and start time.
    pub switch_process: Option<(i32, u64)>,
    /// The kube-proxy whose rules the standby copies: its pid and start time.
    pub old_process: Option<(i32, u64)>,
    /// Neighbours' virtual servers.
    pub bystanders: Vec<VirtualServer>,
    /// From the old configuration. Only an earlier release that takes this journal up needs it.
    pub exclude_cidrs: Vec<IpNet>,
    /// `config-carry-over` was waived.
    pub ignore_masquerade: bool,
    /// Where NodePorts must go on answering, as they did in the rehearsal.
    #[serde(default)]
    pub node_port_addresses: Vec<IpAddr>,
    /// Those that passed before it began.
    #[serde(default)]
    pub probes: Vec<ProbeResult>,
    pub is_rollback: bool,
}

impl Document for Journal {
    const KIND: &'static str = "handover-journal";
    const VERSION: u32 = 1;
}

impl Journal {
    pub fn goal(&self) -> Mode {
        if self.failure.is_some() { self.from } else { self.to }
    }

    /// One from an earlier boot is no journal: the kernel has forgotten all that it is about.
    pub fn read(state: &StateDir) -> Result<Option<Journal>, Error> {
        let boot_id = sysctl::boot_id()?;
        Ok(state.read::<Journal>(FILE)?.filter(|journal| journal.boot_id == boot_id))
    }

    pub fn write(&self, state: &StateDir) -> Result<(), Error> {
        Ok(state.write(FILE, self)?)
    }

    pub fn end(state: &StateDir) -> Result<(), Error> {
        Ok(state.remove(FILE)?)
    }
}

/// A handover that has begun and not ended, in this process or any other.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pending {
    pub from: Mode,
    pub to: Mode,
    pub step: Step,
    /// The standby has served since then.
    pub started: Timestamp,
    pub failure: Option<String>,
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pending { from, to, step, .. } = self;
        write!(
            f,
            "a handover from {from} to {to} mode is unfinished, at step {step}, and its standby may serve; if nothing runs it, finish it with `migrate --to {to}`, or abort"
        )
    }
}

impl From<&Journal> for Pending {
    fn from(journal: &Journal) -> Pending {
        let Journal { from, to, step, started, .. } = *journal;
        Pending { from, to, step, started, failure: journal.failure.clone() }
    }
}

pub fn pending(state: &StateDir) -> Result<Option<Pending>, Error> {
    Ok(Journal::read(state)?.as_ref().map(Pending::from))
}

/// The last handover that changed the mode. It outlives a reboot, for `rollback`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct History {
    pub from: Mode,
    pub to: Mode,
    pub is_rollback: bool,
    pub finished: Timestamp,
}

impl Document for History {
    const KIND: &'static str = "handover-history";
    const VERSION: u32 = 1;
}

impl History {
    /// A handover that a reboot cut short counts, if kube-proxy came up in its new mode.
    pub fn read(state: &StateDir, running: Option<Mode>) -> Result<Option<History>, Error> {
        match state.read::<Journal>(FILE).ok().flatten().filter(|journal| Some(journal.to) == running) {
            Some(Journal { from, to, is_rollback, started, .. }) => {
                Ok(Some(History { from, to, is_rollback, finished: started }))
            }
            None => Ok(state.read(HISTORY_FILE)?),
        }
    }

    pub fn write(&self, state: &StateDir) -> Result<(), Error> {
        Ok(state.write(HISTORY_FILE, self)?)
    }
}
