//! The Helm chart, and the manifest that is rendered from it.

mod krew;
mod policy;
mod release;

use std::process::Command;

use proxyshift_lab::{Lab, NODE_NAME, Output, eventually, provision};
use serde_json::{Value, json};

use crate::agent_support::{Account, MANIFEST, code};

const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy");

/// Runs a command that needs no lab.
pub fn run(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output { command: format!("{command:?}"), code: output.status.code().unwrap(), stdout, stderr }
}

/// `helm template`, with options that are separated by spaces.
fn template(options: &str) -> Output {
    let mut helm = Command::new(provision::helm().unwrap());
    run(helm.args(["template", &format!("{DEPLOY}/chart")]).args(options.split(' ')))
}

pub fn objects(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

/// The one object of this kind that these options give.
pub fn rendered(options: &str, kind: &str) -> Value {
    objects(&template(options).success().stdout).into_iter().find(|object| object["kind"] == kind).unwrap()
}

#[test]
#[ignore = "needs helm: cargo lab test"]
fn the_manifest_is_what_the_chart_renders() {
    let fresh = run(Command::new(format!("{DEPLOY}/manifest.sh")).env("HELM", provision::helm().unwrap()));
    assert!(fresh.success().stdout == MANIFEST, "deploy/proxyshift.yaml is out of date: run `just manifest`");
    assert!(MANIFEST.contains(concat!("image: proxyshift:", env!("CARGO_PKG_VERSION"), "\n")));
}

#[test]
#[ignore = "needs helm: cargo lab test"]
fn wrong_values_are_refused_by_name() {
    for (value, cause) in [
        ("observeonly=true", "observeonly"),
        ("image.registry=example", "registry"),
        ("podMonitor.enable=true", "enable"),
        ("resources.limit.cpu=1", "limit"),
        ("observeOnly=yes", "/observeOnly"),
        // A role with no names would cover every Lease.
        ("slots=0", "/slots"),
        ("slots=null", "slots"),
        ("port=65536", "/port"),
        ("image.repository=proxyshift:1", "/image/repository"),
        ("image.pullPolicy=never", "/image/pullPolicy"),
        ("imagePullSecrets={login}", "/imagePullSecrets/0"),
        ("timeout=15", "/timeout"),
        ("soak=15", "/soak"),
        ("targets={10.96.0.1:443}", "/targets/0"),
        ("log.level=loud", "/log/level"),
    ] {
        template(&format!("--set {value}")).exits(1).says("schema").says(cause);
    }
    template("--set soak=0,image.repository=localhost:5000/proxyshift").success();
    template("--kube-version 1.29.4").exits(1).says("admissionPolicy.enabled=false");
    let old = template("--kube-version 1.29.4 --set admissionPolicy.enabled=false").success();
    assert!(!old.stdout.contains("ValidatingAdmissionPolicy"));
}

fn every_option() -> Value {
    json!({
        "image": {"repository": "localhost:5000/proxyshift", "tag": "1.0", "pullPolicy": "Never"},
        "imagePullSecrets": [{"name": "login"}],
        "slots": 3,
        "apiServer": proxyshift_lab::Api::URL,
        "exec": "echo \"$(date): $$\" # 'it'\nrestart $PROXYSHIFT_MODE",
        "timeout": "1h30m",
        "soak": "5m",
        "targets": ["tcp://10.96.0.50:5432", "http://10.96.0.51/healthz"],
        "extraArgs": ["--breach-for", "2m"],
        "port": 19250,
        "log": {"level": "debug", "format": "text"},
        "resources": {"limits": {"memory": "1Gi"}},
        "priorityClassName": "",
        "nodeSelector": {"pool": "canary"},
        "tolerations": [{"key": "canary", "operator": "Exists", "effect": "NoSchedule"}],
        "podMonitor": {"enabled": true, "interval": "1m", "labels": {"release": "monitoring"}},
        "prometheusRule": {"enabled": true, "labels": {"app.kubernetes.io/name": "another"}},
        "dashboard": {"enabled": true, "namespace": "default"},
    })
}

/// The Prometheus Operator's kinds, without their schemas.
fn define_monitoring_kinds(lab: &Lab) {
    for (kind, plural) in [("PodMonitor", "podmonitors"), ("PrometheusRule", "prometheusrules")] {
        let schema =
            json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let spec = json!({
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        });
        let definition =
            json!({"metadata": {"name": format!("{plural}.monitoring.coreos.com")}, "spec": spec});
        lab.api.post("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition);
        eventually("the kind is served", || lab.api.kubectl(&format!("get {plural}")).code == 0);
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_release_installs_with_every_option_and_upgrades_around_a_held_slot() {
    let lab = Lab::new();
    define_monitoring_kinds(&lab);
    lab.write("values.json", every_option().to_string());
    // A namespace that YAML would take for a number.
    let shell = lab.env("HELM", provision::helm().unwrap()).env("CHART", format!("{DEPLOY}/chart"));
    let helm = |arguments: &str| shell.sh(&format!(r#""$HELM" --namespace 123 {arguments}"#));
    let upgrade =
        |options: &str| helm(&format!(r#"upgrade --install any "$CHART" -f values.json {options}"#));
    assert!(upgrade("--create-namespace").contains("kubectl proxyshift status"));

    let manifest = helm("get manifest any");
    let dry_run = ["kubectl", "apply", "--dry-run=server", "--validate=strict", "--filename=-"];
    lab.run(&dry_run, &manifest).success();
    let all = objects(&manifest);
    assert!(all.iter().all(|object| object["metadata"]["labels"]["app.kubernetes.io/name"] == "proxyshift"));
    let file = |name| std::fs::read_to_string(format!("{DEPLOY}/chart/files/{name}")).unwrap();
    let monitoring =
        |kind| lab.api.get(&format!("/apis/monitoring.coreos.com/v1/namespaces/123/{kind}/proxyshift"));
    assert_eq!(monitoring("prometheusrules")["spec"], objects(&file("rules.yaml"))[0]);
    assert_eq!(monitoring("podmonitors")["metadata"]["labels"]["release"], "monitoring");
    let dashboard = lab.api.get("/api/v1/namespaces/default/configmaps/proxyshift-dashboard");
    assert_eq!(dashboard["metadata"]["labels"]["grafana_dashboard"], "1");
    assert_eq!(dashboard["data"]["proxyshift.json"], file("dashboard.json"));

    let pod = || {
        lab.api.get("/apis/apps/v1/namespaces/123/daemonsets/proxyshift")["spec"]["template"]["spec"].take()
    };
    let (spec, values) = (pod(), every_option());
    assert_eq!(spec["nodeSelector"], json!({"kubernetes.io/os": "linux", "pool": "canary"}));
    for key in ["tolerations", "imagePullSecrets"] {
        assert_eq!(spec[key], values[key]);
    }
    assert!(spec["priorityClassName"].is_null());
    let container = &spec["containers"][0];
    assert_eq!(container["image"], "localhost:5000/proxyshift:1.0");
    assert_eq!(container["imagePullPolicy"], "Never");
    assert_eq!(container["resources"]["limits"], values["resources"]["limits"]);
    assert_eq!(container["ports"][0]["containerPort"], 19250);
    let arguments = json!([
        "agent",
        "--host-root=/host",
        "--listen=:19250",
        "--log-format=text",
        "--log-level=debug",
        "--slots-namespace=123",
        "--api-server=https://192.168.50.1:6443",
        "--exec=echo \"$$(date): $$$$\" # 'it'\nrestart $$PROXYSHIFT_MODE",
        "--timeout=1h30m",
        "--soak=5m",
        "--target=tcp://10.96.0.50:5432",
        "--target=http://10.96.0.51/healthz",
        "--breach-for",
        "2m",
    ]);
    assert_eq!(container["args"], arguments);

    let agent = Account::on(&lab, "123", NODE_NAME);
    let slot = "/apis/coordination.k8s.io/v1/namespaces/123/leases/proxyshift-slot-2";
    let mut lease = lab.api.get(slot);
    lease["spec"] = json!({"holderIdentity": NODE_NAME});
    eventually("the agent takes the last slot", || agent.send("PUT", slot, &lease).ok());
    upgrade("--set observeOnly=true,port=19249");
    assert_eq!(lab.api.get(slot)["spec"], lease["spec"]);

    let label = |key: &str| {
        let change = json!({"metadata": {"labels": {key: "nftables"}}});
        agent.send("PATCH", &format!("/api/v1/nodes/{NODE_NAME}/status?dryRun=All"), &change)
    };
    eventually("an observer cannot switch", || label("proxyshift.dev/kube-proxy").status == 403);
    assert!(label("proxyshift.dev/mode").ok());
    assert_eq!(agent.send("GET", slot, &Value::Null).status, 403);

    // The agent takes what the chart passes.
    let spec = pod();
    let arguments =
        spec["containers"][0]["args"].as_array().unwrap().iter().map(|word| word.as_str().unwrap());
    let mut argv = vec!["proxyshift", "--state-dir=state"];
    argv.extend(arguments.filter(|word| !word.starts_with("--host-root")));
    assert!(argv.contains(&"--observe-only"));
    let process =
        lab.env("KUBECONFIG", agent.kubeconfig()).env("NODE_NAME", NODE_NAME).spawn_program("agent", &argv);
    eventually("the agent is ready", || {
        assert!(process.is_running(), "the agent ended: {}", process.stderr());
        code(&lab, "readyz") == Some(200)
    });
    process.stop().success();

    helm("uninstall any");
    let kinds: Vec<_> = all.iter().map(|object| object["kind"].as_str().unwrap()).collect();
    let left = format!("get {} -A -l app.kubernetes.io/name=proxyshift -o name", kinds.join(","));
    assert_eq!(lab.api.kubectl(&left).success().stdout, "");
}
