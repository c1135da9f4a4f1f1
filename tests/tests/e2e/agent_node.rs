//! The agent and the API server.

use std::{thread::sleep, time::Duration};

use proxyshift_lab::{Api, Lab, NODE_NAME, Proxy, eventually};
use serde_json::{Value, json};

use crate::agent_support::*;

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_node_is_written_only_when_it_is_wrong() {
    let lab = Lab::new();
    let path = format!("/api/v1/nodes/{NODE_NAME}");
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    lab.api.patch(&format!("{path}/status"), ready);
    lab.start_proxy(Proxy::mode("iptables"));
    let pod = deploy(&lab);
    pod.try_sh("kubectl cordon node1").exits(1).says("Forbidden");
    let agent = start(&pod, "--log-format JSON");
    assert_eq!(lab.api.ask_agent("plan")["phase"], "Succeeded");
    let is_right =
        || mode_label(&lab) == "iptables" && residue(&lab) == "False" && status(&lab)["request"] == "plan";
    assert!(is_right(), "{}", lab.api.node());
    assert_eq!(condition(&lab, "Ready")["status"], "True");

    // Neither idling, others' writes nor a restart is a reason to write.
    let log = agent.stop().success().stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["message"] == "request ended" && line["phase"] == "Succeeded"),
        "{log}"
    );
    let writes = status_writes(&lab);
    assert!(writes >= 2.0);
    let _agent = start(&pod, "");
    lab.api.annotate("example.com/other", "1");
    sleep(Duration::from_secs(12));
    assert_eq!(status_writes(&lab), writes);

    lab.api.patch(&path, json!({"metadata": {"labels": {"proxyshift.dev/mode": "ipvs"}}}));
    eventually("the label is put right", is_right);

    lab.api.delete(&path);
    eventually("the agent misses its Node", || code(&lab, "readyz") == Some(503));
    lab.api.post("/api/v1/nodes", json!({"metadata": {"name": NODE_NAME}}));
    eventually("the new Node is filled in", is_right);

    lab.api.stop();
    eventually("the agent misses the API", || total(&scrape(&lab), r#"source_up{source="api"}"#) == 0.0);
    lab.stop_proxy();
    lab.api.start();
    eventually("the Node shows no mode", || mode_label(&lab).is_null() && residue(&lab) == "Unknown");
    assert_eq!(lab.api.ask_agent("nonsense")["phase"], "Rejected");
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_pod_reaches_the_api_server_without_the_kubernetes_service() {
    let lab = Lab::new();
    lab.start_proxy(Proxy::mode("nftables"));
    deploy(&lab).sh(r#"account=/var/run/secrets/kubernetes.io/serviceaccount; mkdir -p $account
        kubectl config view --raw -o 'jsonpath={.users[0].user.token}' >$account/token
        cp pki/apiserver.crt $account/ca.crt; printf proxyshift >$account/namespace"#);
    // Nothing listens at this stand-in for the Service.
    let pod = lab.env("KUBECONFIG", "").env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    let pod = pod.env("KUBERNETES_SERVICE_PORT", "1").env("NODE_NAME", NODE_NAME);
    start(&pod, "").stop().success().says(Api::URL);

    lab.stop_proxy();
    start(&pod, "").stop().success().says(Api::URL);

    let agent = pod.spawn_proxyshift("agent --state-dir forgotten");
    eventually("it names the cure", || agent.stderr().contains("set --api-server"));
    agent.stop().success();
    start(&pod, "--state-dir forgotten --api-server 192.168.50.1:6443").stop().success();

    lab.env("KUBECONFIG", "").proxyshift("agent").exits(1).says("--standalone");
    lab.env("KUBECONFIG", "missing").proxyshift("agent").exits(1).says("missing");
}
