//! Seeded runs in which nodes join, leave, go down and fail, and the controller dies between any two writes.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use proxyshift_model::{Phase, Step, keys};
use proxyshift_rollout::{ActionKind, Reason};
use serde_json::json;

use crate::cluster::Cluster;

const BUDGET: usize = 2;

struct Run {
    cluster: Cluster,
    rng: Rng,
    /// The nodes that have a request, each with the rounds until it ends.
    busy: BTreeMap<String, usize>,
    down: BTreeSet<String>,
    /// Since the last retry.
    failures: usize,
    starts: usize,
    most_at_once: usize,
}

impl Run {
    fn name(&mut self, size: usize) -> String {
        let n = self.rng.usize(..size + size / 10);
        format!("{}{n}", if n < 3 { 'c' } else { ['a', 'b'][n % 2] })
    }

    /// Only to nodes that are not in their turn, or just past it: that would be a failure.
    fn churn(&mut self, size: usize) {
        let name = self.name(size);
        let is_untouched = self.cluster.nodes.contains_key(&name)
            && self.cluster.metadata(&name, "annotations", keys::REQUEST_ANNOTATION).is_none();
        match self.rng.u8(..3) {
            0 if is_untouched => {
                self.cluster.set_ready(&name, false);
                self.down.insert(name);
                return;
            }
            1 if !name.starts_with('c') => drop(self.cluster.nodes.remove(&name)),
            _ => self.cluster.join(&name),
        }
        self.busy.remove(&name);
        self.down.remove(&name);
    }

    fn controller(&mut self) {
        let actions = self.cluster.plan();
        let until_death =
            if self.rng.u8(..8) == 0 { self.rng.usize(..=actions.len()) } else { actions.len() };
        for action in &actions[..until_death] {
            let name = &action.node.name;
            self.cluster.apply(action);
            if matches!(action.kind, ActionKind::Start { .. }) {
                assert!(!self.down.contains(name), "{name} is not Ready");
                assert!(
                    name.starts_with('c') || self.cluster.spec["approved"] != json!([]),
                    "{name} is unapproved"
                );
                assert!(self.cluster.status.run.failures.len() <= BUDGET, "the budget is spent");
                assert_eq!(self.cluster.metadata(name, "labels", keys::MODE_LABEL), Some("ipvs"));
                assert_eq!(
                    self.busy.insert(name.clone(), self.rng.usize(1..4)),
                    None,
                    "{name} is asked twice"
                );
                self.cluster.reach(name, Step::Switch);
                self.starts += 1;
            }
        }
        assert!(self.busy.len() <= self.cluster.facts.slots, "{} nodes move at once", self.busy.len());
        self.most_at_once = self.most_at_once.max(self.busy.len());
    }

    fn agents(&mut self, size: usize, may_fail: bool) {
        self.busy.values_mut().for_each(|rounds| *rounds -= 1);
        for (name, _) in self.busy.extract_if(.., |_, rounds| *rounds == 0) {
            let fails = may_fail && !name.starts_with('c') && self.rng.usize(..size) < 8;
            self.cluster.end(&name, if fails { Phase::RolledBack } else { Phase::Succeeded });
            self.failures += usize::from(fails);
        }
    }

    /// Gives whether it had to retry.
    fn operator(&mut self, round: usize) -> bool {
        let phase = self.cluster.status.phase;
        if phase == Reason::AwaitingApproval {
            self.cluster.spec["approved"] = json!(["canary"]);
        }
        assert!(self.failures <= BUDGET + 1 + self.cluster.facts.slots, "it went on after failures");
        if phase == Reason::NodesFailed && self.busy.is_empty() && self.cluster.status.nodes.moving == 0 {
            assert!(self.failures > 0, "nothing has failed: {}", self.cluster.status.message);
            (self.cluster.spec["retry"], self.failures) = (json!(round.to_string()), 0);
            return true;
        }
        false
    }
}

/// Gives how often it stalled.
fn simulate(seed: u64, size: usize) -> usize {
    let canary = json!({"name": "canary", "nodeSelector": {"matchLabels": {"pool": "c"}}, "approval": true});
    let stages = json!([canary, {"name": "rest", "concurrency": "10%"}]);
    let spec =
        json!({"target": {"mode": "nftables"}, "stages": stages, "approved": [], "failureBudget": BUDGET});
    let (mut cluster, rng) = (Cluster::new(spec), Rng::with_seed(seed));
    cluster.facts.slots = size / 20;
    (0..size).for_each(|n| cluster.join(&format!("{}{n}", if n < 3 { 'c' } else { ['a', 'b'][n % 2] })));
    let (busy, down) = Default::default();
    let mut run = Run { cluster, rng, busy, down, failures: 0, starts: 0, most_at_once: 0 };
    let mut stalls = 0;
    for round in 0..1000 {
        let is_rough = round < 80;
        if is_rough {
            (0..size.div_ceil(500)).for_each(|_| run.churn(size));
        } else {
            std::mem::take(&mut run.down).iter().for_each(|name| run.cluster.set_ready(name, true));
        }
        run.controller();
        if !is_rough && run.cluster.status.phase == Reason::Complete {
            break;
        }
        run.agents(size, is_rough);
        stalls += usize::from(run.operator(round));
    }
    let Run { mut cluster, starts, most_at_once, .. } = run;
    assert_eq!(cluster.status.phase, Reason::Complete, "seed {seed}: {}", cluster.status.message);
    let missed = cluster
        .nodes
        .keys()
        .find(|name| cluster.metadata(name, "labels", keys::MODE_LABEL) != Some("nftables"));
    assert_eq!(missed, None, "seed {seed}");
    assert!(most_at_once > cluster.facts.slots / 2, "seed {seed}: only {most_at_once} at once");
    let writes = cluster.writes;
    assert!(writes < 4 * starts + 100, "seed {seed}: {writes} writes for {starts} starts");
    (0..3).for_each(|_| drop(cluster.step()));
    assert_eq!(cluster.writes, writes, "seed {seed}: it writes at rest");
    assert!(json!(cluster.status).to_string().len() < 2048);
    stalls
}

#[test]
fn small_fleets_arrive_whole() {
    assert!((0..40).map(|seed| simulate(seed, 60)).sum::<usize>() > 0);
}

#[test]
fn a_fleet_of_5000_arrives_whole() {
    assert!(simulate(0, 5000) > 0);
}
