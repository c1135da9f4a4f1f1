use jiff::Timestamp;
use proxyshift_model::{clipped, printable};
use serde_json::{Value, json};

use crate::{NodeState, update::api_time};

/// Something that `kubectl describe node` should show.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub time: Timestamp,
    pub warning: bool,
    pub reason: String,
    pub message: String,
}

impl Event {
    /// The name follows from the time, so that a retry cannot make a second Event.
    pub(crate) fn document(&self, node_name: &str, node: &NodeState) -> Value {
        let prefix = node_name[..node_name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
        json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": format!("{prefix}.{:x}", self.time.as_nanosecond())},
            "involvedObject": {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node.uid},
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": clipped(&printable(&self.message), 1024),
            "source": {"component": "proxyshift", "host": node_name},
            "reportingComponent": "proxyshift",
            "reportingInstance": clipped(node_name, 128),
            "firstTimestamp": api_time(self.time),
            "lastTimestamp": api_time(self.time),
            "count": 1,
        })
    }
}
