//! An agent under the manifest's own account, and what it shows.

use std::collections::BTreeMap;

use proxyshift_lab::{Host, Lab, NODE_NAME, Process, eventually};
use serde_json::Value;

pub const REQUEST: &str = "proxyshift.dev/request";
pub const STATUS: &str = "proxyshift.dev/status";

pub type Series = BTreeMap<String, f64>;

/// Applies the manifest, and gives the node with the environment of the agent's pod.
pub fn deploy(lab: &Lab) -> Host {
    lab.api.apply(include_str!("../../../deploy/proxyshift.yaml"));
    let pod = lab
        .env("KUBECONFIG", lab.api.unbound_kubeconfig_for("proxyshift", "proxyshift"))
        .env("NODE_NAME", NODE_NAME);
    eventually("the roles apply", || pod.try_sh("kubectl auth can-i create events").code == 0);
    pod
}

pub fn start(host: &Host, arguments: &str) -> Process {
    let agent = host.spawn_proxyshift(&format!("agent {arguments}"));
    eventually("the agent is ready", || {
        assert!(agent.is_running(), "the agent ended: {}", agent.stderr());
        code(host, "readyz") == Some(200)
    });
    agent
}

pub fn code(host: &Host, page: &str) -> Option<u16> {
    host.http_get(&format!("http://127.0.0.1:19249/{page}")).map(|(code, _)| code)
}

pub fn series(page: &str) -> Series {
    let samples = page.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect()
}

/// The agent's series, without their `proxyshift_`.
pub fn scrape(host: &Host) -> Series {
    let (_, page) = host.http_get("http://127.0.0.1:19249/metrics").expect("the agent serves metrics");
    series(&page)
        .into_iter()
        .map(|(name, value)| (name.strip_prefix("proxyshift_").unwrap().into(), value))
        .collect()
}

pub fn total(series: &Series, prefix: &str) -> f64 {
    series.iter().filter(|(name, _)| name.starts_with(prefix)).map(|(_, value)| value).sum()
}

pub fn status(lab: &Lab) -> Value {
    lab.api.annotation(STATUS).map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
}

pub fn mode_label(lab: &Lab) -> Value {
    lab.api.node()["metadata"]["labels"]["proxyshift.dev/mode"].clone()
}

pub fn condition(lab: &Lab, kind: &str) -> Value {
    let node = lab.api.node();
    let mut conditions = node["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).cloned().unwrap_or_default()
}

pub fn residue(lab: &Lab) -> Value {
    condition(lab, "KubeProxyResidue")["status"].clone()
}

/// `REASON REQUEST` for each request that has ended, oldest first.
pub fn request_events(lab: &Lab) -> Vec<String> {
    let events = lab.api.get("/api/v1/namespaces/default/events?fieldSelector=source%3Dproxyshift");
    let line = |event: &Value| {
        let (request, _) = event["message"].as_str()?.split_once(": ")?;
        Some(format!("{} {request}", event["reason"].as_str()?.strip_prefix("Request")?))
    };
    events["items"].as_array().unwrap().iter().filter_map(line).collect()
}

/// How many writes to a Node's status the API server has taken, those that changed nothing included.
pub fn status_writes(lab: &Lab) -> f64 {
    let page = lab.api.get("/metrics");
    let counts = page.as_str().unwrap().lines().filter(|line| {
        line.starts_with("apiserver_request_total{") && line.contains(r#"subresource="status",verb="PATCH""#)
    });
    counts.filter(|line| line.contains(r#"resource="nodes""#)).map(|line| total(&series(line), "")).sum()
}
