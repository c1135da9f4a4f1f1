//! Network links and their addresses.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use netlink_packet_core::Emitable;
use netlink_packet_route::{
    AddressFamily,
    address::{AddressAttribute, AddressHeader, AddressMessage},
    link::{InfoKind, LinkAttribute, LinkFlags, LinkHeader, LinkInfo, LinkMessage},
};
use nix::errno::Errno;
use proxyshift_model::{Family, printable};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    netlink::{Attrs, Messages, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, Socket, address_family, address_from},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// Such as `dummy` or `veth`. A physical link has none.
    pub kind: Option<String>,
    pub up: bool,
    pub addresses: Vec<IpNet>,
}

/// Only headers go through the typed decoder: one attribute from a newer kernel would fail a whole link.
pub fn read() -> Result<Vec<Link>, Error> {
    let mut socket = Socket::route()?;
    let mut links = BTreeMap::new();
    socket.dump(
        "list links",
        &request(libc::RTM_GETLINK, NLM_F_DUMP, &LinkMessage::default()),
        |payload| {
            let Ok(header) = LinkHeader::parse(payload) else { return };
            let attributes = Attrs(payload.get(header.buffer_len()..).unwrap_or_default());
            let link = Link {
                index: header.index,
                name: attributes.name(libc::IFLA_IFNAME).unwrap_or_default(),
                kind: attributes.nested(libc::IFLA_LINKINFO).name(libc::IFLA_INFO_KIND),
                up: header.flags.contains(LinkFlags::Up),
                addresses: Vec::new(),
            };
            links.insert(link.index, link);
        },
    )?;
    socket.dump(
        "list addresses",
        &request(libc::RTM_GETADDR, NLM_F_DUMP, &AddressMessage::default()),
        |payload| {
            let Ok(header) = AddressHeader::parse(payload) else { return };
            let attributes = Attrs(payload.get(header.buffer_len()..).unwrap_or_default());
            let address = attributes
                .bytes(libc::IFA_LOCAL)
                .or(attributes.bytes(libc::IFA_ADDRESS))
                .and_then(address_from);
            if let (Some(link), Some(address)) = (links.get_mut(&header.index), address) {
                link.addresses.extend(IpNet::new(address, header.prefix_len));
            }
        },
    )?;
    Ok(links.into_values().collect())
}

/// Deletes by index, which the kernel does not reuse. A link that is already gone is no error.
pub fn delete(link: &Link) -> Result<(), Error> {
    let mut message = LinkMessage::default();
    message.header.index = link.index;
    let action = format!("delete link {}", printable(&link.name));
    Socket::route()?.execute_all(&action, &request(libc::RTM_DELLINK, 0, &message), &[Errno::ENODEV])
}

/// Creates a dummy link unless the name is taken, and returns the index of the link with that name.
pub fn ensure_dummy(name: &str, up: bool) -> Result<u32, Error> {
    let action = format!("create link {}", printable(name));
    let mut message = LinkMessage::default();
    message.attributes.push(LinkAttribute::IfName(name.to_owned()));
    let lookup = request(libc::RTM_GETLINK, 0, &message);
    message.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Dummy)]));
    message.header.flags.set(LinkFlags::Up, up);
    message.header.change_mask = LinkFlags::Up;

    let mut socket = Socket::route()?;
    socket.execute_all(
        &action,
        &request(libc::RTM_NEWLINK, NLM_F_CREATE | NLM_F_EXCL, &message),
        &[Errno::EEXIST],
    )?;
    let header = LinkHeader::parse(socket.get(&action, &lookup)?).map_err(|_| Error::Malformed("a link"))?;
    Ok(header.index)
}

pub fn add_addresses(link: u32, addresses: &[IpNet]) -> Result<(), Error> {
    let requests = address_requests(libc::RTM_NEWADDR, NLM_F_CREATE | NLM_F_EXCL, link, addresses);
    Socket::route()?.execute_all("add an address", &requests, &[Errno::EEXIST])
}

pub fn delete_addresses(link: u32, addresses: &[IpNet]) -> Result<(), Error> {
    let requests = address_requests(libc::RTM_DELADDR, 0, link, addresses);
    Socket::route()?.execute_all("delete an address", &requests, &[Errno::EADDRNOTAVAIL, Errno::ENODEV])
}

fn address_requests(kind: u16, flags: u16, link: u32, addresses: &[IpNet]) -> Messages {
    let mut requests = Messages::default();
    for network in addresses {
        let mut message = AddressMessage::default();
        message.header.family = route_family(network.addr());
        message.header.prefix_len = network.prefix_len();
        message.header.index = link;
        message.attributes =
            vec![AddressAttribute::Local(network.addr()), AddressAttribute::Address(network.addr())];
        append(&mut requests, kind, flags, &message);
    }
    requests
}

pub(crate) fn route_family(address: IpAddr) -> AddressFamily {
    address_family(Family::of(address)).into()
}

pub(crate) fn request(kind: u16, flags: u16, message: &impl Emitable) -> Messages {
    let mut requests = Messages::default();
    append(&mut requests, kind, flags, message);
    requests
}

pub(crate) fn append(requests: &mut Messages, kind: u16, flags: u16, message: &impl Emitable) {
    let mut bytes = vec![0; message.buffer_len()];
    message.emit(&mut bytes);
    requests.begin(kind, flags, &bytes);
}
