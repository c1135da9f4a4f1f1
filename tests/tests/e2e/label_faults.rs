//! The label switch, while the label cannot be set. The test acts for the DaemonSet controller and the kubelet.

use proxyshift_lab::{Fault, Lab, NODE_NAME, Proxy, Relay, eventually};
use serde_json::{Value, json};

use crate::{
    agent_support::*,
    handover::{Clients, assert_settled},
    handover_faults::serving_in_iptables_mode,
};

/// Gives the running kube-proxy a DaemonSet and a ConfigMap, and splits them.
fn split(lab: &Lab) {
    lab.api.kubectl("-n kube-system create configmap kube-proxy --from-file=kube-proxy.yaml").success();
    let labels = json!({"k8s-app": "kube-proxy"});
    let container = json!({
        "name": "kube-proxy",
        "image": "kube-proxy:v1.34.3",
        "command": ["kube-proxy", "--config=/config/kube-proxy.yaml"],
        "volumeMounts": [{"name": "config", "mountPath": "/config"}],
    });
    let pod = json!({"containers": [container], "volumes": [{"name": "config", "configMap": {"name": "kube-proxy"}}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    lab.api.post(
        "/apis/apps/v1/namespaces/kube-system/daemonsets",
        json!({"metadata": {"name": "kube-proxy", "labels": labels}, "spec": spec}),
    );
    plugin(lab, "prepare --yes").success();
}

fn label(lab: &Lab) -> Value {
    lab.api.node()["metadata"]["labels"]["proxyshift.dev/kube-proxy"].clone()
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn the_label_is_set_after_a_silent_watch_refusals_and_a_missing_node() {
    let lab = serving_in_iptables_mode();
    let relay = Relay::new(&deploy(&lab));
    split(&lab);
    // Its first watch never opens, so the agent sees the request only by giving that watch up.
    relay.inject("watch=true", 1, Fault::Hang);
    let agent = start(&relay.host, "");
    eventually("the watch hangs", || relay.is_spent());
    let clients = Clients::start(&lab);
    let logs = |words: [&str; 2]| {
        let holds_both = |line: &str| words.iter().all(|word| line.contains(word));
        eventually(&format!("the agent logs {words:?}"), || agent.stderr().lines().any(holds_both));
    };

    relay.inject("PATCH", usize::MAX, Fault::Answer(409));
    lab.api.annotate(REQUEST, "migrate");
    logs(["cannot set the label yet", "409"]);
    relay.inject("/status", usize::MAX, Fault::Answer(404));
    relay.heal("PATCH");
    logs(["cannot set the label yet", "404"]);
    assert_eq!(label(&lab), Value::Null);

    let old = lab.api.node();
    lab.api.delete(&format!("/api/v1/nodes/{NODE_NAME}"));
    relay.heal("/status");
    logs(["cannot set the label", "there is no Node"]);
    let status = json!({"addresses": old["status"]["addresses"]});
    lab.api.post(
        "/api/v1/nodes",
        json!({"metadata": {"name": NODE_NAME}, "spec": old["spec"], "status": status}),
    );
    eventually("the label is set", || label(&lab) == "nftables");

    lab.start_proxy(Proxy::mode("nftables"));
    let outcome = lab.api.agent_outcome("migrate");
    assert_eq!(outcome["phase"], "Succeeded", "{outcome:#}");
    assert_settled(&lab, "nftables");
    clients.lost_nothing();
}
