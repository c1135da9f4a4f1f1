//! In ipvs mode a process on the host connects *from* the Service's address, which is on
//! `kube-ipvs0`. A local route keeps such an address usable until those connections close, and a
//! table of ours refuses everything new to it, which would otherwise reach the host's own ports.
//!
//! The routes carry our mark, so the kernel itself is the journal of this.

use std::{
    collections::BTreeSet,
    net::{IpAddr, UdpSocket},
};

use procfs::net::TcpState;
use proxyshift_dataplane::{Assessment, Object, catalogue::IPVS_LINK};
use proxyshift_kernel::{
    links, local_routes,
    nftables::{Batch, Connection, Key, SetSpec},
    ruleset::{Action, Base, ChainKind, CtStates, Field, Hook, Lookup, Rule, TableId, Test, Value},
};
use proxyshift_model::{Backend, Family, Protocol};
use proxyshift_standby as standby;

use crate::Error;

const TABLE: &str = "proxyshift-drain";
/// After IPVS has taken what is its own, so that this never stands in the way of ipvs mode.
const PRIORITY: i32 = 110;

/// Keeps every address of `kube-ipvs0`, since a connection can start from any until the link goes.
pub fn keep_addresses(assessment: &Assessment, health_ports: &BTreeSet<u16>) -> Result<(), Error> {
    let own = assessment.node_addresses();
    let on_link = assessment.owned.iter().filter_map(|owned| {
        if let Object::Address { address } = owned.object { Some(address.addr()) } else { None }
    });
    let sources: Vec<IpAddr> =
        Family::ALL.into_iter().filter_map(|family| usual_source(family, &own)).collect();
    let has_source = |address: &IpAddr| sources.iter().any(|source| source.is_ipv4() == address.is_ipv4());
    let addresses: BTreeSet<IpAddr> = on_link
        .chain(local_routes::list()?)
        .filter(|address| !own.contains(address) && has_source(address))
        .collect();
    guard(&addresses, health_ports)?;
    for &source in &sources {
        local_routes::add(
            addresses.iter().copied().filter(|address| address.is_ipv4() == source.is_ipv4()),
            source,
        )?;
    }
    Ok(())
}

/// Lets go of the addresses that no connection needs any more, and says how many are left.
/// Not while a handover is pending.
pub fn drain() -> Result<usize, Error> {
    let routed = local_routes::list()?;
    if routed.is_empty() {
        // A crash can leave the table without routes. A kernel without nf_tables has neither.
        let _ = guard(&BTreeSet::new(), &BTreeSet::new());
        return Ok(0);
    }
    let links = links::read()?;
    let assigned: BTreeSet<IpAddr> =
        links.iter().flat_map(|link| &link.addresses).map(|address| address.addr()).collect();
    let needed: BTreeSet<IpAddr> = sources_in_use()?
        .into_iter()
        .filter(|address| routed.contains(address) && !assigned.contains(address))
        .collect();
    local_routes::delete(routed.difference(&needed).copied())?;
    guard(&needed, &BTreeSet::new())?;
    Ok(needed.len())
}

fn guard(addresses: &BTreeSet<IpAddr>, health_ports: &BTreeSet<u16>) -> Result<(), Error> {
    let (mut batch, mut connection) = (Batch::default(), Connection::open()?);
    if addresses.is_empty() {
        return Ok(standby::remove_tables(&mut connection, TABLE)?);
    }
    for family in Family::ALL {
        let elements: Vec<_> = addresses
            .iter()
            .filter(|&&address| Family::of(address) == family)
            .map(|&address| Key::default().address(address).to(Value::None))
            .collect();
        // A kernel may lack the family.
        if elements.is_empty() && connection.table(&TableId::new(Backend::Nft, family, TABLE))?.is_none() {
            continue;
        }
        let mut table =
            batch.replace_table(family, TABLE, &format!("guards addresses that were on {IPVS_LINK}"));
        let (by_address, by_port) = ([Field::Destination], [Field::Protocol, Field::DestinationPort]);
        table.set("addresses", SetSpec { key: &by_address, ..SetSpec::default() });
        table.elements("addresses", elements);
        table.set("health-ports", SetSpec { key: &by_port, ..SetSpec::default() });
        table.elements(
            "health-ports",
            health_ports
                .iter()
                .map(|&port| Key::default().protocol(Protocol::Tcp).port(port).to(Value::None)),
        );
        let refuse = Rule::doing(Action::Reject)
            .when(Test::CtState(CtStates::NEW))
            .when(Test::InSet(Lookup { set: "addresses".into(), key: by_address.to_vec() }))
            .unless(Test::InSet(Lookup { set: "health-ports".into(), key: by_port.to_vec() }));
        table.chain("input", Some(Base::new(ChainKind::Filter, Hook::Input, PRIORITY)), &[refuse])?;
    }
    Ok(connection.commit(&mut batch.seal(), None)?)
}

/// The address that the host sends from by default. Connecting a UDP socket sends nothing.
fn usual_source(family: Family, own: &BTreeSet<IpAddr>) -> Option<IpAddr> {
    let (any, far) = if family == Family::V4 {
        ("0.0.0.0:0", "203.0.113.77:9")
    } else {
        ("[::]:0", "[2001:db8:77::77]:9")
    };
    let routed = UdpSocket::bind(any)
        .and_then(|socket| socket.connect(far).and_then(|()| socket.local_addr()))
        .ok()
        .map(|local| local.ip());
    routed.filter(|address| own.contains(address)).or_else(|| {
        own.iter().copied().find(|address| Family::of(*address) == family && !address.is_loopback())
    })
}

fn sources_in_use() -> Result<BTreeSet<IpAddr>, Error> {
    fn or_none<T>(listed: procfs::ProcResult<Vec<T>>) -> Result<Vec<T>, Error> {
        match listed {
            Err(procfs::ProcError::NotFound(_)) => Ok(Vec::new()),
            other => Ok(other?),
        }
    }
    let tcp = or_none(procfs::net::tcp())?.into_iter().chain(or_none(procfs::net::tcp6())?);
    let udp = or_none(procfs::net::udp())?.into_iter().chain(or_none(procfs::net::udp6())?);
    let open = tcp
        .filter(|socket| !matches!(socket.state, TcpState::Listen | TcpState::TimeWait | TcpState::Close))
        .map(|socket| socket.local_address);
    let connected = udp.filter(|socket| socket.remote_address.port() != 0).map(|socket| socket.local_address);
    Ok(open.chain(connected).map(|local| local.ip().to_canonical()).collect())
}
