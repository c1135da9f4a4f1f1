//! Handovers that the Node's annotation asks for, under traffic.

use proxyshift_lab::{Lab, Proxy, Signal, eventually};
use serde_json::json;

use crate::{
    agent_support::*,
    handover::{Clients, assert_settled},
    handover_faults::{restart_that_dies, serving_in_iptables_mode},
    scenes::overlong_service,
};

#[track_caller]
fn ends(lab: &Lab, request: &str, phase: &str, words: &str) -> serde_json::Value {
    let done = lab.api.ask_agent(request);
    assert!(done["phase"] == phase && done["message"].as_str().unwrap().contains(words), "{done:#}");
    done
}

fn arm(lab: &Lab, request: &str) {
    lab.api.annotate(REQUEST, request);
    shows(lab, request, "switch", "The node is armed");
}

fn has_standby(lab: &Lab) -> bool {
    lab.sh("nft list tables").lines().any(|line| line == "table ip proxyshift")
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn with_a_command_the_agent_migrates_rolls_back_and_keeps_to_a_way_back_across_a_crash() {
    let lab = serving_in_iptables_mode();
    let pod = deploy(&lab);
    let (trouble, restart) = (lab.path("trouble"), lab.restart_command(Proxy::mode("iptables")));
    let script = lab.write("switch.sh", format!("[ ! -e {0} ] || . {0}\n{restart}\n", trouble.display()));
    let options = format!("--exec 'sh {}'", script.display());
    let agent = start(&pod, &options);
    ends(&lab, "rollback@0", "Blocked", "no handover has moved this node");
    lab.sh("iptables -P FORWARD DROP");
    let blocked = ends(&lab, "migrate@blocked", "Blocked", "forward-policy");
    assert!(blocked["summary"]["findings"][0]["fix"].is_string() && !has_standby(&lab), "{blocked:#}");
    lab.api.annotate("proxyshift.dev/waive", "forward-policy");
    assert_eq!(ends(&lab, "migrate@waived", "Succeeded", "")["waived"], json!(["forward-policy"]));
    lab.sh("iptables -P FORWARD ACCEPT");
    ends(&lab, "migrate:iptables", "Succeeded", "from nftables to iptables");
    let clients = Clients::start(&lab);

    let done = ends(&lab, "migrate", "Succeeded", "from iptables to nftables");
    assert_eq!(done["summary"]["frontends_after"], done["summary"]["frontends_before"], "{done:#}");
    assert_eq!((mode_label(&lab), residue(&lab)), (json!("nftables"), json!("False")));
    assert_settled(&lab, "nftables");
    ends(&lab, "verify", "Succeeded", "");
    ends(&lab, "rollback", "Succeeded", "from nftables to iptables");
    assert_settled(&lab, "iptables");

    let metrics = scrape(&lab);
    assert_eq!(
        (metrics[r#"handovers_total{phase="Succeeded"}"#], total(&metrics, "handovers_total")),
        (4.0, 5.0)
    );
    assert_eq!((metrics["standby_age_seconds"], total(&metrics, "handover_step{")), (0.0, 0.0));
    for name in [
        r#"first_sync_seconds{mode="nftables"}"#,
        r#"first_sync_seconds{mode="iptables"}"#,
        r#"handover_step_seconds{step="serve"}"#,
    ] {
        assert!(metrics[name] > 0.0, "{name}");
    }

    let last_words = "(exit status: 1); its log says: ";
    lab.write(
        "trouble",
        format!("[ $PROXYSHIFT_MODE = iptables ] || {{ {}; exit; }}\n", restart_that_dies(&lab)),
    );
    ends(&lab, "migrate@dies", "RolledBack", last_words);
    let events = "/api/v1/namespaces/default/events?fieldSelector=reason%3DHandoverTurningBack";
    eventually("the Event quotes kube-proxy", || lab.api.get(events).to_string().contains(last_words));

    // The command fails, and the agent dies on the way back. The next one must not go forward again.
    lab.write("trouble", "[ $PROXYSHIFT_MODE = iptables ] || { echo no such unit; exit 4; }\nwhile [ -e $0.hold ]; do sleep 0.1; done; exit 0\n");
    lab.write("switch.sh.hold", "");
    lab.api.annotate(REQUEST, "migrate@2");
    shows(&lab, "migrate@2", "switch", "Turning back");
    agent.kill();
    lab.sh("rm trouble switch.sh.hold");
    let _agent = start(&pod, &options);
    ends(&lab, "migrate@2", "RolledBack", "no such unit");
    assert_settled(&lab, "iptables");
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn an_armed_node_is_aborted_at_once_and_outlives_its_agent_and_the_api() {
    let lab = serving_in_iptables_mode();
    let pod = deploy(&lab);
    // What a handover from ipvs mode leaves once the host's connections have closed.
    lab.sh("ip route add local 10.96.9.9 dev lo table local proto 177");
    let mut agent = start(&pod, "");
    eventually("the address is let go", || lab.sh("ip route show table local proto 177").is_empty());
    let clients = Clients::start(&lab);

    arm(&lab, "migrate@1");
    eventually("the metrics show it", || {
        let metrics = scrape(&lab);
        metrics[r#"handover_step{step="switch"}"#] == 1.0 && metrics["standby_age_seconds"] > 0.0
    });
    lab.api.annotate(REQUEST, "plan@1");
    lab.api.annotate(REQUEST, "migrate@queued");
    ends(&lab, "abort@1", "Succeeded", "has turned back");
    eventually("all have their Events", || request_events(&lab).len() == 4);
    let expected =
        ["RolledBack migrate@1", "Succeeded plan@1", "RolledBack migrate@queued", "Succeeded abort@1"];
    assert_eq!(request_events(&lab), expected);
    assert_settled(&lab, "iptables");

    // A command's handover is shown and aborted too, and ended if the command dies.
    let command = || {
        let command = lab.spawn_proxyshift("migrate");
        eventually("the command has armed the node", || {
            command.stdout().contains("The node is armed") && scrape(&lab)["standby_age_seconds"] > 0.0
        });
        command
    };
    let running = command();
    ends(&lab, "abort@2", "Succeeded", "has turned back");
    running.wait().exits(1).says("aborted");
    command().kill();
    eventually("the agent has ended it", || scrape(&lab)[r#"handovers_total{phase="RolledBack"}"#] == 2.0);
    assert_settled(&lab, "iptables");

    // Nothing here can switch back, so the standby serves until someone does.
    arm(&lab, "migrate@stranded");
    lab.start_proxy(Proxy::mode("nftables").config("nftables: {masqueradeAll: true}"));
    ends(&lab, "migrate@stranded", "Failed", "The standby goes on serving");
    assert!(has_standby(&lab));
    lab.start_proxy(Proxy::mode("iptables"));
    eventually("the agent has ended it", || scrape(&lab)[r#"handovers_total{phase="RolledBack"}"#] == 3.0);
    assert_settled(&lab, "iptables");

    arm(&lab, "migrate@2");
    agent.stop().success();
    lab.proxyshift("abort").success();
    agent = start(&pod, "");
    ends(&lab, "migrate@2", "RolledBack", "ended meanwhile");

    arm(&lab, "migrate@3");
    for is_killed in [false, true] {
        let log = if is_killed { agent.kill() } else { agent.stop().success() }.stderr;
        assert!(has_standby(&lab) && !log.contains("still going on"), "{log}");
        agent = start(&pod, "");
        eventually("it is armed again", || agent.stderr().contains("The node is armed"));
        shows(&lab, "migrate@3", "switch", "Taking up");
    }
    lab.stop_proxy();
    eventually("the label follows", || mode_label(&lab).is_null() && total(&scrape(&lab), "mode{") == 0.0);
    assert_eq!(code(&lab, "healthz"), Some(200));
    // kube-proxy needs the API to sync, so the agent is held back until both have had their turn.
    agent.signal(Signal::SIGSTOP);
    lab.start_proxy(Proxy::mode("nftables"));
    lab.api.stop();
    agent.signal(Signal::SIGCONT);
    eventually("it ends without the API", || scrape(&lab)[r#"handovers_total{phase="Succeeded"}"#] == 1.0);
    assert_settled(&lab, "nftables");
    lab.api.start();
    let done = lab.api.agent_outcome("migrate@3");
    assert!(
        done["phase"] == "Succeeded" && done["message"].as_str().unwrap().starts_with("Resumed"),
        "{done:#}"
    );
    clients.lost_nothing();
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_move_that_a_reboot_cut_short_succeeds_only_with_a_sync() {
    let lab = serving_in_iptables_mode();
    let pod = deploy(&lab);
    let agent = start(&pod, "");
    arm(&lab, "migrate");
    agent.kill();

    // As a reboot leaves it: no standby and no journal, and kube-proxy starting in the new mode.
    lab.proxyshift("abort").success();
    lab.api.create([overlong_service()]);
    lab.spawn_proxy(Proxy::mode("nftables"));
    eventually("a sync has failed", || lab.proxy_log().contains("comment too long"));
    let _agent = start(&pod, "--timeout 2s");
    ends(&lab, "migrate", "Failed", "has not synced its Services in nftables mode");
}
