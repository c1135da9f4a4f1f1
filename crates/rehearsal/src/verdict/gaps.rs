//! What this node has that a twin cannot hold.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, ChainKind, Hook, TableFamily, Test},
    twin::Network,
};
use proxyshift_model::printable;
use serde::Serialize;

/// Matches of what a twin's packets lack: a bridge port, a link layer, IPsec, or a real process.
const BLIND_MATCHES: [&str; 7] = ["physdev", "mac", "policy", "xfrm", "owner", "cgroup", "socket"];
const MOST_PLACES: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub kind: GapKind,
    pub what: String,
    /// Where on this node, or why.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapKind {
    /// It may hide a change, and the operator can close it.
    ServiceRange,
    KubeProxy,
    Queue,
    Routes,
    Ebpf,
    Bridge,
    Matches,
    Order,
    Sample,
    Unreproduced,
    /// Of every node.
    Always,
}

impl Gap {
    pub fn new(kind: GapKind, what: &str, detail: impl Into<String>) -> Gap {
        Gap { kind, what: what.to_owned(), detail: detail.into() }
    }

    /// `None` if there are no `places`.
    pub fn at(kind: GapKind, what: &str, places: impl IntoIterator<Item = String>) -> Option<Gap> {
        let places = BTreeSet::from_iter(places);
        let mut words: Vec<String> =
            places.iter().take(MOST_PLACES).map(|place| printable(place).into_owned()).collect();
        words.extend((places.len() > MOST_PLACES).then(|| format!("{} more", places.len() - MOST_PLACES)));
        (!words.is_empty()).then(|| Gap::new(kind, what, words.join("; ")))
    }
}

pub fn gaps(snapshot: &Snapshot, network: &Network) -> Vec<Gap> {
    let rules = |wanted: fn(&proxyshift_kernel::ruleset::Rule) -> bool| {
        let found = catalogue::foreign_rules(snapshot).filter(move |(.., rule)| wanted(rule));
        found.map(|(table, chain, _)| format!("chain {chain} of {}", table.id))
    };
    let queues =
        rules(|rule| matches!(&rule.action, Action::Unknown(name) if name.to_lowercase().ends_with("queue")));
    let blind = rules(|rule| {
        rule.matches
            .iter()
            .any(|one| matches!(&one.test, Test::Unknown(name) if BLIND_MATCHES.contains(&&**name)))
    });
    let links = |wanted: fn(&proxyshift_kernel::twin::Interface) -> bool| {
        network.interfaces.iter().filter(move |one| wanted(one)).map(|one| one.link.name.clone())
    };
    let below_ip =
        snapshot.tables().filter(|table| matches!(table.id.family, TableFamily::Bridge | TableFamily::Arp));
    let below_ip = below_ip.filter(|table| table.chains.values().any(|chain| !chain.rules().is_empty()));
    let mut at_one_priority: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    for table in snapshot.tables() {
        for (chain, base) in table
            .hooked()
            .filter(|(chain, base)| base.kind == ChainKind::Nat && !table.rules(chain).is_empty())
        {
            for family in proxyshift_model::Family::ALL
                .into_iter()
                .filter(|&family| table.id.family.sees(family) && base.hook != Hook::Input)
            {
                at_one_priority
                    .entry((family, base.hook, base.priority))
                    .or_default()
                    .insert(format!("chain {chain} of {}", table.id));
            }
        }
    }
    let ties = at_one_priority.into_values().filter(|chains| chains.len() > 1).flatten();
    let found = [
        Gap::at(GapKind::Queue, "what programs decide about queued packets", queues),
        Gap::at(GapKind::Ebpf, "eBPF programs", links(|one| one.has_program)),
        Gap::at(GapKind::Bridge, "bridge and ARP tables", below_ip.map(|table| table.id.to_string())),
        Gap::at(GapKind::Bridge, "VRFs", links(|one| one.link.kind.as_deref() == Some("vrf"))),
        Gap::at(GapKind::Matches, "tests of bridge ports, MAC addresses, IPsec or processes", blind),
        Gap::at(GapKind::Order, "a reload of NAT chains that share a priority", ties),
        Some(Gap::new(
            GapKind::Always,
            "ARP, the next boot, and what other programs do later",
            "only the other findings cover these",
        )),
    ];
    found.into_iter().flatten().collect()
}
