use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_kube_proxy::Listening;
use proxyshift_model::Protocol;

use super::{Named, Services, Topology};

/// All that is known of the node.
pub struct Ground<'a> {
    pub topology: &'a Topology<'a>,
    pub services: &'a Services,
    pub named: &'a Named,
    pub listeners: &'a BTreeSet<Listening>,
    /// Other programs' virtual servers.
    pub balancers: Vec<(Protocol, SocketAddr)>,
    pub primary: &'a [IpAddr],
    pub service_ranges: &'a [IpNet],
}

impl Ground<'_> {
    pub fn is_in_service_range(&self, address: IpAddr) -> bool {
        self.service_ranges.iter().any(|range| range.contains(&address))
    }
}
