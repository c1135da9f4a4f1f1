//! Holds packets while their flows have no conntrack entry.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use proxyshift_kernel::{
    conntrack::Flow,
    nftables::{Batch, Key, SetSpec},
    ruleset::{Action, Base, ChainKind, Field, Hook, Lookup, Rule, Test, Value},
};
use proxyshift_model::Family;

use crate::Error;

pub(crate) const HOLD_TABLE: &str = "proxyshift-hold";
/// Before conntrack, which would otherwise make entries of its own for the held packets.
const HOLD_PRIORITY: i32 = -310;
/// If this process dies, the packets flow again by themselves.
const LONGEST_HOLD: Duration = Duration::from_secs(20);

static HOLDING: Mutex<()> = Mutex::new(());

/// Keep it for as long as any packet is held.
pub(crate) fn permit() -> MutexGuard<'static, ()> {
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

pub(crate) fn add_tuples(batch: &mut Batch, flows: &[Flow]) {
    for family in families(flows) {
        let mut table = batch.replace_table(family, HOLD_TABLE, "holds packets while their flows leave IPVS");
        table.set("flows", SetSpec { key: &TUPLE, timeout: Some(LONGEST_HOLD), ..SetSpec::default() });
        let tuples = of_family(flows, family)
            .flat_map(|flow| [flow.original, flow.reply].map(|tuple| (flow.protocol, tuple)));
        table.elements(
            "flows",
            tuples.map(|(protocol, tuple)| {
                let addresses = Key::default().address(tuple.source.ip()).address(tuple.destination.ip());
                addresses
                    .protocol(protocol)
                    .port(tuple.source.port())
                    .port(tuple.destination.port())
                    .to(Value::None)
            }),
        );
    }
}

/// They drop the flows' packets in both directions. The senders repeat them.
pub(crate) fn add_drop_rules(batch: &mut Batch, flows: &[Flow]) -> Result<(), Error> {
    let rule =
        [Rule::doing(Action::Drop).when(Test::InSet(Lookup { set: "flows".into(), key: TUPLE.to_vec() }))];
    for family in families(flows) {
        let mut table = batch.edit_table(family, HOLD_TABLE);
        for hook in [Hook::Prerouting, Hook::Output] {
            let base =
                Base { hook, priority: HOLD_PRIORITY, kind: ChainKind::Filter, drops_by_default: false };
            table.chain(&hook.to_string(), Some(base), &rule)?;
        }
    }
    Ok(())
}
