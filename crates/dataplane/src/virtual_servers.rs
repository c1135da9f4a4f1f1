//! Whose each virtual server is. None has an owner's mark, so each needs evidence, and lying in the
//! Service range is none.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    ipvs::{Listener, VirtualServer},
    links::Link,
};
use proxyshift_model::{Backend, Family, Frontend, Mode, Protocol, ProxyConfig};

use crate::{
    Plane,
    ipvs_sets::IpvsSets,
    object::Claim,
    ownership::{Context, ipvs_link},
    routes,
};

/// The best that speaks for a server being kube-proxy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Evidence {
    /// A Service has its address, protocol and port.
    Service,
    /// It has a NodePort's number, on an address of the node.
    NodePort,
    /// Its address is on `kube-ipvs0`.
    Address,
    None,
}

pub(crate) fn claims(snapshot: &Snapshot, context: &Context<'_>) -> BTreeMap<Listener, Claim> {
    let servers = snapshot.ipvs.items();
    if servers.is_empty() {
        return BTreeMap::new();
    }
    let addresses = |link: &Link| link.addresses.iter().map(IpNet::addr).collect::<Vec<_>>();
    let on_link: HashSet<_> = ipvs_link(snapshot).into_iter().flat_map(addresses).collect();
    let local: HashSet<_> = snapshot.links.items().iter().flat_map(addresses).collect();
    let (sets, services) = (IpvsSets::new(snapshot), routed_by_rules(snapshot));
    judge(servers, context, |protocol, address| {
        let frontend = Frontend::at(address, protocol);
        if sets.has_service(frontend) || services.contains(&frontend) {
            Evidence::Service
        } else if on_link.contains(&address.ip()) {
            Evidence::Address
        } else if local.contains(&address.ip()) && sets.has_node_port(address, protocol) {
            Evidence::NodePort
        } else {
            Evidence::None
        }
    })
}

fn judge(
    servers: &[VirtualServer],
    context: &Context<'_>,
    evidence: impl Fn(Protocol, SocketAddr) -> Evidence,
) -> BTreeMap<Listener, Claim> {
    let within =
        |ranges: &[IpNet], address: SocketAddr| ranges.iter().any(|range| range.contains(&address.ip()));
    let in_ipvs_mode = context.config.filter(|_| context.running == Some(Mode::Ipvs));
    let (mut claims, mut undecided) = (BTreeMap::new(), Vec::new());
    for server in servers {
        let claim = match server.listener {
            // kube-proxy forwards by NAT only.
            Listener::Address(protocol, address)
                if server.real_servers.iter().all(|real| real.forwarding == 0)
                    && !within(context.exclude_cidrs, address) =>
            {
                // `excludeCIDRs` says that a neighbour shares the address, so the address alone proves nothing.
                let is_shared = context.config.is_some_and(|config| within(&config.exclude_cidrs, address));
                match (evidence(protocol, address), is_shared) {
                    (Evidence::Service, _) | (Evidence::NodePort | Evidence::Address, false) => Claim::Own,
                    (Evidence::NodePort, true) => {
                        match in_ipvs_mode.and_then(|config| serves_node_ports(config, address.ip())) {
                            Some(true) => Claim::Own,
                            Some(false) => Claim::Foreign,
                            None => {
                                undecided.push(server);
                                Claim::Foreign
                            }
                        }
                    }
                    (Evidence::None, false) => {
                        in_ipvs_mode.map_or(Claim::Foreign, |config| unproven(server, config))
                    }
                    (Evidence::Address | Evidence::None, true) => Claim::Foreign,
                }
            }
            _ => Claim::Foreign,
        };
        claims.insert(server.listener, claim);
    }

    // A neighbour may balance a NodePort's number over the nodes. kube-proxy's leads to a Service's endpoints.
    let own = servers.iter().filter(|server| !undecided.is_empty() && claims[&server.listener] == Claim::Own);
    let endpoints: HashSet<SocketAddr> = own.flat_map(serving).collect();
    for server in undecided {
        if serving(server).next().is_some() && serving(server).all(|real| endpoints.contains(&real)) {
            claims.insert(server.listener, Claim::Own);
        }
    }
    claims
}

fn serving(server: &VirtualServer) -> impl Iterator<Item = SocketAddr> {
    server.real_servers.iter().filter(|real| real.weight > 0).map(|real| real.address)
}

/// For a server outside `excludeCIDRs`, which ipvs mode deletes at its next sync, whoever made it.
fn unproven(server: &VirtualServer, config: &ProxyConfig) -> Claim {
    let is_drained = !server.real_servers.is_empty() && serving(server).next().is_none();
    match server.scheduler == config.scheduler.as_deref().unwrap_or("rr") {
        true if is_drained => Claim::Leaving,
        true => Claim::Doubtful,
        false => Claim::Foreign,
    }
}

/// `None` where `nodePortAddresses` holds a word in place of ranges. A family without a range has no limit.
fn serves_node_ports(config: &ProxyConfig, address: IpAddr) -> Option<bool> {
    let mut ranges: Vec<IpNet> =
        config.node_port_addresses.iter().map(|range| range.parse().ok()).collect::<Option<_>>()?;
    ranges.retain(|range| Family::of(range.addr()) == Family::of(address));
    Some(ranges.is_empty() || ranges.iter().any(|range| range.contains(&address)))
}

/// The Services that iptables or nftables mode has written down.
fn routed_by_rules(snapshot: &Snapshot) -> BTreeSet<Frontend> {
    let kinds =
        [(Mode::Nftables, Backend::Nft), (Mode::Iptables, Backend::Nft), (Mode::Iptables, Backend::Legacy)];
    let planes = kinds
        .into_iter()
        .flat_map(|(mode, backend)| Family::ALL.map(|family| Plane { mode, backend, family }));
    planes.flat_map(|plane| routes::frontends_in_rules(snapshot, plane)).collect()
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::ipvs::RealServer;

    use super::*;

    /// A scheduler, then real servers: a letter each, in upper case while it has weight.
    fn server(address: [u8; 4], text: &str) -> VirtualServer {
        let (scheduler, letters) = text.split_once(' ').unwrap();
        let real = |letter: u8| RealServer {
            address: ([10, 244, 0, letter.to_ascii_lowercase()], 8080).into(),
            forwarding: 0,
            weight: letter.is_ascii_uppercase().into(),
            thresholds: (0, 0),
            tunnel: (0, 0, 0),
            active_connections: 0,
        };
        VirtualServer {
            listener: Listener::Address(Protocol::Tcp, (address, 30080).into()),
            scheduler: scheduler.into(),
            flags: 0,
            timeout: 0,
            netmask: 0,
            persistence_engine: None,
            real_servers: letters.bytes().map(real).collect(),
        }
    }

    #[test]
    fn a_server_is_judged_by_its_evidence_and_by_what_kube_proxy_was_told() {
        use {Claim::*, Evidence as E, Mode::*};
        let config = ProxyConfig {
            exclude_cidrs: vec!["192.168.50.0/24".parse().unwrap()],
            node_port_addresses: vec!["192.168.50.0/25".into()],
            ..ProxyConfig::default()
        };
        let (cluster_ip, plain, never) = ([10, 96, 0, 1], [192, 0, 2, 1], [198, 51, 100, 1]);
        let (shared, shared_without_node_ports) = ([192, 168, 50, 1], [192, 168, 50, 200]);
        for (mode, address, text, evidence, expected) in [
            (Ipvs, plain, "rr C", E::Address, Own),
            (Ipvs, never, "rr A", E::Service, Foreign),
            (Ipvs, shared, "rr C", E::Service, Own),
            (Ipvs, shared, "rr A", E::Address, Foreign),
            (Ipvs, shared, "rr C", E::NodePort, Own),
            (Ipvs, shared_without_node_ports, "rr A", E::NodePort, Foreign),
            (Iptables, shared_without_node_ports, "rr Ac", E::NodePort, Own),
            (Iptables, shared, "rr AC", E::NodePort, Foreign),
            (Iptables, shared, "rr ", E::NodePort, Foreign),
            (Ipvs, plain, "rr ab", E::None, Leaving),
            (Ipvs, plain, "rr aB", E::None, Doubtful),
            (Ipvs, plain, "rr ", E::None, Doubtful),
            (Ipvs, plain, "wlc ab", E::None, Foreign),
            (Ipvs, shared, "rr ab", E::None, Foreign),
            (Iptables, plain, "rr ab", E::None, Foreign),
        ] {
            let exclude_cidrs = &[IpAddr::from(never).into()];
            let context =
                Context { running: Some(mode), running_backend: None, config: Some(&config), exclude_cidrs };
            let servers = [server(cluster_ip, "rr AB"), server(address, text)];
            let claims = judge(&servers, &context, |_, at| {
                if at.ip() == IpAddr::from(address) { evidence } else { E::Service }
            });
            assert_eq!(claims[&servers[1].listener], expected, "{mode}: {address:?} {text} {evidence:?}");
        }
    }
}
