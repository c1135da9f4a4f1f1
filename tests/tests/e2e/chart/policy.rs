//! What the manifest lets an agent's token do.

use std::thread;

use proxyshift_lab::{Lab, NODE_NAME, Response, eventually};
use serde_json::{Map, Value, json};

use crate::agent_support::{Account, deploy_on};

const NODE: &str = "/api/v1/nodes/node1";
const STATUS: &str = "/api/v1/nodes/node1/status";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/proxyshift/leases";

#[track_caller]
fn allowed(answer: Response) {
    assert!(answer.ok(), "{}", answer.body);
}

#[track_caller]
fn denied(answer: Response, cause: &str) {
    let message = answer.body["message"].as_str().unwrap_or("it was allowed");
    assert!(
        answer.status == 403 && message.contains(cause),
        "expected {cause:?}: {} {message}",
        answer.status
    );
}

fn metadata(field: &str, value: Value) -> Value {
    json!({"metadata": {field: value}})
}

fn condition(condition: Value) -> Value {
    json!({"status": {"conditions": [condition]}})
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn an_agent_writes_only_its_own_keys_of_its_own_node() {
    let lab = Lab::new();
    deploy_on(&lab, "node2");
    let agent = Account::on(&lab, "proxyshift", NODE_NAME);
    let unbound = Account::unbound(&lab, "proxyshift");
    for account in [&unbound, &Account::on(&lab, "proxyshift", "node2")] {
        let mode = metadata("labels", json!({"proxyshift.dev/mode": "ipvs"}));
        denied(account.send("PATCH", STATUS, &mode), "only the Node that its token names");
    }
    own_keys(&lab, &agent);
    fill(&lab);
    own_keys(&lab, &agent);
    foreign_keys(&agent);
    beside_a_kubelet(&lab, &agent);
    events(&agent, &unbound);
    slots(&lab, &agent, &unbound);
    reading(&agent);
    spec(&lab, &agent);
}

/// Far larger than a real Node, for the sake of CEL's cost limit.
fn fill(lab: &Lab) {
    let key = |n| (format!("feature.node.kubernetes.io/feature-{n}"), json!("x".repeat(20)));
    let mut keys: Map<_, _> = (0..500).map(key).collect();
    keys.extend([("pool".into(), json!("a")), ("proxyshift.dev/request".into(), json!("check"))]);
    let finalizers = ["example.com/hold"];
    lab.api.patch(NODE, json!({"metadata": {"labels": keys, "annotations": keys, "finalizers": finalizers}}));
    let image = |n| json!({"names": [format!("example.com/image-{n}@sha256:{n:064}")], "sizeBytes": n});
    let kinds = (0..40).map(|n| format!("Problem{n}")).chain(["Ready".into()]);
    let status = json!({
        "images": (1..=200).map(image).collect::<Value>(),
        "conditions": kinds.map(|kind| json!({"type": kind, "status": "True"})).collect::<Value>(),
        "capacity": {"cpu": "2", "memory": "4Gi"},
        "nodeInfo": {"kernelVersion": "6.1.0"},
    });
    lab.api.patch(STATUS, json!({"status": status}));
}

/// Adds, changes and removes each.
fn own_keys(lab: &Lab, agent: &Account<'_>) {
    for (value, status) in [(json!("ipvs"), "True"), (json!("nftables"), "False"), (Value::Null, "")] {
        let conditions = ["KubeProxyResidue", "NFTablesMigrationBlocked"].map(|kind| match status {
            "" => json!({"type": kind, "$patch": "delete"}),
            _ => json!({"type": kind, "status": status}),
        });
        let labels = json!({"proxyshift.dev/mode": value, "proxyshift.dev/kube-proxy": value});
        let annotations = json!({"proxyshift.dev/status": value, "proxyshift.dev/agent": value});
        let change = json!({"metadata": {"labels": labels, "annotations": annotations}, "status": {"conditions": conditions}});
        allowed(agent.send("PATCH", STATUS, &change));
        assert_eq!(lab.api.node()["metadata"]["labels"]["proxyshift.dev/kube-proxy"], value);
    }
}

fn foreign_keys(agent: &Account<'_>) {
    let owner = json!([{"apiVersion": "v1", "kind": "Namespace", "name": "default", "uid": "1"}]);
    for (change, cause) in [
        (metadata("labels", json!({"node-role.kubernetes.io/control-plane": ""})), "no label"),
        (metadata("labels", json!({"pool": "b"})), "no label"),
        (metadata("labels", json!({"pool": null})), "no label"),
        (metadata("labels", json!({"pool": null, "proxyshift.dev/mode": "ipvs"})), "no label"),
        (metadata("labels", json!({"pool": null, "another": "a"})), "no label"),
        (metadata("labels", Value::Null), "no label"),
        (metadata("labels", json!({"proxyshift.dev/status": "1"})), "no label"),
        (metadata("annotations", json!({"proxyshift.dev/request": "migrate"})), "no annotation"),
        (metadata("annotations", json!({"proxyshift.dev/request": null})), "no annotation"),
        (metadata("annotations", json!({"proxyshift.dev/waive": "kernel"})), "no annotation"),
        (metadata("annotations", json!({"proxyshift.dev/soak": "0"})), "no annotation"),
        (metadata("annotations", json!({"pool": "b"})), "no annotation"),
        (metadata("finalizers", json!(["example.com/another"])), "no metadata"),
        (metadata("finalizers", Value::Null), "no metadata"),
        (metadata("ownerReferences", owner), "no metadata"),
        (condition(json!({"type": "Ready", "status": "False"})), "no condition"),
        (condition(json!({"type": "Ready", "$patch": "delete"})), "no condition"),
        (condition(json!({"type": "NetworkUnavailable", "status": "True"})), "no condition"),
        (json!({"status": {"capacity": {"cpu": "64"}}}), "no part of the status"),
        (json!({"status": {"addresses": [{"type": "Hostname", "address": "a"}]}}), "no part of the status"),
        (json!({"status": {"nodeInfo": {"kernelVersion": "7"}}}), "no part of the status"),
        (json!({"status": {"images": null}}), "no part of the status"),
        (json!({"status": {"volumesInUse": ["disk"]}}), "no part of the status"),
    ] {
        denied(agent.send("PATCH", STATUS, &change), cause);
    }
}

fn beside_a_kubelet(lab: &Lab, agent: &Account<'_>) {
    thread::scope(|scope| {
        scope.spawn(|| {
            for n in 0..10 {
                let change = json!({"type": "KubeProxyResidue", "status": "True", "message": n.to_string()});
                allowed(agent.send("PATCH", STATUS, &condition(change)));
            }
        });
        for n in 1..=10 {
            let ready = json!([{"type": "Ready", "status": "True", "message": n.to_string()}]);
            let status = json!({"conditions": ready, "capacity": {"pods": n}});
            lab.api.patch(STATUS, json!({"metadata": {"labels": {"beat": n.to_string()}}, "status": status}));
        }
    });
}

fn events(agent: &Account<'_>, unbound: &Account<'_>) {
    let record = |account: &Account<'_>, about: Value, related: Value| {
        let event = json!({"metadata": {"generateName": "e"}, "involvedObject": about, "related": related});
        account.send("POST", "/api/v1/namespaces/default/events", &event)
    };
    let [own, other] = [NODE_NAME, "node2"].map(|name| json!({"kind": "Node", "name": name}));
    eventually("the policy applies", || !record(agent, other.clone(), Value::Null).ok());
    allowed(record(agent, own.clone(), Value::Null));
    for (account, about, related) in [
        (agent, other.clone(), Value::Null),
        (agent, own.clone(), other),
        (agent, json!({"kind": "Pod", "namespace": "default", "name": NODE_NAME}), Value::Null),
        (unbound, own, Value::Null),
        (unbound, json!({"kind": "Node"}), Value::Null),
    ] {
        denied(record(account, about, related), "Events only about the Node");
    }
}

fn slots(lab: &Lab, agent: &Account<'_>, unbound: &Account<'_>) {
    let path = format!("{LEASES}/proxyshift-slot-0");
    let write = |account: &Account<'_>, holder: Value, finalizers: Value| {
        let mut lease = agent.send("GET", &path, &Value::Null).body;
        lease["spec"] = json!({"holderIdentity": holder});
        lease["metadata"]["finalizers"] = finalizers;
        account.send("PUT", &path, &lease)
    };
    eventually("the policy applies", || !write(agent, json!("node2"), Value::Null).ok());
    denied(write(agent, json!("node2"), Value::Null), "a slot only to");
    denied(write(unbound, Value::Null, Value::Null), "a slot only to");
    denied(write(agent, json!(NODE_NAME), json!(["example.com/hold"])), "a slot's metadata");
    // An abandoned slot passes on.
    lab.api.patch(&path, json!({"spec": {"holderIdentity": "node2"}}));
    for holder in [json!(NODE_NAME), json!(""), Value::Null] {
        allowed(write(agent, holder, Value::Null));
    }
    let another = json!({"metadata": {"name": "proxyshift-slot-1"}});
    denied(agent.send("POST", LEASES, &another), "cannot create");
    denied(agent.send("PUT", &format!("{LEASES}/proxyshift-slot-1"), &another), "cannot update");
    denied(agent.send("DELETE", &path, &json!({})), "cannot delete");
}

fn reading(agent: &Account<'_>) {
    for (group, kind) in [("api/v1", "configmaps"), ("apis/apps/v1", "daemonsets")] {
        let get = |name: &str| {
            agent.send("GET", &format!("/{group}/namespaces/kube-system/{kind}{name}"), &Value::Null)
        };
        for mode in ["", "-iptables", "-ipvs", "-nftables"] {
            assert_eq!(get(&format!("/kube-proxy{mode}")).status, 404);
        }
        denied(get("/coredns"), "cannot get");
        denied(get(""), "cannot list");
    }
}

/// RBAC refuses it, the status subresource drops it, and the policy holds if someone widens the role.
fn spec(lab: &Lab, agent: &Account<'_>) {
    let taint = json!({"spec": {"taints": [{"key": "mine", "effect": "NoExecute"}]}});
    denied(agent.send("PATCH", NODE, &taint), "cannot patch");
    agent.send("PATCH", STATUS, &taint);
    assert!(!lab.api.node()["spec"].to_string().contains("mine"));

    let wider = json!({"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]}]});
    lab.api.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles/proxyshift", wider);
    eventually("the role is wider", || agent.send("PATCH", NODE, &json!({})).ok());
    for change in [taint, json!({"spec": {"unschedulable": true}})] {
        denied(agent.send("PATCH", NODE, &change), "a Node's spec");
    }
}
