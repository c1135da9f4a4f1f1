//! Handovers that go wrong, under traffic. Each must end with the node serving in one mode.

use std::time::Duration;

use proxyshift_lab::{Lab, Pod, Process, Proxy, Service, Signal, eventually, tcp};
use serde_json::json;

use crate::{
    handover::{Clients, assert_settled, services},
    scenes::rules,
};

pub fn serving_in_iptables_mode() -> Lab {
    let lab = Lab::new();
    lab.api.create(services());
    lab.start_proxy(Proxy::mode("iptables"));
    lab
}

/// A switch command that does `forth` on the way to nftables mode, and works on the way back.
pub fn switch(lab: &Lab, forth: &str) -> String {
    let back = lab.restart_command(Proxy::mode("iptables"));
    let script = lab
        .write("switch.sh", format!("if [ $PROXYSHIFT_MODE = nftables ]; then {forth}; else {back}; fi\n"));
    format!("--exec 'sh {}'", script.display())
}

/// The new kube-proxy wipes the old rules, finds that nft fails, and exits.
pub fn restart_that_dies(lab: &Lab) -> String {
    lab.write("slow/nft", "#!/bin/sh\nsleep 1; echo no nft today >&2; exit 1\n");
    let with_slow_nft = lab.sh("chmod +x slow/nft; printf PATH=%s/slow: \"$PWD\"");
    lab.restart_command(Proxy::mode("nftables")).replacen("PATH=", &with_slow_nft, 1)
}

pub fn arm(lab: &Lab, options: &str) -> Process {
    let migration = lab.spawn_proxyshift(&format!("migrate --to nftables {options}"));
    eventually("the node to be armed", || {
        !migration.is_running() || migration.stdout().contains("The node is armed")
    });
    assert!(migration.stdout().contains("The node is armed"), "{}{}", migration.stdout(), migration.stderr());
    migration
}

#[test]
#[ignore = "needs root"]
fn whatever_is_wrong_with_the_new_kube_proxy_the_node_goes_back_by_itself() {
    let lab = serving_in_iptables_mode();
    let clients = Clients::start(&lab);
    let restart = |proxy: Proxy| lab.restart_command(proxy);
    let nftables = || Proxy::mode("nftables");
    for (forth, options, reason) in [
        (restart_that_dies(&lab), "", "first sync (exit status: 1); its log says: "),
        ("echo no such unit >&2; exit 4".to_owned(), "", "no such unit"),
        ("true".to_owned(), "--timeout 2s", "waited 2s in vain for kube-proxy to be restarted"),
        (format!("PROXYSHIFT_MODE=iptables {}", restart(nftables())), "", "came back in iptables mode"),
        (
            format!("{}; sleep 0.03; kill -STOP $(cat kube-proxy.pid)", restart(nftables())),
            "--timeout 3s",
            "waited 3s in vain for a complete sync",
        ),
        (restart(nftables().config("nftables: {masqueradeAll: true}")), "", "differently"),
    ] {
        let output = lab
            .proxyshift(&format!("migrate --to nftables {} {options} -o json", switch(&lab, &forth)))
            .exits(1);
        println!("{}", output.stderr);
        let report = output.json();
        assert!(
            report["phase"] == "RolledBack" && report["message"].as_str().unwrap().contains(reason),
            "{report:#}"
        );
        assert_settled(&lab, "iptables");
    }
    clients.lost_nothing();
    lab.proxyshift("rollback").exits(1).says("no handover has moved this node");
}

#[test]
#[ignore = "needs root"]
fn an_armed_node_follows_its_services_answers_health_checks_and_waits_for_the_switch() {
    let lab = serving_in_iptables_mode();
    let local = json!({ "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000 });
    lab.api.create([Service::new("none-here", "10.96.0.18", &[Pod::Remote])
        .load_balancer(30084, &["192.0.2.18"])
        .spec(local)]);
    let health =
        |port| lab.ext.http_get(&format!("http://192.168.50.10:{port}/healthz")).map(|(status, _)| status);
    eventually("the health check", || health(32000) == Some(503));
    lab.sh("sysctl -w net.ipv6.bindv6only=1");
    let clients = Clients::start(&lab);
    let migration = arm(&lab, "");
    lab.proxyshift("cleanup --apply").exits(1).says("another proxyshift");

    lab.api.create([Service::new("late", "10.96.0.50", &[Pod::A])]);
    let standby = || lab.sh("nft list table ip proxyshift");
    eventually("the standby to follow", || standby().contains("10.96.0.50 . tcp . 80"));
    lab.api.set_endpoints("late", &[Pod::B]);
    eventually("the new endpoint", || lab.client.ask(tcp("10.96.0.50:80")).backend() == Some("b"));

    // With neither kube-proxy nor its rules, the standby alone serves.
    lab.stop_proxy();
    lab.sh("kube-proxy --cleanup");
    assert_eq!(lab.client.ask(tcp("10.96.0.50:80")).backend(), Some("b"));
    assert_eq!((health(10256), health(32000), health(32001)), (Some(200), Some(503), None));

    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
    assert_settled(&lab, "nftables");
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root"]
fn ctrl_c_abort_and_the_timeout_each_disarm_the_node() {
    let lab = serving_in_iptables_mode();
    let (before, pid) = (rules(&lab), lab.proxy_pid());
    let clients = Clients::start(&lab);

    let migration = arm(&lab, "");
    migration.signal(Signal::SIGINT);
    migration.wait().exits(1).says("aborted");
    let migration = arm(&lab, "");
    lab.proxyshift("abort").success().says("turned back");
    migration.wait().exits(1);
    arm(&lab, "--timeout 1s").wait().exits(1).says("waited 1s in vain");
    arm(&lab, "").kill();
    lab.proxyshift("cleanup --apply").exits(1).says("unfinished");
    lab.proxyshift("abort").success();
    lab.proxyshift("abort").success().says("No handover");
    arm(&lab, "").kill();
    lab.write("state/handover.routes", "");
    lab.proxyshift("abort").success().says("Removing the standby");

    rules(&lab).assert_same(&before);
    assert_eq!(lab.proxy_pid(), pid);
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root"]
fn without_a_switch_a_failure_leaves_the_standby_serving_and_says_what_to_undo() {
    let lab = serving_in_iptables_mode();
    let clients = Clients::start(&lab);
    let migration = arm(&lab, "");
    lab.start_proxy(Proxy::mode("nftables").config("nftables: {masqueradeAll: true}"));
    migration.wait().exits(1).says("Restart kube-proxy in iptables mode");
    assert_eq!(
        lab.client.ask(tcp("10.96.0.100:80")).source(),
        "10.244.0.2".parse().ok(),
        "as the old rules had it"
    );
    lab.proxyshift("abort").exits(1).says("standby goes on serving");

    lab.start_proxy(Proxy::mode("iptables"));
    lab.proxyshift("abort").success();
    assert_settled(&lab, "iptables");
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root"]
fn a_blocking_finding_or_a_rule_that_is_not_understood_stops_it_before_any_change() {
    let lab = serving_in_iptables_mode();
    let exec = switch(&lab, "touch switched");
    lab.sh("iptables -P FORWARD DROP");
    let before = rules(&lab);
    lab.proxyshift(&format!("migrate {exec}")).exits(1).says("forward-policy");
    rules(&lab).assert_same(&before);

    lab.sh("iptables -P FORWARD ACCEPT; iptables -t nat -I KUBE-SERVICES -d 10.96.0.100 -m limit -j RETURN");
    lab.proxyshift(&format!("migrate {exec}")).exits(1).says("not understood");
    assert!(!lab.path("switched").exists() && !lab.dump().contains("proxyshift"));
}

#[test]
#[ignore = "needs root"]
fn a_handshake_that_began_without_rules_completes_once_the_standby_serves() {
    let lab = serving_in_iptables_mode();
    let jump = "PREROUTING -m comment --comment 'kubernetes service portals' -j KUBE-SERVICES";
    lab.sh(&format!("iptables -t nat -D {jump}"));
    std::thread::scope(|scope| {
        let early = scope.spawn(|| lab.client.ask(tcp("10.96.0.100:80").timeout(Duration::from_secs(60))));
        eventually("the untranslated entry", || {
            lab.sh("conntrack -L -d 10.96.0.100 2>/dev/null").contains("SYN_SENT")
        });
        lab.sh(&format!("iptables -t nat -I {jump}"));
        let _migration = arm(&lab, "");
        assert!(early.join().unwrap().answered());
    });
}

#[test]
#[ignore = "needs root"]
fn a_restart_that_is_still_coming_finds_the_standby_serving() {
    let lab = serving_in_iptables_mode();
    let clients = Clients::start(&lab);
    let restart = lab.restart_command(Proxy::mode("iptables"));
    let begin = |exec: &str| {
        lab.sh("rm -f begun");
        let migration = lab.spawn_proxyshift(&format!("migrate {exec}"));
        eventually("the command to begin", || {
            lab.path("begun").exists()
                && lab.sh("cat state/handover.journal").contains("\"switch_process\":[")
        });
        migration
    };

    // It returns at once, as `systemctl --no-block` does.
    let migration =
        begin(&format!("--exec 'touch begun; flock -o switching sh -c \"sleep 2; {restart}\" &'"));
    migration.signal(Signal::SIGTERM);
    migration.wait().exits(1).says("aborted");
    lab.sh("flock switching true");
    assert_settled(&lab, "iptables");

    // It outlives the process that started it.
    let exec = format!("--exec 'touch begun; sleep 2; {restart}'");
    begin(&exec).signal(Signal::SIGKILL);
    lab.proxyshift(&format!("abort {exec}")).success();
    assert_settled(&lab, "iptables");

    // It never returns.
    lab.proxyshift(&format!("migrate --exec '{restart}; exec sleep 600'")).success();
    assert_settled(&lab, "nftables");
    clients.lost_nothing();
}
