//! Findings about the host, and that what they predict really happens.

use std::time::Duration;

use proxyshift_lab::{Host, Lab, Pod, Proxy, Sandbox, Service, eventually, tcp};
use serde_json::Value;

use crate::scenes::{answers, expect_finding};

/// The host's files are those in the lab's directory `root`.
#[track_caller]
fn expect(node: &Host, id: &str, status: &str) -> Value {
    node.sh("mkdir -p root");
    expect_finding(node, "--host-root root", id, status)
}

fn apply_fix(node: &Host, finding: &Value) {
    let fix = finding["fix"].as_str().unwrap().replace(" /etc/", " root/etc/");
    node.sh(&format!("systemctl() {{ :; }}\n{fix}"));
}

fn serving(mode: &str) -> Lab {
    let lab = Lab::new();
    lab.api.create([Service::new("web", "10.96.0.100", &[Pod::A])]);
    lab.start_proxy(Proxy::mode(mode));
    lab
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn without_a_working_nft_the_stock_switch_takes_services_down() {
    let lab = serving("iptables");
    for id in ["kernel-version", "nft-version", "neighbours", "static-pod-references"] {
        expect(&lab, id, "pass");
    }
    lab.start_proxy(Proxy::mode("iptables").breaking("nft"));
    expect(&lab, "nft-version", "block");
    assert!(answers(&lab.client, "10.96.0.100:80", 10));

    lab.spawn_proxy(Proxy::mode("nftables").breaking("nft"));
    eventually("kube-proxy has given up", || lab.proxy_pid().is_none());
    assert!(!answers(&lab.client, "10.96.0.100:80", 1));
    lab.start_proxy(Proxy::mode("nftables"));
    assert!(answers(&lab.client, "10.96.0.100:80", 10));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn flush_ruleset_takes_services_down_and_the_fix_does_not() {
    let lab = serving("iptables");
    lab.write("root/etc/nftables.conf", "flush ruleset\ntable inet filter {\n chain input { counter; }\n}\n");
    lab.write(
        "root/lib/systemd/system/nftables.service",
        "[Service]\nExecStop=/usr/sbin/nft flush ruleset\n",
    );
    expect(&lab, "neighbours", "pass");
    lab.write("root/etc/systemd/system/sysinit.target.wants/nftables.service", "");
    let finding = expect(&lab, "neighbours", "warn");

    lab.start_proxy(Proxy::mode("nftables"));
    assert!(answers(&lab.client, "10.96.0.100:80", 10));
    lab.sh("nft -f root/etc/nftables.conf");
    assert!(!answers(&lab.client, "10.96.0.100:80", 1));

    apply_fix(&lab, &finding);
    lab.start_proxy(Proxy::mode("nftables"));
    lab.sh("nft -f root/etc/nftables.conf; nft -f root/etc/nftables.conf");
    assert!(answers(&lab.client, "10.96.0.100:80", 10));
    assert_eq!(lab.sh("nft list table inet filter").matches("counter").count(), 1);
    expect(&lab, "neighbours", "pass");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn portmap_fails_without_the_chain_it_borrows_and_works_with_the_fix() {
    const FILE: &str = "root/etc/cni/net.d/10-pods.conflist";
    let lab = serving("iptables");
    lab.write(
        FILE,
        r#"{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "portmap", "externalSetMarkChain": "KUBE-MARK-MASQ"}]}"#,
    );
    // What a runtime does for a new pod with a hostPort.
    let add_pod = |port: u16| {
        let list: Value = serde_json::from_slice(&std::fs::read(lab.path(FILE)).unwrap()).unwrap();
        let mut config = serde_json::json!({
            "cniVersion": "1.0.0",
            "name": "pods",
            "runtimeConfig": {"portMappings": [{"hostPort": port, "containerPort": 8080, "protocol": "tcp"}]},
            "prevResult": {"cniVersion": "1.0.0", "ips": [{"address": "10.244.0.3/32"}]},
        });
        config.as_object_mut().unwrap().extend(list["plugins"][0].as_object().unwrap().clone());
        let script = format!(
            "CNI_COMMAND=ADD CNI_CONTAINERID=p{port} CNI_NETNS=/none CNI_IFNAME=eth0 CNI_PATH=/none /usr/lib/cni/portmap"
        );
        lab.run(&["sh", "-c", &script], &config.to_string())
    };
    let finding = expect(&lab, "foreign-references", "block");

    lab.start_proxy(Proxy::mode("nftables"));
    add_pod(8001).exits(1).says("KUBE-MARK-MASQ");
    apply_fix(&lab, &finding);
    add_pod(8002).success();
    assert_eq!(lab.ext.ask(tcp("192.168.50.10:8002").timeout(Duration::from_secs(10))).backend(), Some("a"));
    expect(&lab, "foreign-references", "pass");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_hosts_nft_runs_only_if_it_is_roots_and_sees_no_rules() {
    let node = Sandbox::new();
    node.sh("nft add table inet secret
             mkdir -p root/usr/local/sbin
             for program in /bin/sh /usr/sbin/nft; do
                 cp --parents $program $(ldd $program | grep -o '/[^ ]*') root
             done
             chmod -R go-w root");
    let script = |body: &str, mode: &str| {
        node.write("root/usr/local/sbin/nft", format!("#!/bin/sh\n{body}\n"));
        node.sh(&format!("chmod {mode} root/usr/local/sbin/nft"));
    };
    let old = "/usr/sbin/nft list tables > /ran; echo 'nftables v0.9.8 (E.D.S.)'";
    script(old, "757");
    assert!(expect(&node, "nft-version", "warn").to_string().contains("was not run"));
    assert!(!node.path("root/ran").exists());

    script(old, "755");
    assert!(expect(&node, "nft-version", "warn").to_string().contains("0.9.8"));
    assert_eq!(node.sh("cat root/ran"), "");

    script("while :; do :; done", "755");
    assert!(expect(&node, "nft-version", "warn").to_string().contains("did not end"));
}
