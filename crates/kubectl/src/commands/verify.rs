//! Has nodes prove themselves, and holds a fresh pool against an old one.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::ensure;
use futures_util::future::join_all;
use jiff::Timestamp;
use proxyshift_model::{
    Criteria, FIXTURES_NAMESPACE, Phase, Reading, Signal, SignalVerdict, Verification, counted,
};
use proxyshift_rollout::{Agent, Reply, some_of};
use proxyshift_terminal::{BAD, Exit, Format, GOOD, PLAIN, Page, WARN};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{connection::Connection, consent::Consent, fleet::Fleet, fleet::Requests, fleet::Selection};

/// If this process dies, the cluster removes the fixtures after so long.
const LIFETIME: Duration = Duration::from_secs(600);

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,

    /// Also verify these nodes, and require the selected ones to be as good
    #[arg(long, value_name = "SELECTOR", requires = "selector")]
    against: Option<String>,

    /// Compare only the rules with the API: make no echo pods, and send no traffic through them
    #[arg(long)]
    no_probes: bool,

    /// proxyshift's image, for the echo pods [default: the agents']
    #[arg(long, conflicts_with = "no_probes")]
    image: Option<String>,

    /// How many nodes are verified at once
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,

    #[command(flatten)]
    consent: Consent,
}

type Replies = BTreeMap<String, Reply>;

#[derive(Serialize)]
struct Comparison {
    /// They pass on every old node, and not on every selected one.
    lost_probes: BTreeSet<String>,
    signals: Vec<Signal>,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let mut fleets = Vec::new();
    for selector in [&args.selection.selector].into_iter().chain(&args.against) {
        let fleet = Fleet::list(&api, selector).await?;
        ensure!(!fleet.nodes.is_empty(), "no Linux node matches \"{selector}\"");
        fleets.push(fleet);
    }
    let names = Vec::from_iter(fleets.iter().flat_map(|fleet| fleet.nodes.keys()));
    ensure!(names.len() == BTreeSet::from_iter(&names).len(), "-l and --against must select different nodes");
    let pods = if args.no_probes {
        String::new()
    } else {
        format!(", with echo pods and Services in the namespace {FIXTURES_NAMESPACE}")
    };
    format.say(PLAIN, format!("Verifying {}{pods}.", some_of(&names)));
    if args.consent.dry_run {
        format.print(|| json!({ "planned": names }), |page| page.line(GOOD, "Nothing was changed."));
        return Ok(Exit::Done);
    }
    if !args.no_probes {
        args.consent.ask(connection, "They are removed afterwards. Go ahead?")?;
    }

    let mut results = Vec::new();
    for fleet in fleets {
        results.push(verify(Requests::new(&api, fleet, format).await, args).await?);
    }
    let comparison = results.get(1).map(|old| compare(old, &results[0]));
    let is_worse = comparison.as_ref().is_some_and(|comparison| {
        !comparison.lost_probes.is_empty()
            || comparison.signals.iter().any(|signal| signal.verdict == SignalVerdict::Regressed)
    });
    let exit = match () {
        _ if is_worse || results[0].values().any(|answer| answer.phase == Some(Phase::Failed)) => {
            Exit::NotDone
        }
        _ if results
            .iter()
            .flat_map(Replies::values)
            .any(|answer| !matches!(answer.phase, Some(Phase::Succeeded | Phase::Failed))) =>
        {
            Exit::CouldNotCheck
        }
        _ => Exit::Done,
    };
    format.print(
        || json!({ "nodes": results[0], "against": results.get(1), "comparison": comparison }),
        |page| describe(page, &results, comparison.as_ref(), exit),
    );
    Ok(exit)
}

async fn verify(mut requests: Requests, args: &Args) -> anyhow::Result<Replies> {
    let unanswered = |message| Reply { phase: None, message, summary: Value::Null };
    let (now, mut answers, mut live) = (Timestamp::now(), Replies::new(), Vec::new());
    for (name, node) in &requests.fleet.nodes {
        match node.agent(now) {
            Agent::Live => live.push(name.clone()),
            _ => _ = answers.insert(name.clone(), unanswered("It has no agent, or a stale one.".to_owned())),
        }
    }
    for group in live.chunks(args.parallel.into()) {
        let mut sets =
            Vec::from_iter(group.iter().filter(|_| !args.no_probes).map(|name| requests.api.fixtures(name)));
        let made = join_all(sets.iter_mut().map(|set| set.create(args.image.as_deref(), LIFETIME))).await;
        for (name, made) in group.iter().zip(made) {
            answers.extend(
                made.err()
                    .map(|error| (name.clone(), unanswered(format!("No fixtures could be made: {error}")))),
            );
        }
        let ready = Vec::from_iter(group.iter().filter(|name| !answers.contains_key(*name)).cloned());
        let answered = requests.ask_all(&ready, "verify").await;
        for set in sets.iter().filter(|set| set.has_created()) {
            set.remove().await?;
        }
        answers.extend(answered?);
    }
    Ok(answers)
}

fn compare(old: &Replies, new: &Replies) -> Comparison {
    let passed_everywhere = |answers: &Replies| {
        let each = answers
            .values()
            .map(|answer| BTreeSet::deserialize(&answer.summary["passed_probes"]).unwrap_or_default());
        each.reduce(|all: BTreeSet<String>, one| &all & &one).unwrap_or_default()
    };
    let mut signals = Criteria::default().compare(&worst(old), &worst(new));
    // Probes are compared by name, and entries follow a node's load rather than its mode.
    signals.retain(|signal| ["p99", "drops", "inserts"].iter().any(|end| signal.name.ends_with(end)));
    Comparison { lost_probes: &passed_everywhere(old) - &passed_everywhere(new), signals }
}

/// Each figure from the node where it is worst, among those with the samples to judge by.
fn worst(answers: &Replies) -> Reading {
    let all =
        Vec::from_iter(answers.values().filter_map(|answer| Verification::deserialize(&answer.summary).ok()));
    let enough = Criteria::default().min_samples;
    let slowest = |of: fn(&Verification) -> proxyshift_model::P99| {
        all.iter()
            .map(of)
            .max_by_key(|p99| (p99.samples >= enough, (p99.seconds * 1e6) as u64))
            .unwrap_or_default()
    };
    let tables = all.iter().filter_map(|one| one.conntrack);
    Reading {
        sync: slowest(|one| one.sync),
        programming: slowest(|one| one.programming),
        conntrack: tables.max_by_key(|table| {
            table.drops.saturating_add(table.failed_inserts).saturating_mul(3600)
                / table.period.as_secs().max(1)
        }),
        probes: Vec::new(),
    }
}

fn describe(page: &mut Page, results: &[Replies], comparison: Option<&Comparison>, exit: Exit) {
    let rows = results.iter().zip(["", " (old)"]).flat_map(|(answers, mark)| {
        answers.iter().map(move |(name, answer)| {
            let style = if answer.is_success() { PLAIN } else { BAD };
            (style, [format!("{name}{mark}"), answer.outcome(), answer.message.clone()])
        })
    });
    page.table(["NODE", "RESULT", "SEEN"], rows);
    for (name, answer) in results.iter().flatten() {
        let failed = answer.summary["failed_probes"].as_array().into_iter().flatten();
        failed.filter_map(Value::as_str).for_each(|probe| page.line(BAD, format!("{name}: {probe}")));
    }
    page.gap();
    if let Some(Comparison { lost_probes, signals }) = comparison {
        let rows = signals.iter().map(|Signal { name, before, after, verdict }| {
            let style = if *verdict == SignalVerdict::Regressed { BAD } else { PLAIN };
            (style, [name.to_string(), before.clone(), after.clone(), verdict.to_string()])
        });
        page.table(["WORST NODE'S", "OLD", "SELECTED", "VERDICT"], rows);
        page.gap();
        if !lost_probes.is_empty() {
            page.line(BAD, format!("These pass on the old nodes only: {}", some_of(lost_probes)));
        }
    }
    match exit {
        Exit::Done => page.line(GOOD, format!("{} verified.", counted(results[0].len(), "node"))),
        Exit::NotDone => page.line(BAD, "Verification failed."),
        Exit::CouldNotCheck => page.line(WARN, "Not every node could be verified."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_as_good_as_its_worst_node() {
        let pool = |nodes: &[(&[&str], u64, f64)]| -> Replies {
            let answer = |(passed, samples, seconds): &(&[&str], u64, f64)| {
                let sync = json!({"samples": samples, "seconds": seconds, "is_lower_bound": false});
                let summary = json!({"frontends": 1, "probes": "", "passed_probes": passed, "sync": sync});
                Reply { phase: Some(Phase::Succeeded), message: String::new(), summary }
            };
            nodes.iter().enumerate().map(|(n, node)| (n.to_string(), answer(node))).collect()
        };
        let old = pool(&[(&["a", "b", "c"], 500, 0.5), (&["a", "b"], 500, 0.25)]);
        let found = compare(&old, &pool(&[(&["a", "b"], 500, 0.25), (&["a"], 500, 4.0)]));
        assert_eq!(
            (found.lost_probes, found.signals[0].verdict),
            (["b".to_owned()].into(), SignalVerdict::Regressed)
        );
        let found = compare(&old, &pool(&[(&["a", "b"], 3, 4.0)]));
        assert_eq!((found.lost_probes.len(), found.signals[0].verdict), (0, SignalVerdict::NotEnoughData));
    }
}
