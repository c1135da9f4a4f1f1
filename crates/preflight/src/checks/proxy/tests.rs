use jiff::Timestamp;
use proxyshift_dataplane::{Live, Plane};
use proxyshift_kernel::{
    Source,
    conntrack::Statistics,
    links::Link,
    nfacct::Counter,
    ruleset::{Set, Table, TableId},
};
use proxyshift_model::{
    Backend, ConfiguredMode, Family, Frontend,
    Mode::{self, *},
    NodePortAddresses, Observation, ProxyConfig, Release,
    Severity::{self, *},
    StoredConfig, SyncState,
};
use proxyshift_rehearsal::Rehearsal;

use super::*;
use crate::{Rehearsed, facts::traffic::Mirror};

fn proxy(mode: Mode, release: &str, yaml: &str) -> KubeProxy {
    let config = ProxyConfig::from_file(format!("kind: KubeProxyConfiguration\n{yaml}").as_bytes()).unwrap();
    KubeProxy {
        configured: Some(ConfiguredMode { mode, defaulted: false, file: None }),
        release: Release::parse(release),
        iptables_backend: Some(Backend::Nft),
        stored: Some(StoredConfig {
            config: config.clone(),
            file: None,
            flags: Default::default(),
            document: Some(Default::default()),
        }),
        config: Some(config),
        ..KubeProxy::new(mode, SyncState::PerFamily { ipv4: Some(Timestamp::UNIX_EPOCH), ipv6: None })
    }
}

fn node(proxy: KubeProxy, target: Mode) -> Facts {
    let mode = proxy.mode;
    let mut facts = Facts::bare(target, Observation::Running(Box::new(proxy)));
    let live: &Live = facts.assessment.live.as_ref().unwrap();
    facts.assessment.programmed = vec![Plane { mode, ..live.plane(Family::V4).unwrap() }];
    facts
}

fn plain() -> Facts {
    node(proxy(Iptables, "1.34.3", ""), Nftables)
}

fn link(name: &str, address: &str) -> Link {
    Link { name: name.into(), up: true, addresses: address.parse().into_iter().collect(), ..Link::default() }
}

/// Returns the fix.
#[track_caller]
fn expect(facts: &Facts, id: &str, status: Severity) -> String {
    let finding = CHECKS.iter().find(|(name, _)| *name == id).unwrap().1(facts);
    assert_eq!(finding.status, status, "{id}: {finding:?}");
    finding.fix.unwrap_or_default()
}

fn with_node_port(proxy: KubeProxy) -> Facts {
    let mut facts = node(proxy.clone(), Nftables);
    let links = [("eth0", "10.0.0.1/24"), ("cni0", "10.244.0.1/24"), ("lo", "127.0.0.1/8")]
        .map(|(name, address)| link(name, address));
    let ports = &mut facts.traffic.node_ports;
    ports.ports.insert(Frontend::node_port(Family::V4, Protocol::Tcp, 31999));
    ports.addresses = links.iter().map(|link| link.addresses[0].addr()).collect();
    let after = [(Family::V4, NodePortAddresses::Only(["10.0.0.1".parse().unwrap()].into()))].into();
    let result = Ok(Rehearsal { node_port_addresses: after, ..Rehearsal::default() });
    let rehearsed = Rehearsed { result, primary: Vec::new() };
    ports.foresee(&proxy, Nftables, Some(&rehearsed), std::iter::empty());
    facts.rehearsed = Some(rehearsed.into());
    facts.assessment.snapshot.links = Source::Present(links.into());
    facts
}

fn count(facts: &mut Facts, name: &str, packets: u64) {
    facts.assessment.snapshot.nfacct =
        Source::Present(vec![Counter { name: name.into(), packets, bytes: 0 }]);
}

#[test]
fn a_plain_node_passes_everything() {
    let facts = with_node_port(proxy(Iptables, "1.34.3", ""));
    CHECKS.iter().for_each(|(id, _)| drop(expect(&facts, id, Pass)));
}

#[test]
fn kube_proxy_must_run_have_synced_and_have_the_mode() {
    expect(&Facts::bare(Nftables, Observation::Absent), "kube-proxy", Block);
    expect(&Facts::bare(Nftables, Observation::Unknown("why".into())), "kube-proxy", Unknown);
    let unsynced = KubeProxy { sync: SyncState::Shared { last: None }, ..proxy(Iptables, "1.34.3", "") };
    expect(&node(unsynced, Nftables), "kube-proxy", Block);
    let mut flushed = plain();
    flushed.assessment.programmed.clear();
    expect(&flushed, "kube-proxy", Block);
    for (release, yaml, target, status) in [
        ("1.28.9", "", Nftables, Block),
        ("1.30.1", "", Nftables, Block),
        ("1.30.1", "featureGates: {NFTablesProxyMode: true}", Nftables, Pass),
        ("1.31.0", "", Nftables, Pass),
        ("1.39.0", "", Ipvs, Pass),
        ("1.40.0", "", Ipvs, Block),
        ("1.43.0", "featureGates: {KubeProxyIPVS: true}", Ipvs, Block),
        ("", "", Nftables, Unknown),
    ] {
        expect(&node(proxy(Iptables, release, yaml), target), "kube-proxy", status);
    }
}

#[test]
fn a_replacement_needs_evidence_and_no_kube_proxy() {
    for (name, rules_left, says, expected) in [
        ("cilium_host", false, None, true),
        ("cilium_host", true, None, false),
        ("cilium_host", true, Some(true), true),
        ("cilium_host", false, Some(false), false),
        ("bpfin.cali", false, None, true),
        ("vxlan.calico", false, None, false),
        ("kube-dummy-if", false, None, true),
        ("kube-bridge", false, None, false),
        ("ovn-k8s-mp0", true, None, true),
        ("ovn0", false, None, false),
        ("antrea-gw0", false, None, false),
    ] {
        let mut facts = plain();
        facts.assessment.snapshot.links = Source::Present(vec![link(name, "")]);
        facts.assessment.programmed.retain(|_| rules_left);
        facts.traffic.cilium_replaces = says;
        assert_eq!(replacement(&facts), None);
        facts.observation = Observation::Absent;
        assert_eq!(replacement(&facts).is_some(), expected, "{name} {rules_left} {says:?}");
    }
}

#[test]
fn drift_is_an_edited_unset_leftover_or_doomed_mode() {
    let (pin, migrate) = ("mode: \"iptables\"", "migrate --to nftables");
    for (mode, defaulted, target, status, fix) in [
        (Nftables, false, Iptables, Warn, pin),
        (Iptables, true, Iptables, Warn, pin),
        (Nftables, false, Nftables, Warn, migrate),
        (Ipvs, false, Nftables, Warn, migrate),
        (Iptables, true, Nftables, Pass, ""),
    ] {
        let configured = Some(ConfiguredMode { mode, defaulted, file: None });
        let facts = node(KubeProxy { configured, ..proxy(Iptables, "1.34.3", "") }, target);
        assert!(expect(&facts, "mode-drift", status).ends_with(fix), "{mode} {defaulted} {target}");
    }
    let mut facts = plain();
    facts.assessment.programmed.push(Plane { mode: Nftables, backend: Backend::Nft, family: Family::V4 });
    expect(&facts, "mode-drift", Warn);
    expect(&node(proxy(Ipvs, "1.34.3", ""), Ipvs), "mode-drift", Warn);
    expect(&node(proxy(Ipvs, "1.34.3", ""), Nftables), "mode-drift", Pass);
}

#[test]
fn a_bug_needs_its_release_mode_and_circumstance() {
    let prefix = "detectLocalMode: InterfaceNamePrefix";
    for (release, status) in
        [("1.32.9", Block), ("1.33.5", Block), ("1.33.6", Pass), ("1.34.1", Block), ("1.35.0", Pass)]
    {
        expect(&node(proxy(Iptables, release, prefix), Nftables), "known-bugs", status);
        expect(&node(proxy(Iptables, release, prefix), Ipvs), "known-bugs", Pass);
        expect(&node(proxy(Iptables, release, ""), Nftables), "known-bugs", Pass);
    }
    for (release, status) in [("1.33.5", Warn), ("1.34.0", Pass)] {
        let mut facts = node(proxy(Iptables, release, ""), Nftables);
        facts.traffic.node_ports.health_checks.insert(32000);
        expect(&facts, "known-bugs", status);
    }
}

#[test]
fn each_other_bug_has_a_near_miss_in_release_and_in_circumstance() {
    fn foreign_set(facts: &mut Facts, is_newer: bool) {
        let userdata = if is_newer { [&[3, 6, 0, 4], &4u32.to_ne_bytes()[..]].concat() } else { Vec::new() };
        let sets = [("s".to_owned(), Set { userdata, ..Set::default() })].into();
        let table = Table { sets, ..Table::new(TableId::new(Backend::Nft, Family::V4, "site")) };
        facts.assessment.snapshot.nftables = Source::Present(vec![table]);
    }
    type Circumstance = fn(&mut Facts, bool);
    let relay = "featureGates: {KubeProxyNFTablesLocalhostNodePorts: true}\nnodePortAddresses: [localhost]";
    let rows: [(&str, &str, &str, Circumstance); 7] = [
        ("136786", "1.36.0", "1.37.0", foreign_set),
        ("130401", "1.32.9", "1.33.0", |facts, on| {
            facts.traffic.kernel = Release::parse(if on { "5.12" } else { "5.13" })
        }),
        ("130401", "1.31.0", "1.30.9", |facts, on| {
            facts.traffic.kernel = Release::parse(if on { "5.12" } else { "5.13" })
        }),
        ("135639", "1.36.1", "1.28.0", |facts, on| facts.traffic.services = 4999 + usize::from(on)),
        ("129982", "1.32.2", "1.32.3", |facts, on| {
            let table = Statistics { entries: 99_999 + u64::from(on), ..Statistics::default() };
            facts.assessment.snapshot.conntrack = Source::Present(table);
        }),
        ("125467", "1.31.9", "1.32.0", |facts, on| {
            let protocol = if on { Protocol::Udp } else { Protocol::Tcp };
            facts.traffic.node_ports.ports.insert(Frontend::node_port(Family::V4, protocol, 30053));
        }),
        ("142183", "1.37.0", "1.36.9", |_, _| ()),
    ];
    for (source, with_bug, without, circumstance) in rows {
        for (release, on, status) in [(with_bug, true, Warn), (with_bug, false, Pass), (without, true, Pass)]
        {
            let yaml = if on && source == "142183" { relay } else { "" };
            let mut facts = node(proxy(Iptables, release, yaml), Nftables);
            circumstance(&mut facts, on);
            let finding = with_proxy(&facts, known_bugs::check);
            let cited = finding.evidence.concat().ends_with(source);
            assert_eq!((finding.status, cited), (status, status == Warn), "{source} {release} {on}");
        }
    }
}

#[test]
fn only_lost_masquerading_blocks() {
    for (mode, yaml, status) in [
        (Iptables, "iptables: {masqueradeAll: true}", Block),
        (Iptables, "iptables: {masqueradeAll: true}\nnftables: {masqueradeAll: true}", Pass),
        (Ipvs, "iptables: {masqueradeBit: 9}", Block),
        (Iptables, "iptables: {minSyncPeriod: 10s}", Warn),
        (Iptables, "nftables: {masqueradeAll: true}", Warn),
        (Ipvs, "ipvs: {scheduler: mh}", Warn),
        (Ipvs, "ipvs: {scheduler: lc, strictARP: true}", Pass),
        (Iptables, "ipvs: {scheduler: mh, strictARP: true}", Pass),
    ] {
        expect(&node(proxy(mode, "1.34.3", yaml), Nftables), "config-carry-over", status);
    }
    let mut by_flags = proxy(Ipvs, "1.34.3", "ipvs: {syncPeriod: 5s}");
    by_flags.stored.as_mut().unwrap().document = None;
    assert!(
        expect(&node(by_flags, Nftables), "config-carry-over", Warn).contains("--iptables-sync-period=5s")
    );
}

#[test]
fn loopback_blocks_on_each_sign_of_use_unless_it_is_relayed() {
    let relay =
        "featureGates: {KubeProxyNFTablesLocalhostNodePorts: true}\nnodePortAddresses: [primary, localhost]";
    let signs: [fn(&mut Facts, u16); 2] = [
        |facts, port| count(facts, "localhost_nps_accepted_pkts", u64::from(port == 31999)),
        |facts, port| {
            facts.traffic.mirrors.push(Mirror { file: "/a b".into(), host: "localhost".into(), port })
        },
    ];
    for sign in signs {
        for (release, yaml, port, status) in [
            ("1.34.3", "", 31999, Block),
            ("1.34.3", "", 5000, Pass),
            ("1.37.0", relay, 31999, Pass),
            ("1.36.0", relay, 31999, Block),
            ("1.37.0", "nodePortAddresses: [primary, localhost]", 31999, Block),
            ("1.38.0", "nodePortAddresses: [primary, localhost]", 31999, Pass),
            ("1.38.0", "nodePortAddresses: [0.0.0.0/0, 127.0.0.1/32]", 31999, Pass),
            ("1.38.0", "nodePortAddresses: [0.0.0.0/0, '::1/128']", 31999, Block),
        ] {
            let mut facts = with_node_port(proxy(Iptables, release, yaml));
            sign(&mut facts, port);
            expect(&facts, "localhost-nodeports", status);
        }
    }
    let mut facts = with_node_port(proxy(Iptables, "1.37.0", ""));
    facts.traffic.mirror_problems.push("/etc/containerd/config.toml: bad".into());
    expect(&facts, "localhost-nodeports", Unknown);
    facts.traffic.flows.insert(("127.0.0.1:31999".parse().unwrap(), Protocol::Tcp), 1);
    assert!(
        expect(&facts, "localhost-nodeports", Block).contains("KubeProxyNFTablesLocalhostNodePorts: true")
    );
    expect(&facts, "nodeport-addresses", Pass);
}

#[test]
fn a_dark_address_blocks_when_used_and_is_unknown_without_a_rehearsal() {
    let mut facts = with_node_port(proxy(Iptables, "1.34.3", ""));
    let rehearsed = facts.rehearsed.take();
    expect(&facts, "nodeport-addresses", Unknown);
    facts.rehearsed = rehearsed;
    facts.traffic.flows.insert(("10.244.0.1:31999".parse().unwrap(), Protocol::Tcp), 1);
    expect(&facts, "nodeport-addresses", Block);
}

#[test]
fn conntrack_needs_room_and_on_old_kernels_the_invalid_drop() {
    let mut facts = plain();
    for (entries, drop, insert_failed, status) in
        [(95, 0, 0, Block), (75, 0, 0, Warn), (9, 3, 0, Warn), (74, 3, 3, Pass)]
    {
        let table = Statistics { entries, limit: 100, drop, insert_failed, ..Statistics::default() };
        facts.assessment.snapshot.conntrack = Source::Present(table);
        expect(&facts, "conntrack", status);
    }
    for (kernel, packets, status) in [("5.15", 4, Warn), ("5.15", 0, Pass), ("6.1", 4, Pass)] {
        facts.traffic.kernel = Release::parse(kernel);
        count(&mut facts, "ct_state_invalid_dropped_pkts", packets);
        assert_eq!(expect(&facts, "conntrack", status).contains("tcpBeLiberal: true"), status == Warn);
    }
}

#[test]
fn the_gap_follows_the_measurements() {
    let mut facts = plain();
    for (services, status, gap) in [(1000, Pass, "about 2 s"), (5000, Warn, "about 46 s")] {
        facts.traffic.services = services;
        expect(&facts, "switch-gap", status);
        assert!(on_a_move(&facts, gap::check).summary.contains(gap));
    }
}
