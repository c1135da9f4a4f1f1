use std::cell::Cell;

use serde::Serialize;

use super::SUBSYSTEM;
use crate::{
    Error, Source,
    netlink::{Messages, NLM_F_DUMP, Socket, body},
};

const GET_PER_CPU: u8 = 4;
const GET_GLOBAL: u8 = 5;

/// The counters are sums over all CPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Statistics {
    pub entries: u64,
    pub limit: u64,
    pub drop: u64,
    pub early_drop: u64,
    pub insert_failed: u64,
    pub invalid: u64,
}

thread_local! {
    /// Closing a netfilter socket waits for any nf_tables commit under way, and those can take a minute.
    static SOCKET: Cell<Option<Socket>> = const { Cell::new(None) };
}

/// Costs the same however many connections there are.
pub fn statistics() -> Source<Statistics> {
    if super::is_loaded() { read().into() } else { Source::Absent }
}

fn read() -> Result<Statistics, Error> {
    let action = "read conntrack statistics";
    let mut socket = SOCKET.take().map_or_else(Socket::netfilter, Ok)?;
    let mut request = Messages::default();
    let global = body(socket.get(action, request.netfilter(SUBSYSTEM, GET_GLOBAL, 0, 0))?);
    let (Some(entries), Some(limit)) = (global.be32(1), global.be32(2)) else {
        return Err(Error::Malformed("the conntrack statistics"));
    };
    let mut totals = Statistics { entries: entries.into(), limit: limit.into(), ..Statistics::default() };

    let mut request = Messages::default();
    socket.dump(action, request.netfilter(SUBSYSTEM, GET_PER_CPU, NLM_F_DUMP, 0), |payload| {
        let count = |kind| u64::from(body(payload).be32(kind).unwrap_or(0));
        totals.invalid += count(4);
        totals.insert_failed += count(9);
        totals.drop += count(10);
        totals.early_drop += count(11);
    })?;
    SOCKET.set(Some(socket));
    Ok(totals)
}
