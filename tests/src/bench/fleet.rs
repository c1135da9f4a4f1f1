//! The plugin on a cluster of the largest size that Kubernetes supports.

use serde_json::{Value, json};

use super::cost::Cost;
use crate::Lab;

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
