//! The pods that run the agents.

use std::collections::BTreeMap;

use proxyshift_cluster::{Error, Rest, items};
use serde_json::Value;

use crate::{OWN_OBJECTS, objects::name_of};

pub struct AgentPod {
    pub namespace: String,
    pub name: String,
    pub is_ready: bool,
}

impl AgentPod {
    /// By their nodes' names. An agent may also run outside any pod.
    pub async fn all(api: &Rest, node: Option<&str>) -> Result<BTreeMap<String, AgentPod>, Error> {
        let mut pods = BTreeMap::<_, AgentPod>::new();
        let take = |pod: Value| {
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            let is_ready = items(&pod["status"]["conditions"])
                .any(|one| one["type"] == "Ready" && one["status"] == "True");
            let (node, namespace) = (text(&pod["spec"]["nodeName"]), text(&pod["metadata"]["namespace"]));
            if pods.get(&node).is_none_or(|other| !other.is_ready) {
                pods.insert(node, AgentPod { namespace, name: name_of(&pod).to_owned(), is_ready });
            }
        };
        let fields = node.map(|node| format!("spec.nodeName={node}")).unwrap_or_default();
        api.each_where("list the agents", "/api/v1/pods", OWN_OBJECTS, &fields, take).await.map(|()| pods)
    }
}
