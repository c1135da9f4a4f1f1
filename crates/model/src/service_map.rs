//! What a node does with Service traffic, in terms that no mode owns.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Family, Protocol};

/// One IP family's Services.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceMap {
    #[serde(with = "pairs")]
    pub routes: BTreeMap<Frontend, Route>,
    /// How traffic from pods is told from the rest. `None` when no rule asks.
    pub pods: Option<PodTraffic>,
    /// The packet mark that asks for masquerading.
    pub masquerade_mark: Option<u32>,
    pub node_port_addresses: NodePortAddresses,
    /// Addresses whose other ports are refused.
    pub closed_addresses: BTreeSet<IpAddr>,
    /// Service ranges whose unallocated addresses are dropped.
    pub dropped_ranges: BTreeSet<IpNet>,
}

/// What a client connects to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Frontend {
    pub address: FrontendAddress,
    pub protocol: Protocol,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FrontendAddress {
    Ip(IpAddr),
    /// Each of the [`NodePortAddresses`].
    NodePort(Family),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub from_pod: Handling,
    pub from_host: Handling,
    pub from_outside: Handling,
    /// Everyone else is dropped.
    pub allowed_sources: Option<BTreeSet<IpNet>>,
    /// For how many seconds a client keeps its backend.
    pub affinity: Option<u32>,
}

/// A client is a pod if the pod test says so, else the host if its address is the node's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Client {
    Pod,
    Host,
    Outside,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Handling {
    /// To one of these, which are sorted. A backend that calls itself is always masqueraded.
    Forward {
        backends: Vec<SocketAddr>,
        masquerade: bool,
    },
    Reject,
    Drop,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PodTraffic {
    Sources(Vec<IpNet>),
    Interface(String),
    InterfacePrefix(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodePortAddresses {
    AllLocal { loopback: bool },
    Only(BTreeSet<IpAddr>),
}

impl Default for NodePortAddresses {
    fn default() -> Self {
        NodePortAddresses::Only(BTreeSet::new())
    }
}

impl NodePortAddresses {
    /// Whether NodePorts answer on this address of the node.
    pub fn include(&self, local: IpAddr) -> bool {
        match self {
            NodePortAddresses::AllLocal { loopback } => *loopback || !local.is_loopback(),
            NodePortAddresses::Only(addresses) => addresses.contains(&local),
        }
    }
}

impl Frontend {
    pub fn at(destination: SocketAddr, protocol: Protocol) -> Frontend {
        Frontend { address: FrontendAddress::Ip(destination.ip()), protocol, port: destination.port() }
    }

    pub fn node_port(family: Family, protocol: Protocol, port: u16) -> Frontend {
        Frontend { address: FrontendAddress::NodePort(family), protocol, port }
    }

    pub fn ip(self) -> Option<IpAddr> {
        match self.address {
            FrontendAddress::Ip(address) => Some(address),
            FrontendAddress::NodePort(_) => None,
        }
    }

    pub fn family(self) -> Family {
        match self.address {
            FrontendAddress::Ip(address) => Family::of(address),
            FrontendAddress::NodePort(family) => family,
        }
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            FrontendAddress::Ip(address) => {
                write!(f, "{}/{}", SocketAddr::new(address, self.port), self.protocol)
            }
            FrontendAddress::NodePort(family) => {
                write!(f, "{family} NodePort {}/{}", self.port, self.protocol)
            }
        }
    }
}

impl Client {
    pub const ALL: [Client; 3] = [Client::Pod, Client::Host, Client::Outside];
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Client::Pod => "a pod",
            Client::Host => "the host",
            Client::Outside => "outside",
        })
    }
}

impl fmt::Display for Handling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Handling::Forward { backends, masquerade } => {
                let first: Vec<String> = backends.iter().take(3).map(SocketAddr::to_string).collect();
                let more = backends
                    .len()
                    .checked_sub(4)
                    .map_or(String::new(), |rest| format!(" and {} more", rest + 1));
                write!(
                    f,
                    "{} to {}{more}",
                    if *masquerade { "masqueraded" } else { "sent" },
                    first.join(", ")
                )
            }
            Handling::Reject => f.write_str("rejected"),
            Handling::Drop => f.write_str("dropped"),
        }
    }
}

impl Route {
    pub fn handling(&self, client: Client) -> &Handling {
        match client {
            Client::Pod => &self.from_pod,
            Client::Host => &self.from_host,
            Client::Outside => &self.from_outside,
        }
    }

    /// Every backend that some client can reach.
    pub fn backends(&self) -> BTreeSet<SocketAddr> {
        Client::ALL.into_iter().flat_map(|client| self.handling(client).backends()).copied().collect()
    }
}

impl Handling {
    pub fn masquerades(&self) -> bool {
        matches!(self, Handling::Forward { masquerade: true, .. })
    }

    pub fn backends(&self) -> &[SocketAddr] {
        match self {
            Handling::Forward { backends, .. } => backends,
            _ => &[],
        }
    }
}

/// JSON has only text keys, so the routes are stored as a list.
mod pairs {
    use super::*;

    type Routes = BTreeMap<Frontend, Route>;

    pub fn serialize<S: serde::Serializer>(routes: &Routes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(routes)
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Routes, D::Error> {
        Ok(Vec::<(Frontend, Route)>::deserialize(deserializer)?.into_iter().collect())
    }
}
