//! Finds kube-proxy's objects in a snapshot, and which mode made each.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    ipvs::Listener,
    links::Link,
    ruleset::{ChainKind, Table, TableId},
};
use proxyshift_model::{Backend, Family, Mode, ProxyConfig};

use crate::{
    Object, Plane,
    catalogue::{self, IPVS_LINK, Maker},
    object::Claim,
};

/// What the kernel alone cannot tell.
pub(crate) struct Context<'a> {
    pub running: Option<Mode>,
    pub running_backend: Option<Backend>,
    pub config: Option<&'a ProxyConfig>,
    /// The operator's word that no virtual server here is kube-proxy's.
    pub exclude_cidrs: &'a [IpNet],
}

pub(crate) fn owned(
    snapshot: &Snapshot,
    servers: &BTreeMap<Listener, Claim>,
    context: &Context<'_>,
) -> Vec<(Mode, Object)> {
    let mut found = Vec::new();
    for table in snapshot.tables() {
        if catalogue::is_nftables_table(&table.id) {
            found.push((Mode::Nftables, Object::Table { table: table.id.clone() }));
        } else if let Some(family) = table.id.family.ip().filter(|_| table.id.is_iptables()) {
            found.extend(in_shared_table(
                table,
                shared_chains_mode(snapshot, table.id.backend, family, context),
            ));
        }
    }

    let servers = servers.iter().filter(|(_, claim)| **claim == Claim::Own);
    found.extend(servers.map(|(&listener, _)| (Mode::Ipvs, Object::VirtualServer { listener })));
    if let Some(link) = ipvs_link(snapshot) {
        // The kernel gives a link that is up a link-local address of its own.
        let assigned = link.addresses.iter().filter(|address| !is_link_local(address));
        found.extend(assigned.map(|&address| (Mode::Ipvs, Object::Address { address })));
        found.push((Mode::Ipvs, Object::Link));
    }
    let sets = snapshot.ipsets.items().iter().filter(|set| catalogue::ipset(&set.name).is_some());
    found.extend(sets.map(|set| (Mode::Ipvs, Object::Ipset { name: set.name.clone() })));
    let counters = snapshot.nfacct.items().iter().filter(|counter| catalogue::is_nfacct(&counter.name));
    found.extend(counters.map(|counter| (Mode::Iptables, Object::Nfacct { name: counter.name.clone() })));
    found
}

pub(crate) fn is_link_local(address: &IpNet) -> bool {
    matches!(address, IpNet::V6(address) if address.addr().is_unicast_link_local())
}

pub(crate) fn ipvs_link(snapshot: &Snapshot) -> Option<&Link> {
    snapshot.link(IPVS_LINK).filter(|link| link.kind.as_deref() == Some("dummy"))
}

fn in_shared_table(table: &Table, shared: Mode) -> Vec<(Mode, Object)> {
    let mode = |maker| if let Maker::Only(mode) = maker { mode } else { shared };
    let mut found = Vec::new();
    for (name, chain) in &table.chains {
        if chain.base.is_none() {
            let object = || Object::Chain { table: table.id.clone(), name: name.clone() };
            found.extend(catalogue::chain(&table.id, name).map(|maker| (mode(maker), object())));
            continue;
        }
        for rule in chain.rules() {
            if let (Some(maker), Some(target)) = (catalogue::jump(&table.id, name, rule), rule.action.chain())
            {
                let (table, chain, target) = (table.id.clone(), name.clone(), target.to_owned());
                found.push((mode(maker), Object::Jump { table, chain, handle: rule.handle, target }));
            }
        }
    }
    found
}

/// ipvs and iptables modes share chain names. Such chains are the running mode's wherever it may
/// write them, and elsewhere belong to the mode that wrote them last.
fn shared_chains_mode(snapshot: &Snapshot, backend: Backend, family: Family, context: &Context<'_>) -> Mode {
    if let Some(running @ (Mode::Iptables | Mode::Ipvs)) = context.running
        && context.running_backend.is_none_or(|running| running == backend)
    {
        return running;
    }
    let nat = snapshot.table(&TableId::new(backend, family, "nat"));
    let filter = snapshot.table(&TableId::new(backend, family, "filter"));
    let has_chain_of = |mode| {
        [nat, filter].into_iter().flatten().any(|table| {
            table.chains.keys().any(|name| catalogue::chain(&table.id, name) == Some(Maker::Only(mode)))
        })
    };
    nat.and_then(last_writer).unwrap_or_else(|| {
        if has_chain_of(Mode::Ipvs) && !has_chain_of(Mode::Iptables) { Mode::Ipvs } else { Mode::Iptables }
    })
}

/// Each mode rewrites `KUBE-SERVICES` to lead to chains that only it makes.
fn last_writer(nat: &Table) -> Option<Mode> {
    nat.rules("KUBE-SERVICES").iter().find_map(|rule| {
        match catalogue::chain(&nat.id, rule.action.chain()?)? {
            Maker::Only(mode) => Some(mode),
            Maker::Both => None,
        }
    })
}

/// The planes that packets are led into.
pub(crate) fn programmed(snapshot: &Snapshot, owned: &[(Mode, Object)], context: &Context<'_>) -> Vec<Plane> {
    let mut planes = BTreeSet::new();
    for table in snapshot.tables() {
        let Some(family) = table.id.family.ip() else { continue };
        let mut hooked = table.hooked().filter(|(_, base)| base.kind == ChainKind::Nat).map(|(name, _)| name);
        let mode = if catalogue::is_nftables_table(&table.id) {
            hooked.any(|chain| !table.rules(chain).is_empty()).then_some(Mode::Nftables)
        } else if table.id.name == "nat" && table.reachable(hooked).contains("KUBE-SERVICES") {
            last_writer(table)
        } else {
            None
        };
        planes.extend(mode.map(|mode| Plane { mode, backend: table.id.backend, family }));
    }
    // Virtual servers work without their iptables rules.
    for family in Family::ALL {
        let serves = |(_, object): &(Mode, Object)| matches!(object, Object::VirtualServer { listener } if listener.family() == family);
        if !planes.iter().any(|plane| (plane.mode, plane.family) == (Mode::Ipvs, family))
            && owned.iter().any(serves)
        {
            planes.insert(Plane {
                mode: Mode::Ipvs,
                backend: context.running_backend.unwrap_or(Backend::Nft),
                family,
            });
        }
    }
    planes.into_iter().collect()
}
