use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Node;
use proxyshift_model::keys;
use serde_json::{Value, json};

/// The parts of a Node that the agent reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The field manager that wrote the request annotation.
    pub asked_by: Option<String>,
    pub(crate) conditions: BTreeMap<String, Value>,
}

impl NodeState {
    pub fn has_condition(&self, kind: &str) -> bool {
        self.conditions.contains_key(kind)
    }

    pub(crate) fn of(node: Node) -> NodeState {
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let field = format!("f:{}", keys::REQUEST_ANNOTATION);
        let owner = node.metadata.managed_fields.into_iter().flatten().find(|entry| {
            entry
                .fields_v1
                .as_ref()
                .is_some_and(|fields| !fields.0["f:metadata"]["f:annotations"][&field].is_null())
        });
        NodeState {
            asked_by: owner.and_then(|entry| entry.manager),
            uid: node.metadata.uid.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            annotations: node.metadata.annotations.unwrap_or_default(),
            conditions: conditions.into_iter().map(|one| (one.type_.clone(), json!(one))).collect(),
        }
    }
}
