//! The plugin and the controller on a cluster of the largest size that Kubernetes supports.

use std::{
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::cost::Cost;
use crate::{Lab, eventually};

const NODES: usize = 5000;

pub(super) fn status(runs: usize) {
    let lab = Lab::new();
    lab.api.batch((0..NODES).map(|n| ("POST", "/api/v1/nodes".to_owned(), node(n))));
    let plugin = r#""$(dirname "$(readlink -f bin/proxyshift)")/kubectl-proxyshift" status"#;
    for (name, command) in [("kubectl proxyshift status", plugin), ("kubectl get nodes", "kubectl get nodes")]
    {
        let cost = Cost::median(runs, || Cost::of(&lab, command));
        println!("`{name}` on {NODES} Nodes: {cost}");
    }
}

/// This plays the agents of the few nodes that have yet to move.
pub(super) fn controller() {
    const MOVES: usize = 30;
    const ROLLOUTS: &str = "/apis/proxyshift.dev/v1alpha1/proxyrollouts";
    let lab = Lab::new();
    let now = lab.sh("date -u -d '+1 hour' +%FT%TZ");
    let with_agent = |n| {
        let mut node = node(n);
        node["status"]["conditions"][0]["status"] = json!("True");
        node["status"]["conditions"][4]["lastHeartbeatTime"] = json!(now.trim());
        if n < MOVES {
            let metadata = &mut node["metadata"];
            (metadata["labels"]["proxyshift.dev/mode"], metadata["labels"]["pool"]) =
                (json!("ipvs"), json!("old"));
            metadata["annotations"]["proxyshift.dev/agent"] = json!(r#"{"schema":1,"exec":true}"#);
        }
        ("POST", "/api/v1/nodes".to_owned(), node)
    };
    lab.api.delete(&format!("/api/v1/nodes/{}", crate::NODE_NAME));
    lab.api.batch((0..NODES).map(with_agent));
    lab.api.apply(include_str!("../../../deploy/proxyshift.yaml"));
    eventually("the kind is served", || lab.api.request("GET", ROLLOUTS, None).ok());
    let kubeconfig = lab.api.unbound_kubeconfig_for("proxyshift", "proxyshift-controller");
    let process = lab.env("KUBECONFIG", kubeconfig).spawn_proxyshift("controller");
    let writes = || {
        let counted = r#"^apiserver_request_total.*resource="(nodes|proxyrollouts)".*verb="(PATCH|PUT)""#;
        let page = lab.sh(&format!("kubectl get --raw /metrics | grep -E '{counted}' || true"));
        page.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>()
    };
    let (before, mut ended, mut gaps) = (writes(), None::<Instant>, Vec::new());
    let spec = json!({"target": {"mode": "nftables"}});
    lab.api.post(ROLLOUTS, json!({"apiVersion": "proxyshift.dev/v1alpha1", "kind": "ProxyRollout", "metadata": {"name": "a"}, "spec": spec}));
    for path in (0..MOVES).map(|n| format!("/api/v1/nodes/node-{n:04}")) {
        let request = eventually("the node is asked", || {
            lab.api.get(&path)["metadata"]["annotations"]["proxyshift.dev/request"]
                .as_str()
                .map(str::to_owned)
        });
        gaps.extend(ended.map(|ended| ended.elapsed()));
        let status = json!({"schema": 1, "request": request, "phase": "Succeeded", "step": "done", "message": "", "started": now.trim()});
        let metadata = json!({"labels": {"proxyshift.dev/mode": "nftables"}, "annotations": {"proxyshift.dev/status": status.to_string()}});
        ended = Some(Instant::now());
        lab.api.patch(&path, json!({"metadata": metadata}));
    }
    eventually("it is complete", || lab.api.get(&format!("{ROLLOUTS}/a"))["status"]["phase"] == "Complete");
    let moved = writes();
    thread::sleep(Duration::from_secs(30));
    gaps.sort();
    let memory = lab.sh(&format!("grep -E 'VmHWM|VmRSS' /proc/{}/status | tr -s ' \t\n' ' '", process.pid()));
    println!("The controller on {NODES} Nodes: {memory}");
    println!(
        "{} writes for {MOVES} moves, and {} in 30 s of rest",
        moved - before - MOVES as f64,
        writes() - moved
    );
    println!(
        "From one node's end to the next one's request: {:.2?}, at worst {:.2?}",
        gaps[gaps.len() / 2],
        gaps[gaps.len() - 1]
    );
}

/// About 16 KiB: a kubelet's 50 images, and an agent's status after a move.
fn node(n: usize) -> Value {
    let image = |i| json!({"names": [format!("images/app-{i}@sha256:{i:064}"), format!("images/app-{i}:v1")], "sizeBytes": 1 << 27});
    let mut labels = Value::from_iter((0..20).map(|i| (format!("example/label-{i}"), "value")));
    (labels["pool"], labels["proxyshift.dev/mode"]) = (json!(format!("pool-{}", n % 20)), json!("nftables"));
    let steps = vec![json!({"step": "compare", "seconds": 1.5, "ok": true, "detail": "x".repeat(200)}); 12];
    let time = "2026-01-01T00:00:00Z";
    let status = json!({
        "schema": 1, "request": "migrate", "phase": "Succeeded", "step": "done", "message": "Moved.",
        "started": time, "finished": time, "summary": {"steps": steps},
    });
    let finding = json!({"id": "known-bugs", "status": "warn", "summary": "x".repeat(240)});
    let record = json!({"schema": 1, "kube_proxies": 1, "findings": vec![finding; 6]});
    let condition =
        |kind| json!({"type": kind, "status": "False", "reason": "Fine", "lastHeartbeatTime": time});
    let conditions =
        ["Ready", "MemoryPressure", "DiskPressure", "KubeProxyResidue", "NFTablesMigrationBlocked"]
            .map(condition);
    json!({
        "metadata": {
            "name": format!("node-{n:04}"),
            "labels": labels,
            "annotations": {"proxyshift.dev/status": status.to_string(), "proxyshift.dev/agent": record.to_string()},
        },
        "status": {"images": Vec::from_iter((0..50).map(image)), "conditions": conditions},
    })
}
