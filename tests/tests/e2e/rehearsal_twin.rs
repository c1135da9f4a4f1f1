//! The twin itself: that it answers as the node does, and that the node never notices it.

use proxyshift_lab::{Backend, Capture, Lab, Proxy, Sandbox, Service, eventually};
use serde_json::{Value, json};

use crate::scenes::{expect, expect_finding};

fn flows(report: &Value) -> impl Iterator<Item = &Value> {
    report["flows"].as_array().unwrap().iter()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn every_kind_of_flow_is_tried_and_the_node_stays_as_it_was_even_if_it_is_killed() {
    let lab = Lab::new();
    lab.api.create(Service::rich());
    lab.start_proxy(
        Proxy::mode("iptables").backend(Backend::Legacy).config("nodePortAddresses: [0.0.0.0/0, '::/0']"),
    );
    let state = || {
        let script = "ip -d address; ip route show table all; ip -6 route show table all; ip rule; cat /proc/mounts
            sysctl -a 2>/dev/null | grep -E '^net.(ipv4|ipv6|netfilter)' | grep -v _count; cat kube-proxy.yaml";
        (lab.sh(script), lab.dump().unordered("KUBE-SERVICES"))
    };
    let before = state();

    let report =
        lab.proxyshift("rehearse -o json --flow 'eth1, 198.51.100.9, 10.96.0.12, 80/TCP'").success().json();
    for client in ["outside", "pod", "host"] {
        for (target, protocol, address) in [
            ("cluster-ip", "udp", "10.96."),
            ("cluster-ip", "tcp", "[fd00:96"),
            ("node-port", "sctp", "192.168."),
            ("node-port", "tcp", "[fd00:50"),
            ("external", "tcp", "198.51."),
            ("health-check", "tcp", "192.168."),
        ] {
            let is_one = |flow: &Value| {
                (&flow["client"]["kind"], &flow["target"], &flow["protocol"])
                    == (&json!(client), &json!(target), &json!(protocol))
                    && flow["destination"].as_str().unwrap().starts_with(address)
                    && flow["after"][0]["fate"] == "answered"
            };
            assert!(flows(&report).any(is_one), "{client} to {target} {address} by {protocol}");
        }
    }
    let asked = flows(&report).find(|flow| flow["origin"] == "asked").unwrap();
    let answer =
        json!([{"fate": "answered", "backend": "10.244.0.3:8080", "source": "10.244.0.1", "link": "pod-a"}]);
    assert_eq!([&asked["before"], &asked["during"], &asked["after"]], [&answer; 3]);
    // Only nftables mode refuses the host a load balancer that has no endpoints. That changes no answer.
    let differing = Vec::from_iter(
        flows(&report).filter(|flow| flow["before"] != flow["after"]).map(|flow| &flow["destination"]),
    );
    assert!(differing.iter().all(|to| to.as_str().unwrap().ends_with(".22:80")), "{differing:?}");
    lab.proxyshift("rehearse --flow host,192.0.2.22:80").exits(1).says("1 changed");
    lab.proxyshift("rehearse").success().says("0 changed").says("Not rehearsed: ARP");
    lab.proxyshift("rehearse --flow eth9,192.0.2.1,10.96.0.12,80").exits(1).says("no link eth9");
    lab.proxyshift("rehearse --flow 10.96.0.12:80").exits(2).says("SOURCE,DESTINATION,PORT");
    assert_eq!(state().0, before.0);

    let (before, twins) = (state(), || lab.sh("grep -las '^proxyshift-twi[n]' /proc/[0-9]*/cmdline || :"));
    let rehearsal = lab.spawn("while :; do proxyshift rehearse & echo $! >pid; wait; done");
    eventually("the twin's kube-proxy runs", || {
        lab.try_sh("grep -qas '^proxyshift-twi[n]' /proc/[0-9]*/cmdline && kill -STOP $(cat pid)").code == 0
    });
    assert_eq!(lab.proxyshift("inspect -o json").json()["mode"]["running"], "iptables");
    lab.sh("kill -9 $(cat pid)");
    rehearsal.kill();
    eventually("it has ended too", || twins().is_empty());
    let after = state();
    assert_eq!(after.0, before.0);
    after.1.assert_same(&before.1);
    assert!(!lab.api.get("/api/v1/events").to_string().contains("twin"));
}

/// Without a kube-proxy the standby stands in for nftables mode, which makes these cheap.
#[test]
#[ignore = "needs root: cargo lab test"]
fn the_twin_holds_every_kind_of_rule_and_route() {
    let dnat = "-d 10.96.0.12 -p tcp --dport 80 -j DNAT --to 10.244.0.9";
    let native = |priority| {
        format!(
            "nft 'table inet s {{ chain c {{ type nat hook prerouting priority {priority}; ip daddr {{ 10.96.0.12, 10.96.0.99 }} dnat ip to 10.244.0.9; }}; }}'"
        )
    };
    let behind_drop = |rule: &str| format!("iptables -P FORWARD DROP; iptables -A FORWARD {rule}");
    let with_set = |member: &str| {
        format!("ipset create gone hash:ip; ipset create pods hash:net; ipset destroy gone; ipset add pods {member}
                 iptables -A FORWARD -m set --match-set pods dst -j REJECT")
    };
    let cases = [
        ("forward-policy", "block", "iptables -P FORWARD DROP".to_owned()),
        ("forward-policy", "block", "ip6tables -A FORWARD -j REJECT".into()),
        ("forward-policy", "pass", behind_drop("-m limit --limit 1/hour -j ACCEPT")),
        ("forward-policy", "pass", "iptables -A FORWARD -m hashlimit --hashlimit-above 1/hour --hashlimit-name a -j DROP".into()),
        ("forward-policy", "block", behind_drop("-m conntrack --ctstate NEW -j ACCEPT; iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT")),
        ("forward-policy", "block", "iptables -A FORWARD -p sctp -j DROP".into()),
        ("forward-policy", "block", "iptables -A FORWARD -p tcp -m conntrack --ctorigdstport 30081 -j DROP".into()),
        ("forward-policy", "block", "iptables -A FORWARD -s 198.18.5.0/24 -j DROP".into()),
        ("forward-policy", "pass", "iptables -I FORWARD -s 198.18.5.0/24 -j DROP; iptables -A FORWARD -o docker0 -j DROP".into()),
        ("forward-policy", "block", with_set("10.244.1.0/24")),
        ("forward-policy", "pass", with_set("10.99.0.0/24")),
        ("forward-policy", "block", "ip link add v up type veth; ip route add default dev v table 9; ip rule add from 198.18.5.0/24 table 9
            iptables -A FORWARD -o v -j DROP".into()),
        ("forward-policy", "block", "ip link add v up type veth; ip link set veth0 up; ip route add 198.18.9.1 dev v
            ip route add 198.18.5.0/24 via 198.18.9.1; ip route delete 198.18.9.1; iptables -A FORWARD -o v -j DROP".into()),
        ("forward-policy", "block", "for n in $(seq 70); do iptables -A INPUT -s 172.20.$n.5 -p tcp --dport 22 -j ACCEPT; done
            iptables -A FORWARD -s 198.18.5.0/24 -j DROP".into()),
        ("forward-policy", "block", "iptables -A FORWARD -m iprange --src-range 198.18.5.7-198.18.5.20 -j DROP".into()),
        ("forward-policy", "block", "iptables -A FORWARD -m conntrack --ctorigsrc 198.18.5.0/24 -j DROP".into()),
        ("forward-policy", "block", behind_drop("-s 10.0.0.0/8 -j ACCEPT; iptables -A FORWARD -s 192.168.0.0/16 -j ACCEPT
            for net in 192.0.2 198.51.100 203.0.113; do iptables -t raw -A PREROUTING -s $net.0/24 -j DROP; done")),
        ("forward-policy", "block", "ip link add v up type veth; ip link set veth0 up; ip route add default dev v table 9
            ip address add 172.31.0.1/24 dev v; iptables -A FORWARD -i v ! -s 172.31.0.0/24 -j DROP".into()),
        ("forward-policy", "block", "ip link add e0 up type veth; ip address add 192.168.50.10/24 dev e0; ip route add default dev e0
            ip tuntap add vpn mode tun; ip link set vpn up; ip address add 172.31.0.1/24 dev vpn
            iptables -A FORWARD -o vpn -p tcp --sport 443 -j DROP".into()),
        ("forward-policy", "pass", "nft 'table inet f { limit l { rate over 1/hour; }
            chain c { type filter hook prerouting priority -150; ct state new limit name l drop; }; }'".into()),
        ("input-policy", "block", "iptables -A INPUT -p tcp --syn -j REJECT".into()),
        ("input-policy", "block", "iptables -A INPUT -p tcp --dport 32000 -j ACCEPT; iptables -A INPUT -j REJECT".into()),
        ("input-policy", "pass", "iptables -A INPUT -p tcp -m multiport --dports 22,32000:32001 -j ACCEPT; iptables -A INPUT -i lo -j ACCEPT
            iptables -A INPUT -j REJECT".into()),
        ("input-policy", "pass", "ip6tables -P INPUT DROP".into()),
        ("hook-order", "block", format!("iptables -t nat -I PREROUTING {dnat}")),
        ("hook-order", "pass", format!("iptables -t nat -A PREROUTING {dnat}")),
        ("hook-order", "block", "iptables -t nat -I OUTPUT -d 10.96.0.0/16 -j ACCEPT".into()),
        ("hook-order", "pass", "iptables -t nat -A PREROUTING -d 10.96.0.11 -j RETURN".into()),
        ("hook-order", "block", native(-100)),
        ("hook-order", "pass", native(-110)),
        ("rehearsal", "warn", "iptables -A INPUT -p tcp --dport 9 -j NFQUEUE".into()),
        ("rehearsal", "pass", "ip link add e0 up type veth; ip link add e1 up type veth; ip link set veth0 up; ip link set veth1 up
            ip address add 192.168.50.10/24 dev e0; ip address add 192.168.60.10/24 dev e1
            ip route add default nexthop via 192.168.50.1 nexthop via 192.168.60.1; ip route add blackhole 10.77.0.0/16
            ip nexthop add id 1 blackhole; ip route add 10.78.0.0/16 nhid 1; ip link set e1 down
            nft 'table netdev n { chain i { type filter hook ingress device e0 priority 0; ip saddr 192.0.2.1 drop; }; }
                 table inet f { counter n { }; set m { type ipv4_addr; flags dynamic; }
                     chain c { type filter hook forward priority 0; iif e0 counter name n; add @m { ip saddr limit rate over 1/hour } drop; }; }'".into()),
    ];
    for (id, status, setup) in cases {
        for backend in Backend::ALL {
            let sandbox = Sandbox::new();
            let node = sandbox.backend(backend);
            node.load(Capture::Iptables);
            node.sh(&setup);
            println!("{backend:?}: {setup}");
            let report = node.proxyshift("check -o json").json();
            expect(&report, id, status);
            if id != "rehearsal" {
                expect(&report, "rehearsal", "pass");
            }
        }
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn what_the_twin_cannot_hold_is_listed_and_no_twin_is_no_pass() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh("iptables -A FORWARD -m physdev --physdev-is-bridged -j ACCEPT; ip link add v type veth; tc qdisc add dev v clsact
             nft 'table bridge b { chain c { type filter hook forward priority 0; drop; }; }'");
    let found = expect_finding(&node, "", "rehearsal", "pass");
    for what in ["eBPF programs: v", "bridge and ARP tables: nft bridge b", "bridge ports"] {
        assert!(found["evidence"].to_string().contains(what), "{what}: {found:#}");
    }
    let without_tun = "unshare -m sh -c 'mount --bind /dev/null /dev/net/tun; exec proxyshift \"$@\"' --";
    node.try_sh(&format!("{without_tun} rehearse")).exits(3).says("tun device");
    let report = node.try_sh(&format!("{without_tun} check -o json")).json();
    for id in ["rehearsal", "forward-policy", "input-policy", "hook-order"] {
        expect(&report, id, "unknown");
    }
}
