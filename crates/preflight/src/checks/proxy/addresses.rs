use std::net::IpAddr;

use proxyshift_dataplane::Neighbour;
use proxyshift_kernel::links::Link;
use proxyshift_model::{Finding, KubeProxy, Setting, printable};

use super::{configure, flow_lines, unread_traffic};
use crate::Facts;

/// Links towards pods and containers, beside those that a neighbour is known by.
const POD_LINKS: [&str; 7] = ["cni", "cbr", "virbr", "tunl0", "weave", "wireguard.cali", "ovn-k8s-"];

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (ports, target) = (&facts.traffic.node_ports, facts.target);
    let in_use = |address: IpAddr| facts.traffic.flows.keys().any(|(to, _)| to.ip() == address);
    let dark = ports.dark.iter().copied().filter(|address| !address.is_loopback());
    let (used, mut idle): (Vec<_>, Vec<_>) = dark.partition(|&address| in_use(address));
    idle.retain(|&address| !is_inward(facts, proxy, address));

    let mut parts = Vec::from_iter(unread_traffic(facts));
    if !used.is_empty() || !idle.is_empty() {
        let list = |addresses: &[IpAddr]| match addresses {
            [_, _, _, _, ..] => format!("{} addresses", addresses.len()),
            few => few.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(", "),
        };
        let finding = if used.is_empty() {
            Finding::warn(format!(
                "{target} mode would not answer NodePorts on {}, where none is in use now",
                list(&idle)
            ))
        } else {
            Finding::block(format!(
                "NodePorts are in use on {}, where {target} mode would not answer",
                list(&used)
            ))
        };
        let idle = idle.iter().map(|&address| {
            let name = link_of(facts, address).map_or("", |link| &link.name);
            format!("{address} on {}: no tracked connection", printable(name))
        });
        let primary =
            ports.primary.iter().map(|(address, why)| format!("{address} is taken as primary: {why}"));
        let now = proxy.config.as_ref().map(|config| config.node_port_addresses.clone());
        let kept = now
            .filter(|listed| !listed.is_empty())
            .unwrap_or_else(|| vec!["0.0.0.0/0".into(), "::/0".into()]);
        parts.push(
            finding
                .evidence(flow_lines(facts, |address, _| !address.is_loopback()).into_iter().chain(idle))
                .evidence(primary)
                .fix(configure(proxy, &[Setting::new("nodePortAddresses", kept)])),
        );
    }
    Finding::combine(parts, "NodePorts would answer on every outward address that they do now")
}

fn link_of(facts: &Facts, address: IpAddr) -> Option<&Link> {
    let links = facts.assessment.snapshot.links.items();
    links.iter().find(|link| link.addresses.iter().any(|network| network.addr() == address))
}

/// A gateway for pods, a tunnel's end or the like: no client would choose it for a NodePort.
fn is_inward(facts: &Facts, proxy: &KubeProxy, address: IpAddr) -> bool {
    let Some(link) = link_of(facts, address) else { return false };
    let outward = ["tailscale0", "dummyvip0", "kubespan"].contains(&&*link.name);
    let mut pod_ranges = proxy.config.iter().flat_map(|config| &config.cluster_cidrs);
    !link.up
        || matches!(address, IpAddr::V4(address) if address.is_link_local())
        || (Neighbour::of_link(&link.name).is_some() && !outward)
        || POD_LINKS.iter().any(|prefix| link.name.starts_with(prefix))
        || (link.kind.is_some() && pod_ranges.any(|range| range.contains(&address)))
}
