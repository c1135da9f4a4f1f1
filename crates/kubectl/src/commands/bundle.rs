//! A node's own bundle, with what the cluster knows of it.

use std::{path::PathBuf, process::Stdio};

use anyhow::{Context, ensure};
use proxyshift_bundle::{Bundle, RECORDING};
use proxyshift_cluster::{ProxyDaemonSet, Rest, Split};
use proxyshift_fleet::ROLLOUTS;
use proxyshift_model::first_document;
use proxyshift_terminal::{Exit, Format, bundle, progress};
use serde_json::{Map, Value, json};

use crate::{
    connection::Connection,
    fleet::{AgentPod, Fleet, NODES, named},
};

const LOG_LINES: usize = 2000;

pub const EXAMPLES: &str = "\
It holds the node's rules, addresses and routes, and the addresses of its clients. It holds no token, key or Secret.

Examples:
  kubectl proxyshift bundle worker-1
  sudo proxyshift rehearse --bundle proxyshift-worker-1.tar.gz    on any Linux machine";

#[derive(clap::Args, Debug)]
pub struct Args {
    node: String,

    /// The .tar.gz to make [default: proxyshift-NODE.tar.gz]
    file: Option<PathBuf>,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let fleet = Fleet::list(&api, "").await?;
    let node = named(&fleet, std::slice::from_ref(&args.node))?[0].name();
    let file = args.file.clone().unwrap_or(format!("proxyshift-{node}.tar.gz").into());
    ensure!(!file.exists(), "{} exists already", file.display());

    progress::show(format, 0, 1, &format!("Reading {node}"));
    let pod = AgentPod::all(&api, Some(node)).await.map_err(anyhow::Error::from);
    let pod = pod.and_then(|mut pods| pods.remove(node).context("no agent's pod runs on this node"));
    let mut bundle = Bundle::default();
    match pod.as_ref().map(|pod| from_agent(connection, pod)) {
        Ok(Ok(own)) => bundle = own,
        Ok(Err(why)) => bundle.add_bytes(RECORDING, Err(why)),
        Err(why) => bundle.add_bytes(RECORDING, Err(why)),
    }
    if let Ok(AgentPod { namespace, name, .. }) = pod {
        let path =
            format!("/api/v1/namespaces/{namespace}/pods/{name}/log?container=agent&tailLines={LOG_LINES}");
        bundle.add_text("cluster/agent.log", api.text("read the agent's log", &path).await);
        // There is none unless it has been restarted.
        if let earlier @ Ok(_) = api.text("read the agent's log", &format!("{path}&previous=true")).await {
            bundle.add_text("cluster/agent-before-its-restart.log", earlier);
        }
    }
    let server = api.get("reach the API server", "/version").await;
    bundle.add_json(
        "cluster/versions.json",
        server.map(|server| json!({ "plugin": env!("CARGO_PKG_VERSION"), "api_server": server })),
    );
    let object = api.get("read the Node", &format!("{NODES}/{node}")).await;
    bundle.add_json("cluster/node.json", object.map(|object| our_part(object.unwrap_or_default())));
    bundle.add_json("cluster/kube-proxy.json", daemon_sets(&api).await);
    let rollouts = api.get("list ProxyRollouts", ROLLOUTS).await;
    let brief = |one: &Value| json!({ "name": one["metadata"]["name"], "spec": one["spec"], "status": one["status"] });
    bundle.add_json(
        "cluster/rollouts.json",
        rollouts
            .map(|list| proxyshift_cluster::items(&list.unwrap_or_default()["items"]).map(brief).collect()),
    );
    progress::clear();
    bundle.save(&file).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(bundle::saved(&file, bundle.missing(), format))
}

fn from_agent(
    connection: &Connection,
    AgentPod { namespace, name, .. }: &AgentPod,
) -> anyhow::Result<Bundle> {
    let mut kubectl = connection.kubectl();
    kubectl.args([
        "exec",
        "--namespace",
        namespace,
        name,
        "--container=agent",
        "--",
        "proxyshift",
        "bundle",
        "-",
    ]);
    let output = kubectl.stdin(Stdio::null()).output().context("cannot run kubectl")?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(Bundle::read(&output.stdout[..])?)
}

/// Others' annotations may hold anything: k3s keeps its command line there.
fn our_part(node: Value) -> Value {
    let annotations = node["metadata"]["annotations"].as_object().into_iter().flatten();
    let ours = annotations.filter(|(key, _)| key.starts_with("proxyshift.dev/")).map(|(key, value)| {
        (
            key.clone(),
            value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(value.clone()),
        )
    });
    let status = &node["status"];
    json!({
        "labels": node["metadata"]["labels"],
        "annotations": Map::from_iter(ours),
        "spec": node["spec"],
        "status": { "addresses": status["addresses"], "conditions": status["conditions"], "nodeInfo": status["nodeInfo"] },
    })
}

/// Of their ConfigMaps only the configuration, since the kubeconfig lies beside it.
async fn daemon_sets(api: &Rest) -> Result<Value, proxyshift_cluster::Error> {
    let split = Split::read(api).await?;
    let brief = |set: &ProxyDaemonSet| {
        let config = set.config_file().and_then(|(_, text)| first_document(text.as_bytes()).ok()?);
        json!({ "name": set.name(), "spec": set.object["spec"], "status": set.object["status"], "config": config })
    };
    let sets = split.stock.iter().chain(split.second.iter().map(|(_, set)| set));
    Ok(json!({ "daemon_sets": Vec::from_iter(sets.map(brief)), "faults": split.faults() }))
}
