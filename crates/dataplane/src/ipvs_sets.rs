use std::{
    collections::{HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use proxyshift_kernel::{Snapshot, ipset::IpSet};
use proxyshift_model::{Family, Frontend, Protocol};

use crate::catalogue;

pub(crate) type Key = (Option<IpAddr>, Option<u8>, Option<u16>);

/// The members of ipvs mode's ipsets, indexed.
pub(crate) struct IpvsSets(HashMap<String, HashSet<Key>>);

impl IpvsSets {
    pub fn new(snapshot: &Snapshot) -> IpvsSets {
        let read = snapshot
            .ipsets
            .items()
            .iter()
            .filter(|set| set.members.is_some() && catalogue::ipset(&set.name).is_some());
        let keys = |set: &IpSet| {
            set.members().iter().map(|member| (member.address, member.protocol, member.port)).collect()
        };
        IpvsSets(read.map(|set| (set.name.clone(), keys(set))).collect())
    }

    /// `None` if the set's members were not read.
    pub fn contains(&self, set: &IpSet, address: IpAddr, frontend: Frontend) -> Option<bool> {
        self.0
            .get(&set.name)
            .map(|members| has(members, SocketAddr::new(address, frontend.port), frontend.protocol))
    }

    pub fn has(&self, role: &str, address: SocketAddr, protocol: Protocol) -> bool {
        let members = self.0.get(&catalogue::ipset_name(Family::of(address.ip()), role));
        members.is_some_and(|members| has(members, address, protocol))
    }

    pub fn has_service(&self, frontend: Frontend) -> bool {
        let roles = ["CLUSTER-IP", "LOAD-BALANCER", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL"];
        frontend.ip().is_some_and(|ip| {
            roles.iter().any(|role| self.has(role, SocketAddr::new(ip, frontend.port), frontend.protocol))
        })
    }

    pub fn has_node_port(&self, address: SocketAddr, protocol: Protocol) -> bool {
        let roles: &[&str] = match protocol {
            Protocol::Tcp => &["NODE-PORT-TCP"],
            Protocol::Udp => &["NODE-PORT-UDP"],
            Protocol::Sctp => &["NODE-PORT-SCTP-HASH", "NODE-PORT-SCTP"],
        };
        roles.iter().any(|role| self.has(role, address, protocol))
    }
}

/// A set holds whole frontends, ports, or addresses.
fn has(members: &HashSet<Key>, address: SocketAddr, protocol: Protocol) -> bool {
    let (ip, port) = (Some(address.ip()), Some(address.port()));
    [(ip, Some(protocol.number()), port), (None, None, port), (ip, None, None)]
        .iter()
        .any(|key| members.contains(key))
}
