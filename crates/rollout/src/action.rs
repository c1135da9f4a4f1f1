//! The writes to Nodes that a rollout consists of.

use std::time::Duration;

use proxyshift_model::keys;
use serde_json::{Value, json};

use crate::{
    Member,
    turn::{TURN_ANNOTATION, Turn},
};

#[derive(Clone, Debug)]
pub struct Action {
    pub node: Member,
    pub kind: ActionKind,
    /// As it is afterwards.
    pub turn: Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActionKind {
    /// Puts the request to the agent.
    Start {
        stage: usize,
        soak: Option<Duration>,
    },
    /// The node is armed, so its kube-proxy's pod is to be deleted. It is asked for until the node moves on.
    DeletePod {
        unlabel: bool,
    },
    Abort,
    /// Records the result, and takes back what the start has set.
    End,
}

impl Action {
    /// A merge patch, which the API server refuses if the Node has changed or has been made again.
    pub fn patch(&self) -> Value {
        let Action { node, kind, turn } = self;
        let mut metadata = json!({
            "resourceVersion": node.version,
            "annotations": { TURN_ANNOTATION: json!(turn).to_string() },
        });
        let own_waivers = || waivers(&node.waive).filter(|id| !turn.waived.iter().any(|ours| ours == id));
        let mut annotate = |key: &str, value: Option<String>| metadata["annotations"][key] = json!(value);
        match kind {
            ActionKind::Start { soak, .. } => {
                annotate(keys::REQUEST_ANNOTATION, Some(turn.request.clone()));
                annotate(
                    keys::SOAK_ANNOTATION,
                    soak.map(|soak| humantime::format_duration(soak).to_string()),
                );
                annotate(
                    keys::WAIVE_ANNOTATION,
                    listed(own_waivers().chain(turn.waived.iter().map(String::as_str))),
                );
            }
            ActionKind::Abort => annotate(keys::REQUEST_ANNOTATION, Some(format!("abort@{:.3}", turn.asked))),
            ActionKind::End => {
                annotate(keys::SOAK_ANNOTATION, None);
                annotate(keys::WAIVE_ANNOTATION, listed(own_waivers()));
                // An agent that comes back much later must not run it with nobody watching.
                let is_taken = node.status.as_ref().is_some_and(|status| status.request == turn.request);
                if !is_taken && node.request.as_ref() == Some(&turn.request) {
                    annotate(keys::REQUEST_ANNOTATION, None);
                }
            }
            ActionKind::DeletePod { unlabel: true } => {
                metadata["labels"] = json!({ keys::KUBE_PROXY_LABEL: null })
            }
            ActionKind::DeletePod { unlabel: false } => {}
        }
        json!({ "metadata": metadata })
    }
}

/// The ids in a waive annotation.
pub fn waivers(annotation: &str) -> impl Iterator<Item = &str> {
    annotation.split(|c: char| c == ',' || c.is_whitespace()).filter(|id| !id.is_empty())
}

fn listed<'a>(ids: impl Iterator<Item = &'a str>) -> Option<String> {
    Some(Vec::from_iter(ids).join(",")).filter(|list| !list.is_empty())
}
