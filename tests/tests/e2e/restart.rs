//! Handovers with the mode unchanged.

use proxyshift_lab::{Proxy, eventually};

use crate::{
    handover::{Clients, assert_settled},
    handover_faults::serving_in_iptables_mode,
};

#[test]
#[ignore = "needs root"]
fn a_restart_is_rehearsed_guarded_and_undone_like_a_move() {
    let lab = serving_in_iptables_mode();
    let clients = Clients::start(&lab);
    let good = lab.restart_command(Proxy::mode("iptables"));
    let wiping = format!("proxyshift-lab stop-proxy {}; kube-proxy --cleanup; {good}", lab.dir().display());
    let first = lab.proxy_pid();
    lab.proxyshift(&format!("restart --exec '{wiping}' --soak 0"))
        .success()
        .says("restarted in iptables mode");
    assert_ne!(lab.proxy_pid(), first);
    lab.proxyshift("rollback").exits(1).says("no handover has moved");

    let bad = lab.restart_command(Proxy::mode("iptables").config("iptables: {masqueradeAll: true}"));
    let exec = format!("if [ $PROXYSHIFT_DIRECTION = back ]; then {good}; else {bad}; fi");
    lab.proxyshift(&format!("restart --exec '{exec}'"))
        .exits(1)
        .says("differently")
        .says("restarted once more");
    assert_settled(&lab, "iptables");

    // A command that cannot undo its change.
    lab.proxyshift(&format!("restart --exec '{bad}'")).exits(1).says("standby goes on serving");
    lab.start_proxy(Proxy::mode("iptables"));
    lab.proxyshift("abort").success();

    let waiting = lab.spawn_proxyshift("restart --soak 0");
    eventually("the node to be armed", || waiting.stdout().contains("Restart it"));
    lab.start_proxy(Proxy::mode("iptables"));
    waiting.wait().success();

    // An upgrade replaces the program with one that does not start.
    let program = good.split(' ').find(|word| word.ends_with("/kube-proxy")).unwrap();
    lab.sh(&format!("cp {program} copy; mv copy {program}; PROXYSHIFT_MODE=iptables {good}"));
    lab.wait_for_proxy();
    lab.sh(&format!("cp /bin/false broken; mv broken {program}"));
    let running = lab.proxy_pid();
    lab.proxyshift(&format!("restart --exec '{good}'")).exits(1).says("Blocked");
    assert_eq!(lab.proxy_pid(), running);
    assert_settled(&lab, "iptables");
    clients.lost_nothing();
}
