//! Replaces the pods that a split has made, each behind a standby.

use std::time::Duration;

use anyhow::{bail, ensure};
use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest};
use proxyshift_model::{Action, Phase, Request, keys::KUBE_PROXY_LABEL};
use proxyshift_rollout::{Agent, Arming, Node, Tracker};
use proxyshift_terminal::{Format, PLAIN};
use serde_json::{Map, Value};

use crate::{
    fleet::Requests,
    objects::{await_that, name_of},
};

const PODS: &str = "/api/v1/namespaces/kube-system/pods";
const REVISIONS: &str = "/apis/apps/v1/namespaces/kube-system/controllerrevisions";
const HASH_LABEL: &str = "controller-revision-hash";

pub async fn outdated_pods(
    requests: &mut Requests,
    stock: &Value,
    at_once: usize,
    limit: Duration,
    format: Format,
) -> anyhow::Result<()> {
    let api = requests.api.clone();
    let labels = stock["spec"]["selector"]["matchLabels"].as_object().map(Map::iter).into_iter().flatten();
    let selector =
        Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default())))
            .join(",");
    let list = async || api.list::<Value>("list ControllerRevisions", REVISIONS, &selector).await;
    let current = async || {
        let revision = list().await?.into_iter().find(|revision| is_of(revision, stock));
        Ok(revision
            .and_then(|revision| Some(revision["metadata"]["labels"][HASH_LABEL].as_str()?.to_owned())))
    };
    let hash = await_that("the DaemonSet controller", limit, current).await?;

    let mut outdated = Vec::new();
    let keep = |pod: Value| {
        outdated
            .extend(pod["spec"]["nodeName"].as_str().map(|node| (node.to_owned(), name_of(&pod).to_owned())))
    };
    // A static pod may have the same labels, but never a revision.
    api.each("list kube-proxy's pods", PODS, &format!("{selector},{HASH_LABEL},{HASH_LABEL}!={hash}"), keep)
        .await?;
    outdated.sort();
    // An earlier run may have stopped at a kube-proxy that does not work.
    let has_failed = |node: &&Node| {
        let is_restart = |request: Request| request.action == Action::Restart;
        let restart = node.status().filter(|status| status.request.parse().is_ok_and(is_restart));
        let mut phases = restart
            .map(|status| status.phase)
            .into_iter()
            .chain(node.record().verified.map(|last| last.phase));
        phases.any(|phase| phase != Phase::Succeeded)
            && has_agent(node)
            && outdated.iter().all(|(name, _)| name != node.name())
    };
    let suspects =
        Vec::from_iter(requests.fleet.nodes.values().filter(has_failed).map(|node| node.name().to_owned()));
    for (node, reply) in requests.ask_all(&suspects, "verify").await? {
        ensure!(reply.is_success(), "{node} does not verify after its restart: {}", reply.message);
    }
    for group in outdated.chunks(at_once) {
        arm(requests, group.iter().map(|(node, _)| node)).await?;
        for (_, pod) in group {
            api.delete("restart kube-proxy", &format!("{PODS}/{pod}"), "Background").await?;
        }
        requests.until(Tracker::is_idle).await?;
        let replies = std::mem::take(&mut requests.tracker.replies);
        for (node, _) in group {
            let reply = replies.get(node);
            if let Some(reply) = reply.filter(|reply| !reply.is_success()) {
                bail!("{node} has failed its restart: {}", reply.message);
            }
            let is_up = async || {
                requests.fleet.follow(Duration::from_millis(100)).await?;
                Ok(match requests.fleet.nodes.get(node).is_none_or(Node::is_not_ready) {
                    true => Some("gone or not Ready, so not waited for"),
                    false => runs_on(&api, node, &format!("{selector},{HASH_LABEL}={hash}"))
                        .await?
                        .then_some(match reply {
                            Some(_) => "restarted behind a standby, and compared",
                            None => "restarted, with no agent to guard it",
                        }),
                })
            };
            format.say(
                PLAIN,
                format!("{node}: {}", await_that(&format!("kube-proxy on {node}"), limit, is_up).await?),
            );
        }
    }

    // `kubectl rollout undo` must not bring back a template that mounts the second ConfigMap.
    for revision in
        list().await?.iter().filter(|revision| revision["data"].to_string().contains(KUBE_PROXY_LABEL))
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

fn has_agent(node: &Node) -> bool {
    !node.is_not_ready() && node.agent(Timestamp::now()) == Agent::Live && !node.record().observe_only
}

/// Returns once each node that has an agent waits for its restart.
async fn arm(requests: &mut Requests, names: impl Iterator<Item = &String>) -> anyhow::Result<()> {
    let mut fresh = Vec::new();
    for node in names.filter_map(|name| requests.fleet.nodes.get(name)).filter(|node| has_agent(node)) {
        match node.running().and(node.status()) {
            // An earlier run's.
            Some(status) if node.is_changing() => {
                requests.tracker.follow(node.name(), &status.request, Timestamp::now())
            }
            _ => fresh.push(node.name().to_owned()),
        }
    }
    requests.ask(&fresh, Action::Restart.as_str(), None).await?;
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
