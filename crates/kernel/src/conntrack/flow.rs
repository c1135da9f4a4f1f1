use std::net::SocketAddr;

use nix::errno::Errno;
use proxyshift_model::{Family, Protocol};
use serde::{Deserialize, Serialize};

use super::SUBSYSTEM;
use crate::{
    Error,
    netlink::{Attrs, Messages, NLM_F_DUMP, Socket, address_family, address_from, body, octets},
};

pub(super) const CREATE: u8 = 0;
pub(super) const GET: u8 = 1;
const DELETE: u8 = 2;

const ORIGINAL: u16 = 1;
pub(super) const REPLY: u16 = 2;
pub(super) const STATUS: u16 = 3;
pub(super) const PROTOCOL_STATE: u16 = 4;
pub(super) const TIMEOUT: u16 = 7;
pub(super) const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
pub(super) const LABELS: u16 = 22;
const STATUS_MASK: u16 = 26;

const SEEN_REPLY: u32 = 1 << 1;
const DESTINATION_NAT: u32 = 1 << 5;

/// A tracked TCP, UDP or SCTP connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    pub protocol: Protocol,
    pub original: Tuple,
    pub reply: Tuple,
    pub status: u32,
    pub zone: u16,
    /// Tells this entry from a later one with the same tuple.
    pub id: u32,
    /// Seconds until it expires.
    pub timeout: u32,
    pub mark: u32,
    pub labels: Vec<u8>,
    pub tcp_state: Option<u8>,
    /// With each direction's verification tag.
    pub sctp_state: Option<(u8, u32, u32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// The zone, where it applies to this direction only.
    pub zone: u16,
}

impl Flow {
    pub fn has_reply(&self) -> bool {
        self.status & SEEN_REPLY != 0
    }

    /// Where its packets really go.
    pub fn backend(&self) -> SocketAddr {
        self.reply.source
    }

    /// Whether something sent it elsewhere than it was addressed: DNAT, or IPVS.
    pub fn is_diverted(&self) -> bool {
        self.backend() != self.original.destination
    }

    /// IPVS rewrites packets itself, so its entries are diverted without a NAT binding.
    pub fn is_ipvs(&self) -> bool {
        self.is_diverted() && self.status & DESTINATION_NAT == 0
    }
}

/// Streams every flow, so that memory does not grow with the table.
pub fn for_each(each: impl FnMut(Flow)) -> Result<(), Error> {
    list(Messages::default().netfilter(SUBSYSTEM, GET, NLM_F_DUMP, 0), each)
}

/// Streams IPVS's flows. From Linux 5.15 the kernel itself leaves out those with a NAT binding.
pub fn for_each_ipvs(mut each: impl FnMut(Flow)) -> Result<(), Error> {
    let mut request = Messages::default();
    request.netfilter(SUBSYSTEM, GET, NLM_F_DUMP, 0).be32(STATUS, 0).be32(STATUS_MASK, DESTINATION_NAT);
    list(&request, |flow| Some(flow).filter(Flow::is_ipvs).into_iter().for_each(&mut each))
}

fn list(request: &Messages, mut each: impl FnMut(Flow)) -> Result<(), Error> {
    if super::is_loaded() {
        Socket::netfilter()?.dump("list connections", request, |payload| {
            decode(body(payload)).into_iter().for_each(&mut each)
        })?;
    }
    Ok(())
}

/// Deletes exactly these entries, and says how many of them still existed.
pub fn delete(flows: &[Flow]) -> Result<usize, Error> {
    let action = "delete a conntrack entry";
    let mut requests = Messages::default();
    for flow in flows {
        begin(&mut requests, DELETE, 0, flow).be32(ID, flow.id);
    }
    let refusals = Socket::netfilter()?.execute_each(action, &requests)?;
    match refusals.iter().map(|&(_, number)| Errno::from_raw(number)).find(|&errno| errno != Errno::ENOENT) {
        Some(errno) => Err(Error::Kernel { action: action.to_owned(), errno }),
        None => Ok(flows.len() - refusals.len()),
    }
}

/// Starts a request about one flow. A deletion without a tuple would empty the table.
pub(super) fn begin<'a>(
    requests: &'a mut Messages,
    command: u8,
    flags: u16,
    flow: &Flow,
) -> &'a mut Messages {
    let family = address_family(Family::of(flow.original.source.ip()));
    requests
        .netfilter(SUBSYSTEM, command, flags, family)
        .nest(ORIGINAL, |out| encode(out, flow.protocol, flow.original));
    if flow.zone == 0 { requests } else { requests.put(ZONE, &flow.zone.to_be_bytes()) }
}

pub(super) fn encode(out: &mut Messages, protocol: Protocol, tuple: Tuple) -> &mut Messages {
    let first = if tuple.source.is_ipv4() { 1 } else { 3 };
    out.nest(1, |ip| {
        ip.put(first, &octets(tuple.source.ip())).put(first + 1, &octets(tuple.destination.ip()))
    });
    out.nest(2, |ports| {
        ports
            .put(1, &[protocol.number()])
            .put(2, &tuple.source.port().to_be_bytes())
            .put(3, &tuple.destination.port().to_be_bytes())
    });
    if tuple.zone == 0 { out } else { out.put(3, &tuple.zone.to_be_bytes()) }
}

pub(crate) fn decode(attributes: Attrs<'_>) -> Option<Flow> {
    let original = attributes.nested(ORIGINAL);
    let state = attributes.nested(PROTOCOL_STATE);
    let sctp = || Some((state.nested(3).u8(1)?, state.nested(3).be32(2)?, state.nested(3).be32(3)?));
    Some(Flow {
        protocol: Protocol::from_number(original.nested(2).u8(1)?)?,
        original: tuple(original)?,
        reply: tuple(attributes.nested(REPLY))?,
        status: attributes.be32(STATUS)?,
        zone: attributes.be16(ZONE).unwrap_or(0),
        id: attributes.be32(ID)?,
        timeout: attributes.be32(TIMEOUT).unwrap_or(0),
        mark: attributes.be32(MARK).unwrap_or(0),
        labels: attributes.bytes(LABELS).unwrap_or_default().to_vec(),
        tcp_state: state.nested(1).u8(1),
        sctp_state: sctp(),
    })
}

fn tuple(attributes: Attrs<'_>) -> Option<Tuple> {
    let (addresses, ports) = (attributes.nested(1), attributes.nested(2));
    let end = |address: u16, port| {
        let bytes = addresses.bytes(address).or_else(|| addresses.bytes(address + 2))?;
        Some(SocketAddr::new(address_from(bytes)?, ports.be16(port)?))
    };
    Some(Tuple { source: end(1, 2)?, destination: end(2, 3)?, zone: attributes.be16(3).unwrap_or(0) })
}
