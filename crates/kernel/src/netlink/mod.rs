//! The little that every netlink family shares: framing, attributes, and the two ways to talk.

mod attributes;
mod messages;
mod socket;

pub(crate) use attributes::{Attrs, address_from, c_text, name_bytes, name_from, octets};
pub(crate) use messages::Messages;
pub(crate) use netlink_packet_core::{NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL};
use proxyshift_model::Family;
pub(crate) use socket::Socket;

pub(crate) fn address_family(family: Family) -> u8 {
    match family {
        Family::V4 => libc::AF_INET as u8,
        Family::V6 => libc::AF_INET6 as u8,
    }
}

/// The attributes behind the four-byte header of an nfnetlink or generic netlink message.
pub(crate) fn body(payload: &[u8]) -> Attrs<'_> {
    Attrs(payload.get(4..).unwrap_or_default())
}
