//! What the standby does beside routing.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use proxyshift_model::Frontend;
use serde::{Deserialize, Serialize};

/// The backend that a client of a sticky frontend keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub frontend: Frontend,
    pub client: IpAddr,
    pub backend: SocketAddr,
}

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// For each of kube-proxy's health listeners, the port that answers while nothing listens there.
    pub responders: BTreeMap<SocketAddr, u16>,
    /// Service addresses are, or will be, on `kube-ipvs0`, and the host then sends from them.
    pub masquerade_host: bool,
    pub node_addresses: BTreeSet<IpAddr>,
}
