//! Traffic that only kube-proxy's ACCEPT rules let through. nftables mode has no such rules.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, CtStates, Rule, Table, Test},
};
use proxyshift_model::{Family, Protocol};

use crate::{
    Neighbour, catalogue,
    ownership::is_link_local,
    walk::{Packet, walk},
};

/// One kind of packet that is dropped once kube-proxy's jump to `accept_chain` is gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Reliance {
    pub built_in: &'static str,
    pub accept_chain: &'static str,
    pub packet: Packet,
    /// The policy or the rule that would drop it.
    pub dropped_by: String,
    /// Other rules that may accept it, depending on what cannot be told from here.
    pub maybe_accepted_by: Vec<String>,
}

/// Judges one filter table. `pod_networks` make the imagined packets more exact.
pub fn reliances(snapshot: &Snapshot, table: &Table, pod_networks: &[IpNet]) -> Vec<Reliance> {
    let Some(family) = table.id.family.ip().filter(|_| table.id.name == "filter") else { return Vec::new() };
    let mut found = Vec::new();
    for (built_in, accept_chain) in
        [("FORWARD", "KUBE-FORWARD"), ("INPUT", "KUBE-NODEPORTS"), ("INPUT", "KUBE-NODE-PORT")]
    {
        let is_own = |chain: &str, rule: &Rule| catalogue::jump(&table.id, chain, rule).is_some();
        if !table
            .rules(built_in)
            .iter()
            .any(|rule| is_own(built_in, rule) && rule.action.chain() == Some(accept_chain))
        {
            continue;
        }
        let accepting = || table.rules(accept_chain).iter().filter(|rule| rule.action == Action::Accept);
        let packets = match built_in {
            "FORWARD" => forwarded(family, accepting(), pod_networks),
            _ => health_checks(snapshot, family, accepting()),
        };
        let arrivals = uplinks(snapshot, pod_networks);
        for packet in packets.iter().flat_map(|packet| arriving(packet, &arrivals)) {
            let fate = walk(snapshot, table, built_in, &packet, &is_own);
            if !fate.dropped || !walk(snapshot, table, built_in, &packet, &|_, _| false).may_be_accepted() {
                continue;
            }
            let accepts =
                fate.maybe.iter().filter(|step| !matches!(step.action, Action::Drop | Action::Reject));
            let describe = |chain, rule| format!("`{rule}` in chain {}", proxyshift_model::printable(chain));
            found.push(Reliance {
                built_in,
                accept_chain,
                packet,
                dropped_by: fate
                    .end
                    .map_or(format!("the DROP policy of {built_in}"), |step| describe(step.chain, step.rule)),
                maybe_accepted_by: accepts.map(|step| describe(step.chain, step.rule)).collect(),
            });
        }
    }
    found
}

/// An outside client's first packet on its way to a pod, the next ones, and the pod's answer.
fn forwarded<'a>(
    family: Family,
    accepting: impl Iterator<Item = &'a Rule>,
    pod_networks: &[IpNet],
) -> Vec<Packet> {
    let accepting: Vec<&Rule> = accepting.collect();
    if accepting.is_empty() {
        return Vec::new();
    }
    let mark = accepting.iter().flat_map(|rule| rule.required()).find_map(|test| match test {
        Test::Mark { value, .. } => Some(*value),
        _ => None,
    });
    let pod = pod_networks
        .iter()
        .find(|network| Family::of(network.addr()) == family)
        .and_then(|network| network.hosts().nth(2));
    let outside = Some(outside_address(family));
    let packet = |state: CtStates, mark, source, destination| Packet {
        source,
        destination,
        mark,
        from_local: Some(false),
        to_local: Some(false),
        ..Packet::new(family, state.with(CtStates::DNAT))
    };
    let exchange = [
        packet(CtStates::NEW, mark, outside, pod),
        packet(CtStates::ESTABLISHED, Some(0), outside, pod),
        packet(CtStates::ESTABLISHED, Some(0), pod, outside),
    ];
    [Protocol::Tcp, Protocol::Udp]
        .into_iter()
        .flat_map(|protocol| exchange.clone().map(|packet| Packet { protocol: Some(protocol), ..packet }))
        .collect()
}

/// The links by which the outside reaches this node.
fn uplinks<'a>(snapshot: &'a Snapshot, pod_networks: &[IpNet]) -> Vec<&'a str> {
    let is_outer = |address: &IpNet| {
        !address.addr().is_loopback()
            && !is_link_local(address)
            && !pod_networks.iter().any(|pods| pods.contains(&address.addr()))
    };
    let links = snapshot
        .links
        .items()
        .iter()
        .filter(|link| link.up && link.name != "lo" && Neighbour::of_link(&link.name).is_none());
    links.filter(|link| link.addresses.iter().any(is_outer)).map(|link| link.name.as_str()).take(8).collect()
}

/// The packet on each uplink: coming in from the outside, or going out to it.
fn arriving(packet: &Packet, uplinks: &[&str]) -> Vec<Packet> {
    let on = |link: &&str| match packet.destination == Some(outside_address(packet.family)) {
        true => Packet { out_interface: Some(link.to_string()), ..packet.clone() },
        false => Packet { in_interface: Some(link.to_string()), ..packet.clone() },
    };
    if uplinks.is_empty() { vec![packet.clone()] } else { uplinks.iter().map(on).collect() }
}

/// From the ranges set aside for documentation, so that no rule about a real network matches it.
fn outside_address(family: Family) -> IpAddr {
    match family {
        Family::V4 => IpAddr::from([203, 0, 113, 77]),
        Family::V6 => IpAddr::from([0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 0x77]),
    }
}

fn health_checks<'a>(
    snapshot: &Snapshot,
    family: Family,
    accepting: impl Iterator<Item = &'a Rule>,
) -> Vec<Packet> {
    let mut ports = BTreeSet::new();
    for test in accepting.flat_map(Rule::required) {
        match test {
            Test::DestinationPort(ranges) => ports.extend(ranges.iter().map(|range| *range.start())),
            Test::IpSet { index, .. } => {
                ports.extend(
                    snapshot
                        .ipset_at(*index)
                        .iter()
                        .flat_map(|set| set.members())
                        .filter_map(|member| member.port),
                );
            }
            _ => {}
        }
    }
    let packet = |port| Packet {
        protocol: Some(Protocol::Tcp),
        port: Some(port),
        mark: Some(0),
        from_local: Some(false),
        to_local: Some(true),
        ..Packet::new(family, CtStates::NEW)
    };
    ports.into_iter().map(packet).collect()
}
