use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;
use proxyshift_kernel::{
    Error, Snapshot,
    ipvs::{Listener, VirtualServer},
    ruleset::{Rule, Table, TableId},
};
use proxyshift_model::{Mode, ResidueCount};

use crate::{
    Live, Object, Owned, Plane, Summary, Usage,
    catalogue::IPVS_LINK,
    object::Claim,
    ownership::{self},
};

/// A snapshot, with kube-proxy's objects picked out and judged.
#[derive(Clone, Debug)]
pub struct Assessment {
    pub snapshot: Snapshot,
    pub owned: Vec<Owned>,
    /// The planes that packets are led into.
    pub programmed: Vec<Plane>,
    pub live: Option<Live>,
    /// Why this may be incomplete, or why residue cannot be told from rules in use.
    pub problems: Vec<String>,
    pub(crate) claims: BTreeMap<Listener, Claim>,
}

impl Assessment {
    /// Reads the per-Service chains, among those `chosen`, that packets can reach.
    pub fn load_reached(&mut self, chosen: impl Fn(&Owned) -> bool) -> Result<(), Error> {
        let mut roots: BTreeMap<TableId, Vec<String>> = BTreeMap::new();
        let reached = reached_chains(&self.snapshot);
        for owned in self.owned.iter().filter(|owned| chosen(owned)) {
            if let Object::Chain { table, name } = &owned.object
                && reached.get(table).is_some_and(|chains| chains.contains(&**name))
            {
                roots.entry(table.clone()).or_default().push(name.clone());
            }
        }
        if roots.is_empty() {
            return Ok(());
        }
        for (table, roots) in roots {
            self.snapshot.load_reachable(&table, roots, &Summary)?;
        }
        self.mark_catching();
        Ok(())
    }

    pub(crate) fn mark_catching(&mut self) {
        if self.residue().next().is_none() {
            return;
        }
        let (snapshot, reached) = (&self.snapshot, reached_chains(&self.snapshot));
        let rules =
            |table: &TableId, chain: &str| snapshot.table(table).map_or(&[][..], |table| table.rules(chain));
        let is_reached = |table, chain: &str| reached.get(table).is_some_and(|chains| chains.contains(chain));
        let reached_rules =
            reached.iter().flat_map(|(table, chains)| chains.iter().flat_map(|chain| rules(table, chain)));
        let used_ipsets: BTreeSet<u16> = reached_rules.flat_map(Rule::ipsets).collect();
        for owned in self.owned.iter_mut().filter(|owned| owned.usage == Usage::Residue) {
            owned.catching = match &owned.object {
                Object::Jump { table, target: name, .. } | Object::Chain { table, name } => {
                    is_reached(table, name) && !rules(table, name).is_empty()
                }
                Object::Table { table } => {
                    snapshot.table(table).is_some_and(|table| table.hooked().next().is_some())
                }
                Object::VirtualServer { .. } | Object::Address { .. } => true,
                Object::Ipset { name } => {
                    snapshot.ipset(name).is_some_and(|set| used_ipsets.contains(&set.index))
                }
                Object::Link | Object::Nfacct { .. } => false,
            };
        }
    }

    pub fn residue(&self) -> impl Iterator<Item = &Owned> {
        self.owned.iter().filter(|owned| owned.usage == Usage::Residue)
    }

    /// Why finding no residue would prove nothing.
    pub fn why_residue_is_unknown(&self) -> Option<String> {
        let undecided =
            self.residue().next().is_none() && self.owned.iter().any(|owned| owned.usage == Usage::Unproven);
        match &self.live {
            _ if !self.problems.is_empty() => Some(self.problems.join("; ")),
            None if undecided => {
                Some("no kube-proxy is running, so its last rules may still serve traffic".to_owned())
            }
            Some(live) if undecided => {
                Some(format!("kube-proxy has not completed a sync in {} mode", live.mode))
            }
            _ => None,
        }
    }

    pub fn residue_counts(&self) -> Vec<ResidueCount> {
        let mut counts = BTreeMap::new();
        for Owned { object, mode, catching, .. } in self.residue() {
            let empty = ResidueCount { mode: *mode, kind: object.kind(), objects: 0, catching: 0 };
            let count = counts.entry((*mode, object.kind())).or_insert(empty);
            count.objects += 1;
            count.catching += usize::from(*catching);
        }
        counts.into_values().collect()
    }

    /// The rules that serve traffic now: the running kube-proxy's, or with none, all that are hooked.
    pub fn serving(&self) -> Vec<Plane> {
        let is_live =
            |plane: &Plane| self.live.as_ref().is_none_or(|live| live.plane(plane.family) == Some(*plane));
        self.programmed.iter().copied().filter(is_live).collect()
    }

    pub fn programmed_modes(&self) -> Vec<Mode> {
        Mode::ALL.into_iter().filter(|&mode| self.programmed.iter().any(|plane| plane.mode == mode)).collect()
    }

    /// Every virtual server, and whether it is kube-proxy's, but for those that it is just making or deleting.
    pub fn virtual_servers(&self) -> impl Iterator<Item = (&VirtualServer, bool)> {
        self.snapshot.ipvs.items().iter().filter_map(|server| match self.claims.get(&server.listener) {
            Some(Claim::Leaving) => None,
            claim => Some((server, claim == Some(&Claim::Own))),
        })
    }

    /// The addresses that a NodePort could be reached at: the node's own, not those of Services.
    pub fn node_addresses(&self) -> BTreeSet<IpAddr> {
        let links = self.snapshot.links.items().iter().filter(|link| link.name != IPVS_LINK);
        links
            .flat_map(|link| &link.addresses)
            .filter(|address| !ownership::is_link_local(address))
            .map(IpNet::addr)
            .collect()
    }
}

fn reached_chains(snapshot: &Snapshot) -> BTreeMap<&TableId, BTreeSet<&str>> {
    fn reached(table: &Table) -> (&TableId, BTreeSet<&str>) {
        (&table.id, table.reachable(table.hooked().map(|(name, _)| name)))
    }
    snapshot.tables().filter(|table| table.id.is_iptables()).map(reached).collect()
}
