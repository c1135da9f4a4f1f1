//! Leads nodes through their handovers, for `rollout` and `rollback`.

mod drain;
mod way;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, bail, ensure};
use proxyshift_cluster::FixtureSet;
use proxyshift_model::{Mode, Phase, Verdict, counted, keys};
use proxyshift_terminal::{BAD, GOOD, HEADING, PLAIN, WARN};
use serde_json::{Value, json};

use crate::{
    connection::Connection,
    exit::Exit,
    fleet::{Answer, Asking, Fleet, patch_nodes, some_of},
    output::Format,
};
pub use drain::{Drain, uncordon};
pub use way::Way;

/// Beyond the soak, for the handover and a way back.
const FIXTURES_MARGIN: Duration = Duration::from_secs(3600);

/// What each node of a batch goes through.
pub struct Course<'a> {
    /// The request, without its id.
    pub action: &'a str,
    pub soak: Option<Duration>,
    pub probes: bool,
    pub drain: Option<&'a Drain>,
    /// How many may be in their handovers at once. A soak does not count.
    pub at_once: usize,
}

pub struct Mover<'a> {
    pub asking: Asking,
    connection: &'a Connection,
    format: Format,
    to: Mode,
    /// For the echo pods.
    image: Option<&'a str>,
    fixtures: BTreeMap<String, FixtureSet>,
}

impl<'a> Mover<'a> {
    pub fn new(
        asking: Asking,
        connection: &'a Connection,
        format: Format,
        to: Mode,
        image: Option<&'a str>,
    ) -> Self {
        let asking = Asking { progress: Some(format), ..asking };
        Mover { asking, connection, format, to, image, fixtures: BTreeMap::new() }
    }

    /// After a failure it starts no other node, and sees out those that have started.
    pub async fn batch(&mut self, nodes: &[String], course: &Course<'_>) -> anyhow::Result<()> {
        let mut started = Ok(());
        for node in nodes {
            let is_busy = |asking: &Asking| {
                let soaking = asking
                    .open
                    .values()
                    .filter(|asked| asked.status.as_ref().is_some_and(|status| status.step == "soak"));
                asking.open.len() - soaking.count() >= course.at_once
            };
            self.asking.until(|asking| asking.has_failure() || !is_busy(asking)).await?;
            self.tidy().await?;
            started = self.start(node, course).await;
            if started.is_err() {
                break;
            }
        }
        self.asking.until(|asking| asking.open.is_empty()).await?;
        self.tidy().await?;
        started.and_then(|()| self.still_well())
    }

    async fn start(&mut self, name: &String, course: &Course<'_>) -> anyhow::Result<()> {
        self.still_well()?;
        let Some(node) = self.asking.fleet.nodes.get(name) else {
            self.format.say(WARN, format!("{name}: gone meanwhile"));
            return Ok(());
        };
        if let Some(drain) = course.drain {
            let drained = drain.run(&self.asking.api, self.connection, node).await;
            // Shows the cordon, so that it is undone.
            self.asking.fleet.follow(Duration::from_millis(500)).await?;
            drained?;
        }
        if course.probes {
            let mut set = self.asking.api.fixtures(name);
            let made = set.create(self.image, course.soak.unwrap_or_default() + FIXTURES_MARGIN).await;
            self.fixtures.extend(set.has_created().then(|| (name.clone(), set)));
            made.with_context(|| {
                format!(
                    "{name} has not been moved, as its probes cannot run (--probes none goes by parity alone)"
                )
            })?;
        }
        // A drain takes minutes, in which another node may have failed.
        self.asking.catch_up().await?;
        self.still_well()?;
        Ok(self.asking.ask(std::slice::from_ref(name), course.action, course.soak).await?)
    }

    /// Arms every node, has the operator change the mode of all, and follows the result.
    pub async fn arm_all(
        &mut self,
        nodes: &[String],
        action: &str,
        manager: Option<&str>,
    ) -> anyhow::Result<()> {
        let everyone = Fleet::list(&self.asking.api, "").await?;
        let others = everyone
            .nodes
            .values()
            .filter(|node| node.mode() != Some(self.to) && node.verdict() != Some(Verdict::NotApplicable));
        let others = others
            .map(|node| node.name())
            .filter(|name| !self.asking.open.contains_key(*name) && !nodes.iter().any(|node| node == name));
        let others = some_of(others);
        ensure!(
            others.is_empty(),
            "one change restarts every kube-proxy here, and these nodes would not be armed: {others}"
        );

        self.asking.ask(nodes, action, None).await?;
        let is_armed = |asking: &Asking| {
            let early = ["running", "waiting", "prepare", "serve", "carry"];
            asking
                .open
                .values()
                .all(|asked| asked.status.as_ref().is_some_and(|status| !early.contains(&&*status.step)))
        };
        self.asking.until(|asking| asking.has_failure() || is_armed(asking)).await?;
        if self.asking.has_failure() {
            self.format
                .say(BAD, "Not every node could be armed, so the others disarm. Do not change the mode.");
            let (failed, armed) =
                (self.asking.answers.clone(), Vec::from_iter(self.asking.open.keys().cloned()));
            self.asking.ask_all(&armed, "abort").await?;
            self.asking.answers = failed;
        } else {
            let armed = counted(self.asking.open.len(), "node");
            self.format.say(
                HEADING,
                format!("{armed} armed. Change the mode now: a node disarms at its agent's --timeout."),
            );
            way::provider_command(manager, self.to)
                .lines()
                .for_each(|line| self.format.say(PLAIN, format!("    {line}")));
            self.asking.until(|asking| asking.open.is_empty()).await?;
        }
        self.still_well()
    }

    /// Every node that has answered must have arrived, and must have stayed so.
    fn still_well(&self) -> anyhow::Result<()> {
        for (name, answer) in &self.asking.answers {
            ensure!(answer.is_success(), "{name}: {}. {}", answer.outcome(), answer.message);
            match self.asking.fleet.nodes.get(name) {
                Some(node) if node.is_not_ready() => bail!("{name} is not Ready since its move"),
                Some(node) if node.mode() != Some(self.to) => {
                    bail!("{name} no longer shows {} mode", self.to)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Takes away what the nodes that have ended were given.
    async fn tidy(&mut self) -> anyhow::Result<()> {
        let Asking { api, fleet, open, answers, .. } = &self.asking;
        for (_, set) in self.fixtures.extract_if(.., |name, _| !open.contains_key(name)) {
            set.remove().await?;
        }
        let ended = || fleet.nodes.values().filter(|node| !open.contains_key(node.name()));
        // After `Failed` the standby may be serving, which is no place for new pods.
        let is_safe = |answer: &Answer| answer.phase.is_some_and(|phase| phase != Phase::Failed);
        let was_safe = |node: &&crate::fleet::Node| match answers.get(node.name()) {
            Some(answer) => is_safe(answer),
            None => !node.is_changing() && node.record().tables.is_none(),
        };
        uncordon(api, ended().filter(was_safe)).await?;
        let soaked = ended().filter(|node| {
            answers.contains_key(node.name()) && node.annotation(keys::SOAK_ANNOTATION).is_some()
        });
        let unset = json!({ "metadata": { "annotations": { keys::SOAK_ANNOTATION: null } } });
        Ok(patch_nodes(api, &Vec::from_iter(soaked.map(|node| node.name().to_owned())), &unset).await?)
    }

    /// Prints how it ended.
    pub fn conclude(self, result: anyhow::Result<()>, mut data: Value, next: &str) -> Exit {
        let arrived =
            counted(self.asking.answers.values().filter(|answer| answer.is_success()).count(), "node");
        let (exit, style, message) = match &result {
            Ok(()) => (Exit::Done, GOOD, format!("{arrived} moved to {} mode. {next}", self.to)),
            Err(error) => (
                Exit::of_error(error),
                BAD,
                format!(
                    "Stopped after {arrived}: {}. Run the command again to go on.",
                    format!("{error:#}").trim_end_matches('.')
                ),
            ),
        };
        (data["nodes"], data["message"]) = (json!(self.asking.answers), json!(message.trim()));
        self.format.print(|| data, |page| page.line(style, message.trim()));
        exit
    }
}
