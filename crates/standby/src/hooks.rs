//! The standby's base chains, which lead packets to its maps.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use proxyshift_dataplane::Plane;
use proxyshift_kernel::{
    Error,
    nftables::{Key, SetSpec, TableWriter},
    ruleset::{Action, Base, ChainKind, CtStates, Effect, Field, Hook, Lookup, Rule, Test, Value},
};
use proxyshift_model::{Family, Mode, NodePortAddresses, ServiceMap};

use crate::{
    Options, Precedence, health,
    keys::{DESTINATION, Kind},
    precedence::{Pattern, SOURCE_NAT},
};

/// Ahead of kube-proxy, and of neighbours' hostPort and connmark rules.
const DESTINATION_NAT: i32 = -105;
const BEFORE_MANGLE: i32 = -155;

pub(crate) fn write(
    table: &mut TableWriter<'_>,
    plane: Plane,
    map: &ServiceMap,
    precedence: Option<&Precedence>,
    options: &Options,
) -> Result<(), Error> {
    let dispatch = |frontends| Rule::doing(Action::VerdictMap(frontends));
    let services = for_frontends(table, plane.family, &map.node_port_addresses, dispatch);
    table.chain("prerouting", base(ChainKind::Nat, Hook::Prerouting, DESTINATION_NAT), &services)?;
    table.chain("output", base(ChainKind::Nat, Hook::Output, DESTINATION_NAT), &services)?;
    masquerade(table, masquerade_mark(map), precedence)?;
    health::write(table, plane.family, &options.responders)?;

    if closes_addresses(plane, map) {
        let new = |action| Rule::doing(action).when(Test::CtState(CtStates::NEW));
        let closed = new(Action::Reject).when(destination_in(table, "cluster-ips", &BTreeSet::new()));
        let rules: Vec<Rule> = [closed]
            .into_iter()
            .chain(map.dropped_ranges.iter().map(|range| new(Action::Drop).when(Test::Destination(*range))))
            .collect();
        table.chain("filter-forward", base(ChainKind::Filter, Hook::Forward, 0), &rules)?;
        table.chain("filter-output", base(ChainKind::Filter, Hook::Output, 0), &rules)?;
    }
    Ok(())
}

/// A rule for each kind of frontend, from the lookup in its set.
pub(crate) fn for_frontends(
    table: &mut TableWriter<'_>,
    family: Family,
    addresses: &NodePortAddresses,
    rule: impl Fn(Lookup) -> Rule,
) -> [Rule; 2] {
    let [address, port] = Kind::ALL.map(|kind| rule(kind.lookup("frontends", DESTINATION, &[])));
    let port = match addresses {
        NodePortAddresses::AllLocal { loopback: true } => port.when(Test::DestinationIsLocal),
        NodePortAddresses::AllLocal { loopback: false } => {
            port.when(Test::DestinationIsLocal).unless(Test::Destination(loopback(family)))
        }
        NodePortAddresses::Only(addresses) => {
            port.when(destination_in(table, "node-port-addresses", addresses))
        }
    };
    [address, port]
}

/// In ipvs mode these addresses are local, and guarded on input by `drain`.
pub(crate) fn closes_addresses(plane: Plane, map: &ServiceMap) -> bool {
    plane.mode != Mode::Ipvs && !(map.closed_addresses.is_empty() && map.dropped_ranges.is_empty())
}

pub(crate) fn close_addresses(
    table: &mut TableWriter<'_>,
    before: &BTreeSet<IpAddr>,
    now: &BTreeSet<IpAddr>,
) {
    let element = |&address| Key::default().address(address).to(Value::None);
    table.remove_elements("cluster-ips", before.difference(now).map(element));
    table.elements("cluster-ips", now.difference(before).map(element));
}

/// One whose backend has gone matches nothing, and may stay.
pub(crate) fn add_hairpins(table: &mut TableWriter<'_>, backends: BTreeSet<IpAddr>) {
    table.elements(
        "hairpins",
        backends.into_iter().map(|address| Key::default().address(address).address(address).to(Value::None)),
    );
}

/// kube-proxy's default, for rules that show no other.
pub(crate) fn masquerade_mark(map: &ServiceMap) -> u32 {
    map.masquerade_mark.unwrap_or(1 << 14)
}

fn base(kind: ChainKind, hook: Hook, priority: i32) -> Option<Base> {
    Some(Base::new(kind, hook, priority))
}

/// Just ahead of where kube-proxy does, and just behind for the packets that a neighbour got to first.
fn masquerade(table: &mut TableWriter<'_>, mark: u32, precedence: Option<&Precedence>) -> Result<(), Error> {
    let hairpin = [Field::Source, Field::Destination];
    table.set("hairpins", SetSpec { key: &hairpin, ..SetSpec::default() });
    // Marked, so that the old rules masquerade it where it is left to them.
    let mark_hairpins = |among: Rule| Rule {
        effects: vec![Effect::SetMark { keep: !mark, flip: mark }],
        ..among
            .when(Test::CtState(CtStates::DNAT))
            .when(Test::InSet(Lookup { set: "hairpins".into(), key: hairpin.to_vec() }))
    };
    // kube-proxy marks them as it translates, and a forwarding firewall may admit them by that mark.
    // Every forwarded packet meets this rule, so the test that most fail comes first.
    let early = [mark_hairpins(Rule::default().when(Test::CtState(CtStates::NEW)))];
    table.chain("forward-hairpins", base(ChainKind::Filter, Hook::Forward, BEFORE_MANGLE), &early)?;
    let masquerade = Rule {
        effects: vec![Effect::SetMark { keep: !mark, flip: 0 }],
        ..Rule::doing(Action::Masquerade).when(Test::Mark { value: mark, mask: mark })
    };
    let (contested, exempt) =
        precedence.map_or((&[][..], &[][..]), |known| (&known.contested, &known.exempt));
    let last = Vec::from_iter(exempt.iter().map(Pattern::skip).chain([masquerade]));
    let first =
        [vec![mark_hairpins(Rule::default())], contested.iter().map(Pattern::skip).collect(), last.clone()]
            .concat();
    table.chain("postrouting", base(ChainKind::Nat, Hook::Postrouting, SOURCE_NAT - 1), &first)?;
    if !contested.is_empty() {
        table.chain("postrouting-last", base(ChainKind::Nat, Hook::Postrouting, SOURCE_NAT + 1), &last)?;
    }
    Ok(())
}

fn destination_in(table: &mut TableWriter<'_>, set: &str, addresses: &BTreeSet<IpAddr>) -> Test {
    table.set(set, SetSpec { key: &[Field::Destination], ..SetSpec::default() });
    table.elements(set, addresses.iter().map(|&address| Key::default().address(address).to(Value::None)));
    Test::InSet(Lookup { set: set.to_owned(), key: vec![Field::Destination] })
}

fn loopback(family: Family) -> IpNet {
    match family {
        Family::V4 => IpNet::new_assert([127, 0, 0, 0].into(), 8),
        Family::V6 => IpAddr::from(std::net::Ipv6Addr::LOCALHOST).into(),
    }
}
