//! Finds the frontends in iptables and nftables modes: the rules and map elements that pick out one port.

use std::{collections::BTreeMap, net::IpAddr};

use proxyshift_kernel::{
    Snapshot,
    nftables::KeyReader,
    ruleset::{Action, ChainKind, CtStates, Element, Field, Hook, Lookup, Match, Rule, Table, Test, Value},
};
use proxyshift_model::{Family, Frontend, FrontendAddress, Mode, NodePortAddresses, Protocol};

use super::{Decoded, clients::Clients, shapes};
use crate::{Plane, catalogue};

const DESTINATION_NAT_PRIORITY: i32 = -100;

/// A rule, or an element of its verdict map, that a frontend's packets meet.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub chain: &'a str,
    pub rule: &'a Rule,
    pub action: &'a Action,
}

#[derive(Default)]
pub(super) struct Entries<'a> {
    pub translating: Vec<Entry<'a>>,
    /// With the clients that meet each before translation. The rest meet it only if untranslated.
    pub filtering: Vec<(Entry<'a>, Clients)>,
}

#[derive(Default)]
pub(super) struct Dispatch<'a> {
    pub frontends: BTreeMap<Frontend, Entries<'a>>,
    /// Rules that mark packets on their way to every frontend.
    pub marking: Vec<Entry<'a>>,
    /// Holds all of the map but its routes.
    pub decoded: Decoded,
    has_node_ports: bool,
}

#[derive(Clone, Copy)]
enum Pass {
    Translating,
    Filtering(Clients),
}

impl<'a> Dispatch<'a> {
    pub fn find(snapshot: &'a Snapshot, plane: Plane) -> Dispatch<'a> {
        let mut dispatch = Dispatch::default();
        let (nat, filter) = (snapshot.table(&plane.nat_table()), snapshot.table(&plane.filter_table()));
        if let (Mode::Nftables, Some(table)) = (plane.mode, nat) {
            for (chain, base) in table.hooked() {
                let early = base.priority < DESTINATION_NAT_PRIORITY;
                let pass = match (base.kind, base.hook) {
                    (ChainKind::Nat, Hook::Prerouting) => Pass::Translating,
                    (ChainKind::Nat, _) => continue,
                    (_, Hook::Prerouting) if early => Pass::Filtering(Clients::POD.with(Clients::OUTSIDE)),
                    (_, Hook::Output) if early => Pass::Filtering(Clients::HOST),
                    _ => Pass::Filtering(Clients::NONE),
                };
                dispatch.scan(table, plane.family, chain, pass, 0);
            }
        } else if plane.mode == Mode::Iptables {
            nat.inspect(|nat| dispatch.scan(nat, plane.family, "KUBE-SERVICES", Pass::Translating, 0));
            for chain in ["KUBE-PROXY-FIREWALL", "KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES"] {
                filter.inspect(|filter| {
                    dispatch.scan(filter, plane.family, chain, Pass::Filtering(Clients::NONE), 0)
                });
            }
        }
        dispatch
    }

    /// The chains that the wanted frontends lead into.
    pub fn chains_behind(&self, wanted: &dyn Fn(&Frontend) -> bool) -> Vec<String> {
        let chosen =
            self.frontends.iter().filter(|(frontend, _)| wanted(frontend)).map(|(_, entries)| entries);
        let entries = chosen.flat_map(|entries| {
            entries.translating.iter().chain(entries.filtering.iter().map(|(entry, _)| entry))
        });
        entries.filter_map(|entry| entry.action.chain()).map(str::to_owned).collect()
    }

    fn scan(&mut self, table: &'a Table, family: Family, chain: &'a str, pass: Pass, depth: usize) {
        for rule in table.rules(chain) {
            if depth > 4
                || !rule.is_understood()
                || self.take_in(table, family, chain, rule, pass, depth).is_none()
            {
                self.decoded.note_unknown(chain, rule);
            }
        }
    }

    fn take_in(
        &mut self,
        table: &'a Table,
        family: Family,
        chain: &'a str,
        rule: &'a Rule,
        pass: Pass,
        depth: usize,
    ) -> Option<()> {
        let entry = Entry { chain, rule, action: &rule.action };
        let is_new = Match { negated: false, test: Test::CtState(CtStates::NEW) };
        let tests: Vec<&Match> = rule.matches.iter().filter(|test| **test != is_new).collect();
        if rule.required().any(|test| matches!(test, Test::DestinationPort(_))) {
            let frontend = frontend_of_rule(family, rule).filter(|_| shapes::picks_frontend(rule))?;
            // Anywhere else, a rule without an address is for that port of every destination.
            let is_local =
                chain == "KUBE-NODEPORTS" || rule.required().any(|test| *test == Test::DestinationIsLocal);
            (is_local == frontend.ip().is_none()).then_some(())?;
            return self.add(table, frontend, entry, pass);
        }
        if matches!(pass, Pass::Translating) && shapes::only_marks(rule) {
            let is_ahead = self.frontends.values().all(|entries| entries.translating.is_empty());
            return is_ahead.then(|| self.marking.push(entry));
        }
        shapes::changes_nothing(rule).then_some(())?;
        let closes_cluster_ips = chain == "cluster-ips-check";
        match (&rule.action, pass) {
            (Action::VerdictMap(lookup), _) => {
                let for_node_ports = lookup.key == [Field::Protocol, Field::DestinationPort];
                // This map only rejects loopback NodePorts, which the standby does not serve then.
                if lookup.set == "localhost-nodeport-reject-ports" {
                    return destinations(table, only(&tests)?)?.iter().all(is_loopback).then_some(());
                }
                match pass {
                    Pass::Translating if for_node_ports => {
                        (!std::mem::replace(&mut self.has_node_ports, true)).then_some(())?;
                        self.add_node_port_addresses(table, &tests)?
                    }
                    // On input every destination is local, so that goes untested.
                    _ if for_node_ports && tests.iter().all(|test| spares_loopback(test)) => {}
                    _ if for_node_ports => _ = node_port_addresses(table, &tests)?,
                    _ => tests.is_empty().then_some(())?,
                }
                for element in table.sets.get(&lookup.set)?.elements.as_ref()? {
                    let Value::Verdict(action) = &element.value else { return None };
                    let frontend = frontend_of_element(family, lookup, element)?;
                    self.add(table, frontend, Entry { action, ..entry }, pass)?;
                }
            }
            (Action::Jump(target), Pass::Translating) if target == "KUBE-NODEPORTS" => {
                // With several addresses there are several jumps to the one chain.
                let first = !std::mem::replace(&mut self.has_node_ports, true);
                self.add_node_port_addresses(table, &tests)?;
                if first {
                    self.scan(table, family, target, pass, depth + 1);
                }
            }
            (Action::Jump(target), _)
                if tests.is_empty() && !catalogue::is_per_service(&table.id, target) =>
            {
                self.scan(table, family, target, pass, depth + 1);
            }
            (Action::Reject, Pass::Filtering(Clients::NONE)) if closes_cluster_ips => {
                self.decoded.map.closed_addresses.extend(addresses(table, only(&tests)?)?);
            }
            (Action::Drop, Pass::Filtering(Clients::NONE)) if closes_cluster_ips => {
                self.decoded.map.dropped_ranges.extend(destinations(table, only(&tests)?)?)
            }
            _ => return None,
        }
        Some(())
    }

    fn add(&mut self, table: &Table, frontend: Frontend, entry: Entry<'a>, pass: Pass) -> Option<()> {
        let is_usual = match (pass, entry.action) {
            (Pass::Translating, action) => {
                catalogue::is_per_service(&table.id, action.chain()?) || shapes::is_shared(action.chain()?)
            }
            (_, Action::Goto(target)) => target == "reject-chain" || target.starts_with("firewall-"),
            (_, action) => matches!(action, Action::Drop | Action::Reject),
        };
        is_usual.then_some(())?;
        let entries = self.frontends.entry(frontend).or_default();
        match pass {
            Pass::Translating => entries.translating.push(entry),
            Pass::Filtering(early) => entries.filtering.push((entry, early)),
        }
        Some(())
    }

    fn add_node_port_addresses(&mut self, table: &Table, tests: &[&Match]) -> Option<()> {
        match (&mut self.decoded.map.node_port_addresses, node_port_addresses(table, tests)?) {
            (NodePortAddresses::Only(known), NodePortAddresses::Only(more)) => known.extend(more),
            (known, all) if *known == NodePortAddresses::default() => *known = all,
            _ => return None,
        }
        Some(())
    }
}

fn node_port_addresses(table: &Table, tests: &[&Match]) -> Option<NodePortAddresses> {
    let is_local = |test: &Match| !test.negated && test.test == Test::DestinationIsLocal;
    if tests.iter().any(|test| is_local(test)) {
        let is_usual = tests.iter().all(|test| is_local(test) || spares_loopback(test));
        is_usual.then_some(NodePortAddresses::AllLocal { loopback: tests.len() == 1 })
    } else {
        Some(NodePortAddresses::Only(addresses(table, only(tests)?)?.into_iter().collect()))
    }
}

fn spares_loopback(test: &Match) -> bool {
    test.negated && matches!(&test.test, Test::Destination(network) if is_loopback(network))
}

fn is_loopback(network: &ipnet::IpNet) -> bool {
    network.addr().is_loopback()
}

/// The single addresses that a test of the destination accepts.
fn addresses(table: &Table, condition: &Match) -> Option<Vec<IpAddr>> {
    let single =
        |network: ipnet::IpNet| (network.prefix_len() == network.max_prefix_len()).then(|| network.addr());
    destinations(table, condition)?.into_iter().map(single).collect()
}

fn only<'a>(tests: &[&'a Match]) -> Option<&'a Match> {
    if let [test] = tests { Some(test) } else { None }
}

/// The networks that a test of the destination accepts.
fn destinations(table: &Table, condition: &Match) -> Option<Vec<ipnet::IpNet>> {
    match &condition.test {
        _ if condition.negated => None,
        Test::Destination(network) => Some(vec![*network]),
        Test::InSet(lookup) if lookup.key == [Field::Destination] => table.sets.get(&lookup.set)?.networks(),
        _ => None,
    }
}

fn frontend_of_rule(family: Family, rule: &Rule) -> Option<Frontend> {
    let (mut address, mut protocol, mut port) = (FrontendAddress::NodePort(family), None, None);
    for test in rule.required() {
        match test {
            // A rule for 127.0.0.0/8 only counts those packets to a NodePort.
            Test::Destination(network) if network.addr().is_loopback() => {}
            Test::Destination(network) if network.prefix_len() == network.max_prefix_len() => {
                address = FrontendAddress::Ip(network.addr());
            }
            Test::Destination(_) => return None,
            Test::Protocol(number) => protocol = Protocol::from_number(*number),
            Test::DestinationPort(ranges) => match &ranges[..] {
                [range] if range.start() == range.end() => port = Some(*range.start()),
                _ => return None,
            },
            _ => {}
        }
    }
    Some(Frontend { address, protocol: protocol?, port: port? })
}

fn frontend_of_element(family: Family, lookup: &Lookup, element: &Element) -> Option<Frontend> {
    let mut key = KeyReader(&element.key);
    let address = match lookup.key[..] {
        [Field::Protocol, Field::DestinationPort] => FrontendAddress::NodePort(family),
        [Field::Destination, Field::Protocol, Field::DestinationPort] => {
            FrontendAddress::Ip(key.address(family)?)
        }
        _ => return None,
    };
    let frontend = Frontend { address, protocol: key.protocol()?, port: key.port()? };
    (key.0.is_empty() && element.key_end.is_none()).then_some(frontend)
}
