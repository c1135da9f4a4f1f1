//! Counts every object on the node by its owner.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use proxyshift_kernel::ruleset::{Rule, Table, TableId};
use proxyshift_model::{Mode, ObjectKind};

use crate::{Assessment, Neighbour, Usage, catalogue};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Owner {
    KubeProxy(Mode, Usage),
    Neighbour(Neighbour),
    Unknown,
}

/// What one owner has in one part of the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Holding {
    pub owner: Owner,
    pub place: &'static str,
    /// How many of each kind, by the kind's name.
    pub objects: BTreeMap<&'static str, usize>,
    /// How much of this is residue that packets reach.
    pub catching: usize,
    /// What unknown objects are called, the first few of them.
    pub names: Vec<String>,
}

const NAMES_SHOWN: usize = 5;

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Owner::KubeProxy(..) => f.write_str("kube-proxy"),
            Owner::Neighbour(neighbour) => neighbour.fmt(f),
            Owner::Unknown => f.write_str("unknown"),
        }
    }
}

#[derive(Default)]
struct Tally(BTreeMap<(Owner, &'static str), Holding>);

impl Tally {
    fn add(&mut self, owner: Owner, place: &'static str, kind: &'static str, count: usize) -> &mut Holding {
        let empty = || Holding { owner, place, objects: BTreeMap::new(), catching: 0, names: Vec::new() };
        let holding = self.0.entry((owner, place)).or_insert_with(empty);
        *holding.objects.entry(kind).or_default() += count;
        holding
    }

    fn add_foreign(&mut self, owner: Option<Neighbour>, place: &'static str, kind: &'static str, name: &str) {
        let holding = self.add(owner.map_or(Owner::Unknown, Owner::Neighbour), place, kind, 1);
        if owner.is_none() && !name.is_empty() && holding.names.len() < NAMES_SHOWN {
            holding.names.push(name.to_owned());
        }
    }

    fn add_foreign_in(&mut self, table: &Table) {
        let (id, place) = (&table.id, table.id.program());
        if !id.is_iptables() {
            let owner = Neighbour::of_table(id);
            self.add_foreign(owner, place, "table", &format!("{} {}", id.family, id.name));
            self.add(owner.map_or(Owner::Unknown, Owner::Neighbour), place, "chain", table.chains.len());
            return;
        }
        for (name, chain) in &table.chains {
            if chain.base.is_some() {
                for rule in chain.rules().iter().filter(|rule| catalogue::jump(id, name, rule).is_none()) {
                    self.add_foreign(rule_owner(id, rule), place, "rule", "");
                }
            } else if catalogue::chain(id, name).is_none() {
                self.add_foreign(Neighbour::of_chain(id, name), place, "chain", name);
            }
        }
    }
}

fn rule_owner(table: &TableId, rule: &Rule) -> Option<Neighbour> {
    let by_target = rule.action.chain().and_then(|target| Neighbour::of_chain(table, target));
    by_target.or_else(|| Neighbour::of_comment(rule.comment.as_deref()?))
}

/// Sorted by owner: kube-proxy first, the unknown last.
pub fn inventory(assessment: &Assessment) -> Vec<Holding> {
    let (snapshot, mut tally) = (&assessment.snapshot, Tally::default());
    for owned in &assessment.owned {
        let (owner, object) = (Owner::KubeProxy(owned.mode, owned.usage), &owned.object);
        tally.add(owner, object.place(), object.kind().noun(), 1).catching += usize::from(owned.catching);
        if let (ObjectKind::Table, Some(table)) =
            (object.kind(), object.table().and_then(|id| snapshot.table(id)))
        {
            tally.add(owner, object.place(), "chain", table.chains.len());
        }
    }
    for table in snapshot.tables().filter(|table| !catalogue::is_nftables_table(&table.id)) {
        tally.add_foreign_in(table);
    }
    for (server, _) in assessment.virtual_servers().filter(|(_, own)| !own) {
        tally.add_foreign(None, "ipvs", ObjectKind::VirtualServer.noun(), &server.listener.to_string());
    }
    for set in snapshot.ipsets.items().iter().filter(|set| catalogue::ipset(&set.name).is_none()) {
        tally.add_foreign(Neighbour::of_ipset(&set.name), "ipset", "ipset", &set.name);
    }
    for counter in snapshot.nfacct.items().iter().filter(|counter| !catalogue::is_nfacct(&counter.name)) {
        tally.add_foreign(None, "nfacct", ObjectKind::Nfacct.noun(), &counter.name);
    }
    for owner in snapshot.links.items().iter().filter_map(|link| Neighbour::of_link(&link.name)) {
        tally.add_foreign(Some(owner), "links", "link", "");
    }
    tally.0.into_values().collect()
}

impl Assessment {
    /// The chains that packets can reach, as far as rules were read.
    pub fn chains_in_use(&self) -> impl Iterator<Item = (&Table, &str)> {
        self.snapshot.tables().flat_map(|table| {
            let reached = table.reachable(table.hooked().map(|(name, _)| name));
            reached.into_iter().map(move |chain| (table, chain))
        })
    }

    /// The known neighbours that act on packets: by a chain or rule in use, or a link with an address. Sets
    /// and unhooked chains outlast the program that made them.
    pub fn neighbours(&self) -> BTreeSet<Neighbour> {
        let mut found = BTreeSet::new();
        for (table, chain) in self.chains_in_use() {
            found.extend(Neighbour::of_chain(&table.id, chain));
            found.extend(table.rules(chain).iter().filter_map(|rule| rule_owner(&table.id, rule)));
        }
        let links = self.snapshot.links.items().iter().filter(|link| !link.addresses.is_empty());
        found.extend(links.filter_map(|link| Neighbour::of_link(&link.name)));
        found
    }
}
