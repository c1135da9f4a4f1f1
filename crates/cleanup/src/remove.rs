//! Carries out a plan. Each step is safe to repeat.

use std::{
    thread,
    time::{Duration, Instant},
};

use proxyshift_dataplane::{Object, catalogue::IPVS_LINK};
use proxyshift_kernel::{
    Snapshot, ipset, ipvs, links, nfacct,
    nftables::{Batch, Connection},
    ruleset::{Rule, TableId},
    xtables::Script,
};
use proxyshift_model::Backend;

use crate::{
    Error, Plan,
    backup::{Backup, TableEdit, edits},
};

/// How long a busy neighbour may keep overtaking our batch.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) fn execute(snapshot: &Snapshot, plan: &Plan, backup: &Backup) -> Result<(), Error> {
    remove_ipvs(snapshot, plan)?;
    let (nft, legacy): (Vec<_>, Vec<_>) =
        edits(plan).into_iter().partition(|(table, _)| table.backend == Backend::Nft);
    if !nft.is_empty() {
        remove_from_nftables(snapshot, &nft)?;
    }
    // nat before filter, so that nothing is translated past a firewall that has gone.
    for (table, edit) in legacy.iter().rev() {
        remove_from_legacy(table, edit, backup)?;
    }
    for object in plan.objects() {
        match object {
            Object::Ipset { name } => once_released(|| ipset::destroy(name))?,
            Object::Nfacct { name } => once_released(|| nfacct::delete(name))?,
            _ => {}
        }
    }
    Ok(())
}

fn remove_ipvs(snapshot: &Snapshot, plan: &Plan) -> Result<(), Error> {
    let (mut addresses, mut whole_link) = (Vec::new(), false);
    for object in plan.objects() {
        match object {
            Object::Address { address } => addresses.push(*address),
            Object::Link => whole_link = true,
            _ => {}
        }
    }
    if plan.listeners().next().is_some() {
        ipvs::Connection::open()?.delete(plan.listeners())?;
    }
    match snapshot.link(IPVS_LINK) {
        Some(link) if whole_link => links::delete(link)?,
        Some(link) if !addresses.is_empty() => links::delete_addresses(link.index, &addresses)?,
        _ => {}
    }
    Ok(())
}

fn remove_from_nftables(snapshot: &Snapshot, edits: &[(&TableId, TableEdit<'_>)]) -> Result<(), Error> {
    let mut batch = Batch::default();
    for (table, edit) in edits {
        if edit.whole {
            batch.delete_table(table);
        }
        edit.jumps.iter().for_each(|(chain, handle, _)| batch.delete_rule(table, chain, *handle));
        edit.chains.iter().for_each(|chain| batch.flush_chain(table, chain));
        edit.chains.iter().for_each(|chain| batch.delete_chain(table, chain));
    }
    let (mut batch, mut connection) = (batch.seal(), Connection::open()?);
    let (mut generation, start) = (snapshot.generation, Instant::now());
    loop {
        match connection.commit(&mut batch, generation) {
            Err(error) if error.is_stale_generation() && start.elapsed() < PATIENCE => {}
            result => return Ok(result?),
        }
        // Any commit moves the generation, so look only at what the batch touches. A new
        // reference to one of our chains needs no look: the kernel refuses the batch for it.
        generation = Some(connection.generation()?);
        for (table, edit) in edits {
            if !is_unchanged(&mut connection, snapshot, table, edit)? {
                return Err(Error::Changed(table.to_string()));
            }
        }
    }
}

/// Handles start again in a new table, and a kube-proxy that came back rewrites its fixed chains.
fn is_unchanged(
    connection: &mut Connection,
    snapshot: &Snapshot,
    id: &TableId,
    edit: &TableEdit<'_>,
) -> Result<bool, Error> {
    let (Some(then), Some(now)) = (snapshot.table(id), connection.table(id)?) else { return Ok(false) };
    if then.handle != now.handle {
        return Ok(false);
    }
    let jumps = edit.jumps.iter().filter_map(|&(chain, handle, _)| {
        Some((chain, then.rules(chain).iter().find(|rule| rule.handle == handle)?))
    });
    let rewritten = ["KUBE-SERVICES", "KUBE-POSTROUTING", "KUBE-FORWARD", "services"];
    let sentinels = rewritten.into_iter().filter(|chain| edit.whole || edit.chains.contains(chain));
    for (chain, rule) in jumps.chain(sentinels.filter_map(|chain| Some((chain, then.rules(chain).first()?))))
    {
        if connection.rule(id, chain, rule.handle)?.map(|now| Rule { packets: rule.packets, ..now }).as_ref()
            != Some(rule)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

fn remove_from_legacy(table: &TableId, edit: &TableEdit<'_>, backup: &Backup) -> Result<(), Error> {
    let mut script = Script::new(table);
    edit.chains.iter().for_each(|chain| script.reset_chain(chain));
    for chain in backup.built_in_chains.iter().filter(|chain| chain.table == *table) {
        let is_planned = |text: &&String| {
            edit.jumps
                .iter()
                .any(|(from, _, target)| *from == chain.name && text.ends_with(&format!("-j {target}")))
        };
        chain.legacy_text.values().filter(is_planned).for_each(|text| script.delete(&chain.name, text));
    }
    script.delete_chains(&edit.chains);
    Ok(script.commit()?)
}

/// nf_tables frees deleted rules a moment later, and only then lets go of their sets and counters.
fn once_released(delete: impl Fn() -> Result<(), proxyshift_kernel::Error>) -> Result<(), Error> {
    for wait in [2, 10, 50, 200, 1000] {
        if delete().is_ok() {
            return Ok(());
        }
        thread::sleep(Duration::from_millis(wait));
    }
    Ok(delete()?)
}
