//! Runs the planner for the active ProxyRollout. Its death stops only progress.

use std::{convert::Infallible, pin::pin, time::Duration};

use futures_util::StreamExt;
use jiff::Timestamp;
use kube::runtime::{reflector, watcher::Config};
use proxyshift_cluster::{Backoff, Error, ProxyDaemonSet, Rest, Split};
use proxyshift_model::printable;
use proxyshift_rollout::{
    Action, ActionKind, Decision, Facts, Goal, Member, Reason, RolloutStatus, Spec, decide, wind_down,
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use crate::{Fleet, Leader, PendingPods, ProxyRollout, ROLLOUTS, daemon_sets::unprepared, gate};

const TICK: Duration = Duration::from_millis(200);
/// Time alone opens a window, and makes an agent stale.
const REPLAN: Duration = Duration::from_secs(2);
/// What holds a rollout is looked at again after this. What lets a node start is never older than a plan.
const FACTS_KEPT: Duration = Duration::from_secs(5);
/// An edit takes effect after so many at most.
const ACTIONS_A_PLAN: usize = 32;

pub struct Controller {
    api: Rest,
    pub leader: Leader,
    slots: usize,
    facts: Option<KnownFacts>,
    pending: PendingPods,
    /// The nodes whose pods have been deleted, each with its request.
    restarted: Vec<(String, String)>,
}

struct KnownFacts {
    facts: Facts,
    /// The ProxyRollout's UID and generation.
    of: (Option<String>, Option<i64>),
    read: Instant,
}

impl Controller {
    pub fn new(api: &Rest, leader: Leader, slots: usize) -> Controller {
        Controller {
            api: api.clone(),
            leader,
            slots,
            facts: None,
            pending: PendingPods::default(),
            restarted: Vec::new(),
        }
    }

    /// Ends only if the Nodes cannot be watched.
    pub async fn run(&mut self) -> Result<Infallible, Error> {
        let (rollouts, writer) = reflector::store();
        tokio::spawn(follow_rollouts(self.api.clone(), writer));
        // A cluster that has no rollout pays for no watch of its Nodes.
        let mut fleet: Option<Fleet<Member>> = None;
        let (mut planned, mut backoff) = ((Instant::now(), Vec::new()), Backoff::default());
        loop {
            if rollouts.is_empty()
                && fleet.as_ref().is_none_or(|fleet| !fleet.nodes.values().any(Member::is_in_turn))
            {
                fleet = None;
                sleep(TICK).await;
                continue;
            }
            let fleet = match &mut fleet {
                Some(fleet) => fleet,
                none => none.insert(Fleet::list_as(&self.api, "").await?),
            };
            let has_changed = fleet.follow(TICK).await?;
            let all = rollouts.state();
            let versions = Vec::from_iter(all.iter().map(|one| one.metadata.resource_version.clone()));
            if !fleet.is_current() || !(has_changed || planned.1 != versions || planned.0.elapsed() > REPLAN)
            {
                continue;
            }
            planned = (Instant::now(), versions);
            match self.reconcile(&Vec::from_iter(all.iter().map(|one| &**one)), fleet).await {
                Ok(()) => backoff.reset(),
                Err(error) => {
                    warn!(error = %printable(&error.to_string()), "cannot go on yet");
                    sleep(backoff.pause_after(&error)).await;
                }
            }
        }
    }

    async fn reconcile(&mut self, all: &[&ProxyRollout], fleet: &mut Fleet<Member>) -> Result<(), Error> {
        let (active, now) = (ProxyRollout::active(all.iter().copied()), Timestamp::now());
        let takes_over = active.is_some_and(|active| Spec::read(&active.spec).is_ok());
        for other in all.iter().filter(|other| active.is_none_or(|active| other.name() != active.name())) {
            let mut status = other.status();
            if other.is_complete() && !other.is_superseded() && !takes_over {
                continue;
            } else if other.is_complete() || other.is_superseded() {
                status.run.superseded = true;
                status = status.saying(Reason::Complete, "Another ProxyRollout has taken over.", now);
            } else if let Some(active) = active {
                status = status.saying(Reason::Queued, &format!("{} is active.", active.name()), now);
            }
            if !self.store(other, status).await? {
                return Ok(());
            }
        }
        self.api = active.map_or(self.api.clone(), |active| {
            self.api.on_behalf_of(&format!("ProxyRollout {}", active.name()))
        });
        let left_behind = || wind_down(fleet.nodes.values(), now);
        let Some(active) = active else { return self.act(left_behind(), fleet).await };
        let Decision { status, actions } = match Spec::read(&active.spec) {
            Ok((goal, spec)) => self.plan(active, &goal, &spec, fleet).await?,
            Err(error) => Decision {
                status: active.status().saying(Reason::InvalidSpec, &error.to_string(), now),
                actions: left_behind(),
            },
        };
        if self.store(active, status).await? { self.act(actions, fleet).await } else { Ok(()) }
    }

    async fn act(&mut self, actions: Vec<Action>, fleet: &mut Fleet<Member>) -> Result<(), Error> {
        let key = |action: &Action| (action.node.name.clone(), action.turn.request.clone());
        self.restarted.retain(|known| actions.iter().any(|action| key(action) == *known));
        let is_due = |action: &Action| {
            !matches!(action.kind, ActionKind::DeletePod { .. }) || !self.restarted.contains(&key(action))
        };
        for action in Vec::from_iter(actions.into_iter().filter(is_due).take(ACTIONS_A_PLAN)) {
            if !self.leader.may_write().await? {
                break;
            }
            let (known, kind) = (key(&action), action.kind);
            let is_done = match kind {
                ActionKind::DeletePod { .. } => self.delete_pod(action, fleet).await?,
                _ => fleet.write(&self.api, &action, "/status").await?,
            };
            if is_done {
                info!(node = known.0, request = %printable(&known.1), action = ?kind, "done");
                self.restarted.extend(matches!(kind, ActionKind::DeletePod { .. }).then_some(known));
            }
        }
        let waiting = self.pending.due(fleet.nodes.values());
        if !waiting.is_empty() && self.leader.may_write().await? {
            match self.pending.replace(&self.api, &waiting).await {
                // Then there is no split that it could use.
                Err(Error::Refused { code: 403, .. }) => {}
                replaced => replaced?,
            }
        }
        Ok(())
    }

    async fn plan(
        &mut self,
        rollout: &ProxyRollout,
        goal: &Goal,
        spec: &Spec,
        fleet: &Fleet<Member>,
    ) -> Result<Decision, Error> {
        let (nodes, before) = (Vec::from_iter(fleet.nodes.values()), rollout.status());
        let with = |facts: &Facts| decide(goal, spec, &before, &nodes, facts, Timestamp::now());
        let of = (rollout.metadata.uid.clone(), rollout.metadata.generation);
        if let Some(known) = self.facts.as_ref().filter(|known| known.of == of) {
            let decision = with(&known.facts);
            let is_held = matches!(decision.status.phase, Reason::GateClosed | Reason::NotPrepared);
            let relies_on_facts = decision.actions.iter().any(|action| action.kind != ActionKind::End);
            if !relies_on_facts && (!is_held || known.read.elapsed() < FACTS_KEPT) {
                return Ok(decision);
            }
        }
        let gate = match spec.gate.as_ref().filter(|_| !goal.is_back()) {
            Some(gate) => gate::ask(gate).await.err().map(|closed| closed.to_string()),
            None => None,
        };
        let unprepared = match Split::read(&self.api).await {
            Ok(split) => unprepared(&split, goal),
            Err(error) if error.is_transient() => return Err(error),
            Err(error) => Some(error.to_string()),
        };
        let facts = Facts { unprepared, gate, slots: self.slots, is_attended: false };
        Ok(with(&self.facts.insert(KnownFacts { facts, of, read: Instant::now() }).facts))
    }

    /// False unless the resource now has this status, and still the spec that it was made from.
    async fn store(&mut self, rollout: &ProxyRollout, status: RolloutStatus) -> Result<bool, Error> {
        let status =
            RolloutStatus { observed_generation: rollout.metadata.generation.unwrap_or_default(), ..status };
        let before = rollout.status();
        if status == before || !self.leader.may_write().await? {
            return Ok(status == before);
        }
        let (name, metadata) = (rollout.name(), &rollout.metadata);
        let object = json!({
            "apiVersion": <ProxyRollout as k8s_openapi::Resource>::API_VERSION,
            "kind": <ProxyRollout as k8s_openapi::Resource>::KIND,
            "metadata": { "name": name, "resourceVersion": metadata.resource_version },
            "status": status,
        });
        match self
            .api
            .replace("update a ProxyRollout's status", &format!("{ROLLOUTS}/{name}/status"), &object)
            .await
        {
            Err(Error::Refused { code: 404 | 409, .. }) => return Ok(false),
            written => written?,
        };
        if status.phase != before.phase {
            info!(rollout = name, phase = ?status.phase, detail = status.message, "rollout");
        }
        Ok(true)
    }

    /// The pods' UIDs go onto the Node first, so that a successor deletes no pod that has replaced them.
    async fn delete_pod(&self, mut action: Action, fleet: &mut Fleet<Member>) -> Result<bool, Error> {
        let Some(stock) = Split::read(&self.api).await?.stock else { return Ok(false) };
        let on_node = format!("spec.nodeName={}", action.node.name);
        let pods: Vec<Value> = self
            .api
            .list_where("list kube-proxy's pods", ProxyDaemonSet::PODS, &stock.pod_selector(), &on_node)
            .await?;
        let pods = Vec::from_iter(
            pods.iter()
                .filter_map(|pod| pod["metadata"]["name"].as_str().zip(pod["metadata"]["uid"].as_str())),
        );
        let old = action
            .turn
            .pods
            .get_or_insert_with(|| pods.iter().map(|&(_, uid)| uid.to_owned()).collect())
            .clone();
        if !fleet.write(&self.api, &action, "/status").await? {
            return Ok(false);
        }
        for (name, uid) in pods.into_iter().filter(|(_, uid)| old.iter().any(|old| old == uid)) {
            self.api
                .delete_exactly("restart kube-proxy", &format!("{}/{name}", ProxyDaemonSet::PODS), uid)
                .await?;
        }
        Ok(true)
    }
}

async fn follow_rollouts(api: Rest, mut store: reflector::store::Writer<ProxyRollout>) {
    let (mut events, mut backoff) =
        (pin!(api.watch("watch ProxyRollouts", Config::default())), Backoff::default());
    while let Some(event) = events.next().await {
        match event {
            Ok(event) => store.apply_watcher_event(&event),
            Err(error) => {
                warn!(error = %printable(&error.to_string()), "cannot watch ProxyRollouts yet");
                sleep(backoff.pause_after(&error)).await;
            }
        }
    }
}
