//! Everything that a plan removes, in a form that can be put back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use jiff::Timestamp;
use proxyshift_dataplane::{Assessment, Object, catalogue::IPVS_LINK, routes};
use proxyshift_kernel::{
    Archive,
    ipvs::VirtualServer,
    nfacct::Counter,
    nftables,
    ruleset::{Table, TableId},
    xtables::{SavedTable, Script},
};
use proxyshift_model::{Backend, Frontend, Mode, printable};
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{Error, Plan, placement::Slot};

const DIRECTORY: &str = "backups";
const ID_TIME: &str = "%Y%m%dT%H%M%SZ";
/// Older ones are deleted.
const BACKUPS_KEPT: usize = 10;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Backup {
    /// The file's name.
    #[serde(skip)]
    pub id: String,
    pub boot_id: String,
    /// The mode that kube-proxy ran in.
    pub running: Option<Mode>,
    pub plan: Plan,
    /// Where the removed rules led, if they were those of the live mode in the other backend.
    pub rival_backends: Vec<(Frontend, BTreeSet<SocketAddr>)>,
    pub built_in_chains: Vec<BuiltInChain>,
    pub legacy_chains: Vec<LegacyChains>,
    pub virtual_servers: Vec<VirtualServer>,
    pub link_was_up: bool,
    /// Saved rules name their ipsets by these indexes.
    pub ipset_names: BTreeMap<u16, String>,
    pub counters: Vec<Counter>,
    /// nf_tables objects and ipsets. This is the file's attachment.
    #[serde(skip)]
    pub archive: Archive,
}

impl Document for Backup {
    const KIND: &'static str = "backup";
    const VERSION: u32 = 1;
}

/// A built-in chain that loses jumps.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BuiltInChain {
    pub table: TableId,
    pub name: String,
    pub slots: Vec<Slot>,
    /// In iptables-legacy, each removed jump's own text, by its handle.
    pub legacy_text: BTreeMap<u64, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct LegacyChains {
    pub table: TableId,
    pub rules: BTreeMap<String, Vec<String>>,
}

/// The part of a plan that lies in one table.
#[derive(Default)]
pub(crate) struct TableEdit<'a> {
    pub whole: bool,
    pub chains: Vec<&'a str>,
    /// Built-in chain, handle, target.
    pub jumps: Vec<(&'a str, u64, &'a str)>,
}

pub(crate) fn edits(plan: &Plan) -> BTreeMap<&TableId, TableEdit<'_>> {
    let mut edits: BTreeMap<_, TableEdit<'_>> = BTreeMap::new();
    for object in plan.objects() {
        match object {
            Object::Jump { table, chain, handle, target } => {
                edits.entry(table).or_default().jumps.push((chain, *handle, target))
            }
            Object::Chain { table, name } => edits.entry(table).or_default().chains.push(name),
            Object::Table { table } => edits.entry(table).or_default().whole = true,
            _ => {}
        }
    }
    edits
}

impl Backup {
    pub fn take(assessment: &mut Assessment, plan: Plan, boot_id: String) -> Result<Backup, Error> {
        let running = assessment.live.as_ref().map(|live| live.mode);
        let mut backup = Backup { boot_id, running, ..Backup::default() };
        if running == Some(Mode::Iptables) {
            for plane in plan.planes().into_iter().filter(|plane| plane.mode == Mode::Iptables) {
                let routes = routes::read(assessment, plane, &|_| true)?.map.routes;
                backup
                    .rival_backends
                    .extend(routes.iter().map(|(frontend, route)| (*frontend, route.backends())));
            }
        }
        let snapshot = &assessment.snapshot;
        for (id, edit) in edits(&plan) {
            let table = snapshot.table(id).ok_or_else(|| Error::Changed(id.to_string()))?;
            let first = backup.built_in_chains.len();
            backup.built_in_chains.extend(built_in_chains(table, &edit));
            match id.backend {
                Backend::Nft => backup.save_nftables(table, &edit)?,
                Backend::Legacy => backup.save_legacy(table, &edit, first)?,
            }
        }
        let objects: BTreeSet<&Object> = plan.objects().filter(|object| object.table().is_none()).collect();
        let servers = snapshot.ipvs.items().iter();
        backup.virtual_servers = servers
            .filter(|server| objects.contains(&Object::VirtualServer { listener: server.listener }))
            .cloned()
            .collect();
        backup.link_was_up = snapshot.link(IPVS_LINK).is_some_and(|link| link.up);
        for set in snapshot.ipsets.items() {
            backup.ipset_names.insert(set.index, set.name.clone());
            if objects.contains(&Object::Ipset { name: set.name.clone() }) {
                backup.archive.add_ipset(&set.name)?;
            }
        }
        let counters = snapshot.nfacct.items().iter();
        backup.counters = counters
            .filter(|counter| objects.contains(&Object::Nfacct { name: counter.name.clone() }))
            .cloned()
            .collect();
        Ok(Backup { plan, ..backup })
    }

    fn save_nftables(&mut self, table: &Table, edit: &TableEdit<'_>) -> Result<(), Error> {
        let mut connection = nftables::Connection::open()?;
        if edit.whole {
            self.archive.add_table(&mut connection, table)?;
        } else {
            self.archive.add_chains(&mut connection, table, &edit.chains)?;
        }
        for (chain, handle, _) in &edit.jumps {
            self.archive.add_rule(&mut connection, &table.id, chain, *handle)?;
        }
        if connection.is_settled() { Ok(()) } else { Err(Error::Changed(table.id.to_string())) }
    }

    /// `first` is where this table's built-in chains start in the backup.
    fn save_legacy(&mut self, table: &Table, edit: &TableEdit<'_>, first: usize) -> Result<(), Error> {
        Script::check_program(&table.id)?;
        let mut saved = SavedTable::read(&table.id)?;
        for chain in &mut self.built_in_chains[first..] {
            for rule in table
                .rules(&chain.name)
                .iter()
                .filter(|rule| chain.slots.iter().any(|slot| slot.removed == Some(rule.handle)))
            {
                // Not by position: a neighbour may have moved it since the table was read.
                let text = saved.rules(&chain.name).iter().find(|text| is_text_of(text, rule));
                chain
                    .legacy_text
                    .insert(rule.handle, text.ok_or_else(|| Error::Changed(table.id.to_string()))?.clone());
            }
        }
        let rules: BTreeMap<_, _> =
            edit.chains.iter().map(|&chain| (chain.to_owned(), saved.take(chain))).collect();
        if let Some((chain, _)) =
            rules.iter().find(|(_, rules)| !rules.iter().all(|rule| Script::can_write(rule)))
        {
            return Err(Error::Refused(format!(
                "a comment in chain {chain} of {} has a line break, so it could not be restored",
                table.id
            )));
        }
        // The text comes from another program, and at a later moment.
        let differs = |(chain, text): (&String, &Vec<String>)| {
            table
                .chains
                .get(chain)
                .and_then(|chain| chain.rules.as_ref())
                .is_some_and(|read| read.len() != text.len())
        };
        if rules.iter().any(differs) {
            return Err(Error::Changed(table.id.to_string()));
        }
        self.legacy_chains.push(LegacyChains { table: table.id.clone(), rules });
        Ok(())
    }

    /// Stores it under a new id, which sorts after all others whatever the clock says.
    pub fn save(&mut self, state: &StateDir) -> Result<(), Error> {
        let existing = ids(state)?;
        let last = existing.iter().filter_map(|id| number(id)).max().unwrap_or(0);
        self.id = format!("{:05}-{}", last.saturating_add(1), Timestamp::now().strftime(ID_TIME));
        state.write_with(&format!("{DIRECTORY}/{}", self.id), self, self.archive.as_bytes())?;
        for old in existing.iter().rev().skip(BACKUPS_KEPT - 1) {
            state.remove(&format!("{DIRECTORY}/{old}"))?;
        }
        Ok(())
    }

    /// The one with this id, or the latest.
    pub fn load(state: &StateDir, id: Option<&str>) -> Result<Backup, Error> {
        let existing = ids(state)?;
        let found = id.map_or(existing.last(), |id| {
            existing.iter().find(|known| known.eq_ignore_ascii_case(id.trim()))
        });
        let missing = || {
            Error::Refused(match (id, &existing[..]) {
                (Some(id), [_, ..]) => format!(
                    "there is no backup {}; there are: {}",
                    printable(id),
                    printable(&existing.join(", "))
                ),
                _ => format!("there is no backup in {}", state.path(DIRECTORY).display()),
            })
        };
        let id = found.ok_or_else(missing)?.clone();
        let (backup, attachment) =
            state.read_with::<Backup>(&format!("{DIRECTORY}/{id}"))?.ok_or_else(missing)?;
        Ok(Backup { id, archive: Archive::from_bytes(attachment)?, ..backup })
    }
}

/// Oldest first. Other files in the directory are none of ours.
fn ids(state: &StateDir) -> Result<Vec<String>, Error> {
    let mut ids = state.list(DIRECTORY)?;
    ids.retain(|id| number(id).is_some());
    ids.sort_by_key(|id| number(id));
    Ok(ids)
}

fn number(id: &str) -> Option<u32> {
    let (number, time) = id.split_once('-')?;
    jiff::civil::DateTime::strptime(ID_TIME, time).ok().and(number.parse().ok())
}

fn built_in_chains(table: &Table, edit: &TableEdit<'_>) -> Vec<BuiltInChain> {
    let names: BTreeSet<&str> = edit.jumps.iter().map(|(chain, ..)| *chain).collect();
    let chain = |name: &str| {
        let removed =
            |handle| edit.jumps.iter().any(|jump| (jump.0, jump.1) == (name, handle)).then_some(handle);
        let slots = table
            .rules(name)
            .iter()
            .map(|rule| Slot { text: rule.to_string(), removed: removed(rule.handle) });
        BuiltInChain {
            table: table.id.clone(),
            name: name.to_owned(),
            slots: slots.collect(),
            legacy_text: BTreeMap::new(),
        }
    };
    names.into_iter().map(chain).collect()
}

/// kube-proxy's jumps have a comment, a test for new connections, both or neither, and nothing else.
fn is_text_of(text: &str, jump: &proxyshift_kernel::ruleset::Rule) -> bool {
    let comment = jump.comment.iter().map(|comment| format!("-m comment --comment \"{comment}\" "));
    let tests = jump.matches.iter().map(|_| "-m conntrack --ctstate NEW ".to_owned());
    let rest = comment
        .chain(tests)
        .try_fold(text.replace("-m state --state", "-m conntrack --ctstate"), |rest, part| {
            rest.contains(&part).then(|| rest.replacen(&part, "", 1))
        });
    rest.zip(jump.action.chain()).is_some_and(|(rest, target)| rest == format!("-j {target}"))
}
