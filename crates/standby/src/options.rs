//! What the standby does beside routing.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use proxyshift_kernel::ruleset::Field;
use proxyshift_model::Frontend;
use serde::{Deserialize, Serialize};

use crate::Precedence;

/// The backend that a client of a sticky frontend keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub frontend: Frontend,
    pub client: IpAddr,
    pub backend: SocketAddr,
}

/// Where health checks go while nothing listens on their port.
#[derive(Clone, Debug)]
pub struct Health {
    pub ports: BTreeSet<u16>,
    pub responder: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub affinity: Vec<Record>,
    pub health: Option<Health>,
    /// From [`Precedence::read`]. Without it the standby masquerades ahead of the neighbours.
    pub precedence: Vec<Precedence>,
    /// Service addresses are, or will be, on `kube-ipvs0`, and the host then sends from them.
    pub masquerade_host: bool,
}

/// The two kinds of frontend have keys of different shapes, so each has its own maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Address,
    NodePort,
}

impl Kind {
    pub fn of(frontend: &Frontend) -> Kind {
        if frontend.ip().is_some() { Kind::Address } else { Kind::NodePort }
    }

    pub fn name(self, role: &str) -> String {
        format!("{}{role}", if self == Kind::NodePort { "node-port-" } else { "" })
    }

    /// The frontend's fields, then `last`.
    pub fn fields(self, last: Option<Field>) -> Vec<Field> {
        let address = (self == Kind::Address).then_some(Field::Destination);
        address.into_iter().chain([Field::Protocol, Field::DestinationPort]).chain(last).collect()
    }
}
