//! Where NodePorts answer now, and where they would not in the target mode.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Plane, catalogue, routes};
use proxyshift_kernel::{conntrack::Flow, ruleset::Test};
use proxyshift_model::{
    ECHO_PORT, Family, Frontend, KubeProxy, Mode, NodePortAddresses, OWN_LOOPBACK, Protocol, ProxyConfig,
    Release,
};

#[derive(Debug, Default)]
pub(crate) struct NodePorts {
    pub ports: BTreeSet<Frontend>,
    pub health_checks: BTreeSet<u16>,
    /// Where they answer now. 127.0.0.1 stands for all of loopback.
    pub addresses: BTreeSet<IpAddr>,
    /// Each with the reason for taking it as primary.
    pub primary: Vec<(IpAddr, &'static str)>,
    /// Those of `addresses` on which the target mode would not answer.
    pub dark: BTreeSet<IpAddr>,
}

const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

impl NodePorts {
    pub(super) fn served(assessment: &Assessment, planes: &[Plane], frontends: &[Frontend]) -> NodePorts {
        let ports = frontends.iter().copied().filter(|frontend| frontend.ip().is_none()).collect();
        let mut served = NodePorts { ports, ..NodePorts::default() };
        for &plane in planes {
            let health_checks = health_check_ports(assessment, plane);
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

    pub fn foresee(&mut self, proxy: &KubeProxy, target: Mode) {
        let defaults = ProxyConfig::default();
        let next = proxy.next_config().unwrap_or(&defaults);
        self.dark = self
            .addresses
            .iter()
            .copied()
            .filter(|&address| !self.will_answer(address, next, target))
            .collect();
    }

    /// Loopback counts as dark outside iptables mode: what may stand in for it there serves only TCP.
    fn will_answer(&self, address: IpAddr, next: &ProxyConfig, target: Mode) -> bool {
        if address.is_loopback() && !(target == Mode::Iptables && next.localhost_node_ports) {
            return false;
        }
        let listed = &next.node_port_addresses;
        let has = |word: &str| listed.iter().any(|entry| entry == word);
        let ranges = listed.iter().filter_map(|entry| entry.parse::<IpNet>().ok());
        let ranges: Vec<IpNet> =
            ranges.filter(|range| Family::of(range.addr()) == Family::of(address)).collect();
        let only_primary = has("primary") || (listed.is_empty() && target == Mode::Nftables);
        has("all")
            || (has("localhost") && address.is_loopback())
            || ranges.iter().any(|range| range.contains(&address))
            || (only_primary && self.primary.iter().any(|(primary, _)| *primary == address))
            // A list with no range of this family leaves the family unrestricted.
            || (!only_primary && !has("localhost") && ranges.is_empty())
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

/// nftables mode has no rule for them.
fn health_check_ports(assessment: &Assessment, plane: Plane) -> Vec<u16> {
    let snapshot = &assessment.snapshot;
    match plane.mode {
        Mode::Nftables => Vec::new(),
        Mode::Ipvs => {
            let set = snapshot.ipset(&catalogue::ipset_name(plane.family, "HEALTH-CHECK-NODE-PORT"));
            set.into_iter().flat_map(|set| set.members()).filter_map(|member| member.port).collect()
        }
        Mode::Iptables => {
            let rules = snapshot
                .table(&plane.filter_table())
                .into_iter()
                .flat_map(|table| table.rules("KUBE-NODEPORTS"));
            let port = |test: &Test| match test {
                Test::DestinationPort(ranges) => ranges.first().map(|range| *range.start()),
                _ => None,
            };
            rules.flat_map(|rule| rule.required()).filter_map(port).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_of_addresses_is_read_as_kube_proxy_reads_it() {
        let [primary, second] = ["192.168.50.10", "192.168.60.10"].map(|text| text.parse().unwrap());
        let ports = NodePorts { primary: vec![(primary, "")], ..NodePorts::default() };
        for (listed, target, expected) in [
            ("", Mode::Nftables, [true, false, false]),
            ("", Mode::Ipvs, [true, true, false]),
            ("", Mode::Iptables, [true, true, true]),
            ("primary", Mode::Iptables, [true, false, false]),
            ("0.0.0.0/0", Mode::Nftables, [true, true, false]),
            ("192.168.60.0/24", Mode::Nftables, [false, true, false]),
            ("fd00::/8", Mode::Nftables, [true, true, false]),
        ] {
            let node_port_addresses = listed.split_terminator(',').map(String::from).collect();
            let next = ProxyConfig { node_port_addresses, ..ProxyConfig::default() };
            let answers =
                [primary, second, LOOPBACK].map(|address| ports.will_answer(address, &next, target));
            assert_eq!(answers, expected, "{listed} in {target}");
        }
    }
}
