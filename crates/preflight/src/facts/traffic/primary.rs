//! The node's primary addresses. kube-proxy takes them from the Node object. Without the API, they are
//! chosen again as the kubelet chose them.

use std::{fs, net::IpAddr, path::Path};

use proxyshift_dataplane::catalogue::IPVS_LINK;
use proxyshift_kernel::Snapshot;
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{ClusterNetwork, Family, Flags, KubeProxy, first_document};
use serde_json::Value;

const BOUND: &str = "kube-proxy's bindAddress";
const DISTRIBUTIONS: [&str; 2] = ["/etc/rancher/k3s/config.yaml", "/etc/rancher/rke2/config.yaml"];

/// At most one in each family, with the reason for taking it.
pub(crate) fn addresses(
    host: Option<&ProcessView>,
    proxy: Option<&KubeProxy>,
    cluster: Option<&ClusterNetwork>,
    snapshot: &Snapshot,
) -> Vec<(IpAddr, &'static str)> {
    let links = || snapshot.links.items().iter().filter(|link| link.name != IPVS_LINK);
    let bound = proxy.and_then(|proxy| proxy.config.as_ref()?.bind_address.clone());
    let told = (bound.into_iter().map(|text| (text, BOUND)))
        .chain(kubelet_flags().into_iter().map(|text| (text, "the kubelet's --node-ip")))
        .chain(host.into_iter().flat_map(configured).map(|text| (text, "node-ip in config.yaml")));
    let mut candidates: Vec<(IpAddr, &str)> = Vec::new();
    for (list, why) in told {
        candidates.extend(list.split(',').filter_map(|text| Some((text.trim().parse().ok()?, why))));
    }
    for family in Family::ALL {
        let uplink = default_link(family).and_then(|name| snapshot.link(&name));
        let addresses = uplink.into_iter().flat_map(|link| &link.addresses).map(|network| network.addr());
        let own = addresses.filter(|&address| Family::of(address) == family);
        candidates.extend(own.map(|address| (address, "the first on the default route's link")));
    }
    let all = links().flat_map(|link| &link.addresses);
    candidates.extend(all.map(|network| (network.addr(), "the node's first; there is no default route")));
    if let Some(cluster) = cluster.filter(|cluster| !cluster.node_addresses.is_empty()) {
        candidates.retain(|(_, why)| *why == BOUND);
        candidates
            .extend(cluster.node_addresses.iter().map(|&address| (address, "the Node's first address")));
    }
    let usable = |address: IpAddr| match address {
        _ if address.is_loopback() || address.is_unspecified() => false,
        IpAddr::V4(address) => !address.is_link_local(),
        IpAddr::V6(address) => !address.is_unicast_link_local(),
    };
    let first =
        |family| candidates.iter().find(|(address, _)| Family::of(*address) == family && usable(*address));
    Family::ALL.into_iter().filter_map(first).copied().collect()
}

fn kubelet_flags() -> Vec<String> {
    let own_network = fs::read_link("/proc/thread-self/ns/net").ok();
    let node_ip = |process: &Path| {
        let name = fs::read_to_string(process.join("comm")).ok()?;
        let is_kubelet = ["kubelet", "kubelite", "k3s-server", "k3s-agent"].contains(&name.trim_end());
        (is_kubelet && fs::read_link(process.join("ns/net")).ok() == own_network).then_some(())?;
        let command = fs::read_to_string(process.join("cmdline")).ok()?;
        Flags::parse(&command.split('\0').collect::<Vec<_>>()).value("node-ip").map(str::to_owned)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| node_ip(&entry.path())).collect()
}

fn configured(host: &ProcessView) -> Vec<String> {
    let node_ip = |file: &str| {
        let (bytes, _) = host.read(Path::new(file)).ok()?;
        match first_document(&bytes).ok()??.get("node-ip")? {
            Value::Array(items) => Some(items.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(",")),
            single => single.as_str().map(str::to_owned),
        }
    };
    DISTRIBUTIONS.into_iter().filter_map(node_ip).collect()
}

fn default_link(family: Family) -> Option<String> {
    // The columns of the link, the mask or prefix length, and the metric.
    let (file, [link, mask, metric], radix) = match family {
        Family::V4 => ("/proc/thread-self/net/route", [0, 7, 6], 10),
        Family::V6 => ("/proc/thread-self/net/ipv6_route", [9, 1, 5], 16),
    };
    let table = fs::read_to_string(file).ok()?;
    let defaults = table.lines().filter_map(|line| {
        let columns: Vec<&str> = line.split_whitespace().collect();
        let is_default = columns.get(mask)?.bytes().all(|digit| digit == b'0') && *columns.get(link)? != "lo";
        is_default.then_some((
            u32::from_str_radix(columns.get(metric)?, radix).ok()?,
            columns.get(link)?.to_string(),
        ))
    });
    defaults.min().map(|(_, name)| name)
}
