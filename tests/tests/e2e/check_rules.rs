//! Findings about the kernel's rules. Those about traffic are held to their word: the stock switch
//! breaks it, and the printed fix saves it.

use std::time::Duration;

use proxyshift_lab::{Backend, Capture, Host, Lab, Pod, Proxy, Sandbox, Service, eventually, tcp};
use serde_json::Value;

use crate::scenes::{NEIGHBOURS, expect_finding};

fn apply_fix(node: &Host, finding: &Value) {
    node.sh(finding["fix"].as_str().unwrap());
}

fn answers(from: &Host, to: &str) -> Option<String> {
    from.ask(tcp(to).timeout(Duration::from_secs(2))).backend().map(str::to_owned)
}

#[test]
#[ignore = "needs root"]
fn each_finding_fires_and_its_near_miss_does_not() {
    let cases = [
        ("foreign-references", "block", "iptables -t nat -A PREROUTING -i docker0 -j KUBE-SERVICES"),
        (
            "foreign-references",
            "warn",
            "iptables -t nat -N CNI-X; iptables -t nat -A CNI-X -j KUBE-MARK-MASQ",
        ),
        ("foreign-references", "pass", NEIGHBOURS),
        (
            "iptables-backend-split",
            "warn",
            "iptables-legacy -N KUBE-SERVICES || iptables-nft -N KUBE-SERVICES",
        ),
        (
            "iptables-backend-split",
            "pass",
            "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT; iptables-nft -t mangle -N KUBE-IPTABLES-HINT",
        ),
        ("residue", "warn", "nft -f $FIXTURES/rich-nftables.nft"),
        ("residue", "pass", "true"),
        ("kernel-features", "pass", "true"),
    ];
    for (id, status, setup) in cases {
        for backend in Backend::ALL {
            let sandbox = Sandbox::new();
            let node = sandbox.backend(backend);
            node.load(Capture::Iptables);
            node.sh(setup);
            println!("{backend:?}: {setup}");
            expect_finding(&node, "", id, status);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_check_leaves_the_node_as_it_was_and_tells_what_it_could_not_read() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh("iptables -P FORWARD DROP");
    let (before, links) = (node.dump(), node.sh("ip link"));
    for target in ["nftables", "iptables", "ipvs"] {
        assert_eq!(node.proxyshift(&format!("check --to {target} -o json")).json()["target"], target);
    }
    node.dump().assert_same(&before);
    assert_eq!(node.sh("ip link"), links);

    expect_finding(&node, "--waive ' Forward-Policy,residue'", "forward-policy", "waived");
    expect_finding(&node, "--to iptables", "forward-policy", "pass");
    expect_finding(&node, "--to iptables", "kernel-features", "pass");
    let has_ipvs = node.try_sh("test -e /proc/net/ip_vs").code == 0;
    expect_finding(&node, "--to ipvs", "kernel-features", if has_ipvs { "pass" } else { "block" });
    node.proxyshift("check --waive forward").exits(2).says("forward-policy");
    node.proxyshift("explain forward-policy").success().says("KUBE-FORWARD");

    let report = node.try_sh("setpriv --bounding-set -net_admin,-sys_admin proxyshift check -o json").json();
    for id in ["forward-policy", "hook-order", "kernel-features", "residue"] {
        let found =
            report["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id).unwrap();
        assert_eq!(found["status"], "unknown", "{found}");
    }
}

#[test]
#[ignore = "needs root"]
fn stale_chains_keep_answering_through_a_reference_or_the_other_backend_until_fixed() {
    let lab = Lab::new();
    let (web, address) = (|| Service::new("web", "10.96.0.12", &[Pod::A]), "10.96.0.12:80");
    let switch_and_delete = || {
        lab.start_proxy(Proxy::mode("nftables"));
        lab.api.delete_service("web");
        eventually("the Service's rules to go", || {
            !lab.dump().matching("nft ip kube-proxy").contains("10.96.0.12 .")
        });
    };

    lab.api.create([web()]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -t nat -A PREROUTING -i pod+ -m comment --comment \"kube-vip's rule\" -j KUBE-SERVICES");
    let finding = expect_finding(&lab, "", "foreign-references", "block");
    switch_and_delete();
    assert!(answers(&lab.client, address).is_some());
    apply_fix(&lab, &finding);
    assert!(answers(&lab.client, address).is_none());

    lab.api.create([web()]);
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    lab.start_proxy(Proxy::mode("iptables"));
    let finding = expect_finding(&lab, "", "iptables-backend-split", "warn");
    switch_and_delete();
    assert!(answers(&lab.client, address).is_some());
    expect_finding(&lab, "", "residue", "warn");
    apply_fix(&lab, &finding);
    assert!(answers(&lab.client, address).is_none());
    expect_finding(&lab, "", "residue", "pass");
}

#[test]
#[ignore = "needs root"]
fn a_neighbours_virtual_server_is_wiped_until_fixed() {
    let lab = Lab::with_ipvs();
    lab.start_proxy(Proxy::mode("iptables"));
    expect_finding(&lab, "", "foreign-ipvs", "pass");
    lab.sh(
        "echo 1 >/proc/sys/net/ipv4/vs/conntrack; ip addr add 192.168.50.200/32 dev eth0
            ipvsadm -A -t 192.168.50.200:6443 -s rr; ipvsadm -a -t 192.168.50.200:6443 -r 10.244.0.3:8080 -m",
    );
    let works = || answers(&lab.ext, "192.168.50.200:6443").is_some();
    eventually("the virtual server answers", works);
    let for_ipvs = lab.proxyshift("check --to ipvs -o json").json();
    let finding = |id: &str| {
        for_ipvs["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id).unwrap()
    };
    assert_eq!(finding("foreign-ipvs")["fix"], "ipvs:\n  excludeCIDRs: [\"192.168.50.200/32\"]");
    assert_eq!(finding("kernel-features")["status"], "pass", "{}", finding("kernel-features"));

    let fix =
        expect_finding(&lab, "", "foreign-ipvs", "block")["fix"].as_str().unwrap().replace("/etc/", "/run/");
    let (save, put_back) = fix.split_once('\n').unwrap();
    lab.sh(save);
    lab.start_proxy(Proxy::mode("nftables"));
    assert!(!works());
    lab.sh(put_back);
    eventually("the virtual server answers again", works);
}
