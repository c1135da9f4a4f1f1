//! The addresses, ports and links that other programs' rules name. They show where to look, never what happens.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    ops::RangeInclusive,
};

use ipnet::IpNet;
use proxyshift_dataplane::catalogue;
use proxyshift_kernel::{
    Snapshot, ipset, nftables,
    ruleset::{Action, Field, Interface, Lookup, Rule, Set, Table, Test},
};
use proxyshift_model::{Family, Protocol};

use crate::Error;

/// A set can hold a whole country's addresses, all treated alike.
const MOST_OF_A_SET: usize = 64;

#[derive(Debug, Default)]
pub struct Named {
    /// Each with how many came before it in rules that do the same. The first of each sort tells most.
    pub sources: BTreeMap<IpNet, usize>,
    /// How many sources each sort of rule has named so far, and the sort of the one being read.
    sorts: HashMap<String, usize>,
    sort: String,
    pub destinations: BTreeSet<IpNet>,
    /// From the first to the last.
    pub ports: BTreeSet<(u16, u16)>,
    pub links: BTreeSet<String>,
    /// What is translated, as for a hostPort. Without an address, any of the node's.
    pub translated: BTreeSet<(Option<IpAddr>, Protocol, u16)>,
}

impl Named {
    pub fn read(snapshot: &Snapshot) -> Result<Named, Error> {
        let mut named = Named::default();
        let used: BTreeSet<u16> =
            catalogue::foreign_rules(snapshot).flat_map(|(.., rule)| rule.ipsets()).collect();
        let is_used = |name: &str| snapshot.ipset(name).is_some_and(|set| used.contains(&set.index));
        let ipsets = if used.is_empty() { Vec::new() } else { ipset::read(&is_used)? };
        let mut seen = BTreeSet::new();
        for (table, chain, rule) in catalogue::foreign_rules(snapshot) {
            let others = Vec::from_iter(tests(rule).filter(|test| !matches!(test, Test::Source(_))));
            named.sort = format!("{} {chain} {others:?} {:?}", table.id, rule.action);
            named.add_rule(rule);
            for condition in &rule.matches {
                if let Test::IpSet { index, sources, .. } = condition.test {
                    ipsets
                        .iter()
                        .filter(|set| set.index == index)
                        .for_each(|set| named.add_ipset(set, sources & 1 != 0));
                }
            }
            for lookup in lookups(rule)
                .filter(|lookup| seen.insert((&table.id, &lookup.set, format!("{:?}", lookup.key))))
            {
                let mut set = table.sets.get(&lookup.set).cloned().unwrap_or_default();
                if set.elements.is_none() {
                    set.elements = Some(nftables::Connection::open()?.elements(&table.id, &lookup.set)?);
                }
                named.add_set(family(table, rule), &lookup.key, &set);
            }
        }
        Ok(named)
    }

    fn add_rule(&mut self, rule: &Rule) {
        for test in tests(rule) {
            match test {
                Test::Source(network) => self.add_networks(true, [*network].into_iter()),
                Test::Destination(network) => _ = self.destinations.insert(*network),
                Test::DestinationPort(ranges) => {
                    self.ports.extend(ranges.iter().map(|range| (*range.start(), *range.end())))
                }
                Test::InInterface(Interface::Named(name)) | Test::OutInterface(Interface::Named(name)) => {
                    _ = self.links.insert(name.clone())
                }
                _ => {}
            }
        }
        if matches!(rule.action, Action::Dnat { .. } | Action::Redirect | Action::Unknown(_)) {
            let (mut address, mut protocol, mut ports) =
                (None, Protocol::Tcp, &[][..] as &[RangeInclusive<u16>]);
            for test in rule.required() {
                match test {
                    Test::Destination(network) => address = super::prefixes::hosts(*network).next(),
                    Test::Protocol(number) => protocol = Protocol::from_number(*number).unwrap_or(protocol),
                    Test::DestinationPort(ranges) => ports = ranges,
                    _ => {}
                }
            }
            self.translated.extend(ports.iter().map(|range| (address, protocol, *range.start())));
        }
    }

    fn add_ipset(&mut self, set: &ipset::IpSet, by_source: bool) {
        let members = || set.members().iter().take(MOST_OF_A_SET);
        let network = |member: &ipset::Member| {
            let address = member.address?;
            member.prefix.map_or(Some(address.into()), |length| IpNet::new(address, length).ok())
        };
        self.add_networks(by_source, members().filter_map(network));
        self.ports.extend(members().filter_map(|member| Some((member.port?, member.port?))));
    }

    fn add_set(&mut self, family: Family, key: &[Field], set: &Set) {
        let (ranges, mut offset) = (set.ranges().unwrap_or_default(), 0);
        for &field in key.iter().take_while(|field| **field != Field::Unknown) {
            let part = offset..offset + field.width(family);
            offset = part.end.next_multiple_of(4);
            let parts = ranges.iter().take(MOST_OF_A_SET);
            let parts =
                parts.filter_map(|(first, last)| Some((first.get(part.clone())?, last.get(part.clone())?)));
            let port = |bytes: &[u8]| Some(u16::from_be_bytes(bytes.try_into().ok()?));
            match field {
                Field::Source | Field::Destination => {
                    self.add_networks(field == Field::Source, parts.filter_map(first_network))
                }
                Field::DestinationPort => {
                    self.ports.extend(parts.filter_map(|(first, last)| port(first).zip(port(last))))
                }
                _ => {}
            }
        }
    }

    fn add_networks(&mut self, are_sources: bool, networks: impl Iterator<Item = IpNet>) {
        if !are_sources {
            return self.destinations.extend(networks);
        }
        let count = self.sorts.entry(self.sort.clone()).or_default();
        for network in networks {
            self.sources.entry(network).and_modify(|rank| *rank = (*count).min(*rank)).or_insert(*count);
            *count += 1;
        }
    }
}

/// Whether negated or not, and whether modelled or not.
fn tests(rule: &Rule) -> impl Iterator<Item = &Test> {
    rule.matches
        .iter()
        .map(|condition| if let Test::About(subject) = &condition.test { subject } else { &condition.test })
}

fn lookups(rule: &Rule) -> impl Iterator<Item = &Lookup> {
    let tested = tests(rule).filter_map(|test| match test {
        Test::InSet(lookup) => Some(lookup),
        _ => None,
    });
    tested.chain(match &rule.action {
        Action::VerdictMap(lookup) | Action::DnatMap(lookup) => Some(lookup),
        _ => None,
    })
}

fn family(table: &Table, rule: &Rule) -> Family {
    let tested =
        rule.required().find_map(|test| if let Test::Family(family) = test { Some(*family) } else { None });
    table.id.family.ip().or(tested).unwrap_or(Family::V4)
}

/// The widest network with which a range of addresses begins.
fn first_network((first, last): (&[u8], &[u8])) -> Option<IpNet> {
    let address = |bytes: &[u8]| {
        <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    };
    let (first, last) = (address(first)?, address(last)?);
    let mut networks = (0..=128).filter_map(|length| IpNet::new(first, length).ok());
    networks.find(|network| network.network() == first && network.broadcast() <= last)
}
