//! IPVS virtual servers, with all that it takes to make one again.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{Family, Protocol};

const PERSISTENT: u32 = 1;

/// What a virtual server listens to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listener {
    Address(Protocol, SocketAddr),
    Mark(Family, u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtualServer {
    pub listener: Listener,
    pub scheduler: String,
    pub flags: u32,
    /// Of persistence, in seconds.
    pub timeout: u32,
    pub netmask: u32,
    pub persistence_engine: Option<String>,
    pub real_servers: Vec<RealServer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RealServer {
    pub address: SocketAddr,
    /// 0 is NAT; the others are direct routing and tunnels.
    pub forwarding: u32,
    pub weight: u32,
    pub thresholds: (u32, u32),
    /// Type, port and flags.
    pub tunnel: (u8, u16, u16),
    #[serde(skip)]
    pub active_connections: u32,
}

impl Listener {
    pub fn family(self) -> Family {
        match self {
            Listener::Address(_, address) => Family::of(address.ip()),
            Listener::Mark(family, _) => family,
        }
    }
}

impl fmt::Display for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Listener::Address(protocol, address) => write!(f, "{address}/{protocol}"),
            Listener::Mark(family, mark) => write!(f, "{family} mark {mark:#x}"),
        }
    }
}

impl VirtualServer {
    /// For how many seconds a client keeps its real server.
    pub fn persistence(&self) -> Option<u32> {
        (self.flags & PERSISTENT != 0).then_some(self.timeout)
    }
}
