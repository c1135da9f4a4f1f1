//! The fleet's records, summed up by pool. This is also the JSON.

use std::collections::BTreeMap;

use jiff::Timestamp;
use proxyshift_cluster::{Error, Split};
use proxyshift_model::{HistoryEntry, Mode, counted};
use proxyshift_rollout::{Node, some_of};
use serde::Serialize;

use super::{
    document::Tone,
    measures::{Grade, Measure, PARITY, PROBES, Sample, VERIFY},
    outcome::NodeOutcome,
};
use crate::commands::audit::pools::{Pool, tally};

#[derive(Debug, Serialize)]
pub struct Scope {
    pub context: String,
    pub selector: String,
    pub to: Mode,
    pub written: Timestamp,
    #[serde(skip)]
    pub split: Split,
}

/// The gravest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Problems,
    Incomplete,
    /// Every node is in the mode, but nothing shows that some have the right rules.
    Unproven,
    Passed,
}

#[derive(Debug, Serialize)]
pub struct Review {
    pub verdict: Verdict,
    pub headline: String,
    #[serde(flatten)]
    pub scope: Scope,
    pub pools: Vec<PoolReview>,
}

#[derive(Debug, Serialize)]
pub struct PoolReview {
    #[serde(flatten)]
    pub pool: Pool,
    pub verdict: Verdict,
    pub outcomes: BTreeMap<NodeOutcome, usize>,
    /// Each node whose outcome is not `moved`.
    pub exceptions: Vec<Exception>,
    pub measures: Vec<Measure>,
    pub gaps: Gaps,
    /// Those that are in the mode, and that `verify` has yet to prove.
    pub unproven: Vec<String>,
    /// Each node's last handover.
    pub moves: BTreeMap<String, HistoryEntry>,
    pub first_move: Option<Timestamp>,
    pub last_move: Option<Timestamp>,
}

#[derive(Debug, Serialize)]
pub struct Exception {
    pub node: String,
    pub outcome: NodeOutcome,
    pub reason: String,
}

/// How many of the nodes that are in the mode lack each kind of evidence.
#[derive(Debug, Default, Serialize)]
pub struct Gaps {
    parity: usize,
    probes: usize,
    verify: usize,
    signals: usize,
}

impl Review {
    pub fn of(scope: Scope, pools: &BTreeMap<&str, Vec<&Node>>) -> Review {
        let pools = Vec::from_iter(pools.iter().map(|(name, nodes)| PoolReview::of(name, nodes, &scope)));
        let (verdict, headline) = conclude(&pools, scope.to, &scope.split);
        Review { verdict, headline, scope, pools }
    }
}

impl PoolReview {
    fn of(name: &str, nodes: &[&Node], &Scope { to, written: now, ref split, .. }: &Scope) -> PoolReview {
        let (mut outcomes, mut exceptions, mut measures) = (BTreeMap::new(), Vec::new(), Vec::new());
        let (mut gaps, mut times) = (Gaps::default(), Vec::new());
        let (mut unproven, mut moves) = (Vec::new(), BTreeMap::new());
        for node in nodes {
            let record = node.record();
            let samples = Sample::all(&record, node.mode(), to);
            let (outcome, reason) = NodeOutcome::of(node, &record, &samples, to, split, now);
            *outcomes.entry(outcome).or_default() += 1;
            if outcome != NodeOutcome::Moved {
                exceptions.push(Exception { node: node.name().to_owned(), outcome, reason });
            }
            if matches!(outcome, NodeOutcome::Moved | NodeOutcome::Unrecorded) {
                gaps.add(&samples);
                let proves = |sample: &Sample| {
                    [PARITY, VERIFY].contains(&&*sample.name) && sample.grade == Grade::Passed
                };
                unproven.extend((!samples.iter().any(proves)).then(|| node.name().to_owned()));
            }
            samples.iter().for_each(|sample| Measure::add(&mut measures, node.name(), sample));
            let is_move = |entry: &HistoryEntry| {
                entry.modes.is_some_and(|[from, to]| from != to) && entry.steps.len() > 1
            };
            moves.extend(
                record.history.0.into_iter().rfind(is_move).map(|entry| (node.name().to_owned(), entry)),
            );
            times.extend(record.moved.map(|moved| moved.finished));
        }
        let (first_move, last_move) = (times.iter().min().copied(), times.iter().max().copied());
        let (pool, verdict) = (Pool::of(name, nodes, now), Verdict::Incomplete);
        let review = PoolReview {
            pool,
            verdict,
            outcomes,
            exceptions,
            measures,
            gaps,
            unproven,
            moves,
            first_move,
            last_move,
        };
        PoolReview { verdict: conclude(std::slice::from_ref(&review), to, split).0, ..review }
    }
}

impl Gaps {
    fn add(&mut self, samples: &[Sample]) {
        let lacking =
            || samples.iter().filter(|sample| sample.grade == Grade::NoData).map(|sample| &*sample.name);
        self.parity += usize::from(lacking().any(|name| name == PARITY));
        self.probes += usize::from(lacking().any(|name| name == PROBES));
        self.verify += usize::from(lacking().any(|name| name == VERIFY));
        self.signals += usize::from(lacking().any(|name| ![PARITY, PROBES, VERIFY].contains(&name)));
    }
}

/// `1 failed, 2 not moved`: all but the nodes that moved.
pub fn exceptions_text(outcomes: &BTreeMap<NodeOutcome, usize>) -> String {
    let others = outcomes.iter().filter(|(outcome, _)| **outcome != NodeOutcome::Moved);
    tally(others.map(|(outcome, count)| (*count, outcome.label())))
}

pub fn gaps_text(pools: &[PoolReview]) -> String {
    let sum = |of: fn(&Gaps) -> usize| pools.iter().map(|pool| of(&pool.gaps)).sum();
    tally([
        (sum(|gaps| gaps.parity), "without parity"),
        (sum(|gaps| gaps.probes), "without probes"),
        (sum(|gaps| gaps.verify), "that verify could not check"),
        (sum(|gaps| gaps.signals), "with not enough data for a signal"),
    ])
}

fn conclude(pools: &[PoolReview], to: Mode, split: &Split) -> (Verdict, String) {
    let mut outcomes = BTreeMap::new();
    pools
        .iter()
        .flat_map(|pool| &pool.outcomes)
        .for_each(|(key, count)| *outcomes.entry(*key).or_default() += count);
    let nodes = outcomes.values().sum();
    let arrived: usize = pools.iter().filter_map(|pool| pool.pool.modes.get(&to)).sum();
    let is_settled = |outcome: &NodeOutcome| {
        matches!(outcome, NodeOutcome::Moved | NodeOutcome::Unrecorded | NodeOutcome::NoKubeProxy)
    };
    let (exceptions, unproven) =
        (exceptions_text(&outcomes), some_of(pools.iter().flat_map(|pool| &pool.unproven)));
    let (verdict, rest) = if outcomes.keys().any(|outcome| outcome.tone() == Tone::Bad) {
        (Verdict::Problems, exceptions)
    } else if nodes == 0 {
        (Verdict::Incomplete, "no Linux node is selected".to_owned())
    } else if arrived == 0 || !outcomes.keys().all(is_settled) {
        (Verdict::Incomplete, exceptions)
    } else if !split.faults().is_empty() {
        (
            Verdict::Incomplete,
            "kube-proxy's DaemonSets have a fault: run kubectl proxyshift status".to_owned(),
        )
    } else if !unproven.is_empty() {
        (
            Verdict::Unproven,
            format!("the rules of {unproven} have not been compared: run kubectl proxyshift verify"),
        )
    } else {
        let left = if split.second.is_some() {
            "finalize comes once every node has moved"
        } else {
            "there is nothing to do"
        };
        (Verdict::Passed, format!("their rules are right, no measure has regressed, and {left}"))
    };
    (verdict, format!("{}: {arrived} of {} in {to} mode; {rest}.", verdict.label(), counted(nodes, "node")))
}

impl Verdict {
    /// A cluster that could not be read is not done.
    pub fn of_all<'a>(reviews: impl Iterator<Item = &'a Result<Review, Error>>) -> Verdict {
        reviews
            .map(|review| review.as_ref().map_or(Verdict::Incomplete, |review| review.verdict))
            .min()
            .unwrap_or(Verdict::Incomplete)
    }

    pub fn label(self) -> &'static str {
        match self {
            Verdict::Problems => "Problems",
            Verdict::Incomplete => "Incomplete",
            Verdict::Unproven => "Not fully proven",
            Verdict::Passed => "Passed",
        }
    }

    pub fn tone(self) -> Tone {
        match self {
            Verdict::Problems => Tone::Bad,
            Verdict::Incomplete | Verdict::Unproven => Tone::Open,
            Verdict::Passed => Tone::Good,
        }
    }
}
