//! Traffic that only kube-proxy's ACCEPT rules let through. nftables mode has no such rules.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    links::Link,
    ruleset::{Action, CtStates, Rule, Table, Test},
};
use proxyshift_model::{Family, Protocol};

use crate::{
    Neighbour, catalogue,
    ownership::is_link_local,
    walk::{Packet, Step, walk},
};

/// One kind of packet that is dropped once kube-proxy's jump to `accept_chain` is gone.
#[derive(Clone, Debug, PartialEq)]
pub struct Reliance {
    pub built_in: &'static str,
    pub accept_chain: &'static str,
    pub packet: Packet,
    /// The policy or the rule that would drop it.
    pub dropped_by: String,
    /// False when that rule has a test that cannot be decided from here.
    pub sure: bool,
    /// Other rules that may accept it, depending on what cannot be told from here.
    pub maybe_accepted_by: Vec<String>,
}

/// Judges one filter table. `pod_networks` make the imagined packets more exact.
pub fn reliances(snapshot: &Snapshot, table: &Table, pod_networks: &[IpNet]) -> Vec<Reliance> {
    Reliance::possible(snapshot, table, pod_networks).into_iter().filter(|reliance| reliance.sure).collect()
}

impl Reliance {
    /// [`reliances`], and those where a rule only may drop the packet.
    pub fn possible(snapshot: &Snapshot, table: &Table, pod_networks: &[IpNet]) -> Vec<Reliance> {
        let Some(family) = table.id.family.ip().filter(|_| table.id.name == "filter") else {
            return Vec::new();
        };
        let is_own = |chain: &str, rule: &Rule| catalogue::jump(&table.id, chain, rule).is_some();
        let uplinks = uplinks(snapshot, pod_networks);
        let mut found = Vec::new();
        for (built_in, accept_chain) in
            [("FORWARD", "KUBE-FORWARD"), ("INPUT", "KUBE-NODEPORTS"), ("INPUT", "KUBE-NODE-PORT")]
        {
            let leads_there =
                |rule: &Rule| is_own(built_in, rule) && rule.action.chain() == Some(accept_chain);
            let accepting = || table.rules(accept_chain).iter().filter(|rule| rule.action == Action::Accept);
            if !table.rules(built_in).iter().any(leads_there) || accepting().next().is_none() {
                continue;
            }
            let packets = if built_in == "FORWARD" {
                let mark = accepting().flat_map(Rule::required).find_map(|test| match test {
                    Test::Mark { value, .. } => Some(*value),
                    _ => None,
                });
                // KUBE-FORWARD also admits the answers to pods' own connections.
                let (opening, answer) = pod_calling_out(family, pod_networks);
                let opens = arriving(&opening, &uplinks)
                    .iter()
                    .any(|packet| walk(snapshot, table, built_in, packet, &is_own).may_be_accepted());
                forwarded(family, mark, pod_networks).into_iter().chain(opens.then_some(answer)).collect()
            } else {
                health_checks(snapshot, family, accepting())
            };
            let packets = packets.iter().flat_map(|packet| arriving(packet, &uplinks));
            found.extend(
                packets.filter_map(|packet| relies(snapshot, table, (built_in, accept_chain), packet)),
            );
        }
        found
    }
}

fn relies(
    snapshot: &Snapshot,
    table: &Table,
    (built_in, accept_chain): (&'static str, &'static str),
    packet: Packet,
) -> Option<Reliance> {
    let drops = |step: &&Step| matches!(step.action, Action::Drop | Action::Reject);
    let describe =
        |step: &Step| format!("`{}` in chain {}", step.rule, proxyshift_model::printable(step.chain));
    let is_own = |chain: &str, rule: &Rule| catalogue::jump(&table.id, chain, rule).is_some();
    let after = walk(snapshot, table, built_in, &packet, &is_own);
    let mut doubts = after.maybe.iter().filter(drops).filter(|step| !is_meant(table, step)).peekable();
    if !after.dropped && doubts.peek().is_none() {
        return None;
    }
    let now = walk(snapshot, table, built_in, &packet, &|_, _| false);
    if !now.may_be_accepted() {
        return None;
    }
    let dropped_by = if after.dropped {
        after.end.as_ref().map_or(format!("the DROP policy of {built_in}"), describe)
    } else {
        // A rule that the packet meets already is no change.
        let met: BTreeSet<_> = now.maybe.iter().map(|step| (step.chain, step.rule.handle)).collect();
        describe(doubts.find(|step| !met.contains(&(step.chain, step.rule.handle)))?)
    };
    let maybe_accepted_by = after.maybe.iter().filter(|step| !drops(step)).map(describe).collect();
    Some(Reliance { built_in, accept_chain, packet, dropped_by, sure: after.dropped, maybe_accepted_by })
}

/// A ban on certain clients, or a network policy: both are meant to hold for Services too.
fn is_meant(table: &Table, step: &Step) -> bool {
    let bans = |test: &Test| matches!(test, Test::Source(_) | Test::IpSet { .. } | Test::Recent { .. });
    step.rule.required().any(bans)
        || matches!(
            Neighbour::of_chain(&table.id, step.chain),
            Some(Neighbour::CALICO | Neighbour::KUBE_ROUTER)
        )
}

impl Packet {
    /// The packets of outside clients' connections to a Service, as the forward hook sees them.
    pub fn forwarded_to_pods(snapshot: &Snapshot, family: Family, pod_networks: &[IpNet]) -> Vec<Packet> {
        let uplinks = uplinks(snapshot, pod_networks);
        forwarded(family, None, pod_networks).iter().flat_map(|packet| arriving(packet, &uplinks)).collect()
    }
}

fn passing(family: Family, state: CtStates, source: Option<IpAddr>, destination: Option<IpAddr>) -> Packet {
    Packet {
        source,
        destination,
        protocol: Some(Protocol::Tcp),
        mark: Some(0),
        from_local: Some(false),
        to_local: Some(false),
        ..Packet::new(family, state)
    }
}

fn pod_address(family: Family, pod_networks: &[IpNet]) -> Option<IpAddr> {
    pod_networks.iter().find(|network| Family::of(network.addr()) == family)?.hosts().nth(2)
}

/// A pod's first packet to the outside, and the answer.
fn pod_calling_out(family: Family, pod_networks: &[IpNet]) -> (Packet, Packet) {
    let (pod, outside) = (pod_address(family, pod_networks), Some(outside_address(family)));
    (passing(family, CtStates::NEW, pod, outside), passing(family, CtStates::ESTABLISHED, outside, pod))
}

/// An outside client's first packet on its way to a pod, the next ones, and the pod's answer.
fn forwarded(family: Family, mark: Option<u32>, pod_networks: &[IpNet]) -> Vec<Packet> {
    let (pod, outside) = (pod_address(family, pod_networks), Some(outside_address(family)));
    let packet = |state: CtStates, from, to| passing(family, state.with(CtStates::DNAT), from, to);
    let exchange = [
        Packet { mark, ..packet(CtStates::NEW, outside, pod) },
        packet(CtStates::ESTABLISHED, outside, pod),
        packet(CtStates::ESTABLISHED, pod, outside),
    ];
    [Protocol::Tcp, Protocol::Udp]
        .into_iter()
        .flat_map(|protocol| exchange.clone().map(|packet| Packet { protocol: Some(protocol), ..packet }))
        .collect()
}

/// The links by which the outside reaches this node.
fn uplinks<'a>(snapshot: &'a Snapshot, pod_networks: &[IpNet]) -> Vec<&'a Link> {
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
    links.filter(|link| link.addresses.iter().any(is_outer)).take(8).collect()
}

/// The packet on each uplink: coming in from the outside, or going out to it.
fn arriving(packet: &Packet, uplinks: &[&Link]) -> Vec<Packet> {
    let on = |link: &&Link| {
        let name = Some(link.name.clone());
        if packet.destination == Some(outside_address(packet.family)) {
            return Packet { out_interface: name, ..packet.clone() };
        }
        let mut own = link.addresses.iter().filter(|address| !is_link_local(address)).map(IpNet::addr);
        let own = own.find(|&address| packet.to_local == Some(true) && Family::of(address) == packet.family);
        Packet { in_interface: name, destination: packet.destination.or(own), ..packet.clone() }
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
