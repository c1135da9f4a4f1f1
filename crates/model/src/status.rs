use std::{collections::BTreeSet, fmt};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Step, clipped, printable};

/// The names that proxyshift uses on a Node.
pub mod keys {
    pub const REQUEST_ANNOTATION: &str = "proxyshift.dev/request";
    pub const WAIVE_ANNOTATION: &str = "proxyshift.dev/waive";
    pub const SOAK_ANNOTATION: &str = "proxyshift.dev/soak";
    pub const AGENT_ANNOTATION: &str = "proxyshift.dev/agent";
    pub const STATUS_ANNOTATION: &str = "proxyshift.dev/status";
    pub const MODE_LABEL: &str = "proxyshift.dev/mode";
    pub const KUBE_PROXY_LABEL: &str = "proxyshift.dev/kube-proxy";
    pub const RESIDUE_CONDITION: &str = "KubeProxyResidue";
    pub const BLOCKED_CONDITION: &str = "NFTablesMigrationBlocked";
}

const SCHEMA: u32 = 1;
const SIZE_LIMIT: usize = 8 << 10;
/// Kept free of texts, for a summary's smallest fields.
const LEAST_SUMMARY: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    Running,
    Succeeded,
    Blocked,
    Failed,
    RolledBack,
    Rejected,
}

impl Phase {
    pub fn is_final(self) -> bool {
        self != Phase::Running
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Where a request has got to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RequestStep {
    Running,
    /// For another change to the node to end.
    Waiting,
    Done,
    /// It had run before, and shows that outcome.
    Repeated,
    #[serde(untagged)]
    Handover(Step),
    /// Of a later release.
    #[serde(untagged)]
    Other(String),
}

impl RequestStep {
    pub fn title(&self) -> &str {
        match self {
            RequestStep::Running => "Working",
            RequestStep::Waiting => "Waiting for another change",
            RequestStep::Done => "Done",
            RequestStep::Repeated => "Not run again",
            RequestStep::Handover(step) => step.title(),
            RequestStep::Other(name) => name,
        }
    }
}

impl fmt::Display for RequestStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(json!(self).as_str().unwrap_or_default())
    }
}

/// How a request stands: the value of the status annotation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub schema: u32,
    /// The annotation's value as the operator wrote it.
    pub request: String,
    /// The field manager that wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub asked_by: Option<String>,
    pub phase: Phase,
    pub step: RequestStep,
    /// The step is one of the way back.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub turning_back: bool,
    /// While the node waits for someone else to restart kube-proxy: when it will give that up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub armed_until: Option<Timestamp>,
    pub message: String,
    pub started: Timestamp,
    pub finished: Option<Timestamp>,
    /// The finding ids that were waived when the request ran.
    #[serde(default)]
    pub waived: BTreeSet<String>,
    /// What in the waive annotation named no finding.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiver_error: Option<String>,
    /// The soak annotation when the request ran.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub soak: Option<String>,
    #[serde(default)]
    pub summary: Value,
}

impl Status {
    pub fn begin(request: &str, now: Timestamp) -> Status {
        Status {
            schema: SCHEMA,
            request: clipped(request, 256),
            asked_by: None,
            phase: Phase::Running,
            step: RequestStep::Running,
            turning_back: false,
            armed_until: None,
            message: String::new(),
            started: now,
            finished: None,
            waived: BTreeSet::new(),
            waiver_error: None,
            soak: None,
            summary: json!({}),
        }
    }

    pub fn finish(self, phase: Phase, message: String, summary: Value, now: Timestamp) -> Status {
        let done = Status { step: RequestStep::Done, turning_back: false, armed_until: None, ..self };
        Status { phase, message, finished: Some(now), summary, ..done }.fitted()
    }

    /// What its node is doing, in a few words.
    pub fn activity(&self) -> String {
        match (&self.step, &self.soak) {
            (step, _) if self.turning_back => format!("Going back: {}", step.title()),
            _ if self.armed_until.is_some() => "Waiting for kube-proxy's restart".to_owned(),
            (RequestStep::Handover(Step::Soak), Some(period)) => format!("Soaking for {period}"),
            (step, _) => step.title().to_owned(),
        }
    }

    /// How many bytes of JSON a summary may have beside the other fields.
    pub fn summary_room(&self) -> usize {
        SIZE_LIMIT.saturating_sub(json!(Status { summary: Value::Null, ..self.clone() }).to_string().len())
    }

    /// JSON, always under 8 KiB.
    pub fn to_annotation(&self) -> String {
        json!(self.clone().fitted()).to_string()
    }

    /// `None` for anything but a status of this schema.
    pub fn from_annotation(text: &str) -> Option<Status> {
        serde_json::from_str(text).ok().filter(|status: &Status| status.schema == SCHEMA)
    }

    /// The texts fit even when JSON escapes every byte. The summary loses its largest fields first.
    fn fitted(mut self) -> Status {
        self.request = clipped(&self.request, 256);
        self.asked_by = self.asked_by.map(|name| clipped(&printable(&name), 128));
        if let RequestStep::Other(name) = &mut self.step {
            *name = clipped(&printable(name), 64);
        }
        self.message = clipped(&printable(&self.message), 3000);
        let summary = std::mem::take(&mut self.summary);
        self.waived = self.waived.iter().take(48).map(|id| clipped(&printable(id), 40)).collect();
        self.waiver_error = self.waiver_error.map(|error| clipped(&printable(&error), 600));
        self.soak = self.soak.map(|soak| clipped(&printable(soak.trim()), 40));
        while self.summary_room() < LEAST_SUMMARY && self.message.len() > 16 {
            self.message = clipped(&self.message, self.message.len() / 2);
        }
        let mut room = self.summary_room();
        if summary.to_string().len() < room {
            return Status { summary, ..self };
        }
        self.summary = json!({"truncated": true});
        room = room.saturating_sub(self.summary.to_string().len());
        let sized = |(name, value)| (json!([name, value]).to_string().len(), name, value);
        let mut fields: Vec<(_, &String, &Value)> =
            summary.as_object().into_iter().flatten().map(sized).collect();
        fields.sort_by_key(|(size, ..)| *size);
        for (size, name, value) in fields {
            let Some(left) = room.checked_sub(size) else { break };
            (room, self.summary[name]) = (left, value.clone());
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn finished(text: &str, summary: Value) -> Status {
        let begun = Status { step: RequestStep::Other(text.into()), ..Status::begin(text, Timestamp::MIN) };
        Status { message: text.into(), finished: Some(Timestamp::MIN), summary, ..begun }
    }

    #[test]
    fn the_annotation_is_always_under_8_kib() {
        for unit in ["", "a", "\"", "\x01", "é", "\u{202e}"] {
            for size in (0..9000).step_by(499) {
                let text = unit.repeat(size);
                let many: Value = (0..size / 8).map(|n| (n.to_string(), n)).collect();
                for summary in [json!({"a": "x".repeat(size)}), json!([text]), many] {
                    let waived = (0..size / 100).map(|n| format!("{n}{}", unit.repeat(50))).collect();
                    let status =
                        Status { waived, waiver_error: Some(text.clone()), ..finished(&text, summary) };
                    let annotation = status.to_annotation();
                    assert!(annotation.len() < 8192, "{size} of {unit:?}: {}", annotation.len());
                }
            }
        }
    }

    #[test]
    fn a_large_summary_keeps_its_small_fields() {
        let annotation =
            finished("plan", json!({"total": 9000, "chains": vec!["KUBE-SVC"; 9000]})).to_annotation();
        let status = Status::from_annotation(&annotation).unwrap();
        assert_eq!(status, finished("plan", json!({"total": 9000, "truncated": true})));
        assert_eq!(status.to_annotation(), annotation);
        assert_eq!(Status::from_annotation(&annotation.replace("\"schema\":1", "\"schema\":2")), None);
    }
}
