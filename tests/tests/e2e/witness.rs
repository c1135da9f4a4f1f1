//! Moves that are judged by the node's real traffic.

use std::time::Duration;

use proxyshift_lab::{Lab, Proxy, RunningTraffic, Traffic, eventually};
use serde_json::Value;

use crate::{
    handover::assert_settled,
    handover_faults::{serving_in_iptables_mode, switch},
};

/// A pod, the host and an outside client of a NodePort.
fn clients(lab: &Lab) -> [RunningTraffic; 3] {
    let shape =
        |to| Traffic { new_per_second: 20, busy: 0, idle: 0, deadline: Duration::from_millis(300), ..to };
    [
        (&lab.client, Traffic::probe()),
        (lab.node(), Traffic::probe()),
        (&lab.ext, Traffic::to("192.168.50.10:30080")),
    ]
    .map(|(host, to)| host.traffic(shape(to)))
}

fn verdict(report: &Value) -> &Value {
    &report["signals"].as_array().unwrap().iter().find(|signal| signal["name"] == "real-traffic").unwrap()["verdict"]
}

#[test]
#[ignore = "needs root"]
fn a_fault_that_only_some_real_clients_meet_turns_the_node_back_and_is_named() {
    let lab = serving_in_iptables_mode();
    let _clients = clients(&lab);
    let restart = lab.restart_command(Proxy::mode("nftables"));
    for (hook, rule, named) in [
        ("forward priority 0", "iifname eth0 ct state new", "IPv4 NodePort 30080/tcp from outside (0 of"),
        (
            "prerouting priority raw",
            "ip daddr 10.96.0.100 udp dport 53",
            "10.96.0.100:53/udp from a pod (0 of",
        ),
        ("input priority 0", "tcp sport 8080", "10.96.0.100:80/tcp from the host (0 of"),
    ] {
        lab.write(
            "fault.nft",
            format!("table ip fault {{ chain c {{ type filter hook {hook}; {rule} drop; }}; }}"),
        );
        let exec = switch(&lab, &format!("{restart}; nft -f fault.nft"));
        let message =
            lab.proxyshift(&format!("migrate {exec} -o json")).exits(1).json()["message"].to_string();
        assert!(
            message.contains("as before")
                && message.contains(named)
                && message.matches(" from ").count() == 1,
            "{message}"
        );
        lab.sh("nft delete table ip fault");
        assert_settled(&lab, "iptables");
    }
}

#[test]
#[ignore = "needs root"]
fn what_was_seen_is_reported_and_endpoints_that_go_are_not_held_against_the_move() {
    let lab = serving_in_iptables_mode();
    let exec = format!("--exec '{}' -o json", lab.restart_command(Proxy::mode("iptables")));
    let report = lab.proxyshift(&format!("migrate {exec}")).success().says("none seen").json();
    assert_eq!(verdict(&report), "not enough data");

    let _clients = clients(&lab);
    let migration = lab.spawn_proxyshift(&format!("migrate --to iptables {exec}"));
    eventually("the new rules serve", || migration.stderr().contains("\nRemoving the standby"));
    lab.api.set_endpoints("edge", &[]);
    let report = migration.wait().success().json();
    let [asked, answered] =
        ["asked", "answered"].map(|count| report["traffic"]["after"][count].as_u64().unwrap());
    assert!(verdict(&report) == "pass" && answered > 100 && asked > answered + 20, "{report:#}");
}

#[test]
#[ignore = "needs root"]
fn the_new_rules_serve_while_felix_is_waited_for_through_its_restart() {
    let lab = serving_in_iptables_mode();
    lab.sh("cp /bin/sh calico-node");
    let start = || lab.spawn("exec ./calico-node -c 'sleep 600; :' -felix");
    let felix = start();
    let migration =
        lab.spawn_proxyshift(&format!("migrate --exec '{}'", lab.restart_command(Proxy::mode("iptables"))));
    eventually("the residue has gone", || migration.stdout().contains("\nRemoving leftovers"));
    assert!(!lab.sh("nft list tables").contains("proxyshift\n") && migration.is_running());
    drop(felix);
    let _felix = start();
    migration.wait().success().says("\nWatching real traffic");
}
