use std::net::IpAddr;

use proxyshift_dataplane::catalogue::NFACCT_LOCALHOST_NODEPORTS as COUNTER;
use proxyshift_model::{
    Family, Finding, Frontend, KubeProxy, Mode, Protocol, Release, Setting, counted, printable,
};

use super::{configure, counter, flow_lines, unread_traffic};
use crate::{
    Facts,
    facts::traffic::{Mirror, localhost_proxy_is_on},
    shell,
};

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (traffic, target) = (&facts.traffic, facts.target);
    if !traffic.node_ports.dark.iter().any(IpAddr::is_loopback) {
        return unread_traffic(facts)
            .unwrap_or_else(|| Finding::pass("no NodePort answers on 127.0.0.1 now"));
    }
    let relayed = target == Mode::Nftables
        && proxy.next_config().is_some_and(|next| localhost_proxy_is_on(next, proxy.release));
    let is_node_port =
        |port| traffic.node_ports.ports.contains(&Frontend::node_port(Family::V4, Protocol::Tcp, port));
    let mirrors: Vec<&Mirror> =
        traffic.mirrors.iter().filter(|mirror| !relayed && is_node_port(mirror.port)).collect();
    let packets = counter(facts, COUNTER).filter(|&packets| packets > 0 && !relayed);

    let mut evidence: Vec<String> = (mirrors.iter())
        .map(|Mirror { file, host, port }| {
            format!("{} pulls images from {host}:{port}", printable(&file.to_string_lossy()))
        })
        .collect();
    evidence.extend(
        packets.map(|packets| format!("{COUNTER} has counted {}", counted(packets as usize, "packet"))),
    );
    evidence.extend(flow_lines(facts, |address, protocol| {
        address.is_loopback() && !(relayed && protocol == Protocol::Tcp)
    }));

    let mut parts = Vec::from_iter(unread_traffic(facts));
    if !evidence.is_empty() {
        let summary = format!("NodePorts on 127.0.0.1 are in use, and {target} mode would not serve them");
        let relay = (target == Mode::Nftables && !relayed && proxy.release >= Some(Release::new(1, 37, 0)))
            .then(|| {
                let gate = Setting::new("featureGates.KubeProxyNFTablesLocalhostNodePorts", true);
                let mut addresses =
                    proxy.next_config().map(|next| next.node_port_addresses.clone()).unwrap_or_default();
                addresses.extend(
                    addresses
                        .is_empty()
                        .then(|| "primary".to_owned())
                        .into_iter()
                        .chain(["localhost".into()]),
                );
                configure(proxy, &[gate, Setting::new("nodePortAddresses", addresses)])
            });
        let fix = relay.unwrap_or_else(|| readdress(facts, &mirrors, packets.is_some()));
        parts.push(Finding::block(summary).evidence(evidence).fix(fix));
    }
    if !traffic.mirror_problems.is_empty() {
        parts.push(
            Finding::unknown("the container runtime's registries could not be read")
                .evidence(&traffic.mirror_problems),
        );
    }
    let fine = if relayed {
        "kube-proxy would relay TCP NodePorts on 127.0.0.1"
    } else {
        "nothing shows a use of NodePorts on 127.0.0.1"
    };
    Finding::combine(parts, fine)
}

fn readdress(facts: &Facts, mirrors: &[&Mirror], counted: bool) -> String {
    let ports = &facts.traffic.node_ports;
    let primary = facts.rehearsed.iter().flat_map(|rehearsed| &rehearsed.primary).map(|(address, _)| address);
    let Some(address) =
        primary.chain(&ports.addresses).find(|address| address.is_ipv4() && !ports.dark.contains(address))
    else {
        return "# Point those clients at the Service's ClusterIP.".to_owned();
    };
    let mut lines = vec![format!("# Point those clients at {address}, on the same port.")];
    for Mirror { file, host, port } in mirrors {
        let script = format!("s/{}:{port}/{address}:{port}/g", host.replace('.', "[.]"));
        lines.push(format!(
            "sed -i --follow-symlinks {} {}",
            shell::word(&script),
            shell::word(&file.to_string_lossy())
        ));
    }
    if !mirrors.is_empty() {
        lines.push("# Restart the runtime. Unlike loopback, that address needs a certificate or an explicit http:// or insecure entry.".to_owned());
    }
    if counted {
        lines.push(format!(
            "# Then start the count again, to see that no client is left:\nnfacct get {COUNTER} reset"
        ));
    }
    lines.join("\n")
}
