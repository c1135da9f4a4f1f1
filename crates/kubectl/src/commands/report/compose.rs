//! From a review to what a reader sees. Its length follows the pools, not the nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use proxyshift_cluster::Error;
use proxyshift_model::{HistoryEntry, Mode, Phase, Severity, TimedStep, counted};

use super::{
    document::{
        Block, Cell, Document,
        Tone::{Bad, Good, Open, Plain},
    },
    measures::{Measure, PARITY, PROBES, SIGNALS, VERIFY},
    outcome::NodeOutcome,
    review::{PoolReview, Review, Verdict, exceptions_text, gaps_text},
};
use crate::commands::audit::pools::{Finding, modes_text, tally};

/// For each outcome.
const REASONS_SHOWN: usize = 10;
/// A provider's node names are long.
const NAMES_SHOWN: usize = 3;
const MOVES_SHOWN: usize = 10;
const LEGEND: &str = "Green means that there is nothing to do: every node is in the mode, its rules were compared with \
    the old ones or with the API, and nothing that was measured has regressed. What was not measured is listed as such, \
    and proves nothing: latencies and rates need a soak under load, and probes need echo pods. Before and After are the \
    worst node's. Modes and findings are as live agents show them now; the rest is from each node's last move.";

pub fn document(review: &Review, all_nodes: bool) -> Document {
    finish(review.scope.to, review.verdict.tone().cell(&review.headline), cluster(review, all_nodes))
}

/// Each context has its review, or the reason why it has none.
pub fn several(reviews: &[(String, Result<Review, Error>)], to: Mode, all_nodes: bool) -> Document {
    let row = |(name, review): &(String, Result<Review, Error>)| match review {
        Ok(review) => vec![Plain.cell(name), review.verdict.tone().cell(&review.headline)],
        Err(error) => vec![Plain.cell(name), Bad.cell(format!("Could not look: {error}"))],
    };
    let mut blocks = vec![Block::Table(&["Context", "Verdict"], reviews.iter().map(row).collect())];
    let read = || reviews.iter().filter_map(|(_, review)| review.as_ref().ok());
    for review in read() {
        blocks.push(Block::Heading(format!("Context {}", review.scope.context)));
        blocks.extend(cluster(review, all_nodes));
    }
    let verdict = Verdict::of_all(reviews.iter().map(|(_, review)| review));
    let passed = read().filter(|review| review.verdict == Verdict::Passed).count();
    finish(
        to,
        verdict.tone().cell(format!(
            "{}: {passed} of {} passed.",
            verdict.label(),
            counted(reviews.len(), "cluster")
        )),
        blocks,
    )
}

fn finish(to: Mode, verdict: Cell, mut blocks: Vec<Block>) -> Document {
    blocks.extend([Block::Heading("How to read this".into()), Block::Paragraph(LEGEND.into())]);
    Document { title: format!("kube-proxy: the move to {to} mode"), verdict, blocks }
}

fn cluster(review: &Review, all_nodes: bool) -> Vec<Block> {
    let Review { scope, pools, .. } = review;
    let selection = if scope.selector.is_empty() { "all Linux nodes" } else { &scope.selector };
    let facts = [&scope.context, selection, &time(scope.written), env!("CARGO_PKG_VERSION")];
    let mut blocks = vec![Block::Table(
        &["Context", "Selection", "Written", "proxyshift"],
        vec![facts.map(|fact| Plain.cell(fact)).into()],
    )];
    if !pools.is_empty() {
        let heading = &["Pool", "Verdict", "Nodes", "Modes", "Exceptions", "Not measured"];
        blocks.extend([
            Block::Heading("Pools".into()),
            Block::Table(heading, pools.iter().map(overview).collect()),
        ]);
    }
    let exceptions = exceptions(pools, all_nodes);
    if !exceptions.is_empty() {
        let table = Block::Table(&["Outcome", "Pools", "Nodes", "Why"], exceptions);
        blocks.extend([Block::Heading("Exceptions".into()), table]);
    }
    blocks.extend(pools.iter().flat_map(|pool| details(pool, all_nodes)));
    blocks
}

fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

fn names<T: AsRef<str>>(names: &[T], all: bool) -> String {
    let shown = if all { names.len() } else { names.len().min(NAMES_SHOWN) };
    let list = Vec::from_iter(names[..shown].iter().map(AsRef::as_ref)).join(", ");
    match names.len() - shown {
        0 => list,
        more => format!("{list} and {more} more"),
    }
}

fn overview(review: &PoolReview) -> Vec<Cell> {
    let (pool, verdict) = (&review.pool, review.verdict);
    let or_dash = |text: String| Plain.cell(if text.is_empty() { "-" } else { &text });
    vec![
        Plain.cell(&pool.name),
        verdict.tone().cell(verdict.label()),
        Plain.cell(pool.nodes),
        Plain.cell(modes_text([pool])),
        or_dash(exceptions_text(&review.outcomes)),
        or_dash(gaps_text(std::slice::from_ref(review))),
    ]
}

/// Nodes with the same outcome and reason share a row.
fn exceptions(pools: &[PoolReview], all: bool) -> Vec<Vec<Cell>> {
    let mut outcomes = BTreeMap::<NodeOutcome, BTreeMap<&str, Vec<(&str, &str)>>>::new();
    for PoolReview { pool, exceptions, .. } in pools {
        for exception in exceptions {
            let reasons = outcomes.entry(exception.outcome).or_default();
            reasons.entry(&exception.reason).or_default().push((&pool.name, &exception.node));
        }
    }
    let mut rows = Vec::new();
    for (outcome, reasons) in outcomes {
        let mut reasons = Vec::from_iter(reasons);
        reasons.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
        if !all && reasons.len() > REASONS_SHOWN {
            let mut rest = Vec::from_iter(reasons.drain(REASONS_SHOWN..).flat_map(|(_, nodes)| nodes));
            rest.sort();
            reasons.push(("Other reasons: --all-nodes lists them.", rest));
        }
        rows.extend(reasons.into_iter().map(|(reason, members)| {
            let (mut pools, nodes): (Vec<_>, Vec<_>) = members.into_iter().unzip();
            pools.dedup();
            let label = outcome.tone().cell(format!("{} {}", nodes.len(), outcome.label()));
            vec![label, Plain.cell(names(&pools, all)), Plain.cell(names(&nodes, all)), Plain.cell(reason)]
        }));
    }
    rows
}

fn details(review: &PoolReview, all: bool) -> Vec<Block> {
    let pool = &review.pool;
    let when = match (review.first_move.map(time), review.last_move.map(time)) {
        (Some(first), Some(last)) if first != last => format!(" Moves ended from {first} to {last}."),
        (Some(only), _) => format!(" Last move: {only}."),
        _ => String::new(),
    };
    let modes = format!("{}: {}.{when}", counted(pool.nodes, "node"), modes_text([pool]));
    let mut blocks = vec![Block::Heading(format!("Pool {}", pool.name)), Block::Paragraph(modes)];
    let (unmeasured, measured): (Vec<_>, Vec<_>) =
        review.measures.iter().partition(|measure| measure.passed + measure.failed == 0);
    blocks.push(match measured.is_empty() {
        true => Block::Paragraph("Nothing was measured here.".into()),
        false => Block::Table(&["Measure", "Nodes", "Before", "After", "Worst node"], measures(measured)),
    });
    if !unmeasured.is_empty() {
        blocks.push(Block::Paragraph(format!(
            "Not measured: {}.",
            Vec::from_iter(unmeasured.iter().map(|measure| title(measure).1)).join("; ")
        )));
    }
    blocks.extend(moves(&review.moves, all));
    let checked = format!("{} of {}", pool.checked(), counted(pool.nodes, "node"));
    blocks.push(Block::Paragraph(match (pool.checked(), pool.findings.is_empty()) {
        (0, _) => "Findings are unknown: no live agent has checked a node here.".to_owned(),
        (_, true) => format!("No findings, with {checked} checked."),
        (_, false) => format!("Findings, with {checked} checked:"),
    }));
    if !pool.findings.is_empty() {
        let rows = pool.findings.iter().flat_map(|finding @ Finding { id, status, .. }| {
            let tone = match status {
                Severity::Block => Bad,
                Severity::Waived => Plain,
                _ => Open,
            };
            finding.wordings().into_iter().map(move |(summary, nodes)| {
                vec![Plain.cell(id), tone.cell(status), Plain.cell(names(&nodes, all)), Plain.cell(summary)]
            })
        });
        blocks.push(Block::Table(&["Finding", "Status", "Nodes", "What they say"], rows.collect()));
    }
    blocks
}

/// Those that did not succeed come first, and then the earliest.
fn moves(moves: &BTreeMap<String, HistoryEntry>, all: bool) -> Vec<Block> {
    let mut moves = Vec::from_iter(moves);
    moves.sort_by_key(|(_, entry)| (entry.phase == Phase::Succeeded, entry.started));
    let left_out = moves.drain(if all { moves.len() } else { moves.len().min(MOVES_SHOWN) }..).count();
    let row = |(node, entry): (&String, &HistoryEntry)| {
        vec![
            Plain.cell(node),
            Plain.cell(format!("{}, by {}", time(entry.started), entry.asked_by)),
            if entry.phase == Phase::Succeeded { Good } else { Bad }.cell(format!(
                "{}: {}",
                entry.subject(),
                entry.outcome()
            )),
            Plain.cell(Vec::from_iter(entry.steps.iter().map(TimedStep::describe)).join("; ")),
            Plain.cell(entry.rehearsed.map_or("not rehearsed".to_owned(), |flows| flows.to_string())),
            Plain.cell(entry.traffic.as_deref().unwrap_or("not counted")),
        ]
    };
    let heading = &["Node", "Started", "Result", "Timeline", "Rehearsed", "Real traffic"];
    let table = (!moves.is_empty()).then(|| Block::Table(heading, moves.into_iter().map(row).collect()));
    let more =
        (left_out > 0).then(|| Block::Paragraph(format!("And {left_out} more: --all-nodes lists them.")));
    table.into_iter().chain(more).collect()
}

/// With its place in the table.
fn title(measure: &Measure) -> (usize, &str) {
    let own = [
        (PARITY, "Parity of routes"),
        (PROBES, "Traffic probes"),
        (VERIFY, "Last verify"),
        ("real-traffic", "Real traffic"),
    ];
    let known = own.into_iter().chain(SIGNALS).enumerate().find(|(_, (name, _))| *name == measure.name);
    known.map_or((usize::MAX, &measure.name), |(place, (_, title))| (place, title))
}

fn measures(mut sorted: Vec<&Measure>) -> Vec<Vec<Cell>> {
    sorted.sort_by_key(|measure| title(measure).0);
    let rows = sorted.into_iter().map(|measure| {
        let Measure { name, passed, failed, no_data, worst_node, worst } = measure;
        let (failure, lack) = match &**name {
            PARITY | VERIFY => ("failed", "unchecked"),
            PROBES => ("failed", "without proof"),
            _ => ("regressed", "with not enough data"),
        };
        let tone = match (failed, no_data) {
            (0, 0) => Good,
            (0, _) => Plain,
            _ => Bad,
        };
        vec![
            Plain.cell(title(measure).1),
            tone.cell(tally([(*failed, failure), (*no_data, lack), (*passed, "passed")])),
            Plain.cell(&worst.before),
            Plain.cell(&worst.after),
            Plain.cell(worst_node),
        ]
    });
    rows.collect()
}
