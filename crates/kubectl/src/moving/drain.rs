//! `kubectl drain`, which evicts within the disruption budgets, and its undoing.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use proxyshift_cluster::{Error, FixtureSet, Rest};
use proxyshift_rollout::{CORDONED_ANNOTATION, Node};
use serde_json::json;
use tokio::{process::Command, time::timeout};

use crate::{connection::Connection, fleet::patch_nodes};

/// Beyond its own timeout, which kubectl does not heed while the API server tells it to retry an eviction.
const TO_GIVE_UP: Duration = Duration::from_secs(6);

#[derive(clap::Args, Clone, Debug)]
pub struct Drain {
    /// Drain each node first, within the disruption budgets, and uncordon it afterwards
    #[arg(long)]
    pub drain: bool,

    /// How long a drain may take, or 0 for no limit
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = proxyshift_model::period)]
    drain_timeout: Duration,

    /// Let a drain evict pods that have an emptyDir, whose data is lost
    #[arg(long, requires = "drain")]
    delete_emptydir_data: bool,
}

impl Drain {
    pub async fn run(&self, api: &Rest, connection: &Connection, node: &Node) -> anyhow::Result<()> {
        let name = [node.name().to_owned()];
        // A node that someone else has cordoned stays so.
        if !node.is_cordoned() {
            let cordon = json!({ "metadata": { "annotations": { CORDONED_ANNOTATION: "true" } }, "spec": { "unschedulable": true } });
            patch_nodes(api, &name, &cordon).await?;
        }
        let mut kubectl = Command::from(connection.kubectl());
        kubectl.args([
            "drain",
            "--ignore-daemonsets",
            // Echo pods have no controller, and serve the probes of other nodes too.
            &format!("--pod-selector=!{}", FixtureSet::LABEL),
            &format!("--timeout={}s", self.drain_timeout.as_secs_f64()),
        ]);
        kubectl.args(self.delete_emptydir_data.then_some("--delete-emptydir-data")).args(["--", node.name()]);
        kubectl.stdin(Stdio::null()).stdout(std::io::stderr()).kill_on_drop(true);
        let limit =
            if self.drain_timeout.is_zero() { Duration::MAX } else { self.drain_timeout + TO_GIVE_UP };
        let status = timeout(limit, kubectl.status())
            .await
            .with_context(|| format!("{} could not be drained in time, and has not been moved", node.name()))?
            .context("cannot run kubectl")?;
        ensure!(status.success(), "{} could not be drained, and has not been moved", node.name());
        Ok(())
    }
}

/// Those of `nodes` that a drain of ours has cordoned.
pub async fn uncordon<'a>(api: &Rest, nodes: impl Iterator<Item = &'a Node>) -> Result<(), Error> {
    let ours = nodes.filter(|node| node.annotation(CORDONED_ANNOTATION).is_some());
    let undo = json!({ "metadata": { "annotations": { CORDONED_ANNOTATION: null } }, "spec": { "unschedulable": null } });
    patch_nodes(api, &Vec::from_iter(ours.map(|node| node.name().to_owned())), &undo).await
}
