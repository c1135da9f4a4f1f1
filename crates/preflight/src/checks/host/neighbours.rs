//! Programs on the node that depend on kube-proxy's mode.

use ipnet::IpNet;
use proxyshift_dataplane::{Neighbour, catalogue::IPVS_LINK};
use proxyshift_model::{Finding, Mode, ProxyConfig, printable};

use super::{arp, boot, leaves, loopback, notice, saved};
use crate::Facts;

const FLANNELS_BIT: u8 = 14;

pub(super) fn check(facts: &Facts) -> Finding {
    let present = facts.assessment.neighbours();
    let mut parts = vec![boot::flush_ruleset(facts), boot::forwarding(facts), service_routes(facts)];
    parts.extend([saved::check(facts), loopback::check(facts), arp::check(facts)]);
    let is_move = facts.is_move();
    parts.push(metallb(facts).filter(|_| is_move));
    parts.extend(present.iter().map(|&neighbour| match neighbour {
        // These two are as wrong on a node that was switched by other means.
        Neighbour::CALICO => calico(facts),
        Neighbour::AWS_VPC_CNI => aws(facts),
        _ if !is_move => None,
        Neighbour::NODE_LOCAL_DNS => node_local_dns(facts),
        Neighbour::FIREWALLD => firewalld(facts),
        Neighbour::FLANNEL => flannel(facts),
        _ => None,
    }));
    let snapshot = &facts.assessment.snapshot;
    let unread = [snapshot.nftables.problem(), snapshot.legacy.problem(), snapshot.links.problem()];
    parts.extend(unread.map(|problem| problem.map(Finding::unknown)));
    parts.push(Some(
        Finding::pass("").evidence(present.iter().map(|neighbour| format!("{neighbour} is here"))),
    ));
    Finding::combine(parts.into_iter().flatten(), "no known neighbour depends on the mode")
}

/// What the next kube-proxy will read.
fn next_config(facts: &Facts) -> Option<&ProxyConfig> {
    facts.proxy()?.next_config()
}

fn calico(facts: &Facts) -> Option<Finding> {
    let in_use = facts.assessment.chains_in_use();
    let own =
        in_use.filter(|(table, chain)| Neighbour::of_chain(&table.id, chain) == Some(Neighbour::CALICO));
    let tables = Vec::from_iter(own.map(|(table, _)| &table.id));
    let (on_nftables, to_nftables) =
        (tables.iter().any(|id| id.name == "calico"), facts.target == Mode::Nftables);
    if !on_nftables && !tables.iter().any(|id| id.is_iptables()) {
        return None;
    }
    if on_nftables == to_nftables {
        let restarts = facts.is_move() && (facts.target == Mode::Ipvs || leaves(facts, Mode::Ipvs));
        return restarts.then(|| notice("Calico's Felix restarts when kube-ipvs0 comes or goes"));
    }
    let pinned = facts.host.felix_nftables_mode.as_deref().filter(|mode| !mode.eq_ignore_ascii_case("auto"));
    // Its nftables dataplane needs kube-proxy to have moved first.
    if let Some(pinned) = pinned {
        let wanted = if to_nftables { "Enabled" } else { "Disabled" };
        let summary =
            format!("Calico will not follow kube-proxy, as FELIX_NFTABLESMODE is {}", printable(pinned));
        return Some(Finding::warn(summary).fix(format!(
            "# The variable beats the FelixConfiguration. Once every node runs the same mode:\n\
             kubectl -n kube-system set env daemonset/calico-node FELIX_NFTABLESMODE={wanted}\n\
             # With kubespray, also set `calico_nftable_mode: {wanted}`, or its next run undoes that."
        )));
    }
    if to_nftables && facts.is_move() {
        return Some(notice(
            "Calico writes iptables rules: from 3.32 it follows by itself; otherwise change its dataplane once all nodes have moved",
        ));
    }
    let (now, dataplane) = if to_nftables { ("iptables", "Nftables") } else { ("nftables", "Iptables") };
    let fix = format!(
        "# With NFTablesMode Auto (the default from Calico 3.32) Felix follows by itself. Otherwise, with 3.30 or\n\
         # later, set NFTablesMode in the FelixConfiguration, or with the operator. This is for the whole cluster,\n\
         # so wait until every node runs the same mode:\n\
         kubectl patch installation default --type merge -p '{{\"spec\":{{\"calicoNetwork\":{{\"linuxDataplane\":\"{dataplane}\"}}}}}}'"
    );
    Some(
        Finding::warn(format!("Calico writes {now} rules, and should change its dataplane with kube-proxy"))
            .fix(fix),
    )
}

fn aws(facts: &Facts) -> Option<Finding> {
    const CHAIN: &str = "AWS-CONNMARK-CHAIN-0";
    let has_table = facts
        .assessment
        .snapshot
        .tables()
        .any(|table| Neighbour::of_table(&table.id) == Some(Neighbour::AWS_VPC_CNI));
    if facts.target != Mode::Nftables || has_table {
        return None;
    }
    let (table, _) = facts.assessment.chains_in_use().find(|(_, chain)| *chain == CHAIN)?;
    let finding = match facts.is_move() {
        true => Finding::block(
            "the AWS VPC CNI would mark connections before they are translated, so pods on secondary ENIs lose Services",
        ),
        false => Finding::warn(
            "the AWS VPC CNI may mark connections before they are translated, so pods on secondary ENIs lose Services",
        ),
    };
    Some(
        finding
            .evidence([format!("{} has {CHAIN}, and there is no table ip aws-cni", table.id)])
            .fix("# Upgrade the VPC CNI to 1.23.0 or later, on a host that uses iptables-nft. To list the versions:\n\
                  aws eks describe-addon-versions --addon-name vpc-cni --query 'addons[].addonVersions[].addonVersion'"),
    )
}

fn node_local_dns(facts: &Facts) -> Option<Finding> {
    let addresses = facts.assessment.snapshot.link("nodelocaldns").map_or(&[][..], |link| &link.addresses);
    let finding = match facts.target {
        Mode::Nftables => notice(
            "NodeLocal DNSCache is not tested with nftables mode upstream: leave its -localip as it is, and query it after the move",
        ),
        Mode::Ipvs if addresses.iter().filter(|address| address.addr().is_ipv4()).count() > 1 => {
            Finding::warn("NodeLocal DNSCache binds the kube-dns address, which ipvs mode takes for itself")
                .fix("# Keep only the link-local address in its -localip, and make that the kubelet's clusterDNS.")
        }
        _ => return None,
    };
    Some(finding.evidence(addresses.iter().map(|address| format!("nodelocaldns has {address}"))))
}

fn firewalld(facts: &Facts) -> Option<Finding> {
    (facts.target == Mode::Nftables)
        .then(|| notice("firewalld must admit Service traffic itself: forward-policy and input-policy say whether it does"))
}

fn flannel(facts: &Facts) -> Option<Finding> {
    let config = next_config(facts)?;
    let (section, settings) = match facts.target {
        Mode::Nftables => ("nftables", config.nftables),
        Mode::Iptables | Mode::Ipvs => ("iptables", config.iptables),
    };
    (settings.masquerade_bit != FLANNELS_BIT).then(|| {
        Finding::warn(format!(
            "Flannel knows only masquerade bit {FLANNELS_BIT}, and {} mode would use {}",
            facts.target, settings.masquerade_bit
        ))
        .fix(format!("# In kube-proxy's configuration:\n{section}:\n  masqueradeBit: {FLANNELS_BIT}"))
    })
}

fn metallb(facts: &Facts) -> Option<Finding> {
    if !facts.host.metallb || next_config(facts).is_some_and(|config| config.strict_arp) {
        return None;
    }
    if facts.target == Mode::Ipvs {
        let summary = "without strictARP, every node in ipvs mode answers ARP for MetalLB's addresses";
        return Some(
            Finding::warn(summary).fix("# In kube-proxy's configuration:\nipvs:\n  strictARP: true"),
        );
    }
    leaves(facts, Mode::Ipvs).then(|| {
        Finding::warn("this node answers ARP for all of MetalLB's addresses now, and afterwards only for those that its speaker announces")
            .fix("# Each pool in use needs an advertisement:\nkubectl get ipaddresspools,l2advertisements,bgpadvertisements -A")
    })
}

fn service_routes(facts: &Facts) -> Option<Finding> {
    let routes = match facts.host.routes.as_ref()? {
        Ok(routes) => IpNet::aggregate(routes),
        Err(problem) => return Some(Finding::unknown(problem)),
    };
    let addresses = facts
        .assessment
        .snapshot
        .link(IPVS_LINK)?
        .addresses
        .iter()
        .filter(|address| address.prefix_len() == address.max_prefix_len());
    let unrouted: Vec<_> =
        addresses.filter(|address| !routes.iter().any(|route| route.contains(*address))).collect();
    (!unrouted.is_empty()).then(|| {
        Finding::warn("Service addresses stop being local, and the host's own processes have no route to them")
            .evidence(unrouted.iter().map(|address| format!("the main routing table has no route to {}", address.addr())))
            .fix("# Add a lasting route to the Service range by the uplink; its gateway never sees the packets. The range:\nkubectl get servicecidrs")
    })
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::{
        Source,
        links::Link,
        ruleset::{Base, Chain, ChainKind, Hook, Table, TableId},
    };
    use proxyshift_model::{Backend, Family, Mode::*, Observation, Severity::*};

    use super::*;
    use crate::facts::host::tests::{moving, running};

    fn link(name: &str, addresses: &[&str]) -> Source<Vec<Link>> {
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        Source::Present(vec![Link { name: name.into(), addresses, ..Link::default() }])
    }

    fn configure(facts: &mut Facts, yaml: &str) {
        let Observation::Running(proxy) = &mut facts.observation else { unreachable!() };
        let file =
            format!("apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n{yaml}");
        proxy.config = Some(ProxyConfig::from_file(file.as_bytes()).unwrap());
    }

    #[test]
    fn neighbours_are_judged_by_their_tables_and_the_direction() {
        for (from, to, objects, config, expected) in [
            (Iptables, Nftables, "nat/cali-PREROUTING", "", Pass),
            (Nftables, Nftables, "nat/cali-PREROUTING", "", Warn),
            (Nftables, Nftables, "nat/cali-unhooked", "", Pass),
            (Nftables, Iptables, "calico/unhooked", "", Pass),
            (Nftables, Iptables, "calico-arp/c nat/cali-PREROUTING", "", Pass),
            (Iptables, Nftables, "calico/c", "", Pass),
            (Ipvs, Nftables, "calico/c", "", Pass),
            (Nftables, Iptables, "calico/c", "", Warn),
            (Nftables, Nftables, "calico/c", "", Pass),
            (Ipvs, Ipvs, "nat/cali-PREROUTING", "", Pass),
            (Iptables, Nftables, "nat/AWS-CONNMARK-CHAIN-0", "", Block),
            (Iptables, Nftables, "nat/AWS-CONNMARK-CHAIN-0 aws-cni/c", "", Pass),
            (Ipvs, Iptables, "nat/AWS-CONNMARK-CHAIN-0", "", Pass),
            (Iptables, Nftables, "firewalld/c", "", Pass),
            (Nftables, Iptables, "firewalld/c", "", Pass),
            (Iptables, Nftables, "nat/FLANNEL-POSTRTG", "nftables: {masqueradeBit: 12}", Warn),
            (Iptables, Nftables, "nat/FLANNEL-POSTRTG", "", Pass),
        ] {
            let base =
                Base { hook: Hook::Prerouting, priority: 0, kind: ChainKind::Nat, drops_by_default: false };
            let tables =
                objects.split(' ').filter_map(|object| object.split_once('/')).map(|(name, chain)| Table {
                    chains: [(
                        chain.to_owned(),
                        Chain { base: (!chain.ends_with("unhooked")).then_some(base), rules: None },
                    )]
                    .into(),
                    ..Table::new(TableId::new(Backend::Nft, Family::V4, name))
                });
            let mut facts = Facts::bare(to, running(from, "1.34.3"));
            facts.assessment.snapshot.nftables = Source::Present(tables.collect());
            configure(&mut facts, config);
            assert_eq!(check(&facts).status, expected, "{objects} from {from} to {to}");
        }
    }

    #[test]
    fn the_dns_cache_must_leave_the_kube_dns_address_to_ipvs() {
        let both = ["169.254.20.10/32", "10.96.0.10/32"];
        for (to, addresses, expected) in
            [(Ipvs, &both[..], Warn), (Ipvs, &both[..1], Pass), (Nftables, &both, Pass)]
        {
            let mut facts = Facts::bare(to, running(Iptables, "1.34.3"));
            facts.assessment.snapshot.links = link("nodelocaldns", addresses);
            assert_eq!(check(&facts).status, expected, "{to} {addresses:?}");
        }
    }

    #[test]
    fn metallb_matters_only_around_ipvs_without_strict_arp() {
        for (from, to, strict, warns) in [
            (Ipvs, Nftables, false, true),
            (Ipvs, Nftables, true, false),
            (Nftables, Ipvs, false, true),
            (Iptables, Nftables, false, false),
        ] {
            let mut facts = moving(from, to, &[("var/log/pods/metallb-system_speaker-x_1/0.log", "")]);
            configure(&mut facts, &format!("ipvs: {{strictARP: {strict}}}"));
            assert_eq!(metallb(&facts).is_some(), warns, "{from} to {to}");
        }
    }

    #[test]
    fn service_addresses_need_a_route() {
        for (route, expected) in [("0.0.0.0/0", Pass), ("10.96.0.0/12", Pass), ("192.168.0.0/16", Warn)] {
            let mut facts = Facts::bare(Nftables, running(Ipvs, "1.34.3"));
            facts.assessment.snapshot.links = link(IPVS_LINK, &["10.96.0.1/32"]);
            facts.host.routes = Some(Ok(vec![route.parse().unwrap()]));
            assert_eq!(check(&facts).status, expected, "{route}");
        }
    }
}
