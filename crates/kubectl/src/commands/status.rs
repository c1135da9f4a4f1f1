//! A row for each node.

use std::{
    collections::BTreeMap,
    io::{IsTerminal, stdout},
    time::Duration,
};

use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest, Split};
use proxyshift_model::{Mode, Phase, Status, Verdict, counted, keys};
use proxyshift_rollout::{Agent, Node, some_of};
use proxyshift_terminal::{BAD, Exit, Format, HEADING, PLAIN, Page, Style, WARN};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    connection::Connection,
    contexts::Contexts,
    fleet::{AgentPod, Fleet, Selection, drift},
};

const COLUMNS: [&str; 14] = [
    "POOL",
    "NODE",
    "STATUS",
    "AGENT",
    "MODE",
    "VERDICT",
    "RESIDUE",
    "REQUEST",
    "PHASE",
    "STEP",
    "LAST-MOVE",
    "DAEMONSET",
    "KERNEL",
    "MESSAGE",
];
const NARROW: usize = 11;
const RECHECK: Duration = Duration::from_secs(10);

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    #[command(flatten)]
    contexts: Contexts,

    /// Print it again whenever it changes
    #[arg(short, long, conflicts_with_all = ["contexts", "all_contexts"])]
    watch: bool,
}

#[derive(PartialEq, Serialize)]
struct Row {
    name: String,
    pool: String,
    /// The Node's own condition.
    ready: bool,
    agent: Agent,
    /// Its pod's condition. `None` where no pod is seen.
    agent_ready: Option<bool>,
    mode: Option<Mode>,
    verdict: Option<Verdict>,
    residue: Option<&'static str>,
    request: Option<String>,
    phase: Option<Phase>,
    step: Option<String>,
    #[serde(skip)]
    activity: Option<String>,
    message: Option<String>,
    /// What blocked the request has been fixed since.
    unblocked: bool,
    /// How it ended, whatever has been asked since.
    last_move: Option<Phase>,
    daemon_set: Option<String>,
    kernel: String,
    drift: Option<String>,
}

/// One cluster.
#[derive(PartialEq)]
struct Sight {
    rows: Vec<Row>,
    split: Result<Split, Error>,
}

/// What is read besides the Nodes, and not watched.
struct Objects {
    split: Result<Split, Error>,
    pods: BTreeMap<String, AgentPod>,
    read_at: Instant,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    if args.contexts.are_named() {
        return several(connection, args, format).await;
    }
    let api = connection.open().await?;
    let mut fleet = Fleet::list(&api, &args.selection.selector).await?;
    let (mut objects, mut shown) = (Objects::read(&api).await, None);
    loop {
        let current = Sight::of(&fleet, &objects, &args.selection);
        if shown.as_ref() != Some(&current) {
            if args.watch && !format.is_data() {
                print!("{}", if stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" });
            }
            format.print(|| current.json(), |page| describe(page, &current, format == Format::Wide));
        }
        if !args.watch {
            return Ok(current.exit());
        }
        shown = Some(current);
        fleet.follow(Duration::from_secs(1)).await?;
        // Pods are many where Nodes are.
        if objects.read_at.elapsed() > RECHECK * (1 + objects.pods.len() as u32 / 200) {
            objects = Objects::read(&api).await;
        }
    }
}

async fn several(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let read = async |each: &Connection| {
        let api = each.open().await?;
        let fleet = Fleet::list(&api, &args.selection.selector).await?;
        Ok::<_, Error>(Sight::of(&fleet, &Objects::read(&api).await, &args.selection))
    };
    let all = args.contexts.read(connection, async |each| (each.context_name(), read(&each).await)).await?;
    let data = |(name, sight): &(String, Result<Sight, Error>)| {
        let mut object =
            sight.as_ref().map_or_else(|error| json!({ "error": error.to_string() }), Sight::json);
        object["context"] = json!(name);
        object
    };
    format.print(
        || json!({ "contexts": Vec::from_iter(all.iter().map(data)) }),
        |page| {
            for (name, sight) in &all {
                page.line(HEADING, format!("Context {name}"));
                match sight {
                    Ok(sight) => describe(page, sight, format == Format::Wide),
                    Err(error) => page.line(BAD, format!("Could not look: {error}")),
                }
                page.gap();
            }
            let rows = all.iter().map(|(name, sight)| match sight {
                Ok(sight) => {
                    let count = sight.rows.iter().filter(|row| row.style() != PLAIN).count();
                    let style = if count == 0 && sight.exit() == Exit::Done { PLAIN } else { WARN };
                    (style, [name.clone(), count.to_string(), modes(&sight.rows)])
                }
                Err(_) => (BAD, [name.clone(), "?".into(), "Could not look.".into()]),
            });
            page.table(["CONTEXT", "NEED ATTENTION", "NODES"], rows);
        },
    );
    Ok(all
        .iter()
        .map(|(_, sight)| sight.as_ref().map_or(Exit::CouldNotCheck, Sight::exit))
        .max()
        .unwrap_or(Exit::Done))
}

impl Objects {
    async fn read(api: &Rest) -> Objects {
        let split = Split::read(api).await;
        // Whoever may not list pods still has the heartbeats.
        Objects { split, pods: AgentPod::all(api, None).await.unwrap_or_default(), read_at: Instant::now() }
    }
}

impl Sight {
    fn of(fleet: &Fleet, Objects { split, pods, .. }: &Objects, selection: &Selection) -> Sight {
        let (now, known, pools) = (
            Timestamp::now(),
            split.clone().unwrap_or_default(),
            fleet.pools(selection.pool_label.as_deref()),
        );
        let nodes = pools.iter().flat_map(|(pool, nodes)| nodes.iter().map(move |node| (*pool, node)));
        let row = |(pool, node): (_, &&Node)| Row {
            agent_ready: pods.get(node.name()).map(|pod| pod.is_ready),
            ..Row::of(node, pool, &known, now)
        };
        Sight { rows: nodes.map(row).collect(), split: split.clone() }
    }

    fn json(&self) -> Value {
        let split = self.split.as_ref().ok();
        let (second, faults) = (
            split.and_then(|split| Some(split.second.as_ref()?.0)),
            split.map(Split::faults).unwrap_or_default(),
        );
        json!({ "nodes": self.rows, "split": second, "faults": faults, "error": self.split.as_ref().err().map(Error::to_string) })
    }

    fn exit(&self) -> Exit {
        match &self.split {
            _ if self.rows.iter().any(|row| row.drift.is_some()) => Exit::NotDone,
            Ok(split) if split.faults().is_empty() => Exit::Done,
            Ok(_) => Exit::NotDone,
            Err(_) => Exit::CouldNotCheck,
        }
    }
}

impl Row {
    fn of(node: &Node, pool: &str, split: &Split, now: Timestamp) -> Row {
        let (agent, status) = (node.agent(now), node.status());
        let residue = node.condition(keys::RESIDUE_CONDITION).map(|condition| match &*condition.reason {
            "NoResidue" => "none",
            "InertResidue" => "inert",
            "ResidueCatchesPackets" => "catching",
            _ => "unknown",
        });
        Row {
            name: node.name().to_owned(),
            pool: pool.to_owned(),
            ready: !node.is_not_ready(),
            agent,
            agent_ready: None,
            mode: node.mode(),
            verdict: node.verdict(),
            residue,
            request: status.as_ref().map(|status| status.request.clone()),
            phase: status.as_ref().map(|status| status.phase),
            step: status.as_ref().map(|status| status.step.to_string()),
            activity: status.as_ref().filter(|status| !status.phase.is_final()).map(Status::activity),
            message: status.map(|status| status.message),
            unblocked: node.is_unblocked(),
            last_move: node.record().moved.map(|last| last.phase),
            daemon_set: split.serving(node.label(keys::KUBE_PROXY_LABEL)).map(|set| set.name().to_owned()),
            kernel: node.kernel().to_owned(),
            drift: drift(node, split).filter(|_| agent == Agent::Live),
        }
    }

    fn cells(&self, wide: bool) -> Vec<String> {
        fn cell(value: Option<impl ToString>) -> String {
            value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or("-".to_owned())
        }
        let request = self
            .request
            .as_deref()
            .and_then(|request| if wide { Some(request) } else { request.split('@').next() });
        let all = [
            self.pool.clone(),
            self.name.clone(),
            if self.ready { "Ready" } else { "NotReady" }.to_owned(),
            match (self.agent, self.agent_ready) {
                (_, Some(false)) => "not ready".to_owned(),
                (Agent::Live, Some(true)) => "ready".to_owned(),
                (agent, _) => format!("{agent:?}").to_lowercase(),
            },
            cell(self.mode),
            cell(self.verdict),
            cell(self.residue),
            cell(request),
            cell(self.phase) + if self.unblocked { " (now ready)" } else { "" },
            cell(self.activity.as_ref()),
            cell(self.last_move),
            cell(self.daemon_set.as_ref()),
            cell(Some(&self.kernel)),
            cell(self.message.as_ref()),
        ];
        all.into_iter().take(if wide { COLUMNS.len() } else { NARROW }).collect()
    }

    fn style(&self) -> Style {
        if self.drift.is_some() || self.phase == Some(Phase::Failed) || self.residue == Some("catching") {
            BAD
        } else if self.agent != Agent::Live
            || !self.ready
            || self.agent_ready == Some(false)
            || matches!(self.verdict, Some(Verdict::Blocked | Verdict::Unknown))
            || self
                .phase
                .is_some_and(|phase| !matches!(phase, Phase::Succeeded | Phase::Running) && !self.unblocked)
            || self.last_move.is_some_and(|phase| phase != Phase::Succeeded)
        {
            WARN
        } else {
            PLAIN
        }
    }
}

fn modes(rows: &[Row]) -> String {
    let count = |agent, mode: Option<Option<Mode>>| {
        rows.iter().filter(|row| row.agent == agent && mode.is_none_or(|mode| row.mode == mode)).count()
    };
    let modes = Mode::ALL.map(|mode| (count(Agent::Live, Some(Some(mode))), format!("on {mode}")));
    let others = [
        (count(Agent::Live, Some(None)), "in no known mode"),
        (count(Agent::Stale, None), "with a stale agent"),
        (count(Agent::None, None), "without an agent"),
    ];
    let parts = modes.into_iter().chain(others.map(|(count, what)| (count, what.to_owned())));
    let parts: String =
        parts.filter(|(count, _)| *count > 0).map(|(count, what)| format!(", {count} {what}")).collect();
    format!("{}{parts}.", counted(rows.len(), "node"))
}

fn describe(page: &mut Page, Sight { rows, split }: &Sight, wide: bool) {
    page.columns(
        &COLUMNS[..if wide { COLUMNS.len() } else { NARROW }],
        rows.iter().map(|row| (row.style(), row.cells(wide))),
    );
    page.gap();
    page.line(HEADING, modes(rows));
    match split {
        Err(error) => page.line(BAD, format!("Drift of the DaemonSets is unknown: {error}")),
        Ok(split) => {
            if let Some((mode, second)) = &split.second {
                page.line(
                    PLAIN,
                    format!(
                        "Split: DaemonSet {} runs on the nodes with {}={mode}.",
                        second.name(),
                        keys::KUBE_PROXY_LABEL
                    ),
                );
            }
            let faults = split.faults();
            faults.iter().for_each(|fault| page.line(BAD, format!("Drift: {}.", fault.detail)));
            if faults.iter().any(|fault| fault.kind != proxyshift_cluster::FaultKind::Config) {
                let tool = split.stock.as_ref().and_then(|stock| stock.gitops_tool());
                let cure = tool.map_or(
                    "`kubectl proxyshift prepare`",
                    |_| "Committing `kubectl proxyshift prepare --print`",
                );
                page.line(BAD, format!("{cure} repairs the DaemonSets."));
            }
        }
    }
    for row in rows {
        row.drift.iter().for_each(|drift| page.line(BAD, format!("Drift: on {}, {drift}.", row.name)));
    }
    let those = |is: fn(&Row) -> bool| some_of(rows.iter().filter(|row| is(row)).map(|row| &row.name));
    for (names, what, command) in [
        (
            those(|row| {
                matches!(row.verdict, Some(Verdict::Blocked | Verdict::Unknown)) && row.agent == Agent::Live
            }),
            "Cannot move yet",
            "check",
        ),
        (
            those(|row| row.last_move.is_some_and(|phase| phase != Phase::Succeeded)),
            "The last move did not succeed",
            "history NODE",
        ),
    ] {
        if !names.is_empty() {
            page.line(WARN, format!("{what}: {names}. For the cause: kubectl proxyshift {command}"));
        }
    }
}
