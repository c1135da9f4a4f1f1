use serde::{Deserialize, Serialize};

use crate::Mode;

/// A kind of kernel object. The names are the values of the `kind` metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ObjectKind {
    /// A rule in a built-in chain that leads into kube-proxy's chains.
    Jump,
    Chain,
    Table,
    VirtualServer,
    Address,
    Link,
    Ipset,
    Nfacct,
}

impl ObjectKind {
    pub const ALL: [ObjectKind; 8] = [
        ObjectKind::Jump,
        ObjectKind::Chain,
        ObjectKind::Table,
        ObjectKind::VirtualServer,
        ObjectKind::Address,
        ObjectKind::Link,
        ObjectKind::Ipset,
        ObjectKind::Nfacct,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            ObjectKind::VirtualServer => "virtual_server",
            ObjectKind::Nfacct => "nfacct",
            other => other.noun(),
        }
    }

    /// The name in a sentence.
    pub fn noun(self) -> &'static str {
        match self {
            ObjectKind::Jump => "jump",
            ObjectKind::Chain => "chain",
            ObjectKind::Table => "table",
            ObjectKind::VirtualServer => "virtual server",
            ObjectKind::Address => "address",
            ObjectKind::Link => "link",
            ObjectKind::Ipset => "ipset",
            ObjectKind::Nfacct => "nfacct counter",
        }
    }
}

/// How many objects of one kind a mode has left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResidueCount {
    pub mode: Mode,
    pub kind: ObjectKind,
    pub objects: usize,
    /// Those of `objects` that packets still reach.
    pub catching: usize,
}
