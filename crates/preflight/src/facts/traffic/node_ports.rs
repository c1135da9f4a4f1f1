//! Where NodePorts answer now, and where they would not in the target mode.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Plane, routes};
use proxyshift_kernel::conntrack::Flow;
use proxyshift_model::{
    ECHO_PORT, Family, Frontend, KubeProxy, Mode, NodePortAddresses, OWN_LOOPBACK, Protocol, ProxyConfig,
    Release,
};

use crate::Rehearsed;

#[derive(Debug, Default)]
pub(crate) struct NodePorts {
    pub ports: BTreeSet<Frontend>,
    pub health_checks: BTreeSet<u16>,
    /// Where they answer now. 127.0.0.1 stands for all of loopback.
    pub addresses: BTreeSet<IpAddr>,
    /// Those of `addresses` on which the target mode would not answer.
    pub dark: BTreeSet<IpAddr>,
}

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

impl NodePorts {
    pub(super) fn served(assessment: &Assessment, planes: &[Plane], frontends: &[Frontend]) -> NodePorts {
        let ports = frontends.iter().copied().filter(|frontend| frontend.ip().is_none()).collect();
        let mut served = NodePorts { ports, ..NodePorts::default() };
        for &plane in planes {
            let health_checks = routes::health_check_ports(assessment, plane);
            if health_checks.is_empty() && served.ports.iter().all(|port| port.family() != plane.family) {
                continue;
            }
            served.health_checks.extend(health_checks);
            let answering: NodePortAddresses = routes::settings(assessment, plane).node_port_addresses;
            // Only iptables mode lets packets from loopback leave the node, and only in IPv4.
            let can_answer = |address: &IpAddr| {
                !address.is_loopback() || (plane.mode == Mode::Iptables && *address == LOOPBACK)
            };
            let own = assessment
                .node_addresses()
                .into_iter()
                .filter(|&address| Family::of(address) == plane.family);
            served.addresses.extend(own.filter(can_answer).filter(|&address| answering.include(address)));
        }
        served
    }

    /// An address of `failover` counts as the node's own.
    pub fn foresee(
        &mut self,
        proxy: &KubeProxy,
        target: Mode,
        rehearsed: Option<&Rehearsed>,
        failover: impl Iterator<Item = IpAddr>,
    ) {
        let defaults = ProxyConfig::default();
        let primary =
            Vec::from_iter(rehearsed.iter().flat_map(|one| &one.primary).map(|(address, _)| *address));
        let (now, next) =
            (proxy.config.as_ref().unwrap_or(&defaults), proxy.next_config().unwrap_or(&defaults));
        let families = BTreeSet::from_iter(self.addresses.iter().copied().map(Family::of));
        let would_answer = |&address: &IpAddr| {
            families.contains(&Family::of(address)) && now.answers_node_ports(proxy.mode, address, &primary)
        };
        self.addresses.extend(failover.filter(would_answer));
        let after = rehearsed
            .and_then(|one| one.result.as_ref().ok())
            .map(|rehearsal| &rehearsal.node_port_addresses);
        let goes_dark = |&address: &IpAddr| match address.is_loopback() {
            true => !next.answers_node_ports(target, address, &primary),
            false => after
                .and_then(|after| after.get(&Family::of(address)))
                .is_some_and(|after| !after.include(address)),
        };
        self.dark = self.addresses.iter().copied().filter(goes_dark).collect();
    }

    /// Whether a connection like this one would find nothing after the move.
    pub fn loses(&self, flow: &Flow) -> bool {
        let (address, port) = (flow.original.destination.ip(), flow.original.destination.port());
        if !self.dark.contains(if address.is_loopback() && address.is_ipv4() { &LOOPBACK } else { &address })
        {
            return false;
        }
        if flow.is_diverted() {
            // Our own probes try every address, and are nobody's use of it.
            return flow.reply.source.port() != ECHO_PORT
                && self.ports.contains(&Frontend::node_port(Family::of(address), flow.protocol, port));
        }
        address != OWN_LOOPBACK
            && flow.protocol == Protocol::Tcp
            && flow.has_reply()
            && self.health_checks.contains(&port)
    }
}

/// Whether nftables mode would relay TCP from loopback in user space.
pub(crate) fn localhost_proxy_is_on(next: &ProxyConfig, release: Option<Release>) -> bool {
    let by_default = release >= Some(Release::new(1, 38, 0));
    // A range that merely covers loopback, such as 0.0.0.0/0, does not count.
    let is_loopback = |entry: &String| {
        entry == "localhost"
            || entry
                .parse::<IpNet>()
                .is_ok_and(|range| range.network().is_loopback() && range.addr().is_ipv4())
    };
    release >= Some(Release::new(1, 37, 0))
        && next.feature_gates.get("KubeProxyNFTablesLocalhostNodePorts").copied().unwrap_or(by_default)
        && next.node_port_addresses.iter().any(is_loopback)
}
