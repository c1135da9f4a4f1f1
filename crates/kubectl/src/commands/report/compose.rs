//! From a review to what a reader sees. Its length follows the pools, not the nodes.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use proxyshift_model::{Severity, counted};

use super::{
    document::{
        Block, Cell, Document,
        Tone::{Bad, Good, Open, Plain},
    },
    measures::{Measure, PARITY, PROBES, SIGNALS, VERIFY},
    outcome::Outcome,
    review::{PoolReview, Review, exceptions_text, gaps_text},
};
use crate::commands::audit::pools::{Finding, modes_text, tally};

/// For each outcome.
const REASONS_SHOWN: usize = 10;
/// A provider's node names are long.
const NAMES_SHOWN: usize = 3;
const LEGEND: &str = "Before and After are the worst node's: one that failed, or else the one with the highest \
    figure. Not enough data is not a pass: latencies and rates need a soak under load, and probes need the \
    fixtures of verify. Modes and findings are as live agents show them now; the rest is from each node's last move.";

pub fn document(review: &Review, all_nodes: bool) -> Document {
    let Review { scope, pools, .. } = review;
    let selection = if scope.selector.is_empty() { "all Linux nodes" } else { &scope.selector };
    let facts = [&scope.context, selection, &time(scope.written), env!("CARGO_PKG_VERSION")];
    let mut blocks = vec![Block::Table(
        &["Context", "Selection", "Written", "proxyshift"],
        vec![facts.map(|fact| Plain.cell(fact)).into()],
    )];
    if !pools.is_empty() {
        let heading = &["Pool", "Verdict", "Nodes", "Modes", "Exceptions", "Missing evidence"];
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
    blocks.extend([Block::Heading("How to read this".into()), Block::Paragraph(LEGEND.into())]);
    let title = format!("kube-proxy: the move to {} mode", scope.to);
    Document { title, verdict: review.verdict.tone().cell(&review.headline), blocks }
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
    let mut outcomes = BTreeMap::<Outcome, BTreeMap<&str, Vec<(&str, &str)>>>::new();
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
    blocks.push(match review.measures.is_empty() {
        true => {
            Block::Paragraph("No parity, probes or signals: no move to this mode is on record here.".into())
        }
        false => {
            Block::Table(&["Measure", "Nodes", "Before", "After", "Worst node"], measures(&review.measures))
        }
    });
    let checked = format!("{} of {}", pool.checked(), counted(pool.nodes, "node"));
    blocks.push(Block::Paragraph(match (pool.checked(), pool.findings.is_empty()) {
        (0, _) => "Findings are unknown: no live agent has checked a node here.".to_owned(),
        (_, true) => format!("No findings, with {checked} checked."),
        (_, false) => format!("Findings, with {checked} checked:"),
    }));
    if !pool.findings.is_empty() {
        let rows = pool.findings.iter().flat_map(|finding @ Finding { id, status, .. }| {
            let tone = if *status == Severity::Block { Bad } else { Open };
            finding.wordings().into_iter().map(move |(summary, nodes)| {
                vec![Plain.cell(id), tone.cell(status), Plain.cell(names(&nodes, all)), Plain.cell(summary)]
            })
        });
        blocks.push(Block::Table(&["Finding", "Status", "Nodes", "What they say"], rows.collect()));
    }
    blocks
}

fn measures(measures: &[Measure]) -> Vec<Vec<Cell>> {
    let own = [(PARITY, "Parity of routes"), (PROBES, "Traffic probes"), (VERIFY, "Last verify")];
    let known = |measure: &Measure| {
        own.iter().chain(&SIGNALS).enumerate().find(|(_, (name, _))| *name == measure.name)
    };
    let mut sorted = Vec::from_iter(measures);
    sorted.sort_by_key(|measure| known(measure).map_or(usize::MAX, |(place, _)| place));
    let rows = sorted.into_iter().map(|measure| {
        let Measure { name, passed, failed, no_data, worst_node, worst } = measure;
        let (failure, lack) = match &**name {
            PARITY | VERIFY => ("failed", "unchecked"),
            PROBES => ("failed", "without proof"),
            _ => ("regressed", "with not enough data"),
        };
        let tone = match (failed, no_data) {
            (0, 0) => Good,
            (0, _) => Open,
            _ => Bad,
        };
        vec![
            Plain.cell(known(measure).map_or(&**name, |(_, (_, title))| title)),
            tone.cell(tally([(*failed, failure), (*no_data, lack), (*passed, "passed")])),
            Plain.cell(&worst.before),
            Plain.cell(&worst.after),
            Plain.cell(worst_node),
        ]
    });
    rows.collect()
}
