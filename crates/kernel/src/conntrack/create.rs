//! Creates conntrack entries with a NAT binding, for connections that are already under way.

use std::net::SocketAddr;

use nix::errno::Errno;

use super::{
    Flow, Tuple,
    flow::{self, CREATE, GET, LABELS, MARK, PROTOCOL_STATE, REPLY, STATUS, TIMEOUT},
};
use crate::{
    Error,
    netlink::{Messages, NLM_F_CREATE, NLM_F_EXCL, Socket, body, octets},
};

const SOURCE_NAT: u16 = 6;
const DESTINATION_NAT: u16 = 13;
const CONFIRMED: u32 = 1 << 3;
/// "Reply seen" and "assured".
const PROGRESS: u32 = 0b110;
/// The new entry knows no sequence numbers, so it must not judge windows.
const BE_LIBERAL: [u8; 2] = [0x08, 0x08];
const ENCODED_AT_ONCE: usize = 256;

/// One socket to the conntrack table, for many requests in a short time.
pub struct Table(Socket);

impl Table {
    pub fn open() -> Result<Table, Error> {
        Socket::netfilter().map(Table)
    }

    /// The entry that has this flow's original tuple now.
    pub fn current(&mut self, flow: &Flow) -> Result<Option<Flow>, Error> {
        let mut request = Messages::default();
        match self.0.get("read a conntrack entry", flow::begin(&mut request, GET, 0, flow)) {
            Err(error) if error.is_not_found() => Ok(None),
            reply => Ok(flow::decode(body(reply?))),
        }
    }

    /// Creates an entry for each flow that translates as its two tuples say. One refusal stops no
    /// other; each is returned with its flow's position, and `None` if the tuple is taken.
    pub fn create_translated(&mut self, flows: &[Flow]) -> Result<Vec<(usize, Option<Error>)>, Error> {
        let action = "create a conntrack entry";
        let mut refusals = Vec::new();
        for (first, flows) in (0..).step_by(ENCODED_AT_ONCE).zip(flows.chunks(ENCODED_AT_ONCE)) {
            let mut requests = Messages::default();
            flows.iter().for_each(|flow| describe(&mut requests, flow));
            for (index, number) in self.0.execute_each(action, &requests)? {
                let errno = Errno::from_raw(number);
                let error =
                    (errno != Errno::EEXIST).then(|| Error::Kernel { action: action.to_owned(), errno });
                refusals.push((first + index, error));
            }
        }
        Ok(refusals)
    }
}

fn describe(requests: &mut Messages, flow: &Flow) {
    // The kernel works out the real reply tuple from the NAT attributes.
    let plain_reply =
        Tuple { source: flow.original.destination, destination: flow.original.source, zone: flow.reply.zone };
    let out = flow::begin(requests, CREATE, NLM_F_CREATE | NLM_F_EXCL, flow);
    out.nest(REPLY, |out| flow::encode(out, flow.protocol, plain_reply));
    out.be32(STATUS, flow.status & PROGRESS | CONFIRMED)
        .be32(TIMEOUT, flow.timeout.max(1))
        .be32(MARK, flow.mark);
    out.nest(DESTINATION_NAT, |out| translation(out, flow.backend()));
    if flow.reply.destination != flow.original.source {
        out.nest(SOURCE_NAT, |out| translation(out, flow.reply.destination));
    }
    if !flow.labels.is_empty() {
        out.put(LABELS, &flow.labels);
    }
    if let Some(state) = flow.tcp_state {
        out.nest(PROTOCOL_STATE, |out| {
            out.nest(1, |tcp| tcp.put(1, &[state]).put(4, &BE_LIBERAL).put(5, &BE_LIBERAL))
        });
    }
    if let Some((state, original_tag, reply_tag)) = flow.sctp_state {
        out.nest(PROTOCOL_STATE, |out| {
            out.nest(3, |sctp| sctp.put(1, &[state]).be32(2, original_tag).be32(3, reply_tag))
        });
    }
}

fn translation(out: &mut Messages, to: SocketAddr) -> &mut Messages {
    let port = to.port().to_be_bytes();
    out.put(if to.is_ipv4() { 1 } else { 4 }, &octets(to.ip()))
        .nest(3, |ports| ports.put(1, &port).put(2, &port))
}
