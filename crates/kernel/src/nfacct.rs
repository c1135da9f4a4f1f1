//! Named packet counters (nfnetlink_acct).

use netlink_packet_core::NLM_F_CREATE;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    netlink::{Messages, NLM_F_DUMP, NLM_F_EXCL, Socket, body},
};

const SUBSYSTEM: u8 = 7;
const NEW: u8 = 0;
const GET: u8 = 1;
const DELETE: u8 = 3;

const NAME: u16 = 1;
const PACKETS: u16 = 2;
const BYTES: u16 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counter {
    pub name: String,
    pub packets: u64,
    pub bytes: u64,
}

pub fn read() -> Result<Vec<Counter>, Error> {
    let (mut request, mut counters) = (Messages::default(), Vec::new());
    request.netfilter(SUBSYSTEM, GET, NLM_F_DUMP, 0);
    Socket::netfilter()?.dump("list nfacct counters", &request, |payload| {
        let attributes = body(payload);
        let figure = |kind| attributes.be64(kind).unwrap_or(0);
        counters.extend(attributes.name(NAME).map(|name| Counter {
            name,
            packets: figure(PACKETS),
            bytes: figure(BYTES),
        }));
    })?;
    Ok(counters)
}

/// Leaves a counter that exists as it is.
pub fn create(counter: &Counter) -> Result<(), Error> {
    let mut request = Messages::default();
    request
        .netfilter(SUBSYSTEM, NEW, NLM_F_CREATE | NLM_F_EXCL, 0)
        .name(NAME, &counter.name)
        .be64(PACKETS, counter.packets)
        .be64(BYTES, counter.bytes);
    Socket::netfilter()?.execute_all(
        &format!("create nfacct counter {}", counter.name),
        &request,
        &[Errno::EEXIST],
    )
}

/// The kernel refuses to delete a counter that a rule uses. One that is already gone is no error.
pub fn delete(name: &str) -> Result<(), Error> {
    let mut request = Messages::default();
    request.netfilter(SUBSYSTEM, DELETE, 0, 0).name(NAME, name);
    Socket::netfilter()?.execute_all(&format!("delete nfacct counter {name}"), &request, &[Errno::ENOENT])
}
