//! What a ProxyRollout asks for. The plugin makes the same from its flags.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use proxyshift_model::Mode;
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;

use crate::{selector::Selector, window::Window};

#[derive(Debug, thiserror::Error)]
pub enum InvalidSpec {
    #[error(transparent)]
    Field(#[from] serde_json::Error),
    #[error("the target must be a mode, or else an image or a restart")]
    Target,
    #[error("rollBack undoes a move to a mode, and nothing else")]
    RollBack,
    #[error("approved names \"{0}\", which is no stage")]
    Approved(String),
}

/// What is to become of each node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    Move(Mode),
    /// Undoes each node's last move, unless that would bring it to this mode.
    Back(Option<Mode>),
    Restart {
        image: Option<String>,
        revision: String,
    },
    /// A restart that gives the node back to the stock DaemonSet.
    Finalize(Mode),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub stages: Vec<Stage>,
    pub approved: Vec<String>,
    pub paused: bool,
    /// A new value forgets the failures.
    pub retry: String,
    pub failure_budget: usize,
    pub windows: Vec<Window>,
    pub gate: Option<Gate>,
    pub waivers: Vec<Waiver>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Stage {
    pub name: String,
    /// If given, it stands for the selector.
    pub nodes: Option<Vec<String>>,
    pub node_selector: Selector,
    pub concurrency: Concurrency,
    #[serde(deserialize_with = "period")]
    pub soak: Option<Duration>,
    pub approval: bool,
    /// Later stages wait until one of its nodes has arrived.
    #[serde(skip)]
    pub is_canary: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Concurrency {
    Nodes(usize),
    Percent(usize),
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub struct Gate {
    pub url: String,
    pub query: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Waiver {
    pub id: String,
    pub expires: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    mode: Option<Mode>,
    finalize: bool,
    image: Option<String>,
    restart: Option<String>,
}

impl Spec {
    /// From the resource's `spec`.
    pub fn read(value: &Value) -> Result<(Goal, Spec), InvalidSpec> {
        let goal = match Target::deserialize(&value["target"])? {
            Target { mode: Some(mode), finalize, image: None, restart: None } => {
                if finalize {
                    Goal::Finalize(mode)
                } else {
                    Goal::Move(mode)
                }
            }
            Target { mode: None, finalize: false, image, restart }
                if image.is_some() || restart.is_some() =>
            {
                Goal::Restart { image, revision: restart.unwrap_or_default() }
            }
            _ => return Err(InvalidSpec::Target),
        };
        let goal = match (goal, value["rollBack"] == true) {
            (goal, false) => goal,
            (Goal::Move(mode), true) => Goal::Back(Some(mode)),
            _ => return Err(InvalidSpec::RollBack),
        };
        let mut spec = Spec::deserialize(value)?;
        if let Some(name) =
            spec.approved.iter().find(|&name| spec.stages.iter().all(|stage| stage.name != *name))
        {
            return Err(InvalidSpec::Approved(name.clone()));
        }
        let count = spec.stages.len();
        for (n, stage) in spec.stages.iter_mut().enumerate() {
            stage.is_canary = stage.approval || (n == 0 && count > 1);
        }
        Ok((goal, spec))
    }

    /// The findings' ids.
    pub fn waived(&self, now: Timestamp) -> Vec<String> {
        let valid = self.waivers.iter().filter(|waiver| now < waiver.expires);
        valid.map(|waiver| waiver.id.trim().to_lowercase()).collect()
    }
}

impl Goal {
    /// Without its id.
    pub fn request(&self) -> String {
        match self {
            Goal::Move(mode) => format!("migrate:{mode}"),
            Goal::Back(_) => "rollback".into(),
            Goal::Restart { .. } | Goal::Finalize(_) => "restart".into(),
        }
    }

    pub fn is_restart(&self) -> bool {
        matches!(self, Goal::Restart { .. } | Goal::Finalize(_))
    }

    pub fn is_back(&self) -> bool {
        matches!(self, Goal::Back(_))
    }
}

/// Nodes and the status keep this, to know which goal they speak of.
impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Goal::Move(_) | Goal::Back(_) => f.write_str(&self.request()),
            Goal::Restart { image, revision } => {
                write!(f, "restart:{}:{revision}", image.as_deref().unwrap_or(""))
            }
            Goal::Finalize(mode) => write!(f, "finalize:{mode}"),
        }
    }
}

impl Default for Concurrency {
    fn default() -> Concurrency {
        Concurrency::Nodes(1)
    }
}

impl Concurrency {
    /// At least one.
    pub fn of(self, nodes: usize) -> usize {
        match self {
            Concurrency::Nodes(count) => count,
            Concurrency::Percent(share) => nodes * share / 100,
        }
        .max(1)
    }
}

impl<'de> Deserialize<'de> for Concurrency {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Concurrency, D::Error> {
        let value = Value::deserialize(value)?;
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.replace(' ', ""));
        match (text.parse(), text.strip_suffix('%').map(str::parse)) {
            (Ok(count @ 1..), _) => Ok(Concurrency::Nodes(count)),
            (_, Some(Ok(share @ 1..=100))) => Ok(Concurrency::Percent(share)),
            _ => Err(D::Error::custom(format!("concurrency {value} is neither 1 or more, nor 1% to 100%"))),
        }
    }
}

fn period<'de, D: Deserializer<'de>>(text: D) -> Result<Option<Duration>, D::Error> {
    let text = String::deserialize(text)?;
    proxyshift_model::period(&text)
        .map(Some)
        .map_err(|error| D::Error::custom(format!("soak \"{text}\": {error}")))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_wrong_spec_names_its_cause() {
        let window = json!([{"startTime": "09:00", "endTime": "10:00", "timeZone": "Mars/Olympus"}]);
        for (field, value, cause) in [
            ("target", json!({"mode": "nftables", "image": "a"}), "the target must be"),
            ("target", json!({"restart": "1", "finalize": true}), "the target must be"),
            ("target", json!({"restart": "1"}), "rollBack undoes"),
            ("approved", json!(["cannary"]), "\"cannary\", which is no stage"),
            ("stages", json!([{"name": "a", "concurrency": 0}]), "concurrency 0"),
            ("stages", json!([{"name": "a", "concurrency": "101%"}]), "concurrency \"101%\""),
            ("stages", json!([{"name": "a", "soak": "10"}]), "soak \"10\""),
            ("windows", window, "Mars/Olympus"),
        ] {
            let mut spec =
                json!({"target": {"mode": "nftables"}, "rollBack": true, "stages": [{"name": "a"}]});
            spec[field] = value;
            let error = Spec::read(&spec).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_share_of_the_nodes_is_at_least_one() {
        for (value, at_once) in [(json!(3), 3), (json!("3"), 3), (json!("10 %"), 2), (json!("1%"), 1)] {
            assert_eq!(Concurrency::deserialize(value).unwrap().of(25), at_once);
        }
    }
}
