use std::collections::{BTreeMap, BTreeSet};

use proxyshift_model::{Backend, Family};
use serde::{Deserialize, Serialize};

use super::{Action, Rule, Set};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TableFamily {
    Ip,
    Ip6,
    Inet,
    Arp,
    Bridge,
    Netdev,
}

impl TableFamily {
    /// The one IP family of an `ip` or `ip6` table.
    pub fn ip(self) -> Option<Family> {
        match self {
            TableFamily::Ip => Some(Family::V4),
            TableFamily::Ip6 => Some(Family::V6),
            _ => None,
        }
    }

    /// Whether the table's hooks are those of this IP family.
    pub fn sees(self, family: Family) -> bool {
        self == TableFamily::Inet || self.ip() == Some(family)
    }

    pub(crate) fn number(self) -> u8 {
        match self {
            TableFamily::Inet => 1,
            TableFamily::Ip => 2,
            TableFamily::Arp => 3,
            TableFamily::Netdev => 5,
            TableFamily::Bridge => 7,
            TableFamily::Ip6 => 10,
        }
    }

    pub(crate) fn from_number(number: u8) -> Option<TableFamily> {
        use TableFamily::*;
        [Ip, Ip6, Inet, Arp, Bridge, Netdev].into_iter().find(|family| family.number() == number)
    }
}

impl From<Family> for TableFamily {
    fn from(family: Family) -> TableFamily {
        match family {
            Family::V4 => TableFamily::Ip,
            Family::V6 => TableFamily::Ip6,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableId {
    pub backend: Backend,
    pub family: TableFamily,
    pub name: String,
}

impl Base {
    /// Priorities ahead of reassembly and the raw table, and behind every filter and NAT.
    pub const FIRST: i32 = -450;
    pub const LAST: i32 = 2_000_000_000;

    /// One that accepts what no rule decides.
    pub fn new(kind: ChainKind, hook: Hook, priority: i32) -> Base {
        Base { hook, priority, kind, drops_by_default: false }
    }
}

impl TableId {
    pub fn new(backend: Backend, family: impl Into<TableFamily>, name: &str) -> TableId {
        TableId { backend, family: family.into(), name: name.to_owned() }
    }

    /// Whether this is one of the tables that `iptables` manages, in either backend.
    pub fn is_iptables(&self) -> bool {
        self.family.ip().is_some() && matches!(&*self.name, "filter" | "nat" | "mangle" | "raw" | "security")
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Table {
    pub id: TableId,
    /// Grows with each table created in the namespace. 0 in x_tables.
    pub handle: u64,
    /// Its chains are not hooked.
    pub dormant: bool,
    pub chains: BTreeMap<String, Chain>,
    pub sets: BTreeMap<String, Set>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    pub base: Option<Base>,
    /// `None` when they were not read.
    pub rules: Option<Vec<Rule>>,
}

/// Where a base chain is attached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Base {
    pub hook: Hook,
    pub priority: i32,
    pub kind: ChainKind,
    pub drops_by_default: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    /// A hook outside the IP stack, such as a device's ingress.
    Other,
}

impl Hook {
    /// In the kernel's numbering.
    pub const IP: [Hook; 5] = [Hook::Prerouting, Hook::Input, Hook::Forward, Hook::Output, Hook::Postrouting];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChainKind {
    Filter,
    Nat,
    Route,
}

impl Chain {
    /// The rules that were read.
    pub fn rules(&self) -> &[Rule] {
        self.rules.as_deref().unwrap_or_default()
    }
}

impl Table {
    pub fn new(id: TableId) -> Table {
        Table { id, handle: 0, dormant: false, chains: BTreeMap::new(), sets: BTreeMap::new() }
    }

    /// The rules of a chain; none if it is absent or was not read.
    pub fn rules(&self, chain: &str) -> &[Rule] {
        self.chains.get(chain).map_or(&[], Chain::rules)
    }

    /// Whether a chain is absent, or known to be empty.
    pub fn lacks_rules(&self, chain: &str) -> bool {
        self.chains.get(chain).is_none_or(|chain| chain.rules.as_ref().is_some_and(Vec::is_empty))
    }

    /// The base chains that packets enter.
    pub fn hooked(&self) -> impl Iterator<Item = (&str, Base)> {
        self.chains.iter().filter(|_| !self.dormant).filter_map(|(name, chain)| Some((&**name, chain.base?)))
    }

    /// The chains that a rule can hand a packet to, directly or through a verdict map.
    pub fn targets<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = &'a str> {
        let map = match &rule.action {
            Action::VerdictMap(lookup) => self.sets.get(&lookup.set),
            _ => None,
        };
        map.into_iter().flat_map(Set::chains).chain(rule.action.chain())
    }

    /// `roots` and every chain that they lead to, as far as rules were read.
    pub fn reachable<'a>(&'a self, roots: impl IntoIterator<Item = &'a str>) -> BTreeSet<&'a str> {
        let mut found = BTreeSet::new();
        let mut queue: Vec<&str> = roots.into_iter().collect();
        while let Some(chain) = queue.pop() {
            if found.insert(chain) {
                queue.extend(self.rules(chain).iter().flat_map(|rule| self.targets(rule)));
            }
        }
        found
    }
}
