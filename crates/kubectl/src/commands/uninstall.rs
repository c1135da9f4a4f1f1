//! Removes the agents, and all that they and the plugin have put on Nodes.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use proxyshift_cluster::{Error, ProxyDaemonSet, Rest, Split};
use proxyshift_model::{FIXTURES_NAMESPACE, counted, keys};
use proxyshift_rollout::{Agent, Node, some_of};
use proxyshift_terminal::{Exit, Format, GOOD, PLAIN, Page};
use serde_json::{Map, Value, json};

use super::finalize::second_config_map;
use crate::{
    OWN_OBJECTS,
    connection::Connection,
    consent::Consent,
    fleet::Fleet,
    fleet::NODES,
    fleet::pending_mode,
    moving::uncordon,
    objects::{await_that, name_of},
};

/// The controller and the agents go first, and their limits last.
const KINDS: [(&str, &str); 15] = [
    ("apis/apps/v1", "deployments"),
    ("apis/apps/v1", "daemonsets"),
    ("apis/monitoring.coreos.com/v1", "podmonitors"),
    ("apis/monitoring.coreos.com/v1", "prometheusrules"),
    ("api/v1", "configmaps"),
    ("apis/coordination.k8s.io/v1", "leases"),
    ("apis/rbac.authorization.k8s.io/v1", "clusterrolebindings"),
    ("apis/rbac.authorization.k8s.io/v1", "clusterroles"),
    ("apis/rbac.authorization.k8s.io/v1", "rolebindings"),
    ("apis/rbac.authorization.k8s.io/v1", "roles"),
    ("api/v1", "serviceaccounts"),
    ("apis/admissionregistration.k8s.io/v1", "validatingadmissionpolicybindings"),
    ("apis/admissionregistration.k8s.io/v1", "validatingadmissionpolicies"),
    ("apis/apiextensions.k8s.io/v1", "customresourcedefinitions"),
    ("api/v1", "namespaces"),
];
const CONDITIONS: [&str; 2] = [keys::RESIDUE_CONDITION, keys::BLOCKED_CONDITION];
const PREFIX: &str = "proxyshift.dev/";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// How long the agents may take to stop
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = proxyshift_model::period)]
    timeout: Duration,

    #[command(flatten)]
    consent: Consent,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let fleet = at_rest(&api).await?;
    let objects = own_objects(&api).await?;
    let agents =
        objects.iter().find(|(path, _)| path.contains("/daemonsets/")).map(|(_, object)| &object["metadata"]);
    if let (Some(asked), Some(found)) =
        (&connection.namespace, agents.and_then(|agents| agents["namespace"].as_str()))
    {
        ensure!(asked == found, "the agents are in namespace {found}, not {asked}");
    }
    let release = agents.and_then(|agents| {
        Some((agents["annotations"]["meta.helm.sh/release-name"].as_str()?, agents["namespace"].as_str()?))
    });
    let marked = fleet.nodes.values().filter(|node| erasure(node).is_some()).count();
    let paths = Vec::from_iter(objects.iter().map(|(path, _)| path));
    let mut page = Page::default();
    match release {
        Some((name, namespace)) => {
            page.line(PLAIN, format!("Uninstall Helm release {name} in namespace {namespace}."))
        }
        None => paths.iter().for_each(|path| page.line(PLAIN, format!("Delete {path}"))),
    }
    page.line(
        PLAIN,
        format!("Remove our labels, annotations and conditions from {}.", counted(marked, "node")),
    );
    format.show(page);
    let data = json!({ "objects": paths, "nodes": marked, "applied": !args.consent.dry_run });
    if args.consent.dry_run {
        format.print(|| data, |page| page.line(GOOD, "Nothing was changed."));
        return Ok(Exit::Done);
    }
    args.consent.ask(connection, "Go ahead?")?;
    // A move may have begun while the question was open.
    at_rest(&api).await?;

    if let Some((name, namespace)) = release {
        let by_hand = "run `helm uninstall` yourself, then this command again";
        let mut helm = connection.helm().context(by_hand)?;
        helm.args(["uninstall", "--namespace", namespace, "--", name])
            .stdin(Stdio::null())
            .stdout(std::io::stderr());
        ensure!(
            helm.status().with_context(|| format!("cannot run helm: {by_hand}"))?.success(),
            "helm failed: {by_hand}"
        );
    }
    for path in paths.into_iter().chain([&format!("/api/v1/namespaces/{FIXTURES_NAMESPACE}")]) {
        api.delete("delete an object", path, "Background").await?;
    }
    // An agent writes to its Node as it stops. One on a node that is down has lost its account by now.
    let have_stopped = async || {
        let pods: Vec<Value> = api.list("list the agents", "/api/v1/pods", OWN_OBJECTS).await?;
        let nodes = pods.iter().filter_map(|pod| fleet.nodes.get(pod["spec"]["nodeName"].as_str()?));
        Ok(nodes.into_iter().all(Node::is_not_ready).then_some(()))
    };
    await_that("the agents to stop", args.timeout, have_stopped).await?;

    let fleet = Fleet::list(&api, "").await?;
    uncordon(&api, fleet.nodes.values()).await?;
    let erasures = fleet
        .nodes
        .values()
        .filter_map(|node| Some((format!("{NODES}/{}/status", node.name()), erasure(node)?)));
    let erase =
        async |(path, patch): (String, Value)| api.patch("update a Node", &path, &patch).await.map(drop);
    stream::iter(erasures).map(erase).buffer_unordered(16).try_collect::<()>().await?;
    format.print(
        || data,
        |page| page.line(GOOD, "proxyshift is gone. Its backups stay in /var/lib/proxyshift on each node."),
    );
    Ok(Exit::Done)
}

/// The nodes, if none of them needs its agent.
async fn at_rest(api: &Rest) -> anyhow::Result<Fleet> {
    let (split, fleet) = (Split::read(api).await?, Fleet::list(api, "").await?);
    let is_split = split.second.is_some() || split.stock.as_ref().is_some_and(ProxyDaemonSet::is_split);
    ensure!(
        !is_split && second_config_map(api).await?.is_none(),
        "the cluster is split: run `kubectl proxyshift finalize` first"
    );
    let reason =
        |node: &Node| node.record().tables.or(node.is_changing().then(|| "a request is running".to_owned()));
    let busy =
        some_of(fleet.nodes.values().filter_map(|node| Some(format!("{} ({})", node.name(), reason(node)?))));
    ensure!(
        busy.is_empty(),
        "these nodes still need their agents: {busy}. End each handover, and let the host's old connections close"
    );
    let reverting = fleet.nodes.values().filter(|node| node.agent(Timestamp::now()) == Agent::Live);
    let reverting = some_of(reverting.filter(|node| pending_mode(node, &split).is_some()).map(Node::name));
    ensure!(
        reverting.is_empty(),
        "on these nodes kube-proxy's next start would be in another mode, with no handover: {reverting}. Put its configuration right first"
    );
    Ok(fleet)
}

/// Each with its path. Both the label and the name must be ours.
async fn own_objects(api: &Rest) -> Result<Vec<(String, Value)>, Error> {
    let is_named_ours = |object: &Value| {
        name_of(object).starts_with("proxyshift") || name_of(object).ends_with(".proxyshift.dev")
    };
    let mut found = Vec::new();
    for (group, plural) in KINDS {
        let objects: Vec<Value> =
            match api.list("list our objects", &format!("/{group}/{plural}"), OWN_OBJECTS).await {
                Err(Error::Refused { code: 404, .. }) => continue,
                objects => objects?,
            };
        for object in objects.into_iter().filter(is_named_ours) {
            let namespace =
                object["metadata"]["namespace"].as_str().map(|name| format!("/namespaces/{name}"));
            found.push((
                format!("/{group}{}/{plural}/{}", namespace.unwrap_or_default(), name_of(&object)),
                object,
            ));
        }
    }
    Ok(found)
}

/// The patch that takes all of ours off a Node, if it has any.
fn erasure(node: &Node) -> Option<Value> {
    let [labels, annotations] = node.keys().map(|keys| {
        Map::from_iter(keys.filter(|key| key.starts_with(PREFIX)).map(|key| (key.to_owned(), Value::Null)))
    });
    let present = CONDITIONS.into_iter().filter(|kind| node.condition(kind).is_some());
    let conditions = Vec::from_iter(present.map(|kind| json!({ "type": kind, "$patch": "delete" })));
    let is_clean = labels.is_empty() && annotations.is_empty() && conditions.is_empty();
    (!is_clean).then(|| json!({ "metadata": { "labels": labels, "annotations": annotations }, "status": { "conditions": conditions } }))
}
