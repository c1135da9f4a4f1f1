//! Every ruleset, and the sets, counters and virtual servers that go with them.

use proxyshift_model::Backend;
use serde::{Deserialize, Serialize};

use super::Network;
use crate::{
    Archive, Error, Pruning, Snapshot, ipset,
    ipvs::{self, VirtualServer},
    nfacct::{self, Counter},
    nftables::{self, Batch, Connection},
    ruleset::{TableFamily, TableId},
    xtables::Blob,
};

#[derive(Serialize, Deserialize)]
pub(super) struct Rulesets {
    counters: Vec<Counter>,
    /// Rules name a set by its index, which is its place here.
    ipsets: Vec<Option<Archive>>,
    legacy: Vec<Blob>,
    /// Oldest first: among chains of one priority, the last to be hooked runs first.
    nftables: Vec<Archive>,
    servers: Vec<VirtualServer>,
}

impl Rulesets {
    pub fn read(snapshot: &Snapshot, network: &Network, pruning: &dyn Pruning) -> Result<Rulesets, Error> {
        let mut ipsets = Vec::new();
        for set in snapshot.ipsets.items() {
            let index = usize::from(set.index);
            ipsets.resize_with(ipsets.len().max(index + 1), || None);
            ipsets[index].insert(Archive::default()).add_ipset(&set.name)?;
        }
        let legacy = snapshot.legacy.items().iter().map(|table| Blob::read(&table.id)?.pruned(pruning));
        // A tun device is no bridge port, and sees no ARP.
        let is_copied = |family| !matches!(family, TableFamily::Bridge | TableFamily::Arp);
        let mut tables: Vec<_> = snapshot
            .nftables
            .items()
            .iter()
            .filter(|table| is_copied(table.id.family) && pruning.keeps_table(&table.id))
            .collect();
        tables.sort_by_key(|table| table.handle);
        let nftables = tables.into_iter().map(|table| nftables::copy(table, pruning, &network.renumbered));
        let servers = snapshot.ipvs.items().iter().filter(|server| pruning.keeps_server(server.listener));
        Ok(Rulesets {
            counters: snapshot.nfacct.items().to_vec(),
            ipsets,
            legacy: legacy.collect::<Result<_, _>>()?,
            nftables: nftables.collect::<Result<_, _>>()?,
            servers: servers.cloned().collect(),
        })
    }

    pub fn bytes_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let archives = self.ipsets.iter_mut().flatten().chain(&mut self.nftables);
        archives.map(Archive::bytes_mut).chain(self.legacy.iter_mut().map(Blob::bytes_mut))
    }

    pub fn build(&self) -> Result<(), Error> {
        self.counters.iter().try_for_each(nfacct::create)?;
        ipset::create_in_order(&self.ipsets)?;
        self.legacy.iter().try_for_each(Blob::install)?;
        let mut batch = Batch::default();
        self.nftables.iter().try_for_each(|table| table.replay_nftables(&mut batch, &nftables::Afresh))?;
        if !batch.is_empty() {
            Connection::open()?.commit(&mut batch.seal(), None)?;
        }
        if self.servers.is_empty() { Ok(()) } else { ipvs::Connection::open()?.create(&self.servers) }
    }
}

pub(super) fn delete_rules(table: &TableId, rules: &[(&str, u64)]) -> Result<(), Error> {
    if rules.is_empty() {
        return Ok(());
    }
    if table.backend == Backend::Legacy {
        return Blob::read(table)?.without(rules)?.install();
    }
    let mut batch = Batch::default();
    rules.iter().for_each(|&(chain, handle)| batch.delete_rule(table, chain, handle));
    Connection::open()?.commit(&mut batch.seal(), None)
}
