//! `check`'s findings about kube-proxy and its traffic: each prediction is held against a real switch.

use std::time::Duration;

use proxyshift_lab::{Backend, Lab, Pod, Proxy, Service, eventually, tcp};
use serde_json::{Value, json};

use crate::{
    check_neighbours,
    scenes::{answers, expect},
};

/// The host's files are the lab's own, so that this machine's play no part.
fn check(lab: &Lab, target: &str) -> Value {
    lab.write("host/etc/hostname", "node1\n");
    lab.proxyshift(&format!("--host-root {} check --to {target} -o json", lab.path("host").display())).json()
}

fn fix(finding: &Value) -> &str {
    finding["fix"].as_str().unwrap()
}

fn web() -> Service {
    Service::new("web", "10.96.0.12", &[Pod::A]).node_port(30080)
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_plain_node_is_ready_in_every_direction() {
    for (backend, modes) in [(Backend::Legacy, &["iptables"][..]), (Backend::Nft, &["iptables", "nftables"])]
    {
        let lab = Lab::new();
        lab.sh("ip address flush dev eth1");
        lab.api.create([web().dual_stack()]);
        let report = check(&lab, "nftables");
        expect(&report, "kube-proxy", "block");
        assert_eq!(report["verdict"], "blocked");
        for mode in modes {
            lab.start_proxy(Proxy::mode(mode).backend(backend));
            assert!(answers(&lab.ext, "192.168.50.10:30080", 2));
            for target in ["iptables", "nftables"] {
                let report = check(&lab, target);
                assert_eq!(report["verdict"], "ready", "{mode} to {target}: {report:#}");
                for id in [
                    "kube-proxy",
                    "mode-drift",
                    "known-bugs",
                    "config-carry-over",
                    "localhost-nodeports",
                    "nodeport-addresses",
                    "switch-gap",
                ] {
                    expect(&report, id, "pass");
                }
            }
        }
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn what_is_predicted_breaks_and_the_printed_fixes_save_it() {
    let lab = Lab::new();
    lab.api.create([web()]);
    let old = "iptables: {masqueradeAll: true}";
    lab.start_proxy(Proxy::mode("iptables").config(old));
    let report = check(&lab, "nftables");
    expect(&report, "localhost-nodeports", "pass");
    expect(&report, "nodeport-addresses", "warn");

    let hosts =
        lab.write("host/etc/containerd/certs.d/docker.io/hosts.toml", "[host.\"http://127.0.0.1:30080\"]\n");
    let mirror = || std::fs::read_to_string(&hosts).unwrap().split(['/', '"']).nth(3).unwrap().to_owned();
    expect(&check(&lab, "nftables"), "localhost-nodeports", "block");

    // A backend that answers only the node, as one behind a route that masqueradeAll makes up for.
    lab.a.sh("iptables -A INPUT -s 10.244.0.2 -j REJECT");
    let works = || {
        [
            answers(&lab, &mirror(), 2),
            answers(&lab.ext, "192.168.60.10:30080", 2),
            answers(&lab.client, "10.96.0.12:80", 2),
        ]
    };
    assert_eq!(works(), [true; 3]);
    let report = check(&lab, "nftables");
    let [localhost, addresses, carry_over] =
        ["localhost-nodeports", "nodeport-addresses", "config-carry-over"]
            .map(|id| expect(&report, id, "block"));
    assert!(localhost["evidence"].to_string().contains("127.0.0.1:30080/tcp: 1 tracked"), "{localhost:#}");

    lab.start_proxy(Proxy::mode("nftables").config(old));
    assert_eq!(works(), [false; 3]);

    let fixed = |mode| Proxy::mode(mode).config(old).config(fix(&addresses)).config(fix(&carry_over));
    lab.sh(&fix(&localhost).replace(" /etc/", &format!(" {}/etc/", lab.path("host").display())));
    lab.start_proxy(fixed("nftables"));
    assert_eq!(works(), [true; 3]);

    lab.start_proxy(fixed("iptables"));
    lab.sh("conntrack -D -d 127.0.0.1 -p tcp --dport 30080");
    assert_eq!(works(), [true; 3]);
    let report = check(&lab, "nftables");
    for id in ["localhost-nodeports", "nodeport-addresses", "config-carry-over"] {
        expect(&report, id, "pass");
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn an_interface_prefix_stops_only_the_releases_said_to_have_the_bug() {
    let lab = Lab::new();
    lab.api.create([web()]);
    let config = "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: pod-}";
    lab.start_proxy(Proxy::mode("iptables").config(config).release("1.33.4"));
    expect(&check(&lab, "nftables"), "known-bugs", "block");
    lab.spawn_proxy(Proxy::mode("nftables").config(config).release("1.33.4"));
    eventually("a sync has failed", || lab.proxy_log().contains("nftables sync failed"));
    assert!(!answers(&lab.client, "10.96.0.12:80", 2));

    lab.start_proxy(Proxy::mode("nftables").config(config));
    expect(&check(&lab, "nftables"), "known-bugs", "pass");
    assert!(answers(&lab.client, "10.96.0.12:80", 2));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn what_only_ipvs_mode_does_is_seen() {
    let lab = Lab::with_ipvs();
    let local = |name, address, pod, port| {
        Service::new(name, address, &[pod]).node_port(port).spec(json!({"externalTrafficPolicy": "Local"}))
    };
    lab.api.create([
        local("here", "10.96.0.12", Pod::A, 30080),
        local("away", "10.96.0.13", Pod::Remote, 30081),
        check_neighbours::with_external_ips(),
    ]);
    lab.start_proxy(Proxy::mode("ipvs"));
    assert!(lab.ext.ask(tcp("192.168.60.10:30080").timeout(Duration::from_secs(10))).answered());
    let report = check(&lab, "nftables");
    let evidence = expect(&report, "config-carry-over", "block")["evidence"].to_string();
    assert!(evidence.contains(":30081") && !evidence.contains(":30080"), "{evidence}");
    expect(&report, "nodeport-addresses", "block");
    expect(&report, "localhost-nodeports", "pass");
    check_neighbours::in_ipvs_mode(&lab);
}
