//! Passes health checks to a responder while nothing listens on their port.
//!
//! The port is changed behind every filter, and changed back ahead of them. So the firewall and conntrack
//! see what they saw before, and kube-proxy can bind the port at any moment.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use proxyshift_kernel::{
    Error,
    nftables::{Holds, Key, SetSpec, TableWriter},
    ruleset::{Action, Base, ChainKind, CtStates, Effect, Element, Field, Hook, Lookup, Rule, Test, Value},
};
use proxyshift_model::{Family, Protocol};

/// A client that has been passed on stays with the responder so long after its last packet.
const LONGEST_CHECK: Duration = Duration::from_secs(5);

pub(crate) fn write(
    table: &mut TableWriter<'_>,
    family: Family,
    responders: &BTreeMap<SocketAddr, u16>,
) -> Result<(), Error> {
    let ranges =
        responders.keys().filter_map(|listener| Some((addresses(family, listener.ip())?, listener.port())));
    let ranges = Vec::from_iter(ranges.map(|((first, last), port)| Element {
        key_end: Some(Key::default().address(last).port(port).bytes()),
        ..Key::default().address(first).port(port).to(Value::None)
    }));
    if ranges.is_empty() {
        return Ok(());
    }
    let ports =
        BTreeMap::from_iter(responders.iter().map(|(listener, &responder)| (listener.port(), responder)));
    let pairs = || ports.iter().map(|(&port, &responder)| (Key::lone_port(port), Key::lone_port(responder)));
    let mut set = |name: &str, spec: SetSpec<'_>, elements: Vec<Element>| {
        table.set(name, spec);
        table.elements(name, elements);
        Lookup { set: name.to_owned(), key: spec.key.to_vec() }
    };
    let plain = |key| SetSpec { key, ..SetSpec::default() };
    let map = |key| SetSpec { value: Holds::Ports, ..plain(key) };
    let listeners = set(
        "health-listeners",
        SetSpec { intervals: true, ..plain(&[Field::Destination, Field::DestinationPort]) },
        ranges,
    );
    let own = set(
        "responders",
        plain(&[Field::DestinationPort]),
        pairs().map(|(_, own)| own.to(Value::None)).collect(),
    );
    let to = set(
        "to-responder",
        map(&[Field::DestinationPort]),
        pairs().map(|(port, own)| port.to(Value::Data(own.bytes()))).collect(),
    );
    let from = set(
        "from-responder",
        map(&[Field::SourcePort]),
        pairs().map(|(port, own)| own.to(Value::Data(port.bytes()))).collect(),
    );
    let checking =
        SetSpec { dynamic: true, timeout: Some(LONGEST_CHECK), ..plain(&[Field::Source, Field::SourcePort]) };
    let clients = set("health-clients", checking, Vec::new());

    let tcp = |action| Rule::doing(action).when(Test::Protocol(Protocol::Tcp.number()));
    let check = |action| tcp(action).when(Test::InSet(listeners.clone()));
    let input = [
        tcp(Action::Reject).when(Test::CtState(CtStates::NEW)).when(Test::InSet(own)),
        check(Action::Return).unless(Test::InSet(clients.clone())).when(Test::HasSocket),
        Rule { effects: vec![Effect::Note(clients.clone()), Effect::SetPort(to)], ..check(Action::Continue) },
    ];
    let to_client = Test::InSet(Lookup { key: vec![Field::Destination, Field::DestinationPort], ..clients });
    let output = [Rule { effects: vec![Effect::SetPort(from)], ..tcp(Action::Continue).when(to_client) }];
    table.chain("health-input", Some(Base::new(ChainKind::Filter, Hook::Input, Base::LAST)), &input)?;
    table.chain("health-output", Some(Base::new(ChainKind::Filter, Hook::Output, Base::FIRST)), &output)
}

/// The first and the last that a listener takes in this family. One on `::` takes both families.
fn addresses(family: Family, listener: IpAddr) -> Option<(IpAddr, IpAddr)> {
    match family {
        Family::V4 if listener.is_unspecified() => {
            Some((Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::BROADCAST.into()))
        }
        _ if Family::of(listener) != family => None,
        _ if listener.is_unspecified() => Some((listener, Ipv6Addr::from_bits(u128::MAX).into())),
        _ => Some((listener, listener)),
    }
}
