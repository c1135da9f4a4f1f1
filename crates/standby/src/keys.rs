//! How frontends are named and keyed in our tables.

use proxyshift_kernel::{
    nftables::{Key, KeyReader},
    ruleset::{Field, Lookup, TableId},
};
use proxyshift_model::{Backend, Family, Frontend, FrontendAddress};

pub(crate) const TABLE: &str = "proxyshift";

pub fn table_id(family: Family) -> TableId {
    TableId::new(Backend::Nft, family, TABLE)
}

/// The two kinds of frontend have keys of different shapes, so each has its own maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Address,
    NodePort,
}

/// Where a packet shows its frontend's address and port.
pub(crate) type End = (Field, Field);
pub(crate) const DESTINATION: End = (Field::Destination, Field::DestinationPort);

impl Kind {
    pub const ALL: [Kind; 2] = [Kind::Address, Kind::NodePort];

    pub fn of(frontend: &Frontend) -> Kind {
        if frontend.ip().is_some() { Kind::Address } else { Kind::NodePort }
    }

    pub fn name(self, role: &str) -> String {
        format!("{}{role}", if self == Kind::NodePort { "node-port-" } else { "" })
    }

    /// By the frontend's fields, then `more`.
    pub fn lookup(self, role: &str, (address, port): End, more: &[Field]) -> Lookup {
        let address = (self == Kind::Address).then_some(address);
        let key = address.into_iter().chain([Field::Protocol, port]).chain(more.iter().copied()).collect();
        Lookup { set: self.name(role), key }
    }

    pub fn read(self, family: Family, key: &mut KeyReader<'_>) -> Option<Frontend> {
        let address = match self {
            Kind::Address => FrontendAddress::Ip(key.address(family)?),
            Kind::NodePort => FrontendAddress::NodePort(family),
        };
        Some(Frontend { address, protocol: key.protocol()?, port: key.port()? })
    }
}

pub(crate) fn key(frontend: &Frontend) -> Key {
    frontend
        .ip()
        .into_iter()
        .fold(Key::default(), Key::address)
        .protocol(frontend.protocol)
        .port(frontend.port)
}
