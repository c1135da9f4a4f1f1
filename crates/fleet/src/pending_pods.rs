//! Gets a stock kube-proxy pod scheduled once the second DaemonSet's has made way for it.
//!
//! A stock DaemonSet that does not leave a node out has a Pending pod there, which the other pod's anti-affinity holds
//! off. The scheduler does not notice that pod's end for five minutes, but it tries a new pod at once.

use std::{collections::BTreeMap, time::Duration};

use proxyshift_cluster::{Error, ProxyDaemonSet, Rest, Split, items};
use proxyshift_rollout::Member;
use serde_json::Value;
use tokio::time::Instant;

const PAUSE: Duration = Duration::from_secs(2);
const ACTION: &str = "list kube-proxy's pods";
const UNSCHEDULED: &str = "spec.nodeName=";

#[derive(Default)]
pub struct PendingPods {
    /// Each node's. No selector finds one node's, and every node may have one.
    names: BTreeMap<String, String>,
    looked: Option<Instant>,
}

impl PendingPods {
    /// The nodes to look at now.
    pub fn due<'a>(&mut self, nodes: impl Iterator<Item = &'a Member>) -> Vec<String> {
        if self.looked.is_some_and(|looked| looked.elapsed() < PAUSE) {
            return Vec::new();
        }
        self.looked = Some(Instant::now());
        nodes.filter(|node| node.awaits_kube_proxy()).map(|node| node.name.clone()).collect()
    }

    pub async fn replace(&mut self, api: &Rest, nodes: &[String]) -> Result<(), Error> {
        let split = if nodes.is_empty() { None } else { Split::find(api).await? };
        let Some(stock) = split.and_then(|split| split.stock).filter(|stock| !stock.is_split()) else {
            return Ok(());
        };
        let (path, selector) = (ProxyDaemonSet::PODS, stock.pod_selector());
        let list = async |fields: String| api.list_where::<Value>(ACTION, path, &selector, &fields).await;
        for node in nodes {
            if !list(format!("spec.nodeName={node}")).await?.is_empty() {
                continue;
            }
            if !self.names.contains_key(node) {
                let keep = |pod: Value| self.names.extend(target(&pod).zip(text(&pod["metadata"]["name"])));
                api.each_where(ACTION, path, &selector, UNSCHEDULED, keep).await?;
            }
            let Some(name) = self.names.remove(node) else { continue };
            for pod in list(format!("{UNSCHEDULED},metadata.name={name}")).await? {
                let is_refused =
                    items(&pod["status"]["conditions"]).any(|one| one["reason"] == "Unschedulable");
                if let Some(uid) = pod["metadata"]["uid"].as_str().filter(|_| is_refused) {
                    api.delete_exactly("replace a Pending kube-proxy", &format!("{path}/{name}"), uid)
                        .await?;
                }
            }
        }
        Ok(())
    }
}

/// The node that the DaemonSet controller has made it for.
fn target(pod: &Value) -> Option<String> {
    let required = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    text(&required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0])
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}
