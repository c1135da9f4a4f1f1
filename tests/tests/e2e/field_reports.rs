//! Failures that operators have reported upstream, rebuilt on a real kernel.
use proxyshift_lab::{
    Backend, Capture, Host, Kernel, Lab, Pod, Port, Proxy, Sandbox, Service, Signal, eventually, is_long,
};
use serde_json::{Value, json};

use crate::scenes::{answers, expect_finding, finding, finding_in, is_kube_proxys, rules};

/// So that this machine's files play no part.
const OWN_ROOT: &str = "--host-root root";

const AWS_CNI: &str = "iptables -t nat -N AWS-CONNMARK-CHAIN-0
    iptables -t nat -A AWS-CONNMARK-CHAIN-0 -j CONNMARK --set-xmark 0x80/0x80
    iptables -t nat -A PREROUTING -i eni+ -j AWS-CONNMARK-CHAIN-0";

/// Adds `set names { type ifname; }` to `inet site` with the user data that nft 1.1.2 and later give it.
const SET_OF_A_NEWER_NFT: &str = r#"nft add table inet site
perl -e '
    sub record { pack "C C/a*", @_ }
    sub attribute { pack "S S a* x!4", 4 + length $_[1], @_ }
    sub message { pack "L S S x8 C x n a*", 20 + length $_[2], $_[0], 0x401, $_[1], 10, $_[2] }
    $key = record(0, pack "L", 4) . record(1, record(0, pack "L", 41));
    $set = attribute(1, "site\0") . attribute(2, "names\0") . attribute(4, pack "N", 41)
        . attribute(5, pack "N", 16) . attribute(10, pack "N", 1) . attribute(13, record(3, $key));
    socket $netlink, 16, 3, 12 or die $!;
    send $netlink, message(16, 0, "") . message(0xa09, 1, $set) . message(17, 0, ""), 0 or die $!'"#;

/// Asserts a finding's status, and that it says `text` somewhere.
#[track_caller]
fn expect(node: &Host, id: &str, status: &str, text: &str) -> Value {
    node.sh("mkdir -p root");
    let found = expect_finding(node, OWN_ROOT, id, status);
    assert!(found.to_string().contains(text), "{text}: {found:#}");
    found
}

#[test]
#[ignore = "needs root"]
fn rules_that_their_owners_write_only_once_outlive_a_cleanup() {
    for backend in Backend::ALL {
        let sandbox = Sandbox::new();
        let node = sandbox.backend(backend);
        node.load(Capture::Iptables);
        node.sh("iptables -t nat -N CNI-HOSTPORT-DNAT; iptables -t nat -N ISTIO_POSTRT
            iptables -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
            iptables -t nat -A CNI-HOSTPORT-DNAT -p tcp --dport 8001 -j DNAT --to 10.244.0.3:8080
            iptables -t nat -A POSTROUTING -j ISTIO_POSTRT
            iptables -t nat -A ISTIO_POSTRT -p tcp -m owner --socket-exists -j SNAT --to 169.254.7.127
            ip link add nodelocaldns type veth; ip address add 169.254.20.10/32 dev nodelocaldns
            for protocol in udp tcp; do
                cache=\"-d 169.254.20.10 -p $protocol --dport 53 -m comment --comment\"
                iptables -t raw -A PREROUTING $cache 'NodeLocal DNS Cache: skip conntrack' -j NOTRACK
                iptables -I INPUT $cache 'NodeLocal DNS Cache: allow DNS traffic' -j ACCEPT
            done");
        expect(&node, "neighbours", "pass", "nodelocaldns has 169.254.20.10");
        let before = rules(&node);
        node.proxyshift("cleanup --mode iptables --apply").success();
        rules(&node).assert_same(&before.filter(|line| !is_kube_proxys(line)));
        node.sh("ip address show nodelocaldns | grep 169.254.20.10");
    }
}

#[test]
#[ignore = "needs root"]
fn a_mark_match_that_an_older_iptables_would_lose_is_left_as_it_is() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh("nft add rule ip filter KUBE-FIREWALL meta mark and 0x8000 == 0x8000 drop");
    // A rule that was saved and restored would have a new handle.
    let firewall = || node.sh("nft --handle list chain ip filter KUBE-FIREWALL");
    let before = firewall();
    node.proxyshift("cleanup --mode iptables --apply").success();
    assert_eq!(firewall(), before);
    node.proxyshift("restore").success();
    assert_eq!(firewall(), before);
}

#[test]
#[ignore = "needs root"]
fn the_aws_cni_blocks_until_it_has_its_own_table() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh(AWS_CNI);
    expect(&node, "neighbours", "block", "1.23.0");
    node.sh("nft add table ip aws-cni");
    expect(&node, "neighbours", "pass", "AWS VPC CNI is here");
}

#[test]
#[ignore = "needs root"]
fn known_bugs_are_foretold_and_a_node_switched_by_hand_is_diagnosed() {
    let lab = Lab::new();
    a_long_name_stops_every_sync(&lab);
    a_local_load_balancer_is_closed_to_the_node_before_1_33_6(&lab);
    the_live_mode_stays_and_residue_is_ranked(&lab);
    neighbours_that_did_not_follow_are_named(&lab);
    a_flushed_ruleset_is_noticed(&lab);
    a_newer_nfts_set_crashes_an_older_one(&lab);
}

fn a_long_name_stops_every_sync(lab: &Lab) {
    // With `default/` and the colon, these are 128 and 129 characters.
    let port = [Port { name: "p".repeat(57).leak(), ..Port::TCP }];
    let (fits, long) = ("f".repeat(62), "l".repeat(63));
    lab.api.create([Service::new(&fits, "10.96.0.30", &[]).ports(&port)]);
    lab.start_proxy(Proxy::mode("iptables"));
    expect(lab, "known-bugs", "pass", "no known bug");

    let becomes =
        |status: &str| eventually(status, || finding(lab, OWN_ROOT, "known-bugs")["status"] == status);
    lab.api.create([Service::new(&long, "10.96.0.31", &[Pod::A]).ports(&port)]);
    becomes("warn");
    lab.api.set_endpoints(&long, &[]);
    becomes("block");
    expect(lab, "known-bugs", "block", &long);

    lab.spawn_proxy(Proxy::mode("nftables"));
    eventually("a sync has failed", || lab.proxy_log().contains("comment too long"));
    lab.api.set_endpoints(&long, &[Pod::A]);
    eventually("it syncs once there is an endpoint", || answers(&lab.client, "10.96.0.31:80", 1));
    lab.api.delete_service(&long);
}

fn a_local_load_balancer_is_closed_to_the_node_before_1_33_6(lab: &Lab) {
    let local = json!({ "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000 });
    let away = Service::new("away", "10.96.0.18", &[Pod::Remote]).load_balancer(30084, &["192.0.2.18"]);
    lab.api.create([away.spec(local)]);
    lab.start_proxy(Proxy::mode("iptables").release("1.33.4"));
    assert!(answers(lab, "192.0.2.18:80", 10));
    expect(lab, "known-bugs", "block", "131765");
    lab.sh("conntrack -F");
    expect(lab, "known-bugs", "warn", "131765");
    lab.start_proxy(Proxy::mode("nftables").release("1.33.4"));
    assert!(!answers(lab, "192.0.2.18:80", 1));
    assert!(answers(&lab.client, "192.0.2.18:80", 10), "a pod's packets are translated before the drop");
    lab.start_proxy(Proxy::mode("nftables"));
    assert!(answers(lab, "192.0.2.18:80", 10));
}

fn the_live_mode_stays_and_residue_is_ranked(lab: &Lab) {
    lab.proxyshift("cleanup --mode nftables --apply").exits(1).says("in use");
    lab.proxyshift("cleanup --apply").success();
    lab.sh("iptables -N KUBE-SERVICES; iptables -A KUBE-SERVICES -d 10.96.0.18 -j REJECT");
    expect(lab, "residue", "warn", "all inert");
    lab.sh("iptables -A OUTPUT -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES");
    expect(lab, "residue", "warn", "2 still catching");
    lab.proxyshift("cleanup --apply").success().says("Removed 2 objects");
    assert!(answers(&lab.client, "10.96.0.18:80", 10));
}

fn neighbours_that_did_not_follow_are_named(lab: &Lab) {
    lab.sh("ipset create cali40all-ipam-pools hash:net; iptables -t nat -N cali-PREROUTING");
    assert!(!expect(lab, "neighbours", "pass", "").to_string().contains("Calico"), "these are leftovers");
    lab.sh("iptables -t nat -A PREROUTING -j cali-PREROUTING");
    expect(lab, "neighbours", "warn", "Calico writes iptables rules");
    lab.sh(&format!("iptables -t nat -D PREROUTING -j cali-PREROUTING; {AWS_CNI}"));
    expect(lab, "neighbours", "warn", "secondary ENIs");
}

fn a_flushed_ruleset_is_noticed(lab: &Lab) {
    // A sync that was still due may put the rules back.
    eventually("the loss shows", || {
        lab.sh("nft flush ruleset");
        let found = finding(lab, OWN_ROOT, "kube-proxy");
        found["status"] == "block" && found.to_string().contains("rules are gone")
    });
}

fn a_newer_nfts_set_crashes_an_older_one(lab: &Lab) {
    lab.start_proxy(Proxy::mode("nftables"));
    lab.sh(SET_OF_A_NEWER_NFT);
    // Not only a listing: any write to kube-proxy's own table, so no release of kube-proxy avoids it.
    let write = "ulimit -c 0; exec nft add element ip kube-proxy cluster-ips { 10.96.0.99 }";
    match lab.try_sh(write).code {
        0 => assert!(!finding(lab, OWN_ROOT, "nft-version").to_string().contains("set names")),
        code => {
            assert_eq!(code, 128 + Signal::SIGSEGV as i32);
            expect(lab, "nft-version", "block", "set names");
            expect(lab, "known-bugs", "warn", "136786");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_kernel_that_lacks_modules_or_room_blocks_and_the_ipvs_link_goes() {
    let node = Sandbox::on(Kernel::Debian);
    // The guest's kernel loads modules through this script. It is left without fib and x_tables.
    node.sh(r#"sed -i '1a case "$*" in *fib* | *subsys-11) exit 1 ;; esac' /run/modprobe
        mkdir -p root/lib; ln -s "$PWD/bin/kernel/lib/modules" root/lib/modules"#);
    node.sh("echo 2 >/proc/sys/net/netfilter/nf_conntrack_max
        for port in 1 2; do conntrack -I -p udp -s 10.244.0.2 -d 10.96.0.10 --sport $port --dport 53 -t 3600; done");
    let report = node.proxyshift(&format!("{OWN_ROOT} check -o json")).json();
    let [features, conntrack] = ["kernel-features", "conntrack"].map(|id| finding_in(&report, id));
    assert_eq!([&features["status"], &conntrack["status"]], ["block", "block"], "{report:#}");
    assert!(features.to_string().contains("nftables fib in IPv4"), "{features:#}");
    if is_long() {
        expect_finding(&node, &format!("{OWN_ROOT} --to iptables"), "kernel-features", "block");
        node.sh(features["fix"].as_str().unwrap());
        expect_finding(&node, OWN_ROOT, "kernel-features", "pass");
    }

    // Empty and down, as it restarts Felix; and with a load balancer's address, for which it answers ARP.
    node.sh("echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore");
    for address in ["", "ip address add 192.0.2.15/32 dev kube-ipvs0"] {
        node.sh(&format!("ip link add kube-ipvs0 type dummy; {address}"));
        node.proxyshift(&format!("{OWN_ROOT} cleanup --mode ipvs --apply")).success();
        node.sh(
            "test ! -e /proc/sys/net/ipv4/conf/kube-ipvs0; grep -x 1 /proc/sys/net/ipv4/conf/all/arp_ignore",
        );
    }
}
