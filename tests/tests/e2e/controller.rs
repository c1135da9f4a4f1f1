//! The controller under the manifest's own account, with a real agent and a real Prometheus.

use std::time::Duration;

use proxyshift_lab::{Host, Lab, NODE_NAME, Process, Proxy, Service, eventually, provision};
use serde_json::{Value, json};

use crate::agent_support::*;

const ROLLOUTS: &str = "/apis/proxyshift.dev/v1alpha1/proxyrollouts";
const HEALTH: &str = include_str!("../../../deploy/gitops/argocd-health.lua");
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/proxyshift/leases/proxyshift-controller";

fn account(lab: &Lab) -> Host {
    eventually("the kind is served", || lab.api.request("GET", ROLLOUTS, None).ok());
    lab.ext.env("KUBECONFIG", lab.api.unbound_kubeconfig_for("proxyshift", "proxyshift-controller"))
}

fn controller(account: &Host, identity: &str) -> Process {
    account.spawn_proxyshift(&format!("controller --identity {identity}"))
}

fn rollout(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "proxyshift.dev/v1alpha1", "kind": "ProxyRollout", "metadata": {"name": name}, "spec": spec})
}

/// Changes the spec, and gives the resource once it has this phase and says these words.
#[track_caller]
fn after(lab: &Lab, spec: Value, phase: &str, words: &str) -> Value {
    let path = format!("{ROLLOUTS}/a");
    lab.api.patch(&path, json!({"spec": spec}));
    eventually(&format!("it is {phase} and says \"{words}\""), || {
        let object = lab.api.get(&path);
        let status = &object["status"];
        let is_current = status["observedGeneration"] == object["metadata"]["generation"];
        (is_current && status["phase"] == phase && status.to_string().contains(words)).then_some(object)
    })
}

/// What Argo CD's Lua makes of it.
fn health(lab: &Lab, object: &Value) -> String {
    fn lua(value: &Value) -> String {
        match value {
            Value::Object(fields) => format!(
                "{{{}}}",
                String::from_iter(fields.iter().map(|(key, field)| format!("[{key:?}]={},", lua(field))))
            ),
            Value::Array(items) => {
                format!("{{{}}}", String::from_iter(items.iter().map(|item| lua(item) + ",")))
            }
            plain => plain.to_string(),
        }
    }
    let script = format!("obj = {}\nio.write((function()\n{HEALTH}\nend)().status)", lua(object));
    lab.run(&["lua5.1", "-"], &script).success().stdout
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_rollout_heeds_its_window_gate_and_waivers_and_outlives_its_leader() {
    let lab = Lab::new();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -P FORWARD DROP");
    let _agent =
        start(&deploy(&lab), &format!("--soak 0 --exec '{}'", lab.restart_command(Proxy::mode("iptables"))));
    let account = account(&lab);
    let down = json!({"conditions": [{"type": "Ready", "status": "Unknown"}]});
    lab.api.post("/api/v1/nodes", json!({"metadata": {"name": "down"}, "status": down}));

    let both = rollout("a", json!({"target": {"mode": "nftables", "image": "a"}}));
    assert!(lab.api.request("POST", ROLLOUTS, Some(both)).body.to_string().contains("the target must be"));
    let unseen =
        lab.api.post(ROLLOUTS, rollout("a", json!({"target": {"mode": "nftables"}, "approved": ["al"]})));
    assert_eq!(
        (&unseen["status"], &*health(&lab, &unseen)),
        (&json!({"observedGeneration": -1}), "Progressing")
    );
    let first = controller(&account, "first");
    assert_eq!(health(&lab, &after(&lab, json!({}), "InvalidSpec", "no stage")), "Degraded");
    let second = controller(&account, "second");

    after(&lab, json!({"approved": null}), "NodesBlocked", "forward-policy");
    let waivers = json!([{"id": "forward-policy", "reason": "test", "expires": "2100-01-01T00:00:00Z"}]);
    let hour = lab.sh("TZ=UTC date -d '+12 hours' +%H");
    let windows = json!([{"startTime": format!("{}:00", hour.trim()), "endTime": format!("{}:01", hour.trim()), "timeZone": "Europe/Lisbon"}]);
    assert_eq!(
        health(&lab, &after(&lab, json!({"waivers": waivers, "windows": windows}), "OutsideWindow", "")),
        "Suspended"
    );
    let gate = |query| json!({"windows": null, "gate": {"url": "http://127.0.0.1:9090/", "query": query}});
    after(&lab, gate("nothing"), "GateClosed", "has no answer");
    let program = provision::prometheus().unwrap().join("prometheus");
    lab.write("prometheus.yaml", "{}");
    let _prometheus = lab.ext.spawn(&format!(
        "exec {} --config.file=prometheus.yaml --storage.tsdb.path=tsdb --web.listen-address=127.0.0.1:9090",
        program.display()
    ));
    after(&lab, json!({}), "GateClosed", "has no data");
    after(&lab, gate("1 +"), "GateClosed", "parse error");
    after(&lab, gate("vector(1) > bool 2"), "GateClosed", "gives 0");
    assert_eq!(lab.api.annotation(REQUEST), None);

    let leader = lab.api.get(LEASE)["spec"]["holderIdentity"].take();
    let _survivor = if leader == "first" { (first.kill(), second).1 } else { (second.kill(), first).1 };
    after(&lab, gate("vector(1) + 1 > bool 1"), "NodesUnavailable", "It is not Ready");
    assert_ne!(lab.api.get(LEASE)["spec"]["holderIdentity"], leader);
    assert_eq!((mode_label(&lab), &status(&lab)["waived"]), (json!("nftables"), &json!(["forward-policy"])));
    assert_eq!(lab.api.annotation("proxyshift.dev/waive"), None);

    lab.api.post(ROLLOUTS, rollout("b", json!({"target": {"mode": "nftables"}})));
    let later = || lab.api.get(&format!("{ROLLOUTS}/b"));
    eventually("the later one waits", || later()["status"]["phase"] == "Queued");
    lab.api.delete("/api/v1/nodes/down");
    assert_eq!(health(&lab, &after(&lab, json!({}), "Complete", "has taken over")), "Healthy");
    eventually("the later one has its turn", || later()["status"]["phase"] == "Complete");
    let versions =
        || [lab.api.get(LEASE), later()].map(|mut object| object["metadata"]["resourceVersion"].take());
    let at_rest = versions();

    let denied =
        |arguments: &str, cause| account.try_sh(&format!("kubectl {arguments}")).exits(1).says(cause);
    for (change, cause) in [
        (json!({"metadata": {"labels": {"proxyshift.dev/kube-proxy": "ipvs"}}}), "change no other"),
        (json!({"metadata": {"annotations": {STATUS: "{}"}}}), "no annotation but"),
        (json!({"status": {"nodeInfo": {"kernelVersion": "1"}}}), "nothing of a Node but"),
    ] {
        let answer = Account::of(&lab, "proxyshift-controller").send(
            "PATCH",
            &format!("/api/v1/nodes/{NODE_NAME}/status"),
            &change,
        );
        assert!(answer.status == 403 && answer.body.to_string().contains(cause), "{answer:?}");
    }
    lab.api.kubectl("-n kube-system create serviceaccount default").success();
    lab.api.kubectl("-n kube-system run dns --image dns").success();
    denied("-n kube-system delete pod dns", "no pod but kube-proxy's");
    denied("-n kube-system get secrets", "forbidden");
    std::thread::sleep(Duration::from_secs(6));
    assert_eq!(versions(), at_rest);
}
