//! Service addresses that the node's neighbours find only because `kube-ipvs0` holds them.

use std::{collections::BTreeSet, net::IpAddr};

use proxyshift_dataplane::catalogue::{IPVS_LINK, ipset_name};
use proxyshift_kernel::links::Link;
use proxyshift_model::{Family, Finding, Mode, printable};

use super::leaves;
use crate::Facts;

const KINDS_WITHOUT_ARP: [&str; 7] = ["dummy", "tun", "wireguard", "ipip", "gre", "sit", "vti"];
const FIX: &str = "\
# Have something else announce each address first, such as MetalLB, kube-vip or keepalived; or give the Service
# an address that is routed to the nodes. If another machine already holds it, waive this finding.";

/// IPv6 has no such case: a link answers solicitations only for its own addresses.
pub(super) fn check(facts: &Facts) -> Option<Finding> {
    let snapshot = &facts.assessment.snapshot;
    let bound = snapshot.link(IPVS_LINK).filter(|_| leaves(facts, Mode::Ipvs))?;
    let members = |roles: &[&str]| -> BTreeSet<IpAddr> {
        let sets = roles.iter().filter_map(|role| snapshot.ipset(&ipset_name(Family::V4, role)));
        sets.flat_map(|set| set.members()).filter_map(|member| member.address).collect()
    };
    let (external, balanced) = (members(&["EXTERNAL-IP", "EXTERNAL-IP-LOCAL"]), members(&["LOAD-BALANCER"]));
    let mut held = facts.assessment.node_addresses();
    held.extend(facts.host.failover_addresses.iter().flatten().map(|failover| failover.address));
    let answering =
        Vec::from_iter(snapshot.links.items().iter().filter(|link| answers_for_others(facts, link)));

    let (mut evidence, mut is_certain) = (Vec::new(), false);
    for address in bound.addresses.iter().map(|bound| bound.addr()).filter(|address| !held.contains(address))
    {
        let is_on = |link: &&&Link| link.addresses.iter().any(|subnet| subnet.contains(&address));
        let is_public = external.contains(&address) || balanced.contains(&address);
        if let Some(link) = answering.iter().find(is_on).filter(|_| is_public) {
            evidence.push(format!(
                "{address} is in the subnet of {}, and only on {IPVS_LINK}",
                printable(&link.name)
            ));
            // These answer for load balancers, from whichever node they choose.
            is_certain |= !(balanced.contains(&address) && (facts.host.metallb || facts.host.kube_vip));
        }
    }
    let finding = match is_certain {
        true => Finding::block("the node would stop answering ARP for Service addresses in its own subnet"),
        false => Finding::warn(
            "load balancer addresses in the node's subnet would depend on MetalLB or kube-vip to answer ARP",
        ),
    };
    (!evidence.is_empty()).then(|| finding.evidence(evidence).fix(FIX))
}

/// Whether a link answers ARP for addresses of other links. `strictARP` sets `arp_ignore` to 1.
fn answers_for_others(facts: &Facts, link: &Link) -> bool {
    let ignore = ["all", &link.name].map(|name| facts.host.arp_ignore.get(name).copied().unwrap_or(0));
    link.up
        && link.name != "lo"
        && link.kind.as_deref().is_none_or(|kind| !KINDS_WITHOUT_ARP.contains(&kind))
        && !matches!(ignore[0].max(ignore[1]), 1 | 2 | 8)
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::{
        Source,
        ipset::{IpSet, Member},
    };
    use proxyshift_model::Severity::*;

    use super::*;
    use crate::facts::host::{failover::FailoverAddress, tests::running};

    #[test]
    fn only_an_address_that_nothing_else_answers_for_blocks() {
        const NEAR: &str = "10.0.0.7";
        fn link(name: &str, kind: &str, address: &str) -> Link {
            let addresses = vec![address.parse().unwrap()];
            Link { name: name.into(), kind: Some(kind.into()), up: true, addresses, index: 0 }
        }
        type Change = fn(&mut Facts);
        let failover: Change = |facts| {
            let address = FailoverAddress { address: NEAR.parse().unwrap(), link: None, file: "/f".into() };
            facts.host.failover_addresses = Ok(vec![address]);
        };
        let rows: [(&str, &str, Change, _); 12] = [
            (NEAR, "EXTERNAL-IP", |_| (), Some(Block)),
            (NEAR, "LOAD-BALANCER", |_| (), Some(Block)),
            (NEAR, "CLUSTER-IP", |_| (), None),
            ("192.0.2.7", "EXTERNAL-IP", |_| (), None),
            ("10.0.0.1", "EXTERNAL-IP", |_| (), None),
            (NEAR, "EXTERNAL-IP", |facts| facts.target = Mode::Ipvs, None),
            (NEAR, "EXTERNAL-IP", |facts| facts.host.arp_ignore = [("all".into(), 1)].into(), None),
            (NEAR, "EXTERNAL-IP", |facts| facts.host.arp_ignore = [("eth0".into(), 2)].into(), None),
            (NEAR, "EXTERNAL-IP", |facts| facts.host.arp_ignore = [("eth1".into(), 1)].into(), Some(Block)),
            (NEAR, "EXTERNAL-IP", failover, None),
            (NEAR, "EXTERNAL-IP-LOCAL", |facts| facts.host.metallb = true, Some(Block)),
            (NEAR, "LOAD-BALANCER", |facts| facts.host.metallb = true, Some(Warn)),
        ];
        for (row, (address, role, change, expected)) in rows.into_iter().enumerate() {
            let mut facts = Facts::bare(Mode::Nftables, running(Mode::Ipvs, "1.34.3"));
            let links =
                vec![link("eth0", "veth", "10.0.0.1/24"), link(IPVS_LINK, "dummy", &format!("{address}/32"))];
            let members = Some(vec![Member { address: address.parse().ok(), ..Member::default() }]);
            let set = IpSet { name: ipset_name(Family::V4, role), members, ..IpSet::default() };
            facts.assessment.snapshot.links = Source::Present(links);
            facts.assessment.snapshot.ipsets = Source::Present(vec![set]);
            change(&mut facts);
            assert_eq!(check(&facts).map(|found| found.status), expected, "row {row}");
        }
    }
}
