use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{clipped, printable};
use serde_json::{Map, Value, json};

use crate::NodeState;

/// As node-problem-detector's.
const HEARTBEAT: SignedDuration = SignedDuration::from_mins(5);

/// What the agent wants its Node to say. Keys that are not named here are left alone.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeUpdate {
    /// `None` removes the key.
    pub labels: BTreeMap<&'static str, Option<String>>,
    pub annotations: BTreeMap<&'static str, Option<String>>,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub kind: &'static str,
    /// `None` is Unknown.
    pub holds: Option<bool>,
    pub reason: &'static str,
    pub message: String,
}

impl NodeUpdate {
    /// The strategic merge patch that `node` needs, if it differs or a heartbeat is due.
    pub(crate) fn patch(&self, node: &NodeState, now: Timestamp) -> Option<Value> {
        let mut patch = Value::Null;
        for (field, wanted, present) in
            [("labels", &self.labels, &node.labels), ("annotations", &self.annotations, &node.annotations)]
        {
            let differing = wanted.iter().filter(|(key, value)| present.get(**key) != value.as_ref());
            let changes: Map<_, _> = differing.map(|(key, value)| (key.to_string(), json!(value))).collect();
            if !changes.is_empty() {
                patch["metadata"][field] = changes.into();
            }
        }
        // They beat together, so that an idle agent writes once in each period.
        if self.conditions.iter().any(|wanted| !wanted.written(node, now).1) {
            let conditions = self.conditions.iter().map(|wanted| wanted.written(node, now).0);
            patch["status"]["conditions"] = conditions.collect();
        }
        Some(patch).filter(|patch| !patch.is_null())
    }
}

impl Condition {
    /// As it would be written now, and whether the Node's is still current.
    fn written(&self, node: &NodeState, now: Timestamp) -> (Value, bool) {
        let status = self.holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let message = clipped(&printable(&self.message), 1024);
        let present = node.conditions.get(self.kind).filter(|present| present["status"] == status);
        let is_current = |present: &Value| {
            let beat = present["lastHeartbeatTime"].as_str().and_then(|time| time.parse().ok());
            present["reason"] == self.reason
                && present["message"] == message
                && beat.is_some_and(|beat| now.duration_since(beat).abs() < HEARTBEAT)
        };
        let is_current = present.is_some_and(is_current);
        let since = present.and_then(|present| present["lastTransitionTime"].as_str());
        let written = json!({
            "type": self.kind,
            "status": status,
            "reason": self.reason,
            "message": message,
            "lastHeartbeatTime": api_time(now),
            "lastTransitionTime": since.map_or_else(|| api_time(now), str::to_owned),
        });
        (written, is_current)
    }
}

pub(crate) fn api_time(time: Timestamp) -> String {
    format!("{time:.0}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn residue(holds: Option<bool>, message: &str) -> NodeUpdate {
        let condition = Condition { kind: "Residue", holds, reason: "Why", message: message.into() };
        NodeUpdate { conditions: vec![condition], ..NodeUpdate::default() }
    }

    #[test]
    fn only_keys_that_differ_are_written() {
        let labels = [("same", "1"), ("stale", "1"), ("gone", "1"), ("foreign", "1")];
        let node =
            NodeState { labels: labels.map(|(k, v)| (k.into(), v.into())).into(), ..NodeState::default() };
        let wanted = [("same", Some("1")), ("stale", Some("2")), ("gone", None), ("never", None)];
        let update = NodeUpdate {
            labels: wanted.map(|(k, v)| (k, v.map(Into::into))).into(),
            ..NodeUpdate::default()
        };
        assert_eq!(
            update.patch(&node, at(0)),
            Some(json!({"metadata": {"labels": {"stale": "2", "gone": null}}}))
        );
        assert_eq!(NodeUpdate::default().patch(&node, at(0)), None);
    }

    #[test]
    fn a_change_of_one_condition_is_the_heartbeat_of_all() {
        let (mut update, mut node) = (residue(Some(true), "3"), NodeState::default());
        node.conditions.insert("Residue".into(), update.conditions[0].written(&node, at(0)).0);
        update.conditions.push(Condition { kind: "Other", ..update.conditions[0].clone() });
        let patch = update.patch(&node, at(9)).unwrap();
        assert_eq!(patch["status"]["conditions"][0]["lastHeartbeatTime"], "1970-01-01T00:00:09Z");
    }

    #[test]
    fn a_condition_beats_slowly_and_keeps_its_transition_time() {
        let written = |update: NodeUpdate, node: &NodeState, second| {
            update.patch(node, at(second)).map(|patch| patch["status"]["conditions"][0].clone())
        };
        let mut node = NodeState::default();
        node.conditions.insert("Residue".into(), written(residue(Some(true), "3"), &node, 0).unwrap());
        let since =
            |update, second| written(update, &node, second).map(|new| new["lastTransitionTime"].clone());
        assert_eq!(since(residue(Some(true), "3"), 299), None);
        assert_eq!(since(residue(Some(true), "3"), 300), Some(json!("1970-01-01T00:00:00Z")));
        assert_eq!(since(residue(Some(true), "4"), 9), Some(json!("1970-01-01T00:00:00Z")));
        assert_eq!(since(residue(None, "3"), 9), Some(json!("1970-01-01T00:00:09Z")));
    }
}
