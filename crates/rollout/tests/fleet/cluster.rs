//! A model of a cluster: Node objects that take the planner's patches, and agents that answer them.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Ended, NodeRecord, Phase, RequestStep, Status, Step, keys};
use proxyshift_rollout::{Action, ActionKind, Facts, Member, Node, RolloutStatus, Spec, decide};
use serde::Deserialize;
use serde_json::{Value, json};

pub struct Cluster {
    pub spec: Value,
    pub status: RolloutStatus,
    pub facts: Facts,
    pub now: Timestamp,
    pub writes: usize,
    pub nodes: BTreeMap<String, (Value, Member)>,
    versions: usize,
}

impl Cluster {
    pub fn new(spec: Value) -> Cluster {
        let facts = Facts { unprepared: None, gate: None, slots: 500, is_attended: false };
        let now = "2027-01-04T12:00:00Z".parse().unwrap();
        Cluster {
            spec,
            status: RolloutStatus::default(),
            facts,
            now,
            writes: 0,
            nodes: BTreeMap::new(),
            versions: 0,
        }
    }

    /// In ipvs mode, in the pool of its name's first letter. It replaces a Node of that name.
    pub fn join(&mut self, name: &str) {
        let labels = json!({"pool": &name[..1], keys::MODE_LABEL: "ipvs"});
        let uid = format!("uid-{}", self.versions);
        self.store(
            name,
            json!({"metadata": {"name": name, "uid": uid, "creationTimestamp": self.now, "labels": labels}}),
        );
        self.set_ready(name, true);
    }

    pub fn set_ready(&mut self, name: &str, is_ready: bool) {
        let status = if is_ready { "True" } else { "Unknown" };
        let conditions = json!([
            {"type": "Ready", "status": status, "lastTransitionTime": self.now},
            {"type": keys::BLOCKED_CONDITION, "reason": "MigrationReady", "lastHeartbeatTime": "2100-01-01T00:00:00Z"},
        ]);
        self.patch(name, &json!({"status": {"conditions": conditions}}));
    }

    pub fn patch(&mut self, name: &str, patch: &Value) {
        let mut object = self.nodes[name].0.clone();
        merge(&mut object, patch);
        self.store(name, object);
    }

    fn store(&mut self, name: &str, mut object: Value) {
        self.versions += 1;
        object["metadata"]["resourceVersion"] = json!(self.versions.to_string());
        let member = Node::deserialize(&object).unwrap().into();
        self.nodes.insert(name.to_owned(), (object, member));
    }

    pub fn metadata(&self, name: &str, part: &str, key: &str) -> Option<&str> {
        self.nodes[name].0["metadata"][part][key].as_str()
    }

    /// Ten seconds on, with the status stored as the API server would.
    pub fn plan(&mut self) -> Vec<Action> {
        self.now += SignedDuration::from_secs(10);
        let (goal, spec) = Spec::read(&self.spec).unwrap();
        let members = Vec::from_iter(self.nodes.values().map(|(_, member)| member));
        let decision = decide(&goal, &spec, &self.status, &members, &self.facts, self.now);
        self.writes += usize::from(decision.status != self.status);
        self.status = RolloutStatus::deserialize(json!(decision.status)).unwrap();
        decision.actions
    }

    pub fn apply(&mut self, action: &Action) {
        self.writes += 1;
        self.patch(&action.node.name, &action.patch());
    }

    /// Plans and acts, and gives the nodes that have been asked to start.
    pub fn step(&mut self) -> String {
        let actions = self.plan();
        actions.iter().for_each(|action| self.apply(action));
        let starts = actions.iter().filter(|action| matches!(action.kind, ActionKind::Start { .. }));
        Vec::from_iter(starts.map(|action| &*action.node.name)).join(" ")
    }

    fn begun(&self, name: &str) -> Status {
        Status::begin(self.metadata(name, "annotations", keys::REQUEST_ANNOTATION).unwrap(), self.now)
    }

    pub fn reach(&mut self, name: &str, step: Step) {
        self.show(name, |status| status.step = RequestStep::Handover(step));
    }

    pub fn show(&mut self, name: &str, change: impl FnOnce(&mut Status)) {
        let mut status = self.begun(name);
        change(&mut status);
        self.patch(
            name,
            &json!({"metadata": {"annotations": {keys::STATUS_ANNOTATION: status.to_annotation()}}}),
        );
    }

    /// Ends the node's request as its agent would.
    pub fn end(&mut self, name: &str, phase: Phase) {
        let status = self.begun(name);
        let summary = match status.request.split([':', '@']).next() {
            Some("migrate") if phase != Phase::Blocked => json!({"from": "ipvs", "to": "nftables"}),
            Some("rollback") => json!({"from": "nftables", "to": "ipvs"}),
            _ => json!({}),
        };
        let status = status.finish(phase, "Why.".into(), summary, self.now);
        let mut metadata = json!({"annotations": {keys::STATUS_ANNOTATION: status.to_annotation()}});
        if let Some(moved) = Ended::of(&status) {
            let record = NodeRecord { moved: Some(moved), ..NodeRecord::default() };
            metadata["annotations"][keys::AGENT_ANNOTATION] = json!(record.to_annotation());
            metadata["labels"][keys::MODE_LABEL] =
                status.summary[if phase == Phase::Succeeded { "to" } else { "from" }].clone();
        }
        self.patch(name, &json!({"metadata": metadata}));
    }

    /// Ends these nodes' requests, has that recorded, and gives the nodes that start next.
    pub fn after(&mut self, names: &str, phase: Phase) -> String {
        names.split(' ').for_each(|name| self.end(name, phase));
        self.step() + &self.step()
    }
}

fn merge(object: &mut Value, patch: &Value) {
    match patch.as_object() {
        None => *object = patch.clone(),
        Some(fields) => fields.iter().for_each(|(key, value)| {
            merge(&mut object[key], value);
            object.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        }),
    }
}
