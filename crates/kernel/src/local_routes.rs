//! Routes that keep an address local after its link has gone, for sockets that are bound to it.

use std::{collections::BTreeSet, net::IpAddr};

use netlink_packet_core::Emitable;
use netlink_packet_route::route::{
    RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType,
};
use nix::errno::Errno;

use crate::{
    Error,
    links::{append, request, route_family},
    netlink::{Attrs, Messages, NLM_F_CREATE, NLM_F_DUMP, Socket, address_from},
};

/// Marks the routes as ours: `ip route show table local proto 177`.
const PROTOCOL: u8 = 177;
const LOOPBACK: u32 = 1;

/// Each goes in front of the kernel's own route, so that new IPv4 sockets take `source` instead.
pub fn add(addresses: impl IntoIterator<Item = IpAddr>, source: IpAddr) -> Result<(), Error> {
    let mut requests = Messages::default();
    for address in addresses {
        let mut route = route(address);
        route.attributes.push(RouteAttribute::PrefSource(source.into()));
        append(&mut requests, libc::RTM_NEWROUTE, NLM_F_CREATE, &route);
    }
    Socket::route()?.execute_all("add a local route", &requests, &[Errno::EEXIST])
}

pub fn delete(addresses: impl IntoIterator<Item = IpAddr>) -> Result<(), Error> {
    let mut requests = Messages::default();
    addresses.into_iter().for_each(|address| append(&mut requests, libc::RTM_DELROUTE, 0, &route(address)));
    Socket::route()?.execute_all("delete a local route", &requests, &[Errno::ESRCH])
}

/// The addresses that have such a route.
pub fn list() -> Result<BTreeSet<IpAddr>, Error> {
    let (mut socket, mut found) = (Socket::route()?, BTreeSet::new());
    // The kernel then leaves out all other routes, of which a node can have very many.
    socket.filter_dumps()?;
    for family in [IpAddr::from([0; 4]), IpAddr::from([0; 16])].map(route_family) {
        let mut filter = RouteMessage::default();
        (filter.header.address_family, filter.header.table) = (family, libc::RT_TABLE_LOCAL);
        filter.header.protocol = RouteProtocol::Other(PROTOCOL);
        let listed =
            socket.dump("list local routes", &request(libc::RTM_GETROUTE, NLM_F_DUMP, &filter), |payload| {
                if let Ok(header) = RouteHeader::parse(payload)
                    && (header.protocol, header.kind) == (RouteProtocol::Other(PROTOCOL), RouteType::Local)
                {
                    found.extend(
                        Attrs(payload.get(header.buffer_len()..).unwrap_or_default())
                            .bytes(libc::RTA_DST)
                            .and_then(address_from),
                    );
                }
            });
        match listed {
            Err(error) if !matches!(error.errno(), Some(Errno::ENOENT | Errno::EOPNOTSUPP)) => {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(found)
}

fn route(address: IpAddr) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header.address_family = route_family(address);
    route.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
    route.header.table = libc::RT_TABLE_LOCAL;
    route.header.protocol = RouteProtocol::Other(PROTOCOL);
    route.header.scope = RouteScope::Host;
    route.header.kind = RouteType::Local;
    route.attributes = vec![RouteAttribute::Destination(address.into()), RouteAttribute::Oif(LOOPBACK)];
    route
}
