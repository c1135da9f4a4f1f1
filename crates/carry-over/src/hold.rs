//! Holds packets while their flows have no conntrack entry.

use std::{
    collections::HashSet,
    net::SocketAddr,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use proxyshift_kernel::{
    conntrack::Flow,
    nftables::{Batch, Connection, Key, KeyReader, SetSpec},
    queue::Queue,
    ruleset::{Action, Base, ChainKind, Effect, Element, Field, Hook, Lookup, Rule, TableId, Test, Value},
};
use proxyshift_model::{Backend, Family, Protocol};

use crate::Error;

const HOLD_TABLE: &str = "proxyshift-hold";
/// Before conntrack, which would otherwise make entries of its own for the held packets.
const HOLD_PRIORITY: i32 = -310;
/// If this process dies, the packets flow again by themselves, and find another backend.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// That would reset a connection, so those wait for the next process for longer than TCP repeats a segment.
const LONGEST_FOR_CONNECTIONS: Duration = Duration::from_secs(20 * 60);
/// For a packet that has met the rule, and is not in the queue yet.
const IN_FLIGHT: Duration = Duration::from_millis(2);
const HOOKS: [Hook; 2] = [Hook::Prerouting, Hook::Output];
const FIN_SYN_RST: u8 = 0b111;

static HOLDING: Mutex<()> = Mutex::new(());

/// Keep it for as long as any packet is held.
fn permit() -> MutexGuard<'static, ()> {
    HOLDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For a process that is about to end: waits until no packet is held, and lets none be held again.
pub fn hold_no_more() {
    std::mem::forget(permit());
}

const TUPLE: [Field; 5] =
    [Field::Source, Field::Destination, Field::Protocol, Field::SourcePort, Field::DestinationPort];

fn of_family(flows: &[Flow], family: Family) -> impl Iterator<Item = &Flow> {
    flows.iter().filter(move |flow| Family::of(flow.original.source.ip()) == family)
}

fn families(flows: &[Flow]) -> impl Iterator<Item = Family> {
    Family::ALL.into_iter().filter(|family| of_family(flows, *family).next().is_some())
}

fn add_tuples(batch: &mut Batch, flows: &[Flow]) {
    for family in families(flows) {
        let mut table = batch.replace_table(family, HOLD_TABLE, "holds packets while their flows leave IPVS");
        table.set("flows", SetSpec { key: &TUPLE, timeout: Some(LONGEST_HOLD), ..SetSpec::default() });
        let elements = of_family(flows, family).flat_map(|flow| {
            let expires =
                (flow.protocol != Protocol::Udp && flow.has_reply()).then_some(LONGEST_FOR_CONNECTIONS);
            [flow.original, flow.reply].map(|tuple| {
                let addresses = Key::default().address(tuple.source.ip()).address(tuple.destination.ip());
                let key = addresses
                    .protocol(flow.protocol)
                    .port(tuple.source.port())
                    .port(tuple.destination.port());
                Element { expires, ..key.to(Value::None) }
            })
        });
        table.elements("flows", elements);
    }
}

fn table_id(family: Family) -> TableId {
    TableId::new(Backend::Nft, family, HOLD_TABLE)
}

fn lookup(set: &str) -> Lookup {
    Lookup { set: set.into(), key: TUPLE.to_vec() }
}

fn ends(family: Family, key: &[u8]) -> Option<Ends> {
    let mut key = KeyReader(key);
    let (source, destination, _) = (key.address(family)?, key.address(family)?, key.protocol()?);
    Some(((source, key.port()?).into(), (destination, key.port()?).into()))
}

/// A packet's source and destination.
pub(crate) type Ends = (SocketAddr, SocketAddr);

/// The packets of some flows, in both directions.
pub(crate) struct Hold {
    /// It stays open, because closing one waits until the kernel has freed the set.
    nftables: Connection,
    /// Without one the packets are dropped, and only TCP's senders repeat them.
    queue: Option<Queue>,
    families: Vec<Family>,
    is_prepared: bool,
    _permit: MutexGuard<'static, ()>,
}

impl Hold {
    pub fn new() -> Result<Hold, Error> {
        Ok(Hold {
            nftables: Connection::open()?,
            queue: Queue::open().ok(),
            families: Vec::new(),
            is_prepared: false,
            _permit: permit(),
        })
    }

    /// Does the slow part while the packets still flow, and from now on notes each TCP connection that
    /// opens or closes. Not for a resumed batch: it would end the crashed run's hold.
    pub fn prepare(&mut self, flows: &[Flow]) -> Result<(), Error> {
        let mut batch = Batch::default();
        add_tuples(&mut batch, flows);
        let rule = [Rule { effects: vec![Effect::Note(lookup("changed"))], ..Rule::default() }
            .when(Test::Protocol(Protocol::Tcp.number()))
            .unless(Test::TcpFlags { value: 0, mask: FIN_SYN_RST })
            .when(Test::InSet(lookup("flows")))];
        for family in families(flows) {
            let (mut table, timeout) = (batch.edit_table(family, HOLD_TABLE), Some(LONGEST_FOR_CONNECTIONS));
            table.set("changed", SetSpec { key: &TUPLE, timeout, dynamic: true, ..SetSpec::default() });
            for hook in HOOKS {
                let base = Base::new(ChainKind::Filter, hook, HOLD_PRIORITY - 1);
                table.chain(&format!("note-{hook}"), Some(base), &rule)?;
            }
        }
        self.nftables.commit(&mut batch.seal(), None)?;
        self.is_prepared = true;
        Ok(())
    }

    /// The connections that were noted. `None` if any may have changed.
    pub fn changed(&mut self) -> Result<Option<HashSet<Ends>>, Error> {
        if !self.is_prepared {
            return Ok(None);
        }
        let mut changed = HashSet::new();
        for &family in &self.families {
            let noted = self.nftables.elements(&table_id(family), "changed")?;
            changed.extend(noted.iter().filter_map(|element| ends(family, &element.key)));
        }
        Ok(self.nftables.is_settled().then_some(changed))
    }

    /// Gives the moment at which the packets stopped.
    pub fn begin(&mut self, flows: &[Flow]) -> Result<Instant, Error> {
        let (start, mut batch) = (Instant::now(), Batch::default());
        // A crashed run's hold may still be in force, and is replaced in one transaction.
        if !self.is_prepared {
            add_tuples(&mut batch, flows);
        }
        let action = self.queue.as_ref().map_or(Action::Drop, |queue| Action::Queue(queue.number));
        let rule = [Rule::doing(action).when(Test::InSet(lookup("flows")))];
        for (family, hook) in families(flows).flat_map(|family| HOOKS.map(|hook| (family, hook))) {
            let base = Base::new(ChainKind::Filter, hook, HOLD_PRIORITY);
            batch.edit_table(family, HOLD_TABLE).chain(&hook.to_string(), Some(base), &rule)?;
            // A set that grows while it is listed can hide an element.
            if self.is_prepared {
                batch.flush_chain(&table_id(family), &format!("note-{hook}"));
            }
        }
        match self.nftables.commit(&mut batch.seal(), None) {
            // The kernel has queues, but no rule for them.
            Err(_) if self.queue.take().is_some() => return self.begin(flows),
            committed => committed?,
        }
        self.families = families(flows).collect();
        Ok(start)
    }

    pub fn drops(&self) -> bool {
        self.queue.is_none()
    }

    pub fn release(&mut self) -> Result<(), Error> {
        // Removing a hook would drop what is queued, so the rules go first.
        let emptied = self.queue.as_mut().map_or(Ok(()), |queue| {
            let mut batch = Batch::default();
            for (&family, hook) in self.families.iter().flat_map(|family| HOOKS.map(|hook| (family, hook))) {
                batch.flush_chain(&table_id(family), &hook.to_string());
            }
            queue.release()?;
            self.nftables.commit(&mut batch.seal(), None)?;
            thread::sleep(IN_FLIGHT);
            queue.release()
        });
        Ok(proxyshift_standby::remove_tables(&mut self.nftables, HOLD_TABLE).and(emptied)?)
    }
}
