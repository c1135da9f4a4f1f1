//! A row for each node.

use std::{
    io::{IsTerminal, stdout},
    time::Duration,
};

use jiff::Timestamp;
use proxyshift_cluster::{Rest, Split};
use proxyshift_model::{Mode, Phase, Verdict, counted, keys};
use proxyshift_rollout::{Agent, Node};
use proxyshift_terminal::{BAD, Exit, Format, HEADING, PLAIN, Page, Style, WARN};
use serde::Serialize;
use serde_json::json;
use tokio::time::Instant;

use crate::{connection::Connection, fleet::Fleet, fleet::Selection, fleet::drift};

const COLUMNS: [&str; 13] = [
    "POOL",
    "NODE",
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
const NARROW: usize = 10;
const SPLIT_RECHECK: Duration = Duration::from_secs(10);

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// Print it again whenever it changes
    #[arg(short, long)]
    watch: bool,
}

#[derive(PartialEq, Serialize)]
struct Row {
    name: String,
    pool: String,
    agent: Agent,
    mode: Option<Mode>,
    verdict: Option<Verdict>,
    residue: Option<&'static str>,
    request: Option<String>,
    phase: Option<Phase>,
    step: Option<String>,
    message: Option<String>,
    /// What blocked the request has been fixed since.
    unblocked: bool,
    /// How it ended, whatever has been asked since.
    last_move: Option<Phase>,
    daemon_set: Option<String>,
    kernel: String,
    drift: Option<String>,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let mut fleet = Fleet::list(&api, &args.selection.selector).await?;
    let (mut split, mut read_at, mut shown) = (read_split(&api).await, Instant::now(), None);
    loop {
        let (now, unknown) = (Timestamp::now(), Split::default());
        let known = split.as_ref().unwrap_or(&unknown);
        let pools = fleet.pools(args.selection.pool_label.as_deref());
        let nodes = pools.iter().flat_map(|(pool, nodes)| nodes.iter().map(move |node| (*pool, node)));
        let current =
            (Vec::from_iter(nodes.map(|(pool, node)| Row::of(node, pool, known, now))), split.clone());
        if shown.as_ref() != Some(&current) {
            if args.watch && !format.is_data() {
                print!("{}", if stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" });
            }
            let rows = &current.0;
            format.print(
                || {
                    let second = known.second.as_ref().map(|(mode, _)| mode);
                    json!({ "nodes": rows, "split": second, "faults": known.faults(), "error": split.as_ref().err() })
                },
                |page| describe(page, rows, &split, format == Format::Wide),
            );
        }
        if !args.watch {
            let has_drift = !known.faults().is_empty() || current.0.iter().any(|row| row.drift.is_some());
            return Ok(match split {
                _ if has_drift => Exit::NotDone,
                Ok(_) => Exit::Done,
                Err(_) => Exit::CouldNotCheck,
            });
        }
        shown = Some(current);
        fleet.follow(Duration::from_secs(1)).await?;
        if read_at.elapsed() > SPLIT_RECHECK {
            (split, read_at) = (read_split(&api).await, Instant::now());
        }
    }
}

async fn read_split(api: &Rest) -> Result<Split, String> {
    Split::read(api).await.map_err(|error| error.to_string())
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
            agent,
            mode: node.mode(),
            verdict: node.verdict(),
            residue,
            request: status.as_ref().map(|status| status.request.clone()),
            phase: status.as_ref().map(|status| status.phase),
            step: status.as_ref().map(|status| status.step.to_string()),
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
            format!("{:?}", self.agent).to_lowercase(),
            cell(self.mode),
            cell(self.verdict),
            cell(self.residue),
            cell(request),
            cell(self.phase) + if self.unblocked { " (now ready)" } else { "" },
            cell(self.step.as_ref()),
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
            || matches!(self.verdict, Some(Verdict::Blocked | Verdict::Unknown))
            || self.phase.is_some_and(|phase| phase != Phase::Succeeded && !self.unblocked)
            || self.last_move.is_some_and(|phase| phase != Phase::Succeeded)
        {
            WARN
        } else {
            PLAIN
        }
    }
}

fn describe(page: &mut Page, rows: &[Row], split: &Result<Split, String>, wide: bool) {
    page.columns(
        &COLUMNS[..if wide { COLUMNS.len() } else { NARROW }],
        rows.iter().map(|row| (row.style(), row.cells(wide))),
    );
    page.gap();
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
    page.line(HEADING, format!("{}{parts}.", counted(rows.len(), "node")));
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
}
