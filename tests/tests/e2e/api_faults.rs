//! The agent, when the API server or the cluster misbehaves.

use std::time::Duration;

use proxyshift_lab::{Backend, Fault, Lab, NODE_NAME, Proxy, Relay, eventually};
use serde_json::{Value, json};

use crate::{
    agent_support::*,
    handover::{Clients, assert_settled, services},
    handover_faults::serving_in_iptables_mode,
};

const SLOT: &str = "/apis/coordination.k8s.io/v1/namespaces/proxyshift/leases/proxyshift-slot-0";
const ALWAYS: usize = usize::MAX;

/// The option for a switch that waits while the file `hold` exists, and adds each mode to `switched`.
fn counted_switch(lab: &Lab) -> String {
    let (dir, restart) = (lab.dir().display(), lab.restart_command(Proxy::mode("iptables")));
    let script = format!(
        "echo $PROXYSHIFT_MODE >>{dir}/switched\nwhile [ -e {dir}/hold ]; do sleep 0.1; done\n{restart}\n"
    );
    lab.write("switched", "");
    format!("--exec 'sh {}'", lab.write("switch.sh", script).display())
}

fn switched(lab: &Lab) -> String {
    std::fs::read_to_string(lab.path("switched")).unwrap()
}

fn slot_holder(lab: &Lab) -> Value {
    lab.api.get(SLOT)["spec"]["holderIdentity"].clone()
}

#[track_caller]
fn has_run(lab: &Lab, requests: &[&str]) {
    let expected: Vec<_> = requests.iter().map(|request| format!("Succeeded {request}")).collect();
    eventually("each request has its Event", || request_events(lab).len() >= expected.len());
    assert_eq!(request_events(lab), expected);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_move_runs_once_through_throttling_conflicts_lost_answers_and_silence() {
    let lab = serving_in_iptables_mode();
    let relay = Relay::new(&deploy(&lab));
    relay.inject("daemonsets", 1, Fault::Answer(500));
    let _agent = start(&relay.host, &counted_switch(&lab));
    eventually("the DaemonSets are read again", || relay.calls("daemonsets").len() > 1);
    let clients = Clients::start(&lab);

    // The request comes while no watch works, and the first writes of its status fail.
    relay.inject("watch=true", ALWAYS, Fault::Expire);
    eventually("the watch has expired", || {
        relay.cut_watches();
        relay.calls("watch=true").iter().any(|call| call.fault.is_some())
    });
    relay.inject("POST", ALWAYS, Fault::Throttle(4));
    for fault in [Fault::Throttle(4), Fault::Answer(409), Fault::LoseAnswer] {
        relay.inject("PATCH", 1, fault);
    }
    assert_eq!(lab.api.ask_agent("plan@1")["phase"], "Succeeded");
    eventually("the Event is refused", || relay.calls("POST").iter().any(|call| call.fault.is_some()));
    relay.heal("POST");
    relay.heal("watch=true");

    // An API server that cannot tell whether there are slots lets nobody go ahead.
    relay.inject("leases", ALWAYS, Fault::Answer(500));
    lab.api.annotate(REQUEST, "migrate@1");
    shows(
        &lab,
        "migrate@1",
        "prepare",
        "Waiting for a slot (cannot read a slot: the API server answered 500",
    );
    assert_eq!(switched(&lab), "");
    lab.write("hold", "");
    for fault in [Fault::Throttle(1), Fault::Answer(409), Fault::LoseAnswer] {
        relay.inject("PUT", 1, fault);
    }
    relay.heal("leases");
    let message = shows(&lab, "migrate@1", "switch", "");
    assert!(relay.is_spent() && slot_holder(&lab) == NODE_NAME && !message.contains("slot"), "{message}");

    // The server falls silent for the agent, which ends the move alone and tells of it later.
    relay.inject("", ALWAYS, Fault::Hang);
    lab.sh("rm hold");
    eventually("the move ends", || total(&scrape(&lab), r#"handovers_total{phase="Succeeded"}"#) == 1.0);
    assert_settled(&lab, "nftables");
    assert_eq!(slot_holder(&lab), NODE_NAME);
    relay.inject("PUT", 1, Fault::Answer(409));
    relay.inject("POST", 1, Fault::LoseAnswer);
    relay.heal("");
    assert_eq!(lab.api.agent_outcome("migrate@1")["phase"], "Succeeded");
    eventually("the slot is given up", || slot_holder(&lab).is_null() && relay.is_spent());
    has_run(&lab, &["plan@1", "migrate@1"]);
    assert_eq!((switched(&lab), mode_label(&lab)), ("nftables\n".into(), json!("nftables")));
    clients.lost_nothing();

    // A busy machine can only lengthen these pauses.
    for kind in ["watch=true", "PATCH", "POST", "PUT"] {
        for pair in relay.calls(kind).windows(2) {
            let least = match pair[0].fault {
                Some(Fault::Throttle(seconds)) => Duration::from_secs(seconds.into()),
                Some(Fault::Answer(_) | Fault::Expire) => Duration::from_millis(100),
                _ => Duration::ZERO,
            };
            assert!(pair[1].at - pair[0].at >= least, "{pair:#?}");
        }
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn requests_outlive_a_dead_slot_holder_a_new_node_rival_commands_and_kills() {
    let lab = Lab::new();
    lab.api.create(services());
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    lab.start_proxy(Proxy::mode("nftables"));
    let has_residue = || lab.sh("iptables-legacy-save; ip6tables-legacy-save").contains(":KUBE-SERVICES");
    let (pod, options) = (deploy(&lab), format!("--slots-namespace proxyshift {}", counted_switch(&lab)));
    let clients = Clients::start(&lab);

    // Whoever cleans up with this PATH is killed between the two families: first the agent, then a command.
    lab.write("fatal/ip6tables-legacy-restore", "#!/bin/sh\n[ $1 = --version ] || kill -KILL $PPID\n");
    let doomed = pod.env("PATH", lab.sh("chmod +x fatal/*; printf %s \"$PWD/fatal:$PATH\""));
    let agent = start(&doomed, &options);
    lab.api.annotate(REQUEST, "cleanup@1");
    agent.wait().exits(128 + 9);
    assert!(has_residue() && status(&lab)["phase"] != "Succeeded");
    let agent = start(&pod, &options);
    let done = lab.api.agent_outcome("cleanup@1");
    assert!(
        done["message"].to_string().contains("finished the interrupted cleanup") && !has_residue(),
        "{done:#}"
    );
    assert!(lab.api.ask_agent("restore@1")["phase"] == "Succeeded" && has_residue());
    doomed.proxyshift("cleanup --apply").exits(128 + 9);
    eventually("the agent has finished the command's work", || !has_residue() && residue(&lab) == "False");

    // The holder's Node was made again and says nothing yet, so its handover may still be running.
    lab.api.post("/api/v1/nodes", json!({"metadata": {"name": "dead"}}));
    lab.api
        .patch(SLOT, json!({"spec": {"holderIdentity": "dead", "renewTime": "2020-01-01T00:00:00.000000Z"}}));
    lab.api.annotate(REQUEST, "migrate:iptables");
    let advice = shows(&lab, "migrate:iptables", "prepare", "held by dead. dead has stopped renewing");
    assert_eq!(switched(&lab), "");
    lab.write("hold", "");
    lab.sh(advice.split('`').nth(1).expect("the status names a command"));
    let message = shows(&lab, "migrate:iptables", "switch", "");
    assert!(slot_holder(&lab) == NODE_NAME && !message.contains("slot"), "{message}");

    for command in ["cleanup --apply", "restore", "migrate --to iptables --exec false", "rollback"] {
        lab.proxyshift(command).exits(1).says("another proxyshift is changing this node");
    }

    // The Node comes back from an old copy, whose request has run.
    let (path, old) = (format!("/api/v1/nodes/{NODE_NAME}"), lab.api.node());
    lab.api.delete(&path);
    eventually("the agent misses its Node", || code(&lab, "readyz") == Some(503));
    let metadata = json!({"name": NODE_NAME, "annotations": {REQUEST: "restore@1"}});
    let status = json!({"addresses": old["status"]["addresses"]});
    let new =
        lab.api.post("/api/v1/nodes", json!({"metadata": metadata, "spec": old["spec"], "status": status}));
    shows(&lab, "migrate:iptables", "switch", "");

    // The switch command outlives the agent, and the next one finds kube-proxy restarted.
    let proxy = lab.proxy_pid();
    agent.kill();
    lab.sh("rm hold");
    eventually("kube-proxy is replaced", || lab.proxy_pid().is_some_and(|pid| Some(pid) != proxy));
    lab.wait_for_proxy();
    eventually("the guard has yielded", || !lab.sh("nft list tables").contains("ip proxyshift\n"));
    let _agent = start(&pod, &options);
    assert_eq!(lab.api.agent_outcome("restore@1")["step"], "repeated");
    has_run(&lab, &["cleanup@1", "restore@1", "migrate:iptables"]);
    assert_settled(&lab, "iptables");
    assert_eq!((switched(&lab), slot_holder(&lab)), ("iptables\n".into(), Value::Null));
    assert_eq!((mode_label(&lab), residue(&lab)), (json!("iptables"), json!("False")));
    assert!(condition(&lab, "NFTablesMigrationBlocked")["reason"].is_string());
    let events = lab.api.get("/api/v1/namespaces/default/events?fieldSelector=reason%3DRequestSucceeded");
    let moved = &events["items"][2];
    assert!(moved["message"].to_string().contains("Resumed after the agent restarted"), "{moved:#}");
    assert_eq!(moved["involvedObject"]["uid"], new["metadata"]["uid"]);
    clients.lost_nothing();
}
