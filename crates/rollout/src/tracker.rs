//! Follows the requests that have been put to agents.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Action, Mode, Phase, Request, RequestStep, Status, Step, keys};
use serde::Serialize;
use serde_json::Value;

use crate::{Agent, Node, Nodes, Refusal};

/// An idle agent answers in a second, and one that is scanning a large node in a few.
pub(crate) const TO_PICK_UP: SignedDuration = SignedDuration::from_secs(60);

/// How a request ended. The phase is `None` where the agent gave no answer.
#[derive(Clone, Debug, Serialize)]
pub struct Reply {
    pub phase: Option<Phase>,
    pub message: String,
    pub summary: Value,
}

#[derive(Default)]
pub struct Tracker {
    open: BTreeMap<String, OpenRequest>,
    pub replies: BTreeMap<String, Reply>,
}

struct OpenRequest {
    request: String,
    /// When its agent was last seen busy, with this request or another.
    busy_at: Timestamp,
    /// Once the agent has taken it.
    status: Option<Status>,
}

/// What has happened on one node.
pub enum Change {
    Progress {
        before: Option<Box<Status>>,
        now: Box<Status>,
    },
    Ended(Reply),
    /// The request is still on the Node. An agent that came back much later must not run it with nobody watching.
    Unheard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arming {
    Pending,
    /// Until the first of them disarms, where they say when.
    Armed(Option<Timestamp>),
    /// One has failed, or has given up waiting for the others.
    Failed,
    /// The same, but another has been restarted in the new mode. The rest need their standby now.
    TooLate,
}

impl Reply {
    pub fn is_success(&self) -> bool {
        self.phase == Some(Phase::Succeeded)
    }

    pub fn outcome(&self) -> String {
        self.phase.map_or("No answer".to_owned(), |phase| phase.to_string())
    }
}

impl Tracker {
    /// For a request that is on the Node.
    pub fn follow(&mut self, node: &str, request: &str, now: Timestamp) {
        self.replies.remove(node);
        self.open
            .insert(node.to_owned(), OpenRequest { request: request.to_owned(), busy_at: now, status: None });
    }

    pub fn update(&mut self, nodes: &Nodes, now: Timestamp) -> Vec<(String, Change)> {
        // Autoscalers remove nodes. Only one that goes in the middle of a move is a failure.
        let is_check =
            |request: &str| request.parse().is_ok_and(|request: Request| request.action == Action::Check);
        self.open.retain(|name, open| {
            nodes.contains_key(name) || (open.status.is_some() && !is_check(&open.request))
        });
        let mut changes = Vec::new();
        self.open.retain(|name, open| {
            let (before, node) = (open.status.clone(), nodes.get(name));
            let Some(reply) = open.update(node, now) else {
                let now = open.status.clone().filter(|now| Some(now) != before.as_ref()).map(Box::new);
                changes.extend(
                    now.map(|now| (name.clone(), Change::Progress { before: before.map(Box::new), now })),
                );
                return true;
            };
            let is_left =
                node.and_then(|node| node.annotation(keys::REQUEST_ANNOTATION)) == Some(&open.request);
            changes.extend((open.status.is_none() && is_left).then(|| (name.clone(), Change::Unheard)));
            changes.push((name.clone(), Change::Ended(reply.clone())));
            self.replies.insert(name.clone(), reply);
            false
        });
        changes
    }

    /// The nodes whose requests have not ended.
    pub fn open(&self) -> Vec<String> {
        self.open.keys().cloned().collect()
    }

    /// The same, each with its status once its agent has taken it.
    pub fn statuses(&self) -> impl Iterator<Item = (&String, Option<&Status>)> {
        self.open.iter().map(|(name, open)| (name, open.status.as_ref()))
    }

    pub fn is_open(&self, node: &str) -> bool {
        self.open.contains_key(node)
    }

    pub fn is_idle(&self) -> bool {
        self.open.is_empty()
    }

    pub fn has_failure(&self) -> bool {
        self.replies.values().any(|reply| !reply.is_success())
    }

    /// Whether a restart of every kube-proxy would find each behind a standby.
    pub fn arming(&self, now: Timestamp) -> Arming {
        let statuses = || self.open.values().map(|open| open.status.as_ref());
        let until = statuses().filter_map(|status| status?.armed_until).min();
        let is_armed =
            |status: &Status| matches!(status.step, RequestStep::Handover(step) if step >= Step::Switch);
        if self.has_failure()
            || statuses().flatten().any(|status| status.turning_back)
            || until.is_some_and(|until| until <= now)
        {
            let is_past = |status: &Status| {
                !status.turning_back
                    && matches!(status.step, RequestStep::Handover(step) if step > Step::Switch)
            };
            let has_begun = statuses().flatten().any(is_past) || self.replies.values().any(Reply::is_success);
            if has_begun { Arming::TooLate } else { Arming::Failed }
        } else if statuses().all(|status| status.is_some_and(is_armed)) {
            Arming::Armed(until)
        } else {
            Arming::Pending
        }
    }

    /// Every node that has answered must have arrived, and must have stayed so.
    pub fn confirm(&self, nodes: &Nodes, to: Mode) -> Result<(), Refusal> {
        self.replies.iter().try_for_each(|(name, reply)| match nodes.get(name) {
            _ if !reply.is_success() => Err(Refusal::NodeFailed {
                node: name.clone(),
                outcome: reply.outcome(),
                message: reply.message.clone(),
            }),
            Some(node) if node.is_not_ready() => Err(Refusal::NotReady(name.clone())),
            Some(node) if node.mode() != Some(to) => Err(Refusal::LeftMode(name.clone(), to)),
            _ => Ok(()),
        })
    }

    /// After `Failed` the standby may be serving, which is no place for new pods.
    pub fn may_take_pods(&self, node: &Node) -> bool {
        match self.replies.get(node.name()) {
            Some(reply) => reply.phase.is_some_and(|phase| phase != Phase::Failed),
            None => !self.is_open(node.name()) && !node.is_changing() && node.record().tables.is_none(),
        }
    }
}

impl OpenRequest {
    /// The answer, once there is one or none will come.
    fn update(&mut self, node: Option<&Node>, now: Timestamp) -> Option<Reply> {
        let none = |why: &str| Some(Reply { phase: None, message: why.to_owned(), summary: Value::Null });
        let Some(node) = node else { return none("The Node is gone, or no longer selected.") };
        let shown = node.status();
        if shown.as_ref().is_some_and(|status| !status.phase.is_final()) {
            self.busy_at = now;
        }
        match shown.filter(|status| status.request == self.request) {
            Some(Status { phase, message, summary, .. }) if phase.is_final() => {
                return Some(Reply { phase: Some(phase), message, summary });
            }
            Some(running) => self.status = Some(running),
            None if self.status.is_some() => return none("Another request has taken its place."),
            None if now.duration_since(self.busy_at) > TO_PICK_UP => {
                return none("Its agent did not take the request.");
            }
            None => {}
        }
        (node.agent(now) != Agent::Live).then(|| none("Its agent has stopped reporting."))?
    }
}
