//! Leads nodes through their handovers, for `rollout` and `rollback`.

mod drain;
mod switch;

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use jiff::Timestamp;
use proxyshift_cluster::FixtureSet;
use proxyshift_model::{Mode, counted, keys};
use proxyshift_rollout::{Arming, Node, Tracker, refuse_unarmed};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, HEADING, PLAIN, WARN};
use serde_json::{Value, json};

use crate::{connection::Connection, fleet::Fleet, fleet::Requests, fleet::patch_nodes};
pub use drain::{Drain, uncordon};
pub use switch::foresee_switch;

/// Beyond the soak, for the handover and a way back.
const FIXTURES_MARGIN: Duration = Duration::from_secs(3600);

/// What each node of a batch goes through.
pub struct Procedure<'a> {
    /// The request, without its id.
    pub action: &'a str,
    pub soak: Option<Duration>,
    pub probes: bool,
    pub drain: Option<&'a Drain>,
    /// How many may be in their handovers at once. A soak does not count.
    pub at_once: usize,
}

pub struct Mover<'a> {
    pub requests: Requests,
    connection: &'a Connection,
    format: Format,
    to: Mode,
    /// For the echo pods.
    image: Option<&'a str>,
    fixtures: BTreeMap<String, FixtureSet>,
}

impl<'a> Mover<'a> {
    pub fn new(
        requests: Requests,
        connection: &'a Connection,
        format: Format,
        to: Mode,
        image: Option<&'a str>,
    ) -> Self {
        let requests = Requests { progress: Some(format), ..requests };
        Mover { requests, connection, format, to, image, fixtures: BTreeMap::new() }
    }

    /// After a failure it starts no other node, and sees out those that have started.
    pub async fn batch(&mut self, nodes: &[String], procedure: &Procedure<'_>) -> anyhow::Result<()> {
        let mut started = Ok(());
        for node in nodes {
            self.requests.until(|open| open.has_failure() || open.in_handover() < procedure.at_once).await?;
            self.tidy().await?;
            started = self.start(node, procedure).await;
            if started.is_err() {
                break;
            }
        }
        self.requests.until(Tracker::is_idle).await?;
        self.tidy().await?;
        started.and_then(|()| self.still_well())
    }

    async fn start(&mut self, name: &String, procedure: &Procedure<'_>) -> anyhow::Result<()> {
        self.still_well()?;
        let Some(node) = self.requests.fleet.nodes.get(name) else {
            self.format.say(WARN, format!("{name}: gone meanwhile"));
            return Ok(());
        };
        if let Some(drain) = procedure.drain {
            let drained = drain.run(&self.requests.api, self.connection, node).await;
            // Shows the cordon, so that it is undone.
            self.requests.fleet.follow(Duration::from_millis(500)).await?;
            drained?;
        }
        if procedure.probes {
            let mut set = self.requests.api.fixtures(name);
            let made = set.create(self.image, procedure.soak.unwrap_or_default() + FIXTURES_MARGIN).await;
            self.fixtures.extend(set.has_created().then(|| (name.clone(), set)));
            made.with_context(|| {
                format!(
                    "{name} has not been moved, as its probes cannot run (--probes none goes by parity alone)"
                )
            })?;
        }
        // A drain takes minutes, in which another node may have failed.
        self.requests.catch_up().await?;
        self.still_well()?;
        Ok(self.requests.ask(std::slice::from_ref(name), procedure.action, procedure.soak).await?)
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
        self.requests.ask(nodes, action, None).await?;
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
        switch::provider_command(manager, self.to)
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
        uncordon(api, fleet.nodes.values().filter(|node| tracker.may_take_pods(node))).await?;
        let was_soaked = |node: &&Node| {
            tracker.replies.contains_key(node.name()) && node.annotation(keys::SOAK_ANNOTATION).is_some()
        };
        let soaked = fleet.nodes.values().filter(was_soaked);
        let unset = json!({ "metadata": { "annotations": { keys::SOAK_ANNOTATION: null } } });
        Ok(patch_nodes(api, &Vec::from_iter(soaked.map(|node| node.name().to_owned())), &unset).await?)
    }

    /// Prints how it ended.
    pub fn conclude(self, result: anyhow::Result<()>, mut data: Value, next: &str) -> Exit {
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
        exit
    }
}
