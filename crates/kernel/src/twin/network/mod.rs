//! Links, addresses, routes and policy rules, kept as the kernel's own messages.

mod build;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
};

use ipnet::IpNet;
use nix::errno::Errno;
use proxyshift_model::Family;
use serde::{Deserialize, Serialize};

use super::{in_new_namespace, sysctls};
use crate::{
    Error,
    links::{self, Link},
    netlink::{Attrs, Messages, NLM_F_DUMP, Socket, address_family, address_from, octets},
    xtables::extensions::Struct,
};

const LOOPBACK: u32 = 1;
const MOST_ROUTES: usize = 200_000;
/// The lengths of `ifinfomsg`, `ifaddrmsg`, `rtmsg` (and a rule's header) and `tcmsg`.
const LINK: usize = 16;
const ADDRESS: usize = 8;
const ROUTE: usize = 12;
const QDISC: usize = 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    /// The unicast ones, of every table.
    pub routes: Vec<Route>,
    /// The sources that policy rules route by.
    pub routed_sources: Vec<IpNet>,
    /// Links whose index a new namespace gives to a tunnel of its own, with the index that they get instead.
    pub renumbered: BTreeMap<u32, u32>,
    address_messages: Vec<Vec<u8>>,
    route_messages: Vec<Vec<u8>>,
    rule_messages: Vec<Vec<u8>>,
    sysctls: Vec<(PathBuf, String)>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interface {
    pub link: Link,
    /// The bridge, bond or VRF that it is a port of.
    pub master: Option<u32>,
    /// It has an XDP program, or the qdisc that eBPF programs hang on.
    pub has_program: bool,
    group: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    /// The first one, if it has several.
    pub link: u32,
    pub gateway: Option<IpAddr>,
    pub is_main: bool,
    pub is_multipath: bool,
}

impl Network {
    pub fn read() -> Result<Network, Error> {
        let mut socket = Socket::route()?;
        let of_ip = |message: &[u8]| family(message).is_some();
        let is_own = |route: &[u8]| {
            let is_cached = Struct(route).u32(8).is_none_or(|flags| flags & libc::RTM_F_CLONED != 0);
            // IPv4 makes these together with each address. IPv6 does so a moment later.
            let comes_by_itself = family(route) == Some(Family::V4)
                && route.get(4..6) == Some(&[libc::RT_TABLE_LOCAL, libc::RTPROT_KERNEL]);
            of_ip(route) && !is_cached && !comes_by_itself
        };
        let mut network = Network {
            interfaces: interfaces(&mut socket)?,
            address_messages: dump(&mut socket, libc::RTM_GETADDR, ADDRESS, of_ip)?,
            route_messages: dump(&mut socket, libc::RTM_GETROUTE, ROUTE, is_own)?,
            rule_messages: dump(&mut socket, libc::RTM_GETRULE, ROUTE, of_ip)?,
            ..Network::default()
        };
        network.routes = network.route_messages.iter().filter_map(|message| route(message)).collect();
        let source = |rule: &Vec<u8>| IpNet::new(address_from(after(rule, ROUTE).bytes(2)?)?, rule[2]).ok();
        network.routed_sources = network.rule_messages.iter().filter_map(source).collect();
        network.sysctls = sysctls::read(network.interfaces.iter().map(|one| &*one.link.name));
        network.fit_this_kernel().map(|()| network)
    }

    /// One that was read elsewhere needs this before a twin is built from it. It may come from anyone.
    pub fn fit_this_kernel(&mut self) -> Result<(), Error> {
        let lists =
            [(&self.address_messages, ADDRESS), (&self.route_messages, ROUTE), (&self.rule_messages, ROUTE)];
        let last = self.interfaces.iter().map(|one| one.link.index).max().unwrap_or(0);
        if lists.iter().any(|(messages, header)| messages.iter().any(|one| one.len() < *header))
            || !self.sysctls.iter().all(|(path, _)| sysctls::is_copied(path))
            || i32::try_from(last).is_err()
        {
            return Err(Error::Malformed("a copy of a node's network"));
        }
        let built_in = in_new_namespace(links::read)?;
        let taken = built_in.iter().map(|link| link.index).filter(|&index| index != LOOPBACK);
        let free = taken.clone().fold(last, u32::max);
        self.renumbered = taken.zip(free + 1..).collect();
        Ok(())
    }

    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|one| one.link.index == index)
    }

    /// Keeps only the `wanted` of one link's addresses.
    pub fn retain_addresses(&mut self, link: u32, wanted: impl Fn(IpAddr) -> bool) {
        let goes =
            |index, address: Option<IpAddr>| index == Some(link) && address.is_some_and(|ip| !wanted(ip));
        self.address_messages.retain(|message| {
            !goes(
                Struct(message).u32(4),
                after(message, ADDRESS).bytes(libc::IFA_ADDRESS).and_then(address_from),
            )
        });
        self.route_messages.retain(|message| {
            let attributes = after(message, ROUTE);
            !goes(attributes.ne32(libc::RTA_OIF), attributes.bytes(libc::RTA_DST).and_then(address_from))
        });
    }

    /// Gives the copy a link that the node lacks, and says its index.
    pub fn add_link(&mut self, name: &str) -> u32 {
        let used = self.interfaces.iter().map(|one| one.link.index).chain(self.renumbered.values().copied());
        let index = used.max().unwrap_or(LOOPBACK) + 1;
        let link = Link { index, name: name.to_owned(), up: true, ..Link::default() };
        self.interfaces.push(Interface { link, ..Interface::default() });
        index
    }

    pub fn add_address(&mut self, link: u32, address: IpAddr) {
        let network = IpNet::from(address);
        let header = [[address_family(Family::of(address)), network.prefix_len(), 0, 0], link.to_ne_bytes()];
        self.address_messages.push(payload(header.as_flattened(), |message| {
            message.put(libc::IFA_LOCAL, &octets(address)).put(libc::IFA_ADDRESS, &octets(address))
        }));
        let owner = self.interfaces.iter_mut().filter(|one| one.link.index == link);
        owner.for_each(|one| one.link.addresses.push(network));
    }

    /// It loses to any route of the node's own to the same network.
    pub fn add_route(&mut self, link: u32, destination: IpNet) {
        let (family, length) = (address_family(Family::of(destination.addr())), destination.prefix_len());
        let header = [family, length, 0, 0, libc::RT_TABLE_MAIN, 0, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
        let message = payload(&header, |message| {
            message.put(libc::RTA_DST, &octets(destination.network()));
            message.ne32(libc::RTA_OIF, link).ne32(libc::RTA_PRIORITY, u32::MAX - 1)
        });
        self.routes.extend(route(&message));
        self.route_messages.push(message);
    }

    pub fn turn_forwarding_on(&mut self) {
        self.sysctls.extend(
            ["ipv4/conf/all/forwarding", "ipv6/conf/all/forwarding"].map(|path| (path.into(), "1".into())),
        );
    }
}

fn interfaces(socket: &mut Socket) -> Result<Vec<Interface>, Error> {
    let is_for_programs =
        |qdisc: &[u8]| after(qdisc, QDISC).name(libc::TCA_KIND).as_deref() == Some("clsact");
    // A kernel without traffic control has no such programs.
    let qdiscs = dump(socket, libc::RTM_GETQDISC, QDISC, is_for_programs).unwrap_or_default();
    let with_programs: BTreeSet<u32> = qdiscs.iter().filter_map(|qdisc| Struct(qdisc).u32(4)).collect();
    let messages = dump(socket, libc::RTM_GETLINK, LINK, |_| true)?;
    let details: BTreeMap<_, _> =
        messages.iter().map(|link| (Struct(link).u32(4), after(link, LINK))).collect();
    let interface = |link: Link| {
        const XDP_ATTACHED: u16 = 2;
        let details = details.get(&Some(link.index)).copied().unwrap_or_default();
        Interface {
            master: details.ne32(libc::IFLA_MASTER),
            has_program: with_programs.contains(&link.index)
                || details.nested(libc::IFLA_XDP).u8(XDP_ATTACHED).is_some_and(|mode| mode != 0),
            group: details.ne32(libc::IFLA_GROUP).unwrap_or(0),
            link,
        }
    };
    Ok(links::read()?.into_iter().map(interface).collect())
}

/// The `wanted` messages, each at least as long as its `header`.
fn dump(
    socket: &mut Socket,
    kind: u16,
    header: usize,
    wanted: impl Fn(&[u8]) -> bool,
) -> Result<Vec<Vec<u8>>, Error> {
    let (mut request, mut found) = (Messages::default(), Vec::new());
    socket.dump("list the node's network", request.begin(kind, NLM_F_DUMP, &vec![0; header]), |message| {
        if message.len() >= header && found.len() <= MOST_ROUTES && wanted(message) {
            found.push(message.to_vec());
        }
    })?;
    match found.len() > MOST_ROUTES {
        true => {
            Err(Error::Kernel { action: format!("copy more than {MOST_ROUTES} routes"), errno: Errno::E2BIG })
        }
        false => Ok(found),
    }
}

fn destination(route: &[u8]) -> Option<IpNet> {
    let any = if family(route)? == Family::V4 { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    IpNet::new(after(route, ROUTE).bytes(libc::RTA_DST).and_then(address_from).unwrap_or(any), *route.get(1)?)
        .ok()
}

fn route(message: &[u8]) -> Option<Route> {
    (*message.get(7)? == libc::RTN_UNICAST).then_some(())?;
    let attributes = after(message, ROUTE);
    let hop = attributes.bytes(libc::RTA_MULTIPATH).and_then(|hops| next_hops(hops).next());
    let way = hop.map_or(attributes, |(hop, _)| after(hop, 8));
    let via = || way.bytes(libc::RTA_VIA)?.get(2..);
    Some(Route {
        destination: destination(message)?,
        link: attributes.ne32(libc::RTA_OIF).or(hop.map(|(_, link)| link))?,
        gateway: way.bytes(libc::RTA_GATEWAY).or_else(via).and_then(address_from),
        is_main: message[4] == libc::RT_TABLE_MAIN,
        is_multipath: hop.is_some(),
    })
}

/// Each `rtnexthop` with its attributes, and its link.
fn next_hops(mut hops: &[u8]) -> impl Iterator<Item = (&[u8], u32)> {
    std::iter::from_fn(move || {
        let hop;
        (hop, hops) = hops.split_at_checked(Struct(hops).u16(0)?.into())?;
        Some((hop, Struct(hop).u32(4)?))
    })
}

fn family(message: &[u8]) -> Option<Family> {
    Family::ALL.into_iter().find(|&family| message.first() == Some(&address_family(family)))
}

fn after(message: &[u8], header: usize) -> Attrs<'_> {
    Attrs(message.get(header..).unwrap_or_default())
}

fn payload(header: &[u8], fill: impl FnOnce(&mut Messages) -> &mut Messages) -> Vec<u8> {
    let mut message = Messages::default();
    fill(message.begin(0, 0, header)).message(0).map_or(Vec::new(), |(_, payload)| payload.to_vec())
}
