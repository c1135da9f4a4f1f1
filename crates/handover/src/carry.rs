//! Moves IPVS's connections into conntrack, where they outlive it.
//!
//! An IPVS flow has a conntrack entry without a NAT binding, and IPVS deletes that when its own
//! entry goes. So, a few real servers at a time: journal their flows, hold the packets, delete the
//! real servers, create each entry again with its binding once IPVS has let go, and release.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{
    conntrack::{self, Flow, Table},
    ipvs::{self, Listener, VirtualServer},
    nftables::{Batch, Connection, Key, SetSpec},
    ruleset::{Action, Base, ChainKind, Field, Hook, Lookup, Rule, Test, Value},
    sysctl,
};
use proxyshift_model::Family;
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{Error, Served, standby};

const FILE: &str = "handover.flows";
const HOLD_TABLE: &str = "proxyshift-hold";
/// Before conntrack, which would otherwise make entries of its own for the held packets.
const HOLD_PRIORITY: i32 = -310;
/// If this process dies, the packets flow again by themselves.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// A slice grows until it has so many flows. One real server's flows cannot be split.
const FLOWS_PER_SLICE: usize = 2000;
/// With no progress for so long, IPVS no longer owns the entries that remain.
const PATIENCE: Duration = Duration::from_millis(300);

/// The real servers that are being deleted, and their flows.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Slice {
    boot_id: String,
    servers: Vec<VirtualServer>,
    flows: Vec<Flow>,
}

impl Document for Slice {
    const KIND: &'static str = "handover-flows";
    const VERSION: u32 = 1;
}

#[derive(Debug, Default)]
pub(crate) struct Carried {
    pub flows: usize,
    /// Why each lost flow could not be created again.
    pub lost: Vec<String>,
    pub longest_hold: Duration,
}

/// The standby must serve already, so that no new IPVS flow starts.
pub(crate) fn carry(state: &StateDir, assessment: &Assessment, served: &Served) -> Result<Carried, Error> {
    let mut carried = Carried::default();
    let own = assessment.node_addresses();
    let is_served = |listener| matches!(listener, Listener::Address(protocol, address) if served.frontend_at(address, protocol, own.contains(&address.ip())).is_some());
    let servers: BTreeMap<Listener, &VirtualServer> = assessment
        .virtual_servers()
        .filter(|(server, own)| *own && is_served(server.listener))
        .map(|(server, _)| (server.listener, server))
        .collect();
    let mut by_real_server: BTreeMap<(Listener, SocketAddr), Vec<Flow>> = BTreeMap::new();
    conntrack::for_each(|flow| {
        let listener = Listener::Address(flow.protocol, flow.original.destination);
        if flow.is_ipvs() && servers.contains_key(&listener) {
            by_real_server.entry((listener, flow.backend())).or_default().push(flow);
        }
    })?;

    let (boot_id, mut groups) = (sysctl::boot_id()?, by_real_server.into_iter().peekable());
    while groups.peek().is_some() {
        let mut slice = Slice { boot_id: boot_id.clone(), ..Slice::default() };
        while let Some(((listener, backend), flows)) = groups.next_if(|_| slice.flows.len() < FLOWS_PER_SLICE)
        {
            let server = servers[&listener];
            let real_servers =
                server.real_servers.iter().filter(|real| real.address == backend).cloned().collect();
            slice.servers.push(VirtualServer { real_servers, ..server.clone() });
            slice.flows.extend(flows);
        }
        state.write(FILE, &slice)?;
        transfer(state, slice, false, &mut carried)?;
    }
    Ok(carried)
}

/// Finishes the slice that a crash interrupted, if there is one.
pub(crate) fn resume(state: &StateDir) -> Result<Carried, Error> {
    let mut carried = Carried::default();
    match state.read::<Slice>(FILE) {
        Ok(Some(slice)) if slice.boot_id == sysctl::boot_id()? => transfer(state, slice, true, &mut carried)?,
        Ok(None) => {}
        Ok(Some(_)) | Err(proxyshift_state::Error::Damaged { .. }) => state.remove(FILE)?,
        Err(error) => return Err(error.into()),
    }
    Ok(carried)
}

fn transfer(state: &StateDir, slice: Slice, resumed: bool, carried: &mut Carried) -> Result<(), Error> {
    let (mut table, mut ipvs, mut nftables) =
        (Table::open()?, ipvs::Connection::open()?, Connection::open()?);
    let mut held = hold(&slice.flows)?;
    let start = Instant::now();
    nftables.commit(&mut held, None)?;
    let mut moved = || {
        // Handshakes may have ended since the listing. After a crash, a missing entry was IPVS's doing.
        let mut flows = Vec::new();
        for listed in &slice.flows {
            flows.extend(
                table.current(listed)?.filter(Flow::is_diverted).or_else(|| resumed.then(|| listed.clone())),
            );
        }
        ipvs.delete_real_servers(&slice.servers)?;
        recreate(&mut table, flows, carried)
    };
    let result = moved();
    let released = standby::remove_tables(HOLD_TABLE);
    carried.longest_hold = carried.longest_hold.max(start.elapsed());
    // kube-proxy would add them again only at its next change, and an abort needs them.
    ipvs.add_real_servers(&slice.servers)?;
    result.and(released)?;
    Ok(state.remove(FILE)?)
}

/// Creating an entry fails while IPVS's own is still there, which is the sign to wait for.
fn recreate(table: &mut Table, mut pending: Vec<Flow>, carried: &mut Carried) -> Result<(), Error> {
    let (mut progress, mut forced) = (Instant::now(), false);
    while !pending.is_empty() {
        thread::sleep(Duration::from_millis(10));
        let (mut waiting, mut in_the_way, mut lost) = (Vec::new(), Vec::new(), 0);
        for (index, refusal) in table.create_translated(&pending)? {
            let Some(flow) = pending.get(index) else { continue };
            let existing = if refusal.is_none() { table.current(flow)? } else { None };
            match (refusal, existing) {
                (None, Some(existing)) if !existing.is_ipvs() && existing.backend() == flow.backend() => {}
                (None, existing) if !forced => {
                    waiting.push(flow.clone());
                    in_the_way.extend(existing);
                }
                (refusal, _) => {
                    lost += 1;
                    let why = refusal.map_or("its tuple is taken".to_owned(), |error| error.to_string());
                    carried
                        .lost
                        .push(format!("{} to {}: {why}", flow.original.source, flow.original.destination));
                }
            }
        }
        carried.flows += pending.len() - waiting.len() - lost;
        if waiting.len() < pending.len() {
            progress = Instant::now();
        } else if progress.elapsed() > PATIENCE {
            conntrack::delete(&in_the_way)?;
            forced = true;
        }
        pending = waiting;
    }
    Ok(())
}

/// Drops exactly these flows' packets, in both directions. Their senders repeat them.
fn hold(flows: &[Flow]) -> Result<proxyshift_kernel::nftables::Sealed, Error> {
    let key = [Field::Source, Field::Destination, Field::Protocol, Field::SourcePort, Field::DestinationPort];
    let mut batch = Batch::default();
    for family in Family::ALL {
        let own = || flows.iter().filter(|flow| Family::of(flow.original.source.ip()) == family);
        if own().next().is_none() {
            continue;
        }
        let mut table = batch.replace_table(family, HOLD_TABLE, "holds packets while their flows leave IPVS");
        table.set("flows", SetSpec { key: &key, timeout: Some(LONGEST_HOLD), ..SetSpec::default() });
        table.elements(
            "flows",
            own().flat_map(|flow| {
                [flow.original, flow.reply].map(|tuple| {
                    let addresses = Key::default().address(tuple.source.ip()).address(tuple.destination.ip());
                    addresses
                        .protocol(flow.protocol)
                        .port(tuple.source.port())
                        .port(tuple.destination.port())
                        .to(Value::None)
                })
            }),
        );
        let rule =
            [Rule::doing(Action::Drop).when(Test::InSet(Lookup { set: "flows".into(), key: key.to_vec() }))];
        for hook in [Hook::Prerouting, Hook::Output] {
            table.chain(
                &hook.to_string(),
                Some(Base {
                    hook,
                    priority: HOLD_PRIORITY,
                    kind: ChainKind::Filter,
                    drops_by_default: false,
                }),
                &rule,
            )?;
        }
    }
    Ok(batch.seal())
}
