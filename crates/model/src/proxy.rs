use std::{fmt, net::IpAddr, path::PathBuf};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Backend, Family, Flags, Mode, ProxyConfig, Release};

/// nftables mode puts a Service port's name in a comment, and nft refuses a longer one.
pub const LONGEST_PORT_NAME: usize = 128;

/// A pid, and its start in clock ticks since boot.
pub type ProcessId = (i32, u64);

/// What one look for this node's kube-proxy found.
#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// No kube-proxy runs in this network namespace.
    Absent,
    Running(Box<KubeProxy>),
    /// One may run, but what it does cannot be told. Holds the reason.
    Unknown(String),
}

impl Observation {
    pub fn proxy(&self) -> Option<&KubeProxy> {
        match self {
            Observation::Running(proxy) => Some(proxy),
            _ => None,
        }
    }

    pub fn running_mode(&self) -> Option<Mode> {
        self.proxy().map(|proxy| proxy.mode)
    }

    /// For a switch that gives kube-proxy another configuration than the one that it reads now.
    pub fn restarting_with(mut self, next: Option<StoredConfig>) -> Observation {
        if let (Observation::Running(proxy), Some(next)) = (&mut self, next) {
            proxy.stored = Some(next);
        }
        self
    }
}

/// A running kube-proxy.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct KubeProxy {
    /// The mode that the process runs in.
    pub mode: Mode,
    /// The mode that it would take at its next start. `None` when its configuration cannot be read.
    pub configured: Option<ConfiguredMode>,
    pub release: Option<Release>,
    /// `None` when only its port was found.
    pub process: Option<ProxyProcess>,
    pub sync: SyncState,
    /// The backend behind the `iptables` that this process runs.
    pub iptables_backend: Option<Backend>,
    /// The settings in force.
    #[serde(skip)]
    pub config: Option<ProxyConfig>,
    /// The settings that it would take at its next start.
    #[serde(skip)]
    pub stored: Option<StoredConfig>,
    /// What could not be read, in sentences.
    pub problems: Vec<String>,
}

impl KubeProxy {
    /// One of which nothing else is known.
    pub fn new(mode: Mode, sync: SyncState) -> KubeProxy {
        KubeProxy {
            mode,
            configured: None,
            release: None,
            process: None,
            sync,
            iptables_backend: None,
            config: None,
            stored: None,
            problems: Vec::new(),
        }
    }

    pub fn process_id(&self) -> Option<ProcessId> {
        self.process.as_ref().map(|process| (process.pid, process.start_ticks))
    }

    /// What it would start with; failing that, what it runs with.
    pub fn next_config(&self) -> Option<&ProxyConfig> {
        self.stored.as_ref().map(|stored| &stored.config).or(self.config.as_ref())
    }
}

/// A configuration as it stands now, which may have been edited since kube-proxy read it.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredConfig {
    pub config: ProxyConfig,
    /// The file that holds it, as kube-proxy names it; `None` for the command line.
    pub file: Option<PathBuf>,
    /// All that kube-proxy is given, also what `config` leaves out.
    pub flags: Flags,
    /// Its KubeProxyConfiguration. Without one, the flags count, whether or not they are in `file`.
    pub document: Option<Value>,
}

/// What kube-proxy reads of the cluster, apart from Services.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterNetwork {
    /// The Node's, in the order in which kube-proxy prefers them.
    pub node_addresses: Vec<IpAddr>,
    pub pod_ranges: Vec<IpNet>,
    pub service_ranges: Vec<IpNet>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ConfiguredMode {
    pub mode: Mode,
    /// The mode is unset, so `mode` is the default of this release.
    pub defaulted: bool,
    /// The file that says so; `None` for the command line.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProxyProcess {
    pub pid: i32,
    /// Clock ticks from boot to its start. With `pid` it names one process.
    pub start_ticks: u64,
    pub form: Form,
    pub program: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Process,
    Pod,
    /// Inside another program, as in k3s.
    Embedded,
}

/// When kube-proxy last completed a sync. `None` is "not yet".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "gauge", rename_all = "snake_case")]
pub enum SyncState {
    PerFamily {
        ipv4: Option<Timestamp>,
        ipv6: Option<Timestamp>,
    },
    /// Before about 1.33 one gauge serves both families, so it proves a sync of one of them only.
    Shared {
        last: Option<Timestamp>,
    },
    /// Its metrics cannot be read, or cannot be believed.
    Unknown {
        reason: String,
    },
}

impl SyncState {
    pub fn last(&self, family: Family) -> Option<Timestamp> {
        match (self, family) {
            (SyncState::PerFamily { ipv4, .. }, Family::V4) => *ipv4,
            (SyncState::PerFamily { ipv6, .. }, Family::V6) => *ipv6,
            (SyncState::Shared { last }, _) => *last,
            (SyncState::Unknown { .. }, _) => None,
        }
    }

    pub fn latest(&self) -> Option<Timestamp> {
        self.last(Family::V4).max(self.last(Family::V6))
    }
}

/// What a kube-proxy that failed has left to go by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Postmortem {
    /// Such as "exit status: 1".
    pub ending: Option<String>,
    pub log: Vec<String>,
    /// The command that shows its log, where we cannot read that.
    pub log_command: Option<String>,
}

/// It goes on from the sentence that says what went wrong.
impl fmt::Display for Postmortem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ending.iter().try_for_each(|ending| write!(f, " ({ending})"))?;
        self.log_command.iter().try_for_each(|command| write!(f, "; see `{command}`"))?;
        if self.log.is_empty() { Ok(()) } else { write!(f, "; its log says: {}", self.log.join("; ")) }
    }
}
