//! Leads nodes through their handovers, for `rollout` and `rollback`.

mod drain;
mod pace;
mod switch;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail};
use jiff::Timestamp;
use proxyshift_cluster::FixtureSet;
use proxyshift_fleet::PendingPods;
use proxyshift_model::{Mode, counted};
use proxyshift_rollout::{
    Action, ActionKind, Arming, CORDONED_ANNOTATION, Decision, Facts, Goal, Node, Reason, RolloutStatus,
    Spec, Stage, Tracker, decide, refuse_unarmed, some_of, wind_down,
};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, HEADING, PLAIN};
use serde_json::{Value, json};

use crate::{connection::Connection, fleet::Fleet, fleet::Requests};
pub use drain::{Drain, uncordon};
pub use pace::{refuse_beside_controller, slots};
pub use switch::foresee_switch;

/// Beyond the soak, for the handover and a way back.
const FIXTURES_MARGIN: Duration = Duration::from_secs(3600);

/// What the planner is to do, and what each node goes through before it is asked.
pub struct Procedure<'a> {
    pub goal: Goal,
    pub spec: Spec,
    pub has_probes: &'a dyn Fn(&Stage) -> bool,
    pub drain: Option<&'a Drain>,
    pub slots: usize,
    /// Heads a stage, as its first node starts.
    pub announces: bool,
}

pub struct Mover<'a> {
    pub requests: Requests,
    connection: &'a Connection,
    format: Format,
    to: Mode,
    /// For the echo pods.
    image: Option<&'a str>,
    fixtures: BTreeMap<String, FixtureSet>,
    status: RolloutStatus,
}

impl<'a> Mover<'a> {
    pub fn new(
        mut requests: Requests,
        connection: &'a Connection,
        format: Format,
        to: Mode,
        image: Option<&'a str>,
    ) -> Self {
        requests.tells = true;
        Mover {
            requests,
            connection,
            format,
            to,
            image,
            fixtures: BTreeMap::new(),
            status: RolloutStatus::default(),
        }
    }

    /// Takes over the moves that an earlier run began, with their echo pods.
    pub async fn adopt(&mut self, running: &[(String, String)]) {
        for (node, request) in running {
            self.requests.tracker.follow(node, request, Timestamp::now());
            self.adopt_fixtures(node).await;
        }
    }

    /// Someone who may not look has made none.
    async fn adopt_fixtures(&mut self, node: &str) {
        let set = self.requests.api.fixtures(node);
        if set.exists().await.unwrap_or(false) {
            self.fixtures.insert(node.to_owned(), set);
        }
    }

    /// Waits for the nodes that have started.
    pub async fn see_out(&mut self) -> anyhow::Result<()> {
        self.requests.until(Tracker::is_idle).await?;
        self.tidy().await?;
        // The turns of a run that was cut short must end before a check hides their results.
        let Requests { api, fleet, .. } = &mut self.requests;
        for action in wind_down(fleet.nodes.values().map(Node::member), Timestamp::now()) {
            if action.kind == ActionKind::End {
                fleet.write(api, &action, "").await?;
            }
        }
        self.still_well()
    }

    /// Does as the planner says. After a failure it starts no other node, and sees out those that have started.
    pub async fn run(&mut self, mut procedure: Procedure<'_>) -> anyhow::Result<()> {
        let (mut trouble, mut announced, mut readied) = (None, None, None);
        let mut pending = PendingPods::default();
        loop {
            self.requests.catch_up().await?;
            if !self.requests.fleet.is_current() {
                continue;
            }
            let waiting = pending.due(self.requests.fleet.nodes.values().map(Node::member));
            // It only saves time.
            let _ = pending.replace(&self.requests.api, &waiting).await;
            trouble = trouble.or(self.still_well().err());
            procedure.spec.paused = trouble.is_some();
            let actions = self.plan(&procedure);
            // A node that has been drained keeps its turn.
            let is_readied = |action: &Action| readied.as_ref() == Some(&action.node.uid);
            if !actions.iter().any(is_readied) {
                readied = None;
                trouble = trouble.or(self.tidy().await.err());
            }
            let is_over = self.status.nodes.moving == 0 || self.status.phase != Reason::Progressing;
            if actions.is_empty() && self.requests.tracker.is_idle() && is_over {
                return trouble.map_or_else(|| self.left_over(), Err);
            }
            for action in actions {
                let ActionKind::Start { stage, .. } = action.kind else {
                    match self.requests.fleet.write(&self.requests.api, &action, "").await {
                        // The watch waits for an API server that is away.
                        Err(error) if !error.is_transient() => return Err(error.into()),
                        _ => continue,
                    }
                };
                if trouble.is_some() {
                    break;
                }
                let (name, stage) = (&action.node.name, &procedure.spec.stages[stage]);
                if procedure.announces && announced.replace(stage.name.clone()).as_ref() != Some(&stage.name)
                {
                    let nodes = stage.nodes.as_ref().map_or(name.clone(), some_of);
                    self.format.say(HEADING, format!("{}: {nodes}", stage.name));
                }
                let probes =
                    (procedure.has_probes)(stage).then(|| stage.soak.unwrap_or_default() + FIXTURES_MARGIN);
                if (probes.is_some() || procedure.drain.is_some())
                    && readied.as_ref() != Some(&action.node.uid)
                {
                    // That takes minutes, in which another node may fail. So it plans again.
                    trouble = self.make_ready(name, procedure.drain, probes).await.err();
                    readied = Some(action.node.uid.clone());
                    break;
                }
                let written = self.requests.fleet.write(&self.requests.api, &action, "").await;
                if !matches!(written, Ok(true)) {
                    // It may have landed all the same.
                    if written.as_ref().is_err_and(|error| error.is_transient()) {
                        self.requests.tracker.follow(name, &action.turn.request, Timestamp::now());
                    }
                    trouble = written.err().map(Into::into);
                    break;
                }
                self.requests.tracker.follow(name, &action.turn.request, Timestamp::now());
                readied = None;
            }
        }
    }

    fn plan(&mut self, Procedure { goal, spec, slots, .. }: &Procedure<'_>) -> Vec<Action> {
        let nodes = Vec::from_iter(self.requests.fleet.nodes.values().map(Node::member));
        let facts = Facts { unprepared: None, gate: None, slots: *slots, is_attended: true };
        let Decision { status, actions } = decide(goal, spec, &self.status, &nodes, &facts, Timestamp::now());
        self.status = status;
        actions
    }

    /// The nodes that the planner has passed over.
    fn left_over(&self) -> anyhow::Result<()> {
        let nodes = self
            .status
            .attention
            .iter()
            .map(|one| format!("{} ({})", one.node, one.message.trim_end_matches('.')));
        match (self.status.phase, some_of(nodes)) {
            (Reason::Complete, _) => Ok(()),
            (Reason::NoCanary, nodes) if nodes.is_empty() => bail!("the canary has gone"),
            (_, nodes) if nodes.is_empty() => bail!("{}", self.status.message),
            (_, nodes) => bail!("these nodes are left: {nodes}"),
        }
    }

    /// `probes` is how long its echo pods may live.
    async fn make_ready(
        &mut self,
        name: &str,
        drain: Option<&Drain>,
        probes: Option<Duration>,
    ) -> anyhow::Result<()> {
        if let Some((drain, node)) = drain.zip(self.requests.fleet.nodes.get(name)) {
            let drained = drain.run(&self.requests.api, self.connection, node).await;
            self.adopt_fixtures(name).await;
            // Shows the cordon, so that it is undone.
            self.requests.fleet.follow(Duration::from_millis(500)).await?;
            drained?;
        }
        if let Some(lifetime) = probes {
            let mut set = self.requests.api.fixtures(name);
            let made = set.create(self.image, lifetime).await;
            self.fixtures.extend(set.has_created().then(|| (name.to_owned(), set)));
            made.with_context(|| {
                format!(
                    "{name} has not been moved, as its probes cannot run (--probes none goes by parity alone)"
                )
            })?;
        }
        Ok(())
    }

    /// Arms every node, has the operator change the mode of all, and follows the result.
    pub async fn arm_all(
        &mut self,
        nodes: &[String],
        action: &str,
        manager: Option<&str>,
    ) -> anyhow::Result<()> {
        let everyone = Fleet::list(&self.requests.api, "").await?;
        let is_covered =
            |name: &str| self.requests.tracker.is_open(name) || nodes.iter().any(|node| node == name);
        refuse_unarmed(&everyone.nodes, self.to, is_covered)?;
        self.requests.ask(nodes, action).await?;
        self.requests.until(|open| open.arming(Timestamp::now()) != Arming::Pending).await?;
        let armed = self.requests.tracker.open();
        let arming = self.requests.tracker.arming(Timestamp::now());
        if arming == Arming::TooLate {
            self.requests.until(Tracker::is_idle).await?;
            return self.still_well();
        }
        let Arming::Armed(until) = arming else {
            self.format
                .say(BAD, "Not every node could be armed, so the others disarm. Do not change the mode.");
            let failed = self.requests.tracker.replies.clone();
            self.requests.ask_all(&armed, "abort").await?;
            self.requests.tracker.replies = failed;
            self.still_well()?;
            anyhow::bail!("a node gave up waiting before all were armed: raise the chart's timeout");
        };
        let when = until.map_or("its agent's --timeout".to_owned(), |until| format!("{until:.0}"));
        self.format.say(
            HEADING,
            format!(
                "{} armed. Change the mode now: the first disarms at {when}.",
                counted(armed.len(), "node")
            ),
        );
        self.connection
            .aimed(&switch::provider_command(manager, self.to))
            .lines()
            .for_each(|line| self.format.say(PLAIN, format!("    {line}")));
        self.requests.until(Tracker::is_idle).await?;
        self.still_well()
    }

    fn still_well(&self) -> anyhow::Result<()> {
        Ok(self.requests.tracker.confirm(&self.requests.fleet.nodes, self.to)?)
    }

    /// Takes away what the nodes that have ended were given.
    async fn tidy(&mut self) -> anyhow::Result<()> {
        let Requests { api, fleet, tracker, .. } = &self.requests;
        for (_, set) in self.fixtures.extract_if(.., |name, _| !tracker.is_open(name)) {
            set.remove().await?;
        }
        let is_free =
            |node: &&Node| node.annotation(CORDONED_ANNOTATION).is_some() && tracker.may_take_pods(node);
        Ok(uncordon(api, fleet.nodes.values().filter(is_free)).await?)
    }

    /// Prints how it ended.
    pub fn conclude(self, result: anyhow::Result<()>, mut data: Value, next: &str) -> Exit {
        proxyshift_terminal::progress::clear();
        let arrived = counted(
            self.requests.tracker.replies.values().filter(|answer| answer.is_success()).count(),
            "node",
        );
        let (exit, style, message) = match &result {
            Ok(()) => (Exit::Done, GOOD, format!("{arrived} moved to {} mode. {next}", self.to)),
            Err(error) => (
                crate::exit_of(error),
                BAD,
                format!(
                    "Stopped after {arrived}: {}. Run the command again to go on.",
                    format!("{error:#}").trim_end_matches('.')
                ),
            ),
        };
        (data["nodes"], data["message"]) = (json!(self.requests.tracker.replies), json!(message.trim()));
        self.format.print(|| data, |page| page.line(style, message.trim()));
        if let Some((node, _)) = self.requests.tracker.replies.iter().find(|(_, reply)| !reply.is_success()) {
            self.format.say(PLAIN, format!("For its steps and the cause: kubectl proxyshift history {node}"));
        }
        exit
    }
}
