//! Replaces the pods that a split has made, each behind a standby.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use proxyshift_cluster::{Error, ProxyDaemonSet, Rest};
use proxyshift_model::{Action, Phase, Request, keys::KUBE_PROXY_LABEL};
use proxyshift_rollout::{Agent, Arming, Node, Tracker};
use proxyshift_terminal::{Format, PLAIN};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use crate::{
    fleet::Requests,
    objects::{await_that, name_of},
};

const PODS: &str = ProxyDaemonSet::PODS;
const REVISIONS: &str = "/apis/apps/v1/namespaces/kube-system/controllerrevisions";
const HASH_LABEL: &str = ProxyDaemonSet::REVISION_LABEL;

/// The hash of the stock DaemonSet's template, once its controller has seen that.
pub async fn current_revision(api: &Rest, stock: &ProxyDaemonSet) -> Result<Option<String>, Error> {
    let revision = revisions(api, stock).await?.into_iter().find(|revision| is_of(revision, &stock.object));
    Ok(revision.and_then(|revision| Some(revision["metadata"]["labels"][HASH_LABEL].as_str()?.to_owned())))
}

async fn revisions(api: &Rest, stock: &ProxyDaemonSet) -> Result<Vec<Value>, Error> {
    api.list("list ControllerRevisions", REVISIONS, &stock.pod_selector()).await
}

/// The pods of another revision, each after its node's name.
pub async fn outdated(
    api: &Rest,
    stock: &ProxyDaemonSet,
    hash: &str,
) -> Result<Vec<(String, String)>, Error> {
    let mut outdated = Vec::new();
    let keep = |pod: Value| {
        outdated
            .extend(pod["spec"]["nodeName"].as_str().map(|node| (node.to_owned(), name_of(&pod).to_owned())))
    };
    api.each("list kube-proxy's pods", PODS, &format!("{},{HASH_LABEL}!={hash}", stock.pod_selector()), keep)
        .await?;
    outdated.sort();
    Ok(outdated)
}

/// The images that pods run, other than the stock DaemonSet's.
pub async fn other_images(api: &Rest, stock: &ProxyDaemonSet) -> Result<BTreeSet<String>, Error> {
    let mut images = BTreeSet::new();
    let keep = |pod: Value| {
        let as_set = ProxyDaemonSet { object: json!({ "spec": { "template": pod } }), config_map: None };
        images.extend(Some(as_set.image().to_owned()).filter(|image| image != stock.image()));
    };
    api.each("list kube-proxy's pods", PODS, &stock.pod_selector(), keep).await.map(|()| images)
}

pub async fn outdated_pods(
    requests: &mut Requests,
    stock: &ProxyDaemonSet,
    at_once: usize,
    limit: Duration,
    format: Format,
) -> anyhow::Result<()> {
    let (api, selector) = (requests.api.clone(), stock.pod_selector());
    let hash =
        await_that("the DaemonSet controller", limit, async || current_revision(&api, stock).await).await?;
    let outdated = outdated(&api, stock, &hash).await?;
    // An earlier run may have stopped at a kube-proxy that does not work.
    let has_failed = |node: &&Node| {
        let is_restart = |request: Request| request.action == Action::Restart;
        let restart = node.status().filter(|status| status.request.parse().is_ok_and(is_restart));
        let mut phases = restart
            .map(|status| status.phase)
            .into_iter()
            .chain(node.record().verified.map(|last| last.phase));
        phases.any(|phase| phase != Phase::Succeeded) && outdated.iter().all(|(name, _)| name != node.name())
    };
    let suspects =
        Vec::from_iter(requests.fleet.nodes.values().filter(has_failed).map(|node| node.name().to_owned()));
    for node in suspects {
        await_verify(requests, &node, limit).await?;
    }
    let current = format!("{selector},{HASH_LABEL}={hash}");
    for group in outdated.chunks(at_once) {
        let mut guarded = Vec::new();
        for (node, _) in group {
            // Its pod may have been replaced since the list.
            if requests.fleet.nodes.get(node).is_some_and(is_guarded)
                && !runs_on(&api, node, &current).await?
            {
                guarded.push(node.clone());
            }
        }
        requests.tells = true;
        timeout(limit, arm(requests, &guarded))
            .await
            .context("the agents have not armed their nodes in time")??;
        for (_, pod) in group {
            api.delete("restart kube-proxy", &format!("{PODS}/{pod}"), "Background").await?;
        }
        requests.until(Tracker::is_idle).await?;
        requests.tells = false;
        for (node, reply) in std::mem::take(&mut requests.tracker.replies) {
            ensure!(reply.is_success(), "{node} has failed its restart: {}", reply.message);
        }
        for (node, _) in group.iter().filter(|(node, _)| !guarded.contains(node)) {
            let is_up = async || {
                requests.fleet.follow(Duration::from_millis(100)).await?;
                Ok((is_away(requests, node) || runs_on(&api, node, &current).await?).then_some(()))
            };
            await_that(&format!("kube-proxy on {node}"), limit, is_up).await?;
            format.say(PLAIN, format!("{node}: {}", await_verify(requests, node, limit).await?));
        }
    }

    // `kubectl rollout undo` must not bring back a template that mounts the second ConfigMap.
    for revision in revisions(&api, stock)
        .await?
        .iter()
        .filter(|revision| revision["data"].to_string().contains(KUBE_PROXY_LABEL))
    {
        api.delete(
            "delete a ControllerRevision",
            &format!("{REVISIONS}/{}", name_of(revision)),
            "Background",
        )
        .await?;
    }
    Ok(())
}

fn is_of(revision: &Value, daemon_set: &Value) -> bool {
    let (kept, wanted) = (&revision["data"]["spec"]["template"], &daemon_set["spec"]["template"]);
    kept["spec"] == wanted["spec"]
        && ["labels", "annotations"].iter().all(|part| kept["metadata"][part] == wanted["metadata"][part])
}

async fn runs_on(api: &Rest, node: &str, selector: &str) -> Result<bool, Error> {
    let pods: Vec<Value> =
        api.list_where("list kube-proxy's pods", PODS, selector, &format!("spec.nodeName={node}")).await?;
    let mut conditions = pods.iter().flat_map(|pod| pod["status"]["conditions"].as_array()).flatten();
    Ok(conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True"))
}

/// An agent with a command of its own would not wait for the pod's deletion.
pub fn is_guarded(node: &Node) -> bool {
    let record = node.record();
    !node.is_not_ready()
        && node.agent(Timestamp::now()) == Agent::Live
        && !record.observe_only
        && !record.exec
}

/// Returns once each of these nodes waits for its restart.
async fn arm(requests: &mut Requests, names: &[String]) -> anyhow::Result<()> {
    let mut fresh = Vec::new();
    for node in names.iter().filter_map(|name| requests.fleet.nodes.get(name)) {
        match node
            .status()
            .filter(|_| node.running().is_some_and(|request| request.action == Action::Restart))
        {
            // An earlier run's.
            Some(status) => requests.tracker.follow(node.name(), &status.request, Timestamp::now()),
            None => fresh.push(node.name().to_owned()),
        }
    }
    requests.ask(&fresh, Action::Restart.as_str()).await?;
    requests.until(|open| open.arming(Timestamp::now()) != Arming::Pending).await?;
    if matches!(requests.tracker.arming(Timestamp::now()), Arming::Armed(_)) {
        return Ok(());
    }
    let failure = requests.tracker.replies.iter().find(|(_, reply)| !reply.is_success());
    let why = failure.map_or("a node has given up waiting".to_owned(), |(node, reply)| {
        format!("{node}: {}", reply.message)
    });
    requests.ask_all(&requests.tracker.open(), Action::Abort.as_str()).await?;
    bail!("kube-proxy cannot be restarted safely: {why}")
}

/// A Ready pod has only started. `verify` succeeds once its rules agree with the API.
async fn await_verify(
    requests: &mut Requests,
    node: &String,
    limit: Duration,
) -> anyhow::Result<&'static str> {
    let start = Instant::now();
    loop {
        if is_away(requests, node) {
            return Ok("gone or not Ready, so not waited for");
        }
        if requests.fleet.nodes.get(node).is_some_and(|node| node.agent(Timestamp::now()) != Agent::Live) {
            return Ok("restarted, with no agent to show its sync");
        }
        for answer in requests.ask_all(std::slice::from_ref(node), "verify").await?.into_values() {
            if answer.is_success() {
                return Ok("restarted, and verified");
            }
            ensure!(start.elapsed() < limit, "{node} does not verify after its restart: {}", answer.message);
        }
        requests
            .fleet
            .follow((start.elapsed() / 4).clamp(Duration::from_secs(1), Duration::from_secs(30)))
            .await?;
    }
}

fn is_away(requests: &Requests, node: &str) -> bool {
    requests.fleet.nodes.get(node).is_none_or(Node::is_not_ready)
}
