//! The routes of ipvs mode: backends from the virtual servers, the rest from rules and ipsets.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    ipset::IpSet,
    ipvs::{Listener, VirtualServer},
};
use proxyshift_model::{Client, Family, Frontend, Handling, NodePortAddresses, Protocol, Route};

use super::{
    Decoded,
    dispatch::Entry,
    frame,
    rules::restriction,
    trace::{Clients, Tracer},
};
use crate::{Assessment, Plane, catalogue};

type Key = (Option<IpAddr>, Option<u8>, Option<u16>);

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
    pub(super) fn contains(&self, set: &IpSet, address: IpAddr, frontend: Frontend) -> Option<bool> {
        self.0
            .get(&set.name)
            .map(|members| has(members, SocketAddr::new(address, frontend.port), frontend.protocol))
    }

    fn has(&self, role: &str, address: SocketAddr, protocol: Protocol) -> bool {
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

/// kube-proxy's virtual servers. A NodePort has one on each of its addresses.
pub(super) fn servers(
    assessment: &Assessment,
    family: Family,
) -> impl Iterator<Item = (Frontend, SocketAddr, &VirtualServer)> {
    let sets = IpvsSets::new(&assessment.snapshot);
    assessment.virtual_servers().filter_map(move |(server, own)| match server.listener {
        Listener::Address(protocol, address) if own && server.listener.family() == family => {
            let exact = Frontend::at(address, protocol);
            let is_node_port = !sets.has_service(exact) && sets.has_node_port(address, protocol);
            Some((
                if is_node_port { Frontend::node_port(family, protocol, address.port()) } else { exact },
                address,
                server,
            ))
        }
        _ => None,
    })
}

pub(super) fn decode(assessment: &Assessment, plane: Plane, wanted: &dyn Fn(&Frontend) -> bool) -> Decoded {
    let snapshot = &assessment.snapshot;
    let mut tracer = Tracer::new(snapshot, Decoded::default());
    let Some(nat) = snapshot.table(&plane.nat_table()).filter(|nat| !nat.rules("KUBE-SERVICES").is_empty())
    else {
        tracer
            .decoded
            .not_understood
            .insert(format!("virtual servers without their rules in {}", plane.nat_table()));
        return tracer.decoded;
    };
    frame::check(snapshot, plane, &mut tracer.decoded);
    let members =
        |role| snapshot.ipset(&catalogue::ipset_name(plane.family, role)).map_or(&[][..], IpSet::members);
    tracer.decoded.map.closed_addresses =
        members("IPVS-IPS").iter().filter_map(|member| member.address).collect();

    let mut allowed: HashMap<Key, Vec<IpNet>> = members("LOAD-BALANCER-FW")
        .iter()
        .map(|member| ((member.address, member.protocol, member.port), Vec::new()))
        .collect();
    for member in members("LOAD-BALANCER-SOURCE-CIDR").iter().chain(members("LOAD-BALANCER-SOURCE-IP")) {
        let network = member.second_address.and_then(|address| match member.second_prefix {
            Some(prefix) => IpNet::new(address, prefix).ok(),
            None => Some(address.into()),
        });
        allowed
            .entry((member.address, member.protocol, member.port))
            .and_modify(|sources| sources.extend(network));
    }

    let mut node_port_addresses = BTreeSet::new();
    for (frontend, address, server) in
        servers(assessment, plane.family).filter(|(frontend, ..)| wanted(frontend))
    {
        let entries = nat.rules("KUBE-SERVICES").iter().map(|rule| Entry {
            chain: "KUBE-SERVICES",
            rule,
            action: &rule.action,
        });
        let mut outcome = tracer.trace(nat, frontend, Some(address.ip()), Clients::ALL, entries);
        if !outcome.backends.is_empty() || outcome.dropped.with(outcome.rejected) != Clients::NONE {
            tracer.decoded.not_understood.insert(format!("{frontend}, which a rule takes before IPVS does"));
        }
        // A real server with no weight is only draining.
        let serving = server.real_servers.iter().filter(|real| real.weight > 0);
        outcome.backends = serving.map(|real| (real.address, Clients::ALL)).collect();
        let [from_pod, from_host, from_outside] =
            Client::ALL.map(|client| outcome.forwarding(client).unwrap_or(Handling::Reject));
        let key = (Some(address.ip()), Some(frontend.protocol.number()), Some(address.port()));
        let allowed_sources = allowed.remove(&key).and_then(restriction);
        node_port_addresses.extend(frontend.ip().is_none().then_some(address.ip()));
        let route =
            Route { from_pod, from_host, from_outside, allowed_sources, affinity: server.persistence() };
        tracer.decoded.map.routes.insert(frontend, route);
    }
    tracer.decoded.map.node_port_addresses = NodePortAddresses::Only(node_port_addresses);
    tracer.decoded
}
