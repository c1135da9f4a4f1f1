//! Findings about the kernel's rules. Those about traffic are held to their word: the stock switch
//! breaks it, and the printed fix saves it.

use std::time::Duration;

use proxyshift_lab::{Backend, Capture, Host, Lab, Pod, Proxy, Sandbox, Service, eventually, tcp};
use serde_json::{Value, json};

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
    let dnat = "-d 10.96.0.11 -p tcp --dport 80 -j DNAT --to 10.1.1.1";
    let native = |priority| {
        format!(
            "nft 'add table inet s; add chain inet s c {{ type nat hook prerouting priority {priority}; }}; add rule inet s c ip daddr 10.96.0.11 dnat ip to 10.1.1.1'"
        )
    };
    let cases = [
        ("forward-policy", "block", "iptables -P FORWARD DROP".to_owned()),
        ("forward-policy", "block", "ip6tables -A FORWARD -j REJECT".into()),
        ("forward-policy", "warn", "iptables -P FORWARD DROP; iptables -A FORWARD -m limit -j ACCEPT".into()),
        ("forward-policy", "pass", "iptables -P FORWARD DROP; iptables -N cni; iptables -A cni -j ACCEPT; iptables -A FORWARD -j cni".into()),
        ("forward-policy", "warn", "iptables -A FORWARD -o cni0 -j DROP".into()),
        ("forward-policy", "pass", "iptables -I FORWARD -o cni0 -j DROP; iptables -A FORWARD -o docker0 -j DROP".into()),
        ("forward-policy", "block", "iptables -P FORWARD DROP; iptables -A FORWARD -m conntrack --ctstate DNAT,NEW -j ACCEPT".into()),
        ("forward-policy", "pass", "iptables -N cali-to; iptables -A cali-to -j DROP; iptables -A FORWARD -o cali+ -j cali-to".into()),
        ("input-policy", "warn", "iptables -A INPUT -p tcp --syn -j REJECT".into()),
        ("input-policy", "pass", "iptables -A INPUT -s 192.0.2.9 -j REJECT; iptables -A INPUT -d 224.0.0.0/4 -j DROP".into()),
        ("input-policy", "block", "iptables -A INPUT -p tcp --dport 32000 -j ACCEPT; iptables -A INPUT -j REJECT".into()),
        ("input-policy", "pass", "iptables -A INPUT -p tcp -m multiport --dports 22,32000:32001 -j ACCEPT; iptables -A INPUT -j REJECT".into()),
        ("input-policy", "pass", "ip6tables -P INPUT DROP".into()),
        ("hook-order", "block", format!("iptables -t nat -I PREROUTING {dnat}")),
        ("hook-order", "block", "iptables -t nat -I OUTPUT -d 10.96.0.0/16 -j ACCEPT".into()),
        ("hook-order", "warn", format!("iptables -t nat -A PREROUTING {dnat}")),
        ("hook-order", "warn", "iptables -t nat -A PREROUTING -i eni+ -j CONNMARK --set-mark 0x80/0x80".into()),
        ("hook-order", "block", "iptables -t nat -I PREROUTING -d 10.96.0.11 -j RETURN".into()),
        ("hook-order", "pass", "iptables -t nat -A PREROUTING -d 10.96.0.11 -j RETURN".into()),
        ("hook-order", "warn", native(-100).replace("10.96.0.11", "{ 10.96.0.12, 10.96.0.13 }")),
        ("hook-order", "warn", native(-100)),
        ("hook-order", "pass", native(-110)),
        ("hook-order", "pass", "iptables -t nat -I PREROUTING -d 10.96.0.11 -p tcp --dport 81 -j DNAT --to 10.1.1.1".into()),
        ("hook-order", "pass", "iptables -t nat -N DOCKER; iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
                                iptables -t nat -A DOCKER -p tcp --dport 80 -j DNAT --to 172.17.0.2:80".into()),
        ("foreign-references", "block", "iptables -t nat -A PREROUTING -i docker0 -j KUBE-SERVICES".into()),
        ("foreign-references", "warn", "iptables -t nat -N CNI-X; iptables -t nat -A CNI-X -j KUBE-MARK-MASQ".into()),
        ("foreign-references", "pass", NEIGHBOURS.into()),
        ("iptables-backend-split", "warn", "iptables-legacy -N KUBE-SERVICES || iptables-nft -N KUBE-SERVICES".into()),
        ("iptables-backend-split", "pass", "iptables-legacy -t mangle -N KUBE-IPTABLES-HINT; iptables-nft -t mangle -N KUBE-IPTABLES-HINT".into()),
        ("residue", "warn", "nft -f $FIXTURES/rich-nftables.nft".into()),
        ("residue", "pass", "true".into()),
        ("kernel-features", "pass", "true".into()),
    ];
    for (id, status, setup) in cases {
        for backend in Backend::ALL {
            let sandbox = Sandbox::new();
            let node = sandbox.backend(backend);
            node.load(Capture::Iptables);
            node.sh(&setup);
            println!("{backend:?}: {setup}");
            expect_finding(&node, "", id, status);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn going_to_ipvs_needs_an_open_input_chain() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    expect_finding(&node, "--to ipvs", "input-policy", "pass");
    node.sh("iptables -P INPUT DROP; iptables -A INPUT -d 10.96.0.0/16 -j ACCEPT; iptables -A INPUT -p tcp --dport 22 -j ACCEPT");
    apply_fix(&node, &expect_finding(&node, "--to ipvs", "input-policy", "warn"));
    expect_finding(&node, "--to ipvs", "input-policy", "pass");
    node.sh("iptables -F INPUT");
    expect_finding(&node, "--to ipvs", "input-policy", "block");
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
fn drop_policies_break_node_ports_and_health_checks_until_fixed() {
    let lab = Lab::new();
    let local = json!({ "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000 });
    lab.api.create([
        Service::new("web", "10.96.0.13", &[Pod::A]).node_port(30080),
        Service::new("edge", "10.96.0.17", &[Pod::A]).load_balancer(30083, &["192.0.2.17"]).spec(local),
    ]);
    lab.sh("iptables -P FORWARD DROP; iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT
            iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT; iptables -A INPUT -j REJECT");
    lab.start_proxy(Proxy::mode("iptables"));
    let works = || {
        (
            answers(&lab.ext, "192.168.50.10:30080").is_some(),
            lab.ext.http_get("http://192.168.50.10:32000/").is_some(),
        )
    };
    assert_eq!(works(), (true, true));
    let findings = ["forward-policy", "input-policy"].map(|id| expect_finding(&lab, "", id, "block"));

    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(works(), (false, false));
    findings.iter().for_each(|finding| apply_fix(&lab, finding));
    assert_eq!(works(), (true, true));

    lab.start_proxy(Proxy::mode("iptables"));
    for id in ["forward-policy", "input-policy"] {
        expect_finding(&lab, "", id, "pass");
    }
}

#[test]
#[ignore = "needs root"]
fn a_site_rule_loses_its_turn_until_fixed() {
    let lab = Lab::new();
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A])]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -t nat -I PREROUTING -d 10.96.0.12 -p tcp --dport 80 -j DNAT --to 10.244.0.4:8080");
    let backend = || answers(&lab.client, "10.96.0.12:80").unwrap();
    assert_eq!(backend(), "b");
    let finding = expect_finding(&lab, "", "hook-order", "block");

    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(backend(), "a");
    apply_fix(&lab, &finding);
    assert_eq!(backend(), "b");
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(backend(), "b", "it survives a restart too");

    lab.sh("nft delete table ip site; iptables -t nat -F PREROUTING");
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -t nat -I PREROUTING -d 10.96.0.12 -j RETURN");
    let finding = expect_finding(&lab, "", "hook-order", "block");
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(backend(), "a", "the exemption is lost");
    apply_fix(&lab, &finding);
    assert_eq!(answers(&lab.client, "10.96.0.12:80"), None);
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

    // The same machine shows that ipvs mode and the others meet different firewall chains.
    lab.api.create([Service::new("web", "10.96.0.13", &[Pod::A]).node_port(30080)]);
    lab.start_proxy(Proxy::mode("ipvs"));
    lab.sh("nft 'add table inet fw; add chain inet fw relay { type filter hook forward priority 0; policy drop; }
            add rule inet fw relay ct state established accept'");
    let works = || answers(&lab.ext, "192.168.50.10:30080").is_some();
    eventually("the NodePort answers", works);
    let finding = expect_finding(&lab, "", "forward-policy", "block");
    lab.start_proxy(Proxy::mode("nftables"));
    assert!(!works());
    apply_fix(&lab, &finding);
    eventually("the NodePort answers again", works);
}
