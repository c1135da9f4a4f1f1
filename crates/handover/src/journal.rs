//! What outlives the process. None of it ever holds a command.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use jiff::Timestamp;
use proxyshift_model::{KubeProxy, Mode, ProbeResult, ProcessId, Reading, Step, VirtualServer};
use serde::{Deserialize, Serialize};

use crate::Failure;

/// The state of a handover, from before its standby serves until that has gone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub boot_id: String,
    pub from: Mode,
    pub to: Mode,
    pub step: Step,
    /// The standby has served since then.
    pub started: Timestamp,
    #[serde(rename = "failure")]
    pub direction: Direction,
    /// Something was asked to restart kube-proxy, so its configuration may have changed.
    pub switched: bool,
    /// The switch's latest command.
    pub switch_process: Option<ProcessId>,
    /// The kube-proxy whose rules the standby copies.
    pub old_process: Option<ProcessId>,
    /// The kube-proxy that a restart has turned back from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rejected_process: Option<ProcessId>,
    /// Other programs' virtual servers.
    #[serde(rename = "bystanders")]
    pub foreign_servers: Vec<VirtualServer>,
    /// Of the old configuration.
    pub exclude_cidrs: Vec<IpNet>,
    #[serde(rename = "ignore_masquerade")]
    pub carry_over_waived: bool,
    /// Where NodePorts must go on answering, as they did in the rehearsal.
    #[serde(default)]
    pub node_port_addresses: Vec<IpAddr>,
    /// Those that passed before it began.
    #[serde(default)]
    pub probes: Vec<ProbeResult>,
    pub is_rollback: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Option<String>", into = "Option<String>")]
pub enum Direction {
    Forward,
    Back(Failure),
}

/// The last handover that changed the mode. It outlives a reboot, for a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastMove {
    pub from: Mode,
    pub to: Mode,
    pub is_rollback: bool,
    pub finished: Timestamp,
}

/// How the node did before the last move.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub from: Mode,
    pub to: Mode,
    pub reading: Reading,
    /// A soak was asked for, and has not come to a verdict.
    pub soak_due: bool,
}

impl Journal {
    pub fn is_turning_back(&self) -> bool {
        self.direction != Direction::Forward
    }

    pub fn goal(&self) -> Mode {
        if self.is_turning_back() { self.from } else { self.to }
    }

    /// The one of its two modes that is not the goal.
    pub fn leaving(&self) -> Mode {
        if self.is_turning_back() { self.to } else { self.from }
    }

    pub fn is_restart(&self) -> bool {
        self.from == self.to
    }

    /// Whether this is a kube-proxy that it may end with. In a restart only the process tells.
    pub fn is_goal(&self, proxy: &KubeProxy) -> bool {
        let leaving = if self.is_turning_back() { self.rejected_process } else { self.old_process };
        proxy.mode == self.goal()
            && !(self.is_restart() && leaving.is_some() && proxy.process_id() == leaving)
    }

    /// For the kube-proxy that runs as it turns back.
    pub(crate) fn reject(&mut self, process: Option<ProcessId>) {
        self.rejected_process = process.filter(|_| self.is_restart() && process != self.old_process);
    }

    /// Whether the standby copies this one's rules.
    pub fn is_origin(&self, proxy: &KubeProxy) -> bool {
        proxy.mode == self.from && (!self.is_restart() || proxy.process_id() == self.old_process)
    }

    pub fn involves(&self, mode: Mode) -> bool {
        [self.from, self.to].contains(&mode)
    }
}

impl fmt::Display for Journal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Failure::Unfinished { from: self.from, to: self.to, step: self.step }.fmt(f)
    }
}

impl From<Option<String>> for Direction {
    fn from(cause: Option<String>) -> Direction {
        cause.map_or(Direction::Forward, |cause| Direction::Back(Failure::Recorded(cause)))
    }
}

impl From<Direction> for Option<String> {
    fn from(direction: Direction) -> Option<String> {
        if let Direction::Back(cause) = direction { Some(cause.to_string()) } else { None }
    }
}
