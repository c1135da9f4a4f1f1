//! The routes of ipvs mode: backends from the virtual servers, the rest from rules and ipsets.

use std::{
    collections::{BTreeSet, HashMap},
    net::SocketAddr,
};

use ipnet::IpNet;
use proxyshift_kernel::{
    ipset::IpSet,
    ipvs::{Listener, VirtualServer},
};
use proxyshift_model::{Client, Family, Frontend, Handling, NodePortAddresses, Route};

use super::{Decoded, clients::Clients, dispatch::Entry, frame, rules::restriction, trace::Tracer};
use crate::{
    Assessment, Plane, catalogue,
    ipvs_sets::{IpvsSets, Key},
};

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
