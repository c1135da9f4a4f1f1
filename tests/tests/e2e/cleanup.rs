//! `cleanup` on captured rules.

use std::path::Path;

use proxyshift_cleanup::{Cleaner, Error, Selection};
use proxyshift_lab::{Backend, Capture, Host, Sandbox, eventually};
use proxyshift_model::{Mode, Observation};
use proxyshift_state::StateDir;
use serde_json::Value;

use crate::scenes::{NEIGHBOURS, captured_in_ipvs_mode, inside, is_kube_proxys, rules};

fn kept(report: &Value) -> Vec<String> {
    let name = |kept: &Value| {
        kept["name"]
            .as_str()
            .or(kept["target"].as_str())
            .or(kept["address"].as_str())
            .unwrap_or("")
            .to_owned()
    };
    report["keep"]
        .as_array()
        .unwrap()
        .iter()
        .map(|kept| format!("{} {}", kept["kind"].as_str().unwrap(), name(kept)))
        .collect()
}

fn in_each_backend(test: impl Fn(&Host)) {
    for backend in Backend::ALL {
        test(&Sandbox::new().backend(backend));
    }
}

#[test]
#[ignore = "needs root"]
fn each_mode_goes_exactly_as_previewed_and_neighbours_stay() {
    for (mode, capture) in
        [("iptables", Capture::Iptables), ("ipvs", Capture::IpvsRules), ("nftables", Capture::Nftables)]
    {
        in_each_backend(|node| {
            node.load(capture);
            node.sh(&format!(
                "for tool in iptables ip6tables; do $tool -A FORWARD -i eth8; done; {NEIGHBOURS}"
            ));
            let before = rules(node);

            let preview = node.proxyshift(&format!("cleanup --mode {mode} -o json")).success().json();
            rules(node).assert_same(&before);
            assert!(!node.state_dir().exists());

            let applied = node.proxyshift(&format!("cleanup --mode {mode} --apply -o json")).success().json();
            assert_eq!(applied["remove"], preview["remove"]);
            rules(node).assert_same(&before.filter(|line| !is_kube_proxys(line)));
            node.proxyshift(&format!("cleanup --mode {mode} --apply")).success().says("Nothing to remove");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn with_no_kube_proxy_only_a_named_mode_goes() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.load(Capture::Nftables);
    let before = rules(&node);
    node.proxyshift("cleanup --apply").exits(1).says("--mode");
    node.proxyshift("cleanup --mode nft --apply").exits(2).says("iptables, ipvs or nftables");
    node.proxyshift("cleanup --mode ipvs --apply").success().says("Nothing to remove");
    rules(&node).assert_same(&before);
    node.proxyshift("cleanup --mode ' NFTables' --apply").success();
    rules(&node).assert_same(&before.without("nft ip kube-proxy").without("nft ip6 kube-proxy"));
}

#[test]
#[ignore = "needs root"]
fn names_from_old_releases_go_too() {
    in_each_backend(|node| {
        node.sh(r#"iptables -t nat -N KUBE-SEP-AAAAAAAAAAAAAAAA; iptables -t nat -N KUBE-XLB-BBBBBBBBBBBBBBBB
                   iptables -t nat -A KUBE-XLB-BBBBBBBBBBBBBBBB -j KUBE-SEP-AAAAAAAAAAAAAAAA
                   iptables -t nat -N KUBE-FIREWALL; iptables -t nat -N KUBE-FIRE-WALL
                   ipset create KUBE-NODE-PORT-SCTP bitmap:port range 0-65535
                   iptables -N KUBE-SERVICES
                   iptables -A INPUT -m conntrack --ctstate NEW -m comment --comment "kubernetes service portals" -j KUBE-SERVICES"#);
        node.proxyshift("cleanup --mode iptables,ipvs --apply").success().says("Removed 7 objects");
        assert!(!node.dump().contains("KUBE-"), "{}", node.dump());
    });
}

#[test]
#[ignore = "needs root"]
fn a_chain_that_a_neighbour_uses_stays_with_all_behind_it_but_is_unhooked() {
    in_each_backend(|node| {
        node.load(Capture::Iptables);
        node.sh("iptables -t nat -N CNI-HOSTPORT-SETMARK; iptables -t nat -A CNI-HOSTPORT-SETMARK -g KUBE-SVC-WKUNLGUPUY4UR4TL
                 ip6tables -t nat -A PREROUTING -i docker0 -j KUBE-MARK-MASQ");
        node.proxyshift("cleanup --mode iptables")
            .exits(1)
            .says("portmap's chain CNI-HOSTPORT-SETMARK")
            .says("iif docker0");
        let report = node.proxyshift("cleanup --mode iptables --apply -o json").exits(1).json();
        let mut kept = kept(&report);
        kept.sort();
        let chains = ["MARK-MASQ", "MARK-MASQ", "SEP-NPIMWM2A2YHXKSDM", "SVC-WKUNLGUPUY4UR4TL"];
        assert_eq!(kept, chains.map(|name| format!("chain KUBE-{name}")));
        let left = rules(node);
        assert!(
            left.contains("-j DNAT --to-destination 10.244.0.3:8080") && !left.contains("KUBE-SERVICES"),
            "{left}"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn the_preview_says_that_a_kept_marker_would_lose_its_masquerading() {
    for (mode, capture) in [("iptables", Capture::Iptables), ("ipvs", Capture::IpvsRules)] {
        let node = Sandbox::new();
        node.load(capture);
        node.sh("iptables -t nat -N KUBE-HP-ABCDEFGHIJKLMNOP; iptables -t nat -A KUBE-HP-ABCDEFGHIJKLMNOP -j KUBE-MARK-MASQ");
        node.proxyshift(&format!("cleanup --mode {mode}")).exits(1).says("masquerade on mark 0x4000");
    }
}

#[test]
#[ignore = "needs root"]
fn native_rules_in_a_shared_table_are_tolerated_and_their_references_count() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    node.sh("nft 'add rule ip nat PREROUTING meta skuid 7 quota over 5 mbytes ip dscp set cs1 socket transparent 1 accept
                  add map ip nat site { type inet_service : verdict; elements = { 80 : jump KUBE-POSTROUTING }; }
                  add rule ip filter INPUT tcp dport vmap { 81 : goto KUBE-NODEPORTS }'");
    let native = || node.sh("nft list ruleset 2>/dev/null | grep -E 'skuid|81 :|80 :'");
    let before = native();
    let report = node.proxyshift("cleanup --mode iptables --apply -o json").exits(1).json();
    assert_eq!(kept(&report), ["chain KUBE-NODEPORTS", "chain KUBE-POSTROUTING"]);
    assert_eq!(native(), before);
}

#[test]
#[ignore = "needs root"]
fn a_set_that_a_neighbour_uses_stays() {
    in_each_backend(|node| {
        node.load(Capture::IpvsRules);
        node.sh("iptables-legacy -t raw -A PREROUTING -m set --match-set KUBE-CLUSTER-IP dst,dst -j ACCEPT
                 iptables-nft -t mangle -A INPUT -j SET --add-set KUBE-IPVS-IPS src
                 ipset create site list:set; ipset add site KUBE-NODE-PORT-TCP");
        let output = node.proxyshift("cleanup --mode ipvs --apply").exits(1);
        output
            .says("in iptables-legacy raw, chain PREROUTING")
            .says("in iptables-nft mangle")
            .says("ipset site lists it");
        assert_eq!(
            node.sh("ipset list -n | sort"),
            "KUBE-CLUSTER-IP\nKUBE-IPVS-IPS\nKUBE-NODE-PORT-TCP\nsite\n"
        );
    });
}

#[test]
#[ignore = "needs root"]
fn accept_chains_stay_hooked_only_while_a_drop_depends_on_them() {
    let forward = ["jump KUBE-FORWARD", "chain KUBE-FORWARD", "nfacct ct_state_invalid_dropped_pkts"];
    let cases: [(&str, &[&str]); 10] = [
        ("iptables -A FORWARD -p tcp -j REJECT", &forward),
        (
            "ip link add eth0 up type veth; ip addr add 192.168.50.10/24 dev eth0; iptables -A FORWARD -i eth0 -j DROP",
            &forward,
        ),
        ("iptables -I FORWARD -s 192.0.2.99 -j DROP", &[]),
        ("iptables -A FORWARD -s 192.0.2.99 -j DROP", &forward),
        ("iptables -P FORWARD DROP", &forward),
        ("iptables -N site; iptables -A site -j REJECT; iptables -A FORWARD -j site", &forward),
        ("iptables -P FORWARD DROP; iptables -A FORWARD -m conntrack --ctstate DNAT -j ACCEPT", &[]),
        ("iptables -A FORWARD -i eth9 -j DROP", &[]),
        (
            "iptables -P INPUT DROP; iptables -A INPUT -i lo -j ACCEPT",
            &["jump KUBE-NODEPORTS", "chain KUBE-NODEPORTS"],
        ),
        (
            "iptables -P INPUT DROP; iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -p tcp --dport 30000:32767 -j ACCEPT",
            &[],
        ),
    ];
    for (firewall, expected) in cases {
        in_each_backend(|node| {
            node.load(Capture::Iptables);
            node.sh(firewall);
            let output = node.proxyshift("cleanup --mode iptables --apply -o json");
            let (mut kept, mut expected) = (kept(&output.json()), expected.to_vec());
            kept.sort();
            expected.sort();
            assert_eq!(kept, expected, "{firewall}");
            output.exits(i32::from(!expected.is_empty()));
            let again = node.proxyshift("cleanup --mode iptables -o json").json();
            assert_eq!(again["remove"], serde_json::json!([]), "{firewall}");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_full_or_read_only_state_directory_stops_it_before_any_change() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    let before = node.dump();
    for (options, cause) in [("size=16k", "No space left"), ("ro", "Read-only file system")] {
        let script = format!(
            "mkdir -p /run/s; mount -t tmpfs -o mode=700,{options} none /run/s
                              proxyshift --state-dir /run/s cleanup --mode iptables --apply"
        );
        node.try_sh(&script).exits(1).says(cause);
        node.dump().assert_same(&before);
    }
}

#[test]
#[ignore = "needs root"]
fn only_one_change_runs_at_a_time() {
    let node = Sandbox::new();
    node.load(Capture::Nftables);
    node.try_sh("mkdir \"$STATE_DIR\"; flock \"$STATE_DIR/lock\" proxyshift --state-dir \"$STATE_DIR\" cleanup --mode nftables --apply")
        .exits(1)
        .says("another proxyshift");
    assert!(node.dump().contains("kube-proxy"));
}

#[test]
#[ignore = "needs root"]
fn a_neighbour_that_commits_all_the_time_neither_stops_it_nor_loses_a_rule() {
    in_each_backend(|node| {
        node.load(Capture::Iptables);
        let neighbour = node.spawn("n=0; while [ ! -e stop ]; do n=$((n + 1)); iptables -w -t nat -I PREROUTING -p tcp --dport $n; done; echo $n");
        eventually("the neighbour's first rules", || {
            node.sh("iptables -w -t nat -S PREROUTING").contains("--dport 3")
        });
        node.proxyshift("cleanup --mode iptables --apply").success();
        node.write("stop", "");
        let added: usize = neighbour.wait().success().stdout.trim().parse().unwrap();
        assert_eq!(rules(node).matching("nat -A PREROUTING").lines().len(), added);
        assert!(!rules(node).lines().iter().any(|line| is_kube_proxys(line)));
    });
}

#[test]
#[ignore = "needs root"]
fn a_virtual_server_goes_only_on_evidence_and_all_comes_back() {
    let node = captured_in_ipvs_mode();
    // A balancer inside the Service range, one on a NodePort's number, one by mark, one that
    // routes directly from a Service's address, and one that is excluded.
    let foreign = "-A -t 10.96.9.9:6443 -s rr\n-A -t 192.168.50.200:30080 -s rr\n-A -f 7 -s rr\n\
                   -A -t 192.0.2.15:6443 -s rr -p 60\n-a -t 192.0.2.15:6443 -r 192.168.50.11:6443 -g -w 1\n";
    node.run(&["ipvsadm", "-R"], foreign).success();
    let before = rules(&node);

    let report = node
        .proxyshift("cleanup --mode ipvs --exclude-cidrs 198.51.100.16/32 --apply -o json")
        .exits(1)
        .json();
    let mut kept = kept(&report);
    kept.sort();
    assert_eq!(kept, ["address 192.0.2.15/32", "address 198.51.100.16/32", "link "]);
    let left = node.sh("ipvsadm -Sn | grep ^-A | cut -d' ' -f3 | sort");
    assert_eq!(left, "10.96.9.9:6443\n192.0.2.15:6443\n192.168.50.200:30080\n198.51.100.16:80\n7\n");

    node.proxyshift("restore").success();
    rules(&node).assert_same(&before);

    node.sh("ipvsadm -D -t 192.0.2.15:6443");
    let before = rules(&node);
    node.proxyshift("cleanup --mode ipvs --apply").success();
    assert!(!rules(&node).lines().iter().any(|line| is_kube_proxys(line)));
    node.proxyshift("restore").success();
    rules(&node).assert_same(&before);
}

/// A cleanup that dies after nf_tables and before iptables-legacy.
fn interrupt(node: &Host) {
    node.backend(Backend::Legacy).load(Capture::Iptables);
    node.load(Capture::Iptables);
    node.write("fatal/iptables-legacy-restore", "#!/bin/sh\n[ \"$1\" = --version ] || kill -9 $PPID\n");
    node.try_sh("chmod +x fatal/*; PATH=$PWD/fatal:$PATH exec proxyshift --state-dir \"$STATE_DIR\" cleanup --mode iptables --apply").exits(137);
}

#[test]
#[ignore = "needs root"]
fn an_interrupted_cleanup_is_shown_and_continued_under_its_backup_only_when_asked_again() {
    let node = Sandbox::new();
    interrupt(&node);
    let half = rules(&node);
    node.proxyshift("inspect").success().says("a cleanup was interrupted");
    node.proxyshift("cleanup --mode nftables --apply")
        .success()
        .says("Nothing to remove")
        .says("interrupted");
    // With no kube-proxy running, the word of whoever began it does not pass to the daemon.
    let agent = node.spawn_proxyshift("agent --standalone --listen 127.0.0.1:19249");
    eventually("the agent's try", || agent.stderr().contains("cannot yet finish"));
    agent.stop();
    rules(&node).assert_same(&half);

    node.write("state/backups/notes.txt", "");
    let report = node.proxyshift("cleanup --mode iptables --apply -o json").success().json();
    assert!(report["backup"].as_str().unwrap().starts_with("00001-"));
    assert_eq!(report["remove"].as_array().unwrap().len(), 2 * (76 + 24 + 2 * 12) + 2);
    assert_eq!(node.proxyshift("inspect -o json").json()["interrupted"], Value::Null);
    node.proxyshift("restore").success().says("Restored 250 objects");
}

/// No command can ask for this, and a handover's keeper would write a missing standby again.
#[test]
#[ignore = "needs root: cargo lab test"]
fn a_handover_may_remove_what_serves_only_behind_a_standby_that_the_kernel_shows() {
    let node = Sandbox::new();
    node.load(Capture::Iptables);
    let state = &StateDir::new(node.path("state"));
    let selection = Selection { modes: vec![Mode::Iptables], behind_standby: true, ..Selection::default() };
    let plan = || {
        let cleaner = Cleaner { host_root: Path::new("/"), state, observe: &|| Observation::Absent };
        cleaner.plan(&selection)
    };
    let hook =
        |family| format!("add chain {family} proxyshift in {{ type nat hook prerouting priority -110; }}");
    for change in ["list tables", "add table ip proxyshift; add table ip6 proxyshift", &hook("ip")] {
        node.sh(&format!("nft '{change}'"));
        assert!(matches!(inside(&node, plan), Err(Error::Refused(_))), "{change}");
    }
    node.sh(&format!("nft '{}'", hook("ip6")));
    assert!(!inside(&node, plan).unwrap().remove.is_empty());
}
