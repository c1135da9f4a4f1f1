use std::fmt;

use ipnet::IpNet;
use proxyshift_kernel::{ipvs::Listener, ruleset::TableId};
use proxyshift_model::{Backend, Family, Mode, ObjectKind, printable};
use serde::{Deserialize, Serialize};

use crate::catalogue::{self, IPVS_LINK, NFTABLES_TABLE};

/// One kernel object that can be removed by itself. Backups store this.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Object {
    Jump {
        table: TableId,
        chain: String,
        handle: u64,
        target: String,
    },
    Chain {
        table: TableId,
        name: String,
    },
    Table {
        table: TableId,
    },
    VirtualServer {
        listener: Listener,
    },
    /// On `kube-ipvs0`.
    Address {
        address: IpNet,
    },
    /// `kube-ipvs0`.
    Link,
    Ipset {
        name: String,
    },
    Nfacct {
        name: String,
    },
}

/// An object of kube-proxy's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owned {
    pub object: Object,
    pub mode: Mode,
    pub usage: Usage,
    /// Packets reach it. Worked out for residue only.
    pub catching: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Usage {
    /// The running kube-proxy's.
    Live,
    /// Something else has taken over its work.
    Residue,
    /// Nothing proves that, so it may be what serves traffic.
    Unproven,
}

/// One mode's rules for one IP family. For nftables mode the backend is always `Nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Plane {
    pub mode: Mode,
    pub backend: Backend,
    pub family: Family,
}

impl Plane {
    /// The table with its address translation.
    pub fn nat_table(self) -> TableId {
        self.table("nat")
    }

    /// The table with its rejects and drops.
    pub fn filter_table(self) -> TableId {
        self.table("filter")
    }

    fn table(self, in_iptables: &str) -> TableId {
        TableId::new(
            self.backend,
            self.family,
            if self.mode == Mode::Nftables { NFTABLES_TABLE } else { in_iptables },
        )
    }
}

impl Object {
    pub fn kind(&self) -> ObjectKind {
        match self {
            Object::Jump { .. } => ObjectKind::Jump,
            Object::Chain { .. } => ObjectKind::Chain,
            Object::Table { .. } => ObjectKind::Table,
            Object::VirtualServer { .. } => ObjectKind::VirtualServer,
            Object::Address { .. } => ObjectKind::Address,
            Object::Link => ObjectKind::Link,
            Object::Ipset { .. } => ObjectKind::Ipset,
            Object::Nfacct { .. } => ObjectKind::Nfacct,
        }
    }

    pub fn table(&self) -> Option<&TableId> {
        match self {
            Object::Jump { table, .. } | Object::Chain { table, .. } | Object::Table { table } => Some(table),
            _ => None,
        }
    }

    /// `None` for one that serves both families.
    pub fn family(&self) -> Option<Family> {
        match self {
            Object::VirtualServer { listener } => Some(listener.family()),
            Object::Address { address } => Some(Family::of(address.addr())),
            Object::Ipset { name } => catalogue::ipset(name),
            other => other.table()?.family.ip(),
        }
    }

    /// The part of the kernel that holds it, as reports name it.
    pub fn place(&self) -> &'static str {
        match self {
            Object::Jump { table, .. } | Object::Chain { table, .. } | Object::Table { table } => {
                table.program()
            }
            Object::VirtualServer { .. } => "ipvs",
            Object::Address { .. } | Object::Link => "links",
            Object::Ipset { .. } => "ipset",
            Object::Nfacct { .. } => "nfacct",
        }
    }
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Object::Jump { table, chain, target, .. } => {
                write!(f, "jump {} -> {} in {table}", printable(chain), printable(target))
            }
            Object::Chain { table, name } => write!(f, "chain {} in {table}", printable(name)),
            Object::Table { table } => write!(f, "table {} {}", table.family, printable(&table.name)),
            Object::VirtualServer { listener } => write!(f, "virtual server {listener}"),
            Object::Address { address } => write!(f, "address {address} on {IPVS_LINK}"),
            Object::Link => write!(f, "link {IPVS_LINK}"),
            Object::Ipset { name } => write!(f, "ipset {}", printable(name)),
            Object::Nfacct { name } => write!(f, "nfacct counter {}", printable(name)),
        }
    }
}

/// Whose a virtual server is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Claim {
    Own,
    Foreign,
    /// Looks like one that kube-proxy is deleting. It is left to kube-proxy: neither removed nor put back.
    Leaving,
    /// Foreign if it lasts. Within a sync, kube-proxy makes a server before the evidence, and deletes it after.
    Doubtful,
}
