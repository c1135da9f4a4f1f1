//! Picks the few frontends with which a foreign table is walked.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    ops::RangeInclusive,
};

use proxyshift_kernel::ruleset::{Action, Field, Rule, Table, Test};
use proxyshift_model::{Family, Frontend};

const MOST_FRONTENDS: usize = 64;

/// One for each address, set entry or port that a foreign rule names, and one of each kind besides.
pub(super) fn worth_trying(table: &Table, family: Family, frontends: &BTreeSet<Frontend>) -> Vec<Frontend> {
    let mut by_address: BTreeMap<Option<IpAddr>, Vec<Frontend>> = BTreeMap::new();
    let mut by_port: BTreeMap<u16, BTreeMap<_, Frontend>> = BTreeMap::new();
    for &frontend in frontends {
        by_address.entry(frontend.ip()).or_default().push(frontend);
        let kind = (frontend.protocol, frontend.ip().is_some());
        by_port.entry(frontend.port).or_default().entry(kind).or_insert(frontend);
    }
    let mut named: BTreeSet<Frontend> =
        frontends.first().into_iter().chain(frontends.last()).copied().collect();
    for (name, chain) in &table.chains {
        for rule in chain.rules().iter().filter(|rule| !super::is_own(table, name, rule)) {
            let destinations = destinations(table, family, rule);
            for range in &destinations {
                let within = by_address.range(Some(*range.start())..=Some(*range.end()));
                named.extend(within.flat_map(|(_, there)| there).find(|frontend| fits(rule, frontend)));
            }
            // A destination may also be the node's own, with a NodePort on it.
            let on_ports =
                ports(rule).filter(|range| !range.is_empty()).flat_map(|range| by_port.range(range.clone()));
            let on_ports =
                on_ports.flat_map(|(_, kinds)| kinds.values()).filter(|frontend| fits(rule, frontend));
            named.extend(on_ports.clone().find(|frontend| frontend.ip().is_none()));
            named
                .extend(on_ports.clone().find(|frontend| frontend.ip().is_some() && destinations.is_empty()));
            if named.len() >= MOST_FRONTENDS {
                return named.into_iter().take(MOST_FRONTENDS).collect();
            }
        }
    }
    named.into_iter().collect()
}

fn ports(rule: &Rule) -> impl Iterator<Item = &RangeInclusive<u16>> + Clone {
    let tests = rule.matches.iter().filter(|condition| !condition.negated);
    tests.flat_map(|condition| match &condition.test {
        Test::DestinationPort(ranges) => &ranges[..],
        _ => &[],
    })
}

fn fits(rule: &Rule, frontend: &Frontend) -> bool {
    rule.required().all(|test| match test {
        Test::DestinationPort(ranges) => ranges.iter().any(|range| range.contains(&frontend.port)),
        Test::Protocol(number) => *number == frontend.protocol.number(),
        _ => true,
    })
}

/// The addresses that a rule names, itself or in a set or map whose key starts with the destination.
fn destinations(table: &Table, family: Family, rule: &Rule) -> Vec<RangeInclusive<IpAddr>> {
    let (mut found, mut lookups) = (Vec::new(), Vec::new());
    for test in rule.required() {
        match test {
            Test::Destination(network) => found.push(network.network()..=network.broadcast()),
            Test::InSet(lookup) => lookups.push(lookup),
            _ => {}
        }
    }
    if let Action::VerdictMap(lookup) | Action::DnatMap(lookup) = &rule.action {
        lookups.push(lookup);
    }
    let address = |key: &[u8]| match family {
        Family::V4 => key.first_chunk::<4>().map(|bytes| IpAddr::from(*bytes)),
        Family::V6 => key.first_chunk::<16>().map(|bytes| IpAddr::from(*bytes)),
    };
    let by_destination = lookups.into_iter().filter(|lookup| lookup.key.first() == Some(&Field::Destination));
    let keys = by_destination.filter_map(|lookup| table.sets.get(&lookup.set)?.ranges()).flatten();
    found.extend(keys.filter_map(|(first, last)| Some(address(&first)?..=address(&last)?)));
    found.retain(|range| !range.is_empty());
    found
}
