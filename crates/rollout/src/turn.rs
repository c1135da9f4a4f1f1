//! What a rollout keeps on each Node that it asks. A Node that is made again has none.

use jiff::Timestamp;
use proxyshift_model::{Action, Request};
use serde::{Deserialize, Serialize};

pub const TURN_ANNOTATION: &str = "proxyshift.dev/rollout";
const SCHEMA: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Turn {
    pub schema: u32,
    pub goal: String,
    pub request: String,
    pub asked: Timestamp,
    /// The ids that the rollout has added to the waive annotation, and takes out at the end.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waived: Vec<String>,
    /// The UIDs of the pods that a restart replaces, once they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pods: Option<Vec<String>>,
    /// How many turns before it were refused, one after the other.
    #[serde(default)]
    pub refusals: u8,
    /// What it was waiting for, once the rollout has aborted it for not beginning.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub obstacle: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    pub result: Ending,
    pub at: Timestamp,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Succeeded,
    /// Nothing was changed.
    Refused,
    Failed,
}

impl Turn {
    pub fn new(goal: String, request: &str, waived: Vec<String>, refusals: u8, now: Timestamp) -> Turn {
        let request = format!("{request}@{now:.3}");
        Turn {
            schema: SCHEMA,
            goal,
            request,
            asked: now,
            waived,
            pods: None,
            refusals,
            obstacle: None,
            end: None,
        }
    }

    pub fn is_restart(&self) -> bool {
        self.request.parse().is_ok_and(|request: Request| request.action == Action::Restart)
    }

    /// `None` for anything but a turn of this schema.
    pub fn from_annotation(text: &str) -> Option<Turn> {
        serde_json::from_str(text).ok().filter(|turn: &Turn| turn.schema == SCHEMA)
    }
}
