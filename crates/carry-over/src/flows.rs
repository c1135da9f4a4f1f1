//! Moves IPVS's connections into conntrack, where they outlive it.
//!
//! An IPVS flow has a conntrack entry without a NAT binding, and IPVS deletes that when its own
//! entry goes. So, a few real servers at a time: journal their flows, hold the packets, delete the
//! real servers, create each entry again with its binding once IPVS has let go, and release.

use std::{
    collections::{BTreeMap, HashSet},
    thread,
    time::{Duration, Instant},
};

use proxyshift_dataplane::Assessment;
use proxyshift_handover::Carried;
use proxyshift_kernel::{
    conntrack::{self, Flow, Table},
    ipvs::{self, Listener, VirtualServer},
    sysctl,
};
use proxyshift_model::Protocol;
use proxyshift_standby::Routes;
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    hold::{Ends, Hold},
    rounds::Round,
};

const FILE: &str = "handover.flows";
/// So many are held together. One real server's flows cannot be split: IPVS drops them all at once.
const FLOWS_PER_BATCH: usize = 2000;
/// So many are in memory together, about 10 MiB. Each round lists the table again.
const FLOWS_PER_ROUND: usize = 50_000;
/// With no progress for so long, IPVS no longer owns the entries that remain.
const PATIENCE: Duration = Duration::from_millis(300);
const POLL: Duration = Duration::from_millis(10);
/// conntrack's numbers for TCP's states.
const ESTABLISHED: u8 = 3;
const TIME_WAIT: u8 = 7;
/// In seconds. An entry has only minutes while data is unacknowledged, and any packet may give it days again.
const SHORT_TIMEOUT: u32 = 3600;

/// The real servers that are being deleted, and their flows.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct FlowBatch {
    boot_id: String,
    servers: Vec<VirtualServer>,
    flows: Vec<Flow>,
}

impl Document for FlowBatch {
    const KIND: &'static str = "handover-flows";
    const VERSION: u32 = 1;
}

/// The standby must serve already, so that no new IPVS flow starts.
pub fn carry(state: &StateDir, assessment: &Assessment, routes: &Routes) -> Result<Carried, Error> {
    let mut carried = Carried::default();
    let own = assessment.node_addresses();
    let is_served = |listener| matches!(listener, Listener::Address(protocol, address) if routes.frontend_at(address, protocol, own.contains(&address.ip())).is_some());
    let servers: BTreeMap<Listener, &VirtualServer> = assessment
        .virtual_servers()
        .filter(|(server, own)| *own && is_served(server.listener))
        .map(|(server, _)| (server.listener, server))
        .collect();
    let (boot_id, mut first) = (sysctl::boot_id()?, None);
    loop {
        let mut round = Round::new(first, FLOWS_PER_ROUND);
        conntrack::for_each_ipvs(|flow| {
            let listener = Listener::Address(flow.protocol, flow.original.destination);
            if servers.contains_key(&listener) {
                round.offer((listener, flow.backend()), flow);
            }
        })?;
        while let Some((real_servers, flows)) = round.batch(FLOWS_PER_BATCH) {
            let with_only = |(listener, backend)| {
                let server: &VirtualServer = servers[&listener];
                let real_servers =
                    server.real_servers.iter().filter(|real| real.address == backend).cloned().collect();
                VirtualServer { real_servers, ..server.clone() }
            };
            let servers = real_servers.into_iter().map(with_only).collect();
            let batch = FlowBatch { boot_id: boot_id.clone(), servers, flows };
            state.write(FILE, &batch)?;
            transfer(state, batch, false, &mut carried)?;
        }
        first = round.rest;
        if first.is_none() {
            return Ok(carried);
        }
    }
}

/// Finishes the batch that a crash interrupted, if there is one.
pub fn resume(state: &StateDir) -> Result<Carried, Error> {
    let mut carried = Carried::default();
    match state.read::<FlowBatch>(FILE) {
        Ok(Some(batch)) if batch.boot_id == sysctl::boot_id()? => transfer(state, batch, true, &mut carried)?,
        Ok(None) => {}
        Ok(Some(_)) | Err(proxyshift_state::Error::Damaged { .. }) => {
            Hold::new()?.release()?;
            state.remove(FILE)?;
        }
        Err(error) => return Err(error.into()),
    }
    Ok(carried)
}

fn transfer(state: &StateDir, batch: FlowBatch, resumed: bool, carried: &mut Carried) -> Result<(), Error> {
    let (mut table, mut ipvs, mut hold) = (Table::open()?, ipvs::Connection::open()?, Hold::new()?);
    let FlowBatch { servers, mut flows, .. } = batch;
    let (mut start, has_udp) = (Instant::now(), flows.iter().any(|flow| flow.protocol == Protocol::Udp));
    let moved = || {
        // All that can be is done before the packets stop.
        if !resumed {
            hold.prepare(&flows)?;
        }
        refresh(&mut table, &mut flows, resumed, |flow| !resumed || !may_be_stale(flow, None))?;
        start = hold.begin(&flows)?;
        let changed = hold.changed()?;
        refresh(&mut table, &mut flows, resumed, |flow| may_be_stale(flow, changed.as_ref()))?;
        ipvs.delete_real_servers(&servers)?;
        let progress = wait_for_most(&mut table, &flows)?;
        recreate(&mut table, flows, progress, carried)
    };
    let result = moved();
    let released = hold.release();
    carried.has_dropped_datagrams |= has_udp && hold.drops();
    carried.longest_hold = carried.longest_hold.max(start.elapsed());
    // kube-proxy would add them again only at its next change, and an abort needs them.
    ipvs.add_real_servers(&servers)?;
    result?;
    released?;
    Ok(state.remove(FILE)?)
}

/// UDP has no state, and only a SYN, a FIN or a reset takes TCP out of its two lasting ones.
fn may_be_stale(flow: &Flow, changed: Option<&HashSet<Ends>>) -> bool {
    let is_lasting = match flow.tcp_state {
        Some(ESTABLISHED) => flow.timeout > SHORT_TIMEOUT,
        state => state == Some(TIME_WAIT),
    };
    let ends = [flow.original, flow.reply].map(|tuple| (tuple.source, tuple.destination));
    let is_quiet = changed.is_some_and(|changed| !ends.iter().any(|ends| changed.contains(ends)));
    flow.protocol != Protocol::Udp && !(is_lasting && is_quiet)
}

/// Handshakes may have ended since the listing. After a crash, a missing entry was IPVS's doing.
fn refresh(
    table: &mut Table,
    flows: &mut Vec<Flow>,
    resumed: bool,
    which: impl Fn(&Flow) -> bool,
) -> Result<(), Error> {
    let mut outcome = Ok(());
    flows.retain_mut(|flow| {
        if outcome.is_err() || !which(flow) {
            return true;
        }
        match table.current(flow) {
            Ok(Some(current)) if current.is_diverted() => *flow = current,
            Ok(_) => return resumed,
            Err(error) => outcome = Err(error),
        }
        true
    });
    Ok(outcome?)
}

/// Watches a sample of a large batch, since trying every flow too early costs more than the wait.
/// Gives the time when IPVS last let go of one.
fn wait_for_most(table: &mut Table, flows: &[Flow]) -> Result<Instant, Error> {
    let (mut sample, mut progress) = (Vec::from_iter(flows.iter().step_by(FLOWS_PER_BATCH)), Instant::now());
    while sample.len() > 1 && progress.elapsed() < PATIENCE {
        thread::sleep(POLL);
        for flow in std::mem::take(&mut sample) {
            match table.current(flow)? {
                Some(current) if current.is_ipvs() => sample.push(flow),
                _ => progress = Instant::now(),
            }
        }
    }
    Ok(progress)
}

/// Creating an entry fails while IPVS's own is still there, which is the sign to wait for.
fn recreate(
    table: &mut Table,
    mut pending: Vec<Flow>,
    mut progress: Instant,
    carried: &mut Carried,
) -> Result<(), Error> {
    let mut forced = false;
    while !pending.is_empty() {
        thread::sleep(POLL);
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

#[cfg(test)]
mod tests {
    use proxyshift_kernel::conntrack::Tuple;

    use super::*;

    #[test]
    fn only_a_flow_that_cannot_have_changed_is_spared_a_second_reading() {
        let [client, service, pod] =
            ["10.0.0.1:5000", "10.96.0.1:80", "10.1.0.1:8080"].map(|text| text.parse().unwrap());
        let flow = |protocol, tcp_state, timeout| Flow {
            protocol,
            original: Tuple { source: client, destination: service, zone: 0 },
            reply: Tuple { source: pod, destination: client, zone: 0 },
            status: 0,
            zone: 0,
            id: 0,
            timeout,
            mark: 0,
            labels: Vec::new(),
            tcp_state,
            sctp_state: None,
        };
        let (tcp, open) = (|state, timeout| flow(Protocol::Tcp, Some(state), timeout), (ESTABLISHED, 86_400));
        for (why, flow, noted, expected) in [
            ("open", tcp(open.0, open.1), Some(vec![(service, pod)]), false),
            ("closed long ago", tcp(TIME_WAIT, 60), Some(vec![]), false),
            ("UDP", flow(Protocol::Udp, None, 30), None, false),
            ("the client closes", tcp(open.0, open.1), Some(vec![(client, service)]), true),
            ("the pod closes", tcp(open.0, open.1), Some(vec![(pod, client)]), true),
            ("nothing was noted", tcp(open.0, open.1), None, true),
            ("unacknowledged data", tcp(ESTABLISHED, 300), Some(vec![]), true),
            ("a handshake", tcp(2, 60), Some(vec![]), true),
            ("SCTP", flow(Protocol::Sctp, None, 86_400), Some(vec![]), true),
        ] {
            assert_eq!(may_be_stale(&flow, noted.map(HashSet::from_iter).as_ref()), expected, "{why}");
        }
    }
}
