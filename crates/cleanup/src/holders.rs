//! Finds what must stay because something that stays still needs it.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_dataplane::{Assessment, Neighbour, Object};
use proxyshift_kernel::{
    Snapshot,
    ipvs::Listener,
    ruleset::{Rule, Table, TableId},
};
use proxyshift_model::{counted, printable};

type Reasons = BTreeMap<Object, String>;

/// The reason for each of `candidates` that cannot go, beside the `reasons` that are known already.
pub(crate) fn find(assessment: &Assessment, candidates: &BTreeSet<&Object>, mut reasons: Reasons) -> Reasons {
    let snapshot = &assessment.snapshot;
    for table in snapshot.tables() {
        let going = Going::in_table(&table.id, candidates, &reasons);
        hold_chains(table, &going, &mut reasons);
    }
    hold_shared_objects(snapshot, candidates, &mut reasons);
    hold_addresses(assessment, candidates, &mut reasons);
    reasons
}

/// The chains whose rules must be read before [`find`]: those that stay, and what they lead to.
pub(crate) fn staying_chains(
    snapshot: &Snapshot,
    candidates: &BTreeSet<&Object>,
) -> Vec<(TableId, Vec<String>)> {
    let roots = |table: &Table| {
        let going = Going::in_table(&table.id, candidates, &Reasons::new());
        let own = table
            .chains
            .iter()
            .filter(|(name, chain)| chain.base.is_none() && !going.chains.contains(name.as_str()));
        let targets = going.staying_rules(table).flat_map(|(_, rule)| table.targets(rule));
        let roots = own.map(|(name, _)| name.as_str()).chain(targets).map(str::to_owned).collect();
        (!going.chains.is_empty()).then(|| (table.id.clone(), roots))
    };
    snapshot.tables().filter_map(roots).collect()
}

/// What leaves one table.
#[derive(Default)]
struct Going<'a> {
    whole: bool,
    chains: BTreeSet<&'a str>,
    jumps: BTreeSet<(&'a str, u64)>,
}

impl<'a> Going<'a> {
    fn in_table(table: &TableId, candidates: &BTreeSet<&'a Object>, held: &Reasons) -> Going<'a> {
        let mut going = Going::default();
        for &object in
            candidates.iter().filter(|object| object.table() == Some(table) && !held.contains_key(object))
        {
            match object {
                Object::Jump { chain, handle, .. } => drop(going.jumps.insert((chain, *handle))),
                Object::Chain { name, .. } => drop(going.chains.insert(name)),
                _ => going.whole = true,
            }
        }
        going
    }

    fn takes(&self, chain: &str, rule: &Rule) -> bool {
        self.whole || self.chains.contains(chain) || self.jumps.contains(&(chain, rule.handle))
    }

    fn staying_rules<'t>(&self, table: &'t Table) -> impl Iterator<Item = (&'t str, &'t Rule)> {
        rules(table).filter(|(chain, rule)| !self.takes(chain, rule))
    }
}

fn rules(table: &Table) -> impl Iterator<Item = (&str, &Rule)> {
    table.chains.iter().flat_map(|(name, chain)| chain.rules().iter().map(move |rule| (name.as_str(), rule)))
}

fn describe(table: &TableId, chain: &str, rule: &Rule) -> String {
    let owner = Neighbour::of_chain(table, chain).map_or(String::new(), |owner| format!("{owner}'s "));
    format!("{owner}chain {} uses it: `{rule}`", printable(chain))
}

fn hold_chains(table: &Table, going: &Going<'_>, reasons: &mut Reasons) {
    if going.chains.is_empty() {
        return;
    }
    let mut held: BTreeMap<&str, String> = BTreeMap::new();
    for (chain, rule) in going.staying_rules(table) {
        for target in table.targets(rule).filter(|target| going.chains.contains(target)) {
            held.entry(target).or_insert_with(|| describe(&table.id, chain, rule));
        }
    }
    // A verdict map holds its targets even when no rule uses the map.
    for (name, set) in table.sets.iter().filter(|(_, set)| !set.anonymous) {
        for target in set.chains().filter(|target| going.chains.contains(target)) {
            held.entry(target).or_insert_with(|| format!("map {} uses it", printable(name)));
        }
    }
    let roots: Vec<&str> = held.keys().copied().collect();
    for root in roots {
        for behind in table.reachable([root]).into_iter().filter(|chain| going.chains.contains(chain)) {
            held.entry(behind).or_insert_with(|| format!("{root}, which stays, leads to it"));
        }
    }
    reasons
        .extend(held.into_iter().map(|(name, reason)| {
            (Object::Chain { table: table.id.clone(), name: name.to_owned() }, reason)
        }));
}

/// ipsets and nfacct counters serve every table and backend.
fn hold_shared_objects(snapshot: &Snapshot, candidates: &BTreeSet<&Object>, reasons: &mut Reasons) {
    let mut users = Reasons::new();
    let mut references_going: BTreeMap<u16, u32> = BTreeMap::new();
    for table in snapshot.tables() {
        let going = Going::in_table(&table.id, candidates, reasons);
        for (chain, rule) in rules(table)
            .filter(|(_, rule)| rule.ipsets().next().is_some() || rule.nfacct_counters().next().is_some())
        {
            if going.takes(chain, rule) {
                rule.ipsets().for_each(|index| *references_going.entry(index).or_default() += 1);
                continue;
            }
            let sets = rule
                .ipsets()
                .filter_map(|index| snapshot.ipset_at(index))
                .map(|set| Object::Ipset { name: set.name.clone() });
            for object in
                sets.chain(rule.nfacct_counters().map(|name| Object::Nfacct { name: name.to_owned() }))
            {
                users
                    .entry(object)
                    .or_insert_with(|| format!("in {}, {}", table.id, describe(&table.id, chain, rule)));
            }
        }
    }
    for set in snapshot.ipsets.items() {
        for name in set.members().iter().filter_map(|member| member.set.clone()) {
            users
                .entry(Object::Ipset { name })
                .or_insert_with(|| format!("ipset {} lists it", printable(&set.name)));
        }
    }
    for set in snapshot.ipsets.items() {
        if let unseen @ 1.. =
            set.references.saturating_sub(references_going.get(&set.index).copied().unwrap_or(0))
        {
            let reason = || {
                format!(
                    "the kernel counts {} from outside the firewall",
                    counted(unseen as usize, "reference")
                )
            };
            users.entry(Object::Ipset { name: set.name.clone() }).or_insert_with(reason);
        }
    }
    reasons.extend(users.into_iter().filter(|(object, _)| candidates.contains(object)));
}

/// A virtual server sees only packets to a local address.
fn hold_addresses(assessment: &Assessment, candidates: &BTreeSet<&Object>, reasons: &mut Reasons) {
    let staying = assessment.snapshot.ipvs.items().iter().map(|server| server.listener);
    let served: BTreeMap<_, _> = staying
        .filter(|&listener| !candidates.contains(&Object::VirtualServer { listener }))
        .filter_map(|listener| {
            if let Listener::Address(_, address) = listener { Some((address.ip(), listener)) } else { None }
        })
        .collect();
    for owned in &assessment.owned {
        let Object::Address { address } = &owned.object else { continue };
        if let Some(listener) = served.get(&address.addr()) {
            reasons.insert(
                owned.object.clone(),
                format!("virtual server {listener}, which stays, listens there"),
            );
        } else if candidates.contains(&owned.object) {
            continue;
        }
        reasons.entry(Object::Link).or_insert_with(|| format!("its address {address} stays"));
    }
}
