//! Other programs' DNAT to 127.0.0.0/8, which needs the `route_localnet` that only iptables mode sets.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use ipnet::IpNet;
use proxyshift_kernel::ruleset::{Action, Hook, Interface, Rule, Table, Test, Value};
use proxyshift_model::{Family, Finding, Mode, ProxyConfig, printable};

use super::{leaves, notice};
use crate::{Facts, facts::host::sysctls::BootSysctls};

const FIX: &str = "\
# Keep the setting as it is today. The kubelet's KUBE-FIREWALL chain must stay too: it keeps other
# machines away from the rest of 127.0.0.0/8.
echo 'net.ipv4.conf.all.route_localnet = 1' > /etc/sysctl.d/zz-route-localnet.conf";

pub(super) fn check(facts: &Facts) -> Option<Finding> {
    let is_set_by_proxy = facts.proxy().and_then(|proxy| proxy.config.as_ref()).is_none_or(sets_localnet);
    if !leaves(facts, Mode::Iptables) || !is_set_by_proxy || facts.host.route_localnet.get("all") != Some(&1)
    {
        return None;
    }
    let (boot, unread) = (facts.host.boot_sysctls.as_ref()?.as_ref(), BootSysctls::default());
    let (mut found, mut unsure) = (BTreeSet::new(), BTreeSet::new());
    for table in facts.assessment.snapshot.tables().filter(|table| table.id.family.sees(Family::V4)) {
        // The host's own packets reach loopback without the setting.
        let entries = table.hooked().filter(|(_, base)| base.hook == Hook::Prerouting).map(|(name, _)| name);
        for chain in table.reachable(entries) {
            for rule in table.rules(chain) {
                let place = || format!("{}, chain {}", table.id, printable(chain));
                let lasts = || lasts(facts, boot.unwrap_or(&unread), rule);
                match loopback_target(table, rule) {
                    Some(Some(address)) if !lasts() => {
                        found.insert(format!("{}: DNAT to {address}", place()))
                    }
                    None if !lasts() => unsure.insert(place()),
                    _ => false,
                };
            }
        }
    }
    if found.is_empty() {
        return unsure.first().map(|place| {
            notice(format!(
                "{place}: if its DNAT leads to 127.0.0.0/8, it needs route_localnet in a sysctl file"
            ))
        });
    }
    Some(match boot {
        Ok(_) => Finding::warn("a DNAT to loopback needs route_localnet, which only iptables mode turns on, so it may stop at the next boot")
            .evidence(found)
            .fix(FIX),
        Err(problem) => Finding::unknown(problem),
    })
}

/// It does when NodePorts may answer on 127.0.0.1.
fn sets_localnet(config: &ProxyConfig) -> bool {
    let listed = &config.node_port_addresses;
    let mut ranges = listed
        .iter()
        .filter_map(|entry| entry.parse::<IpNet>().ok())
        .filter(|range| range.addr().is_ipv4())
        .peekable();
    let has = |word: &str| listed.iter().any(|entry| entry == word);
    let is_unrestricted = ranges.peek().is_none() && !has("primary");
    let covers =
        |range: IpNet| range.addr().is_loopback() || range.contains(&IpAddr::V4(Ipv4Addr::LOCALHOST));
    config.localhost_node_ports && (is_unrestricted || has("localhost") || has("all") || ranges.any(covers))
}

/// `None` for a DNAT whose addresses were not read.
fn loopback_target(table: &Table, rule: &Rule) -> Option<Option<Ipv4Addr>> {
    let targets = match &rule.action {
        Action::Dnat { address: IpAddr::V4(address), .. } => vec![*address],
        Action::DnatMap(lookup) => (table.sets.get(&lookup.set)?.elements.as_ref()?.iter())
            .filter_map(|element| match &element.value {
                // An IPv4 address and a padded port.
                Value::Data(bytes) if bytes.len() <= 8 => {
                    bytes.first_chunk::<4>().copied().map(Ipv4Addr::from)
                }
                _ => None,
            })
            .collect(),
        Action::Unknown(name) if name.eq_ignore_ascii_case("dnat") => return None,
        _ => Vec::new(),
    };
    Some(targets.into_iter().find(Ipv4Addr::is_loopback))
}

/// Whether each link that the rule takes packets from has the setting without kube-proxy.
fn lasts(facts: &Facts, boot: &BootSysctls, rule: &Rule) -> bool {
    let at_boot = |link: &str| boot.is_on(&[&format!("net.ipv4.conf.{link}.route_localnet")]);
    // kube-proxy sets only `all`, so a link's own value is someone else's.
    let has = |link: &str| {
        facts.host.route_localnet.get(link) == Some(&1) || at_boot(link).or(at_boot("default")) == Some(true)
    };
    let mut links = facts
        .assessment
        .snapshot
        .links
        .items()
        .iter()
        .filter(|link| {
            rule.matches.iter().all(|condition| match &condition.test {
                Test::InInterface(Interface::Named(name)) => (link.name == *name) != condition.negated,
                Test::InInterface(Interface::Prefix(start)) => {
                    link.name.starts_with(start) != condition.negated
                }
                Test::InInterface(Interface::Index(index)) => (link.index == *index) != condition.negated,
                _ => true,
            })
        })
        .peekable();
    // A rule for pods' links matters before the first pod has come.
    let on_each = if links.peek().is_none() {
        has("default")
    } else {
        links.all(|link| link.name == "lo" || has(&link.name))
    };
    at_boot("all") == Some(true) || on_each
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kube_proxy_sets_it_only_for_node_ports_on_loopback() {
        for (yaml, expected) in [
            ("", true),
            ("iptables: {localhostNodePorts: false}", false),
            ("nodePortAddresses: [primary]", false),
            ("nodePortAddresses: [10.0.0.0/8]", false),
            ("nodePortAddresses: [10.0.0.0/8, 127.0.0.0/8]", true),
            ("nodePortAddresses: [0.0.0.0/0]", true),
            ("nodePortAddresses: ['fd00::/8']", true),
        ] {
            let config = ProxyConfig::from_file(format!("kind: KubeProxyConfiguration\n{yaml}").as_bytes());
            assert_eq!(sets_localnet(&config.unwrap()), expected, "{yaml}");
        }
    }
}
