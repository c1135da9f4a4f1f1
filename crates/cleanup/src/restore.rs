//! Undoes a cleanup, in the opposite order. Each step adds only what is missing.

use std::collections::{BTreeSet, HashSet};

use proxyshift_dataplane::{Assessment, Object, Summary, catalogue::IPVS_LINK, routes};
use proxyshift_kernel::{
    Snapshot,
    ipset::{self, IpSet},
    ipvs, links, nfacct,
    nftables::{Batch, Connection, Place, Replay},
    ruleset::{Rule, Table, TableId},
    sysctl,
    xtables::Script,
};
use proxyshift_model::{Backend, Frontend, Mode};
use proxyshift_state::Lock;

use crate::{
    Cleaner, Error, Plan, Removal,
    backup::{Backup, BuiltInChain},
    journal::{Intent, Journal},
    placement::place,
};

/// A restore that was carried out, and confirmed by reading the kernel again.
#[derive(Debug)]
pub struct Restoration {
    pub backup: String,
    /// The cleanup that was undone.
    pub plan: Plan,
    /// How many of its objects were missing.
    pub restored: usize,
}

impl Cleaner<'_> {
    /// Restores the backup with this id, or the latest. It supersedes an interrupted cleanup.
    pub fn restore(&self, _lock: &Lock, id: Option<&str>) -> Result<Restoration, Error> {
        let backup = Backup::load(self.state, id)?;
        if backup.boot_id != sysctl::boot_id()? {
            return Err(Error::Refused(format!("the node has rebooted since backup {}", backup.id)));
        }
        let mut assessment = Assessment::of(Snapshot::read(self.host_root, &Summary), &(self.observe)(), &[]);
        authorize(&backup, &mut assessment)?;
        let restored = missing(&backup, &assessment.snapshot).count();

        Journal { boot_id: backup.boot_id.clone(), backup: backup.id.clone(), intent: Intent::Restore }
            .begin(self.state)?;
        self.put_back(&backup, assessment.snapshot)?;
        if let Some(what) = missing(&backup, &Snapshot::read(self.host_root, &Summary)).next() {
            return Err(Error::Unconfirmed(what));
        }
        Journal::end(self.state)?;
        tracing::info!(backup = backup.id, restored, "restored");
        Ok(Restoration { backup: backup.id, plan: backup.plan, restored })
    }

    fn put_back(&self, backup: &Backup, snapshot: Snapshot) -> Result<(), Error> {
        backup.counters.iter().try_for_each(nfacct::create)?;
        backup.archive.replay_ipsets()?;
        // filter before nat, so that nothing is translated before its firewall is there.
        for saved in &backup.legacy_chains {
            let mut script = Script::new(&saved.table);
            let Some(table) = snapshot.table(&saved.table) else { continue };
            let chains = || saved.rules.iter().filter(|(name, _)| table.lacks_rules(name));
            chains().for_each(|(name, _)| script.reset_chain(name));
            chains().for_each(|(name, rules)| rules.iter().for_each(|rule| script.append(name, rule)));
            for chain in backup.built_in_chains.iter().filter(|chain| chain.table == saved.table) {
                let mut places = places(chain, &snapshot);
                places.sort_by_key(|&(_, before)| before);
                for (earlier, (handle, before)) in places.into_iter().enumerate() {
                    chain
                        .legacy_text
                        .get(&handle)
                        .inspect(|text| script.insert(&chain.name, before + earlier + 1, text));
                }
            }
            script.commit()?;
        }
        put_back_nftables(backup, &snapshot)?;

        let addresses: Vec<_> = backup
            .plan
            .objects()
            .filter_map(|object| if let Object::Address { address } = object { Some(*address) } else { None })
            .collect();
        if !addresses.is_empty() || backup.plan.objects().any(|object| *object == Object::Link) {
            links::add_addresses(links::ensure_dummy(IPVS_LINK, backup.link_was_up)?, &addresses)?;
        }
        if !backup.virtual_servers.is_empty() {
            ipvs::Connection::open()?.create(&backup.virtual_servers)?;
        }
        Ok(())
    }
}

/// Rules are placed by handle, so a neighbour's commit in between does no harm: at worst the
/// kernel refuses the batch because an anchor has gone.
fn put_back_nftables(backup: &Backup, snapshot: &Snapshot) -> Result<(), Error> {
    let ipsets = if backup.ipset_names.is_empty() { Vec::new() } else { ipset::read(&|_| false)? };
    let mut batch = Batch::default();
    backup.archive.replay_nftables(&mut batch, &Now { backup, snapshot, ipsets })?;
    if batch.is_empty() { Ok(()) } else { Ok(Connection::open()?.commit(&mut batch.seal(), None)?) }
}

struct Now<'a> {
    backup: &'a Backup,
    snapshot: &'a Snapshot,
    ipsets: Vec<IpSet>,
}

impl Replay for Now<'_> {
    fn table(&self, id: &TableId) -> Option<&Table> {
        self.snapshot.table(id)
    }

    fn place(&self, table: &TableId, chain: &str, old_handle: u64) -> Option<Place> {
        let saved =
            self.backup.built_in_chains.iter().find(|saved| saved.table == *table && saved.name == chain)?;
        let (_, before) =
            places(saved, self.snapshot).into_iter().find(|(handle, _)| *handle == old_handle)?;
        Some(
            self.table(table)?
                .rules(chain)
                .get(before)
                .map_or(Place::Last, |rule| Place::Before(rule.handle)),
        )
    }

    fn ipset_index(&self, old_index: u16) -> Option<u16> {
        let name = self.backup.ipset_names.get(&old_index)?;
        self.ipsets.iter().find(|set| set.name == *name).map(|set| set.index)
    }
}

fn places(chain: &BuiltInChain, snapshot: &Snapshot) -> Vec<(u64, usize)> {
    let rules = snapshot.table(&chain.table).map_or(&[][..], |table| table.rules(&chain.name));
    place(&chain.slots, &rules.iter().map(Rule::to_string).collect::<Vec<_>>())
}

/// What the backup has and the kernel lacks.
fn missing<'a>(backup: &'a Backup, snapshot: &'a Snapshot) -> impl Iterator<Item = String> {
    let listeners: HashSet<_> = snapshot.ipvs.items().iter().map(|server| server.listener).collect();
    let addresses: HashSet<_> = snapshot.link(IPVS_LINK).iter().flat_map(|link| &link.addresses).collect();
    let exists = move |object: &Object| match object {
        Object::Jump { table, chain, handle, .. } => {
            let mut chains =
                backup.built_in_chains.iter().filter(|saved| saved.table == *table && saved.name == *chain);
            !chains.any(|saved| places(saved, snapshot).iter().any(|(absent, _)| absent == handle))
        }
        Object::Chain { table, name } => {
            snapshot.table(table).is_some_and(|table| table.chains.contains_key(name))
        }
        Object::Table { table } => snapshot.table(table).is_some(),
        Object::VirtualServer { listener } => listeners.contains(listener),
        Object::Address { address } => addresses.contains(address),
        Object::Link => snapshot.link(IPVS_LINK).is_some(),
        Object::Ipset { name } => snapshot.ipset(name).is_some(),
        Object::Nfacct { name } => snapshot.nfacct.items().iter().any(|counter| counter.name == *name),
    };
    backup.plan.objects().filter(move |object| !exists(object)).map(Object::to_string)
}

fn authorize(backup: &Backup, assessment: &mut Assessment) -> Result<(), Error> {
    if !assessment.problems.is_empty() {
        return Err(Error::Unchecked(assessment.problems.join("; ")));
    }
    let refused =
        |reason: String| Err(Error::Refused(format!("{reason}. To return to a mode, use rollback")));
    let running = assessment.live.as_ref().map(|live| live.mode);
    if running != backup.running {
        let words =
            |mode: Option<Mode>| mode.map_or("not running".to_owned(), |mode| format!("in {mode} mode"));
        return refused(format!(
            "kube-proxy was {} at the cleanup and is {} now",
            words(backup.running),
            words(running)
        ));
    }
    if let Some(reason) = backup.plan.remove.iter().find_map(|removal| would_win(removal, backup, assessment))
    {
        return refused(format!("the old rules would win over the live ones: {reason}"));
    }
    if let Some(frontend) = disputed_frontend(backup, assessment)? {
        return refused(format!(
            "the old rules lead {frontend} elsewhere than the live ones, and nothing shows which backend runs first"
        ));
    }
    let has_chain = |saved: &&BuiltInChain| {
        assessment.snapshot.table(&saved.table).is_some_and(|table| table.chains.contains_key(&saved.name))
    };
    match backup.built_in_chains.iter().find(|saved| !has_chain(saved)) {
        Some(gone) => Err(Error::Refused(format!(
            "chain {} of {} has been deleted since the cleanup",
            gone.name, gone.table
        ))),
        None => Ok(()),
    }
}

/// Among NAT chains of one priority, the one hooked last runs first. Every NAT chain runs before IPVS.
fn would_win(removal: &Removal, backup: &Backup, assessment: &Assessment) -> Option<String> {
    let (table, live) = (removal.object.table()?, assessment.live.as_ref()?.plane(removal.object.family()?)?);
    let handle = |id: &TableId| assessment.snapshot.table(id).map(|table| table.handle);
    let reason = match (&removal.object, removal.mode, live.mode) {
        (Object::Table { .. }, ..) if handle(table).is_none() => "would be hooked last, and so run first",
        (Object::Jump { target, .. }, Mode::Iptables, Mode::Ipvs) if target.ends_with("SERVICES") => {
            "runs before IPVS"
        }
        (Object::Jump { target, .. }, Mode::Iptables, Mode::Nftables)
            if target == "KUBE-SERVICES"
                && table.name == "nat"
                && table.backend == Backend::Nft
                && handle(table) > handle(&live.nat_table()) =>
        {
            "was created after kube-proxy's table, and so runs first"
        }
        _ => return None,
    };
    let contested =
        assessment.frontends(live).iter().any(|frontend| backup.plan.frontends.contains(frontend));
    contested.then(|| format!("{table} {reason}"))
}

/// iptables mode never hooks its tables again, so between its two backends either may run first.
fn disputed_frontend(backup: &Backup, assessment: &mut Assessment) -> Result<Option<Frontend>, Error> {
    let families: BTreeSet<_> = backup.rival_backends.iter().map(|(frontend, _)| frontend.family()).collect();
    let planes: Vec<_> =
        families.into_iter().filter_map(|family| assessment.live.as_ref()?.plane(family)).collect();
    for plane in planes {
        let live = routes::read(assessment, plane, &|_| true)?.map.routes;
        let differs = |(frontend, old): &&(Frontend, _)| {
            live.get(frontend).is_some_and(|route| route.backends() != *old)
        };
        if let Some((frontend, _)) = backup.rival_backends.iter().find(differs) {
            return Ok(Some(*frontend));
        }
    }
    Ok(None)
}
