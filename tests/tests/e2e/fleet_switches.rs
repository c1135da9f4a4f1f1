//! The plugin with the other two switches, slots, and an agent that only observes.

use proxyshift_lab::{Lab, NODE_NAME, Process, Proxy, Service, eventually};
use serde_json::{Value, json};

use crate::agent_support::*;

const SLOT: &str = "/apis/coordination.k8s.io/v1/namespaces/proxyshift/leases/proxyshift-slot-0";

fn serving_in_iptables_mode() -> Lab {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab
}

fn start_and_report(lab: &Lab, options: &str) -> Process {
    let agent = start(&deploy(lab), options);
    eventually("the agent reports", || lab.api.annotation("proxyshift.dev/agent"));
    agent
}

fn set_phase(lab: &Lab, node: &str, phase: &str) {
    let status = json!({"schema": 1, "request": "migrate", "phase": phase, "step": "", "message": "", "started": "2026-01-01T00:00:00Z"});
    lab.api.patch(
        &format!("/api/v1/nodes/{node}"),
        json!({"metadata": {"annotations": {STATUS: status.to_string()}}}),
    );
}

fn give_expired_slot_to(lab: &Lab, node: &str) {
    lab.api
        .patch(SLOT, json!({"spec": {"holderIdentity": node, "renewTime": "2026-01-01T00:00:00.000000Z"}}));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_rollout_by_command_checks_drains_waits_for_its_slot_and_resumes() {
    let lab = serving_in_iptables_mode();
    let script = lab.write("switch.sh", lab.restart_command(Proxy::mode("iptables")));
    let _agent = start_and_report(&lab, &format!("--exec 'sh {}'", script.display()));
    let rollout = format!("rollout -l kubernetes.io/hostname={NODE_NAME} --probes none --soak 0 --yes");
    lab.api
        .kubectl(&format!("label node {NODE_NAME} --overwrite kubernetes.io/hostname={NODE_NAME}"))
        .success();

    lab.sh("iptables -P FORWARD DROP");
    plugin(&lab, &rollout).exits(1).says("block forward-policy on").says("Stopped after 0 nodes");
    for options in ["-o json", "-o json --dry-run"] {
        let blocked = plugin(&lab, &format!("{rollout} {options}")).exits(1).json();
        assert!(blocked["findings"].to_string().contains("forward-policy"), "{blocked:#}");
    }
    lab.sh("iptables -P FORWARD ACCEPT");
    eventually("every verdict follows the fix", || plugin(&lab, &format!("{rollout} --dry-run")).code == 0);
    plugin(&lab, "status").success().says("Blocked (now ready)");
    plugin(&lab, "report").success().says("1 not moved");

    // The agent's own pod stands for a workload, whose budget allows no eviction.
    let pod = format!("/api/v1/namespaces/proxyshift/pods/agent-{NODE_NAME}");
    let owner = json!({"apiVersion": "v1", "kind": "ReplicationController", "name": "a", "uid": "1", "controller": true});
    lab.api.patch(&pod, json!({"metadata": {"labels": {"app": "a"}, "ownerReferences": [owner]}}));
    lab.api.patch(&format!("{pod}/status"), json!({"status": {"phase": "Running"}}));
    lab.api
        .kubectl("-n proxyshift create poddisruptionbudget a --selector app=a --min-available 1")
        .success();
    let drained = format!("{rollout} --drain --drain-timeout 1s");
    // No controller has seen the budget, so the API server has kubectl retry for 100 s.
    plugin(&lab, &drained).exits(1).says("could not be drained in time");
    assert_eq!(
        (&lab.api.node()["spec"]["unschedulable"], mode_label(&lab)),
        (&Value::Null, json!("iptables"))
    );
    lab.api.patch(&pod, json!({"metadata": {"ownerReferences": [
        {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "proxyshift", "uid": "2", "controller": true}
    ]}}));

    // An echo pod of another node's probes, which has no controller.
    let (labels, containers) =
        (json!({"proxyshift.dev/fixtures": "a"}), json!([{"name": "a", "image": "a"}]));
    let spec = json!({"nodeName": NODE_NAME, "serviceAccountName": "proxyshift", "containers": containers});
    lab.api.post(
        "/api/v1/namespaces/proxyshift/pods",
        json!({"metadata": {"name": "echo", "labels": labels}, "spec": spec}),
    );

    // A node that has died in the middle of its handover keeps the slot.
    lab.api.post("/api/v1/nodes", json!({"metadata": {"name": "dead"}}));
    set_phase(&lab, "dead", "Running");
    give_expired_slot_to(&lab, "dead");
    lab.api.annotate(REQUEST, "migrate@queued");
    eventually("it waits", || {
        status(&lab)["message"].as_str().is_some_and(|text| {
            text.starts_with("Waiting for a slot, held by dead. dead has stopped renewing")
        })
    });
    assert_eq!(lab.api.ask_agent("abort@queued")["phase"], "Succeeded");
    let first = spawn_plugin(&lab, &drained);
    prints(&first, "Waiting for a slot, held by dead");
    first.kill();
    assert_eq!(lab.api.node()["spec"]["unschedulable"], true);
    let second = spawn_plugin(&lab, &drained);
    prints(&second, "Under way: ");
    set_phase(&lab, "dead", "Failed");
    second.wait().success().says("by the exec switch").says("1 node moved to nftables mode");
    assert_eq!(
        (&lab.api.node()["spec"]["unschedulable"], mode_label(&lab)),
        (&Value::Null, json!("nftables"))
    );
    assert_eq!(lab.api.get(SLOT)["spec"]["holderIdentity"], Value::Null);

    // A rollback waits for a node that is moving, but not for a silent one.
    set_phase(&lab, "dead", "Running");
    let now = lab.sh("date -u +%FT%T.000000Z");
    lab.api.patch(SLOT, json!({"spec": {"holderIdentity": "dead", "renewTime": now.trim()}}));
    let rollback = spawn_plugin(&lab, "rollback --yes -l kubernetes.io/hostname");
    prints(&rollback, "Waiting for a slot, held by dead");
    give_expired_slot_to(&lab, "dead");
    rollback.wait().success().says("1 node moved to iptables mode");
    lab.api.delete("/api/v1/nodes/dead");
    let failing = format!(
        "[ $PROXYSHIFT_MODE = iptables ] || exit 1\n{}",
        lab.restart_command(Proxy::mode("iptables"))
    );
    lab.write("switch.sh", failing);
    plugin(&lab, &rollout).exits(1).says("RolledBack");
    lab.api.ask_agent("verify");
    assert_eq!(plugin(&lab, "status -o json").json()["nodes"][0]["last_move"], "RolledBack");

    lab.write("switch.sh", lab.restart_command(Proxy::mode("iptables")));
    let (labels, down) =
        (json!({"kubernetes.io/hostname": NODE_NAME}), json!([{"type": "Ready", "status": "Unknown"}]));
    lab.api.post(
        "/api/v1/nodes",
        json!({"metadata": {"name": "down", "labels": labels}, "status": {"conditions": down}}),
    );
    plugin(&lab, &rollout)
        .exits(1)
        .says("Stopped after 1 node: these nodes are left: down (It is not Ready)");
    assert_eq!(lab.api.get("/api/v1/nodes/down")["metadata"]["annotations"], Value::Null);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_managed_add_on_is_left_alone_and_armed_for_and_an_observer_changes_nothing() {
    let lab = serving_in_iptables_mode();
    let labels = json!({"k8s-app": "kube-proxy", "eks.amazonaws.com/component": "kube-proxy"});
    let pod = json!({"containers": [{"name": "kube-proxy", "image": "kube-proxy:v1.34.3"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let sets = "/apis/apps/v1/namespaces/kube-system/daemonsets";
    let add_on =
        lab.api.post(sets, json!({"metadata": {"name": "kube-proxy", "labels": labels}, "spec": spec}));
    plugin(&lab, "prepare --yes").success().says("belongs to EKS");
    assert_eq!(lab.api.get(sets)["items"][0]["spec"], add_on["spec"]);

    let observer = start_and_report(&lab, "--observe-only");
    for request in ["migrate", "cleanup", "restore", "rollback", "abort"] {
        let refused = lab.api.ask_agent(request);
        assert!(
            refused["phase"] == "Blocked" && refused["message"].to_string().contains("--observe-only"),
            "{refused}"
        );
    }
    assert_eq!(lab.api.ask_agent("check")["phase"], "Succeeded");
    plugin(&lab, "rollout --yes").exits(1).says("only observe");
    observer.stop();

    let agent = start_and_report(&lab, "");
    eventually("it takes changes", || {
        lab.api.annotation("proxyshift.dev/agent").unwrap().contains("\"observe_only\":false")
    });
    lab.api.post("/api/v1/nodes", json!({"metadata": {"name": "bare", "labels": {"bare": ""}}}));
    plugin(&lab, "rollout --yes -l '!bare'").exits(1).says("would not be armed: bare");
    lab.api.delete("/api/v1/nodes/bare");
    let (watch, rollout) = (spawn_plugin(&lab, "status --watch"), spawn_plugin(&lab, "rollout --yes"));
    prints(&rollout, "aws eks update-addon");
    prints(&rollout, "rollout restart daemonset kube-proxy");
    prints(&watch, "Waiting for kube-proxy's restart");
    assert!(lab.sh("nft list tables").contains("ip proxyshift\n"));
    assert_eq!(lab.api.get(SLOT)["spec"]["holderIdentity"], Value::Null);
    plugin(&lab, "uninstall --yes").exits(1).says("still need their agents");
    lab.start_proxy(Proxy::mode("nftables"));
    rollout.wait().success().says("1 node moved to nftables mode");
    prints(&watch, "1 on nftables");

    agent.stop();
    let long_ago =
        |kind| json!({"type": kind, "status": "False", "lastHeartbeatTime": "2026-01-01T00:00:00Z"});
    let conditions = ["KubeProxyResidue", "NFTablesMigrationBlocked"].map(long_ago);
    lab.api
        .patch(&format!("/api/v1/nodes/{NODE_NAME}/status"), json!({"status": {"conditions": conditions}}));
    plugin(&lab, "status -o yaml").success().says("agent: stale");
    plugin(&lab, "verify --yes").exits(3);
    plugin(&lab, "status --as nobody").exits(3).says("forbidden");
    plugin(&lab, "status --context missing").exits(3);

    plugin(&lab, "uninstall --yes").success();
    assert!(!lab.api.node().to_string().contains("proxyshift.dev/"));
    assert_eq!(
        lab.api.request("GET", "/apis/rbac.authorization.k8s.io/v1/clusterroles/proxyshift", None).status,
        404
    );
}
