//! Puts requests to agents, and follows their answers.

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest};
use proxyshift_model::{Phase, Status, keys};
use proxyshift_terminal::{BAD, GOOD, PLAIN};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{Agent, Fleet, NODES, Node};
use crate::output::Format;

/// An idle agent answers in a second, and one that is scanning a large node in a few.
const TO_PICK_UP: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_millis(200);
const WRITES_AT_ONCE: usize = 16;

/// How a request ended. The phase is `None` where the agent gave no answer.
#[derive(Clone, Debug, Serialize)]
pub struct Answer {
    pub phase: Option<Phase>,
    pub message: String,
    pub summary: Value,
}

pub struct Asked {
    request: String,
    /// When its agent was last seen busy, with this request or another.
    busy_at: Instant,
    /// Once the agent has taken it.
    pub status: Option<Status>,
}

pub struct Asking {
    pub api: Rest,
    pub fleet: Fleet,
    pub open: BTreeMap<String, Asked>,
    pub answers: BTreeMap<String, Answer>,
    /// Where each step is shown as it happens.
    pub progress: Option<Format>,
}

impl Answer {
    pub fn is_success(&self) -> bool {
        self.phase == Some(Phase::Succeeded)
    }

    pub fn outcome(&self) -> String {
        self.phase.map_or("No answer".to_owned(), |phase| phase.to_string())
    }
}

impl Asking {
    pub fn new(api: &Rest, fleet: Fleet) -> Asking {
        Asking { api: api.clone(), fleet, open: BTreeMap::new(), answers: BTreeMap::new(), progress: None }
    }

    /// `action` is a request without its id. Without `soak`, the agent's own applies.
    pub async fn ask(&mut self, nodes: &[String], action: &str, soak: Option<Duration>) -> Result<(), Error> {
        let request = format!("{action}@{:.3}", Timestamp::now());
        let soak = soak.map(|soak| humantime::format_duration(soak).to_string());
        let annotations = json!({ keys::REQUEST_ANNOTATION: request, keys::SOAK_ANNOTATION: soak });
        patch_nodes(&self.api, nodes, &json!({ "metadata": { "annotations": annotations } })).await?;
        nodes.iter().for_each(|node| self.follow(node, &request));
        Ok(())
    }

    /// Asks, and gives every answer.
    pub async fn ask_all(
        &mut self,
        nodes: &[String],
        action: &str,
    ) -> Result<BTreeMap<String, Answer>, Error> {
        self.ask(nodes, action, None).await?;
        self.until(|asking| asking.open.is_empty()).await?;
        Ok(std::mem::take(&mut self.answers))
    }

    /// For a request that is on the Node already.
    pub fn follow(&mut self, node: &str, request: &str) {
        self.answers.remove(node);
        let asked = Asked { request: request.to_owned(), busy_at: Instant::now(), status: None };
        self.open.insert(node.to_owned(), asked);
    }

    pub fn has_failure(&self) -> bool {
        self.answers.values().any(|answer| !answer.is_success())
    }

    pub async fn until(&mut self, is_met: impl Fn(&Asking) -> bool) -> Result<(), Error> {
        while !is_met(self) {
            self.catch_up().await?;
        }
        Ok(())
    }

    /// Takes in what has happened to the open requests.
    pub async fn catch_up(&mut self) -> Result<(), Error> {
        self.fleet.follow(TICK).await?;
        // Autoscalers remove nodes. Only one that goes in the middle of a move is a failure.
        self.open.retain(|name, asked| {
            self.fleet.nodes.contains_key(name)
                || (asked.status.is_some() && !asked.request.starts_with("check"))
        });
        let mut unheard = Vec::new();
        for (name, mut asked) in std::mem::take(&mut self.open) {
            let before = asked.status.clone();
            match asked.update(self.fleet.nodes.get(&name)) {
                Some(answer) => {
                    let style = if answer.is_success() { GOOD } else { BAD };
                    let line = format!("{name}: {}. {}", answer.outcome(), answer.message);
                    self.progress.inspect(|format| format.say(style, line));
                    let left = self
                        .fleet
                        .nodes
                        .get(&name)
                        .and_then(|node| node.annotation(keys::REQUEST_ANNOTATION));
                    if asked.status.is_none() && left == Some(&asked.request) {
                        unheard.push(name.clone());
                    }
                    self.answers.insert(name, answer);
                }
                None => {
                    if let (Some(format), Some(line)) =
                        (self.progress, news(before.as_ref(), asked.status.as_ref()))
                    {
                        format.say(PLAIN, format!("{name}: {line}"));
                    }
                    self.open.insert(name, asked);
                }
            }
        }
        // An agent that came back much later must not run it with nobody watching.
        let withdrawn = json!({ "metadata": { "annotations": { keys::REQUEST_ANNOTATION: null } } });
        patch_nodes(&self.api, &unheard, &withdrawn).await
    }
}

impl Asked {
    /// The answer, once there is one or none will come.
    fn update(&mut self, node: Option<&Node>) -> Option<Answer> {
        let none = |why: &str| Some(Answer { phase: None, message: why.to_owned(), summary: Value::Null });
        let Some(node) = node else { return none("The Node is gone, or no longer selected.") };
        let shown = node.status();
        if shown.as_ref().is_some_and(|status| !status.phase.is_final()) {
            self.busy_at = Instant::now();
        }
        match shown.filter(|status| status.request == self.request) {
            Some(Status { phase, message, summary, .. }) if phase.is_final() => {
                return Some(Answer { phase: Some(phase), message, summary });
            }
            Some(running) => self.status = Some(running),
            None if self.status.is_some() => return none("Another request has taken its place."),
            None if self.busy_at.elapsed() > TO_PICK_UP => {
                return none("Its agent did not take the request.");
            }
            None => {}
        }
        (node.agent(Timestamp::now()) != Agent::Live).then(|| none("Its agent has stopped reporting."))?
    }
}

/// An agent puts each new notice in front of its message.
fn news(before: Option<&Status>, now: Option<&Status>) -> Option<String> {
    let (now, (step, message)) = (now?, before.map_or(("running", ""), |old| (&old.step, &old.message)));
    match now.message.strip_suffix(message).unwrap_or(&now.message).trim() {
        "" => (now.step != step).then(|| now.step.clone()),
        notice => Some(format!("{}: {notice}", now.step)),
    }
}

/// A Node that has gone needs no change.
pub async fn patch_nodes(api: &Rest, nodes: &[String], patch: &Value) -> Result<(), Error> {
    let write = |node: &String| {
        let path = format!("{NODES}/{node}");
        async move {
            match api.patch("update a Node", &path, patch).await {
                Ok(_) | Err(Error::Refused { code: 404, .. }) => Ok(()),
                Err(error) => Err(error),
            }
        }
    };
    stream::iter(nodes).map(write).buffer_unordered(WRITES_AT_ONCE).try_collect().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_new_is_shown() {
        let at = |step: &str, message: &str| Status {
            step: step.into(),
            message: message.into(),
            ..Status::begin("migrate", Timestamp::UNIX_EPOCH)
        };
        for (before, now, shown) in [
            (None, at("running", ""), None),
            (None, at("serve", ""), Some("serve")),
            (Some(at("serve", "One.")), at("switch", "One."), Some("switch")),
            (Some(at("switch", "One.")), at("switch", "Two. One."), Some("switch: Two.")),
            (Some(at("sync", "One.")), at("sync", "Turning back."), Some("sync: Turning back.")),
        ] {
            assert_eq!(news(before.as_ref(), Some(&now)).as_deref(), shown);
        }
    }
}
