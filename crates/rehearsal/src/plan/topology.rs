//! Who is behind each of the node's links.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use ipnet::IpNet;
use proxyshift_dataplane::{Neighbour, catalogue::IPVS_LINK};
use proxyshift_kernel::twin::{Interface, Network, Route};
use proxyshift_model::Family;

use super::prefixes::{Prefixes, hosts, is_routable};
use crate::{Client, ClientKind};

/// Links towards pods, beside those that a network plugin is known by.
const POD_LINKS: [&str; 4] = ["cni", "cbr", "tunl0", "weave"];
const OUTWARD_NEIGHBOURS: [&str; 3] = ["tailscale0", "dummyvip0", "kubespan"];
const GUEST_BRIDGES: [&str; 2] = ["docker", "virbr"];
const TUNNELS: [&str; 6] = ["vxlan", "geneve", "ipip", "ip6tnl", "gre", "wireguard"];
const MOST_UPLINKS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Uplink,
    Pods,
    /// To other nodes' pods.
    Tunnel,
    /// Containers or machines that are no part of the cluster.
    Guests,
}

pub struct Topology<'a> {
    pub network: &'a Network,
    pub local: BTreeSet<IpAddr>,
    routes: Prefixes<Route>,
    roles: BTreeMap<u32, Role>,
    pod_ranges: &'a [IpNet],
}

impl<'a> Topology<'a> {
    pub fn new(network: &'a Network, pod_ranges: &'a [IpNet], backends: &BTreeSet<IpAddr>) -> Topology<'a> {
        let (main, others): (Vec<&Route>, Vec<_>) = network.routes.iter().partition(|route| route.is_main);
        let routes = Prefixes::new(main.into_iter().chain(others).map(|route| (route.destination, *route)));
        let with_backends: BTreeSet<u32> =
            backends.iter().filter_map(|&one| Some(routes.find(one)?.1.link)).collect();
        let role = |one: &Interface| {
            (one.link.index, role(network, one, pod_ranges, with_backends.contains(&one.link.index)))
        };
        Topology {
            local: network.interfaces.iter().flat_map(|one| &one.link.addresses).map(IpNet::addr).collect(),
            roles: network.interfaces.iter().filter(|one| one.link.up).map(role).collect(),
            network,
            routes,
            pod_ranges,
        }
    }

    pub fn is_local(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.local.contains(&address)
    }

    /// The route to an address of another machine, and what its link is for.
    pub fn way_to(&self, address: IpAddr) -> Option<(&Route, Role)> {
        let (_, route) = self.routes.find(address).filter(|_| !self.is_local(address))?;
        Some((route, *self.roles.get(&route.link)?))
    }

    pub fn client_at(&self, address: IpAddr) -> Option<Client> {
        if self.is_local(address) {
            return Some(Client::HOST);
        }
        let (route, role) = self.way_to(address)?;
        let is_pod = self.pod_ranges.iter().any(|range| range.contains(&address));
        let kind = match role {
            Role::Pods => ClientKind::Pod,
            Role::Tunnel => ClientKind::RemotePod,
            Role::Uplink if is_pod => ClientKind::RemotePod,
            Role::Uplink | Role::Guests => ClientKind::Outside,
        };
        Some(Client {
            kind,
            link: Some(self.network.interface(route.link)?.link.name.clone()),
            address: Some(address),
        })
    }

    /// The node's addresses that a client might choose for a NodePort, the default route's first.
    pub fn outward_addresses(&self, family: Family) -> Vec<IpAddr> {
        let default = self.way_to(far_away(family)).map(|(route, _)| route.link);
        let mut uplinks: Vec<_> = self.links(Role::Uplink).filter(|one| one.link.name != IPVS_LINK).collect();
        uplinks.sort_by_key(|one| Some(one.link.index) != default);
        let addresses = uplinks.into_iter().flat_map(|one| &one.link.addresses).map(IpNet::addr);
        addresses.filter(|&address| Family::of(address) == family && is_routable(address)).collect()
    }

    /// A neighbour on each uplink, and a client far away on each that leads there.
    pub fn outside_clients(&self, family: Family) -> Vec<Client> {
        let neighbours = self.links(Role::Uplink).filter_map(|one| self.behind(one, family).next());
        let near =
            neighbours.take(MOST_UPLINKS).chain([far_away(family)]).filter_map(|one| self.client_at(one));
        let mut clients = Vec::from_iter(near.map(|client| Client { kind: ClientKind::Outside, ..client }));
        for uplink in self.links(Role::Uplink).filter(|one| self.leads_far(one, family)).take(MOST_UPLINKS) {
            let link = Some(uplink.link.name.clone());
            clients.push(Client { kind: ClientKind::Outside, link, address: Some(far_away(family)) });
        }
        clients
    }

    /// Machines that may have this node as their way out, each with whether that is likely.
    pub fn dependants(&self, family: Family) -> Vec<(Client, bool)> {
        let sidelinks = self.links(Role::Uplink).filter(|one| !self.leads_far(one, family));
        let links = sidelinks.chain(self.links(Role::Guests)).take(MOST_UPLINKS);
        let machine = |one: &Interface| {
            let is_private = self.roles.get(&one.link.index) == Some(&Role::Guests)
                || matches!(one.link.kind.as_deref(), Some("wireguard" | "tun"));
            Some((self.client_at(self.behind(one, family).next()?)?, is_private))
        };
        links.filter_map(machine).collect()
    }

    /// By a default route in any table.
    fn leads_far(&self, interface: &Interface, family: Family) -> bool {
        let own = self.network.routes.iter().filter(|route| route.link == interface.link.index);
        own.map(|route| route.destination).any(|to| to.prefix_len() == 0 && Family::of(to.addr()) == family)
    }

    /// A pod behind each of these links.
    pub fn pods(&self, role: Role, family: Family) -> impl Iterator<Item = Client> {
        self.links(role).filter_map(move |one| self.client_at(self.behind(one, family).next()?))
    }

    fn links(&self, role: Role) -> impl Iterator<Item = &'a Interface> {
        self.network.interfaces.iter().filter(move |one| self.roles.get(&one.link.index) == Some(&role))
    }

    fn behind(&self, interface: &Interface, family: Family) -> impl Iterator<Item = IpAddr> {
        let index = interface.link.index;
        let mut own: Vec<_> = self.network.routes.iter().filter(|route| route.link == index).collect();
        own.retain(|route| {
            Family::of(route.destination.addr()) == family && route.destination.prefix_len() > 0
        });
        own.sort_by_key(|route| route.gateway.is_some());
        let addresses = own.into_iter().flat_map(|route| hosts(route.destination));
        addresses.filter(move |&address| self.way_to(address).is_some_and(|(route, _)| route.link == index))
    }
}

/// An ordinary global address, since firewalls drop the ranges that are set aside. It exists only in the twin.
pub fn far_away(family: Family) -> IpAddr {
    match family {
        Family::V4 => IpAddr::from([44, 55, 66, 77]),
        Family::V6 => Ipv6Addr::new(0x2a0f, 0x4455, 0x66, 0, 0, 0, 0, 0x77).into(),
    }
}

fn role(network: &Network, interface: &Interface, pod_ranges: &[IpNet], has_backends: bool) -> Role {
    let (link, kind) = (&interface.link, interface.link.kind.as_deref().unwrap_or_default());
    let is_called = |prefixes: &[&str]| prefixes.iter().any(|prefix| link.name.starts_with(prefix));
    let is_a_plugins = (Neighbour::of_link(&link.name).is_some() && !is_called(&OUTWARD_NEIGHBOURS))
        || is_called(&POD_LINKS);
    let is_default = |route: &Route| route.link == link.index && route.destination.prefix_len() == 0;
    let mut own = link.addresses.iter().map(IpNet::addr).filter(|&address| is_routable(address));
    let has_only_pod_addresses = own.all(|address| pod_ranges.iter().any(|range| range.contains(&address)));
    let mut ports = network.interfaces.iter().filter(|port| port.master == Some(link.index));
    let is_virtual_bridge =
        kind == "bridge" && ports.all(|port| matches!(port.link.kind.as_deref(), Some("veth" | "tun")));
    match () {
        () if !is_a_plugins && network.routes.iter().any(is_default) => Role::Uplink,
        () if is_called(&GUEST_BRIDGES) && !has_backends => Role::Guests,
        () if is_a_plugins || has_only_pod_addresses => {
            if TUNNELS.contains(&kind) {
                Role::Tunnel
            } else {
                Role::Pods
            }
        }
        () if is_virtual_bridge => {
            if has_backends {
                Role::Pods
            } else {
                Role::Guests
            }
        }
        () => Role::Uplink,
    }
}

/// Gives a node that serves nothing just now what it would have in service: forwarding, a way out, and pods.
pub fn fill_gaps(network: &mut Network, pod_ranges: &[IpNet]) {
    let (outside, pods) = (network.add_link("any-uplink"), network.add_link("any-pod"));
    network.turn_forwarding_on();
    let has_ipv6 =
        network.interfaces.iter().flat_map(|one| &one.link.addresses).any(|one| one.addr().is_ipv6());
    for family in Family::ALL.into_iter().filter(|&family| family == Family::V4 || has_ipv6) {
        let (topology, far) = (Topology::new(network, pod_ranges, &BTreeSet::new()), far_away(family));
        let address = topology.outward_addresses(family).first().copied();
        let (has_way_out, has_pods) = (
            topology.way_to(far).is_some_and(|(route, _)| route.is_main),
            topology.pods(Role::Pods, family).next().is_some(),
        );
        let holder = network
            .interfaces
            .iter()
            .find(|one| one.link.addresses.iter().any(|own| Some(own.addr()) == address));
        let uplink = holder.map_or(outside, |one| one.link.index);
        if address.is_none() {
            network.add_address(
                uplink,
                if family == Family::V4 {
                    [203, 0, 113, 200].into()
                } else {
                    [0x2001, 0xdb8, 0x77, 0, 0, 0, 0, 1].into()
                },
            );
        }
        if !has_way_out {
            network.add_route(uplink, IpNet::new_assert(far, 0));
        }
        let ranges = pod_ranges.iter().filter(|range| !has_pods && Family::of(range.addr()) == family);
        ranges.for_each(|&range| network.add_route(pods, range));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_link_gets_the_role_that_its_addresses_and_routes_show() {
        let pods = ["10.244.0.0/16".parse().unwrap()];
        for (name, kind, address, is_default, has_backends, expected) in [
            ("eth0", None, "192.168.50.10", true, true, Role::Uplink),
            ("eth1", None, "192.168.60.10", false, false, Role::Uplink),
            ("eth0", None, "10.244.9.1", true, false, Role::Uplink),
            ("br0", Some("bridge"), "192.168.50.10", true, false, Role::Uplink),
            ("tailscale0", Some("tun"), "100.64.0.1", false, false, Role::Uplink),
            ("cali12ab", Some("veth"), "fe80::1", false, false, Role::Pods),
            ("cni0", Some("bridge"), "10.42.0.1", false, false, Role::Pods),
            ("mynet", Some("bridge"), "10.22.0.1", false, true, Role::Pods),
            ("flannel.1", Some("vxlan"), "10.42.0.0", false, true, Role::Tunnel),
            ("docker0", Some("bridge"), "172.17.0.1", false, false, Role::Guests),
            ("br-0123456789ab", Some("bridge"), "172.18.0.1", false, false, Role::Guests),
        ] {
            let mut network = Network::default();
            let index = network.add_link(name);
            network.interfaces[0].link.kind = kind.map(Into::into);
            network.add_address(index, address.parse().unwrap());
            if is_default {
                network.add_route(index, "0.0.0.0/0".parse().unwrap());
            }
            assert_eq!(role(&network, &network.interfaces[0], &pods, has_backends), expected, "{name}");
        }
    }
}
