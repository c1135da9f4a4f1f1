//! Which rules a packet meets: by `nftrace` in nf_tables, and by their counters in x_tables.

use proxyshift_model::Family;

use super::Inside;
use crate::{
    Error, Snapshot,
    netlink::{Socket, body},
    nftables::{Batch, Connection, objects},
    ruleset::{Action, Base, ChainKind, Effect, Hook, Rule, TableId},
    xtables::Blob,
};

const TABLE: &str = "proxyshift-trace";
const GROUP: u32 = 9;

/// A rule that matched, or a policy that applied.
#[derive(Clone, Debug, PartialEq)]
pub struct Hit {
    pub table: TableId,
    pub chain: String,
    /// `None` for the policy.
    pub handle: Option<u64>,
    /// What it came to, where the kernel tells. A reject is a drop.
    pub verdict: Option<Action>,
}

pub struct Tracer {
    events: Socket,
    /// As they were at the last look.
    legacy: Vec<Blob>,
}

impl Inside<'_> {
    /// `snapshot` is the twin's.
    pub fn tracer(&self, snapshot: &Snapshot) -> Result<Tracer, Error> {
        let (mut batch, rules) =
            (Batch::default(), [Rule { effects: vec![Effect::Trace], ..Rule::default() }]);
        for family in Family::ALL {
            let mut table = batch.replace_table(family, TABLE, "trace");
            for hook in [Hook::Prerouting, Hook::Output] {
                let base =
                    Base { hook, priority: i32::MIN + 1, kind: ChainKind::Filter, drops_by_default: false };
                table.chain(&hook.to_string(), Some(base), &rules)?;
            }
        }
        Connection::open()?.commit(&mut batch.seal(), None)?;
        let legacy = snapshot.legacy.items().iter().map(|table| Blob::read(&table.id));
        Ok(Tracer {
            events: Socket::netfilter()?.subscribed(GROUP)?,
            legacy: legacy.collect::<Result<_, _>>()?,
        })
    }
}

impl Tracer {
    /// What was hit since the last call. Those of nf_tables are in the order of their hitting.
    pub fn hits(&mut self) -> Result<Vec<Hit>, Error> {
        let mut hits = Vec::new();
        self.events.events("read a trace", |payload| hits.extend(hit(payload)))?;
        for blob in &mut self.legacy {
            let now = Blob::read(blob.id())?;
            let hit = |(chain, handle)| Hit { table: now.id().clone(), chain, handle, verdict: None };
            hits.extend(now.counted_since(blob)?.into_iter().map(hit));
            *blob = now;
        }
        Ok(hits)
    }
}

fn hit(payload: &[u8]) -> Option<Hit> {
    const POLICY: u32 = 1;
    const RULE: u32 = 3;
    let (table, event) = (objects::table_id(payload).filter(|table| table.name != TABLE)?, body(payload));
    let (handle, verdict) = match event.be32(4)? {
        POLICY => (None, None),
        RULE => (Some(event.be64(3)?), Some(objects::verdict(event.nested(5)))),
        _ => return None,
    };
    Some(Hit { table, chain: event.name(2)?, handle, verdict })
}
