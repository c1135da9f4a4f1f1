//! What each pool's Nodes and their agents show.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use proxyshift_model::{Mode, Raised, Release, Severity, Verdict, counted};
use proxyshift_rollout::{Agent, Node};
use serde::Serialize;

use super::check::{Conclusion, State};
use crate::{fleet::Fleet, fleet::Selection};

/// kube-proxy refuses nftables mode on an older one.
const OLDEST_KERNEL: Release = Release::new(5, 13, 0);

/// Of one finding. Counters and addresses can give each node words of its own.
const WORDINGS_SHOWN: usize = 3;

/// Modes and findings come only from live agents.
#[derive(Debug, Default, Serialize)]
pub struct Pool {
    pub name: String,
    pub nodes: usize,
    pub modes: BTreeMap<Mode, usize>,
    pub kernels: BTreeMap<String, usize>,
    pub old_kernel: Vec<String>,
    pub stale_agent: Vec<String>,
    pub no_agent: Vec<String>,
    /// Their agent is live, but shows no findings that this release can read.
    pub unchecked: Vec<String>,
    /// The gravest first.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub id: String,
    pub status: Severity,
    /// The first node's.
    pub summary: String,
    pub nodes: Vec<String>,
    /// Each summary, with the nodes that give it.
    pub summaries: BTreeMap<String, Vec<String>>,
}

impl Finding {
    /// The commonest summaries with their nodes, and then the other nodes together.
    pub fn wordings(&self) -> Vec<(&str, Vec<&str>)> {
        let all = self
            .summaries
            .iter()
            .map(|(text, nodes)| (&**text, Vec::from_iter(nodes.iter().map(String::as_str))));
        let mut all = Vec::from_iter(all);
        all.sort_by_key(|(_, nodes)| Reverse(nodes.len()));
        let others = Vec::from_iter(all.drain(all.len().min(WORDINGS_SHOWN)..).flat_map(|(_, nodes)| nodes));
        all.extend((!others.is_empty()).then_some(("In other words: see -o json.", others)));
        all
    }
}

impl Pool {
    pub fn all(fleet: &Fleet, selection: &Selection, now: Timestamp) -> Vec<Pool> {
        let pools = fleet.pools(selection.pool_label.as_deref());
        pools.iter().map(|(name, nodes)| Pool::of(name, nodes, now)).collect()
    }

    pub fn of(name: &str, nodes: &[&Node], now: Timestamp) -> Pool {
        let mut pool = Pool { name: name.to_owned(), nodes: nodes.len(), ..Pool::default() };
        for node in nodes {
            let name = node.name().to_owned();
            let kernel = Some(node.kernel()).filter(|kernel| !kernel.is_empty()).unwrap_or("unknown");
            *pool.kernels.entry(kernel.to_owned()).or_default() += 1;
            if Release::parse(kernel).is_some_and(|kernel| kernel < OLDEST_KERNEL) {
                pool.old_kernel.push(name.clone());
            }
            match node.agent(now) {
                Agent::Live => pool.take_live(node),
                Agent::Stale => pool.stale_agent.push(name),
                Agent::None => pool.no_agent.push(name),
            }
        }
        pool.findings.sort_by_key(|finding| Reverse((finding.status, finding.nodes.len())));
        pool
    }

    fn take_live(&mut self, node: &Node) {
        node.mode().into_iter().for_each(|mode| *self.modes.entry(mode).or_default() += 1);
        let name = node.name().to_owned();
        let Some(findings) = findings_of(node) else { return self.unchecked.push(name) };
        for Raised { id, status, summary } in findings {
            let known = self.findings.iter().position(|known| (&known.id, known.status) == (&id, status));
            let place = known.unwrap_or_else(|| {
                let (nodes, summaries) = Default::default();
                self.findings.push(Finding { id, status, summary: summary.clone(), nodes, summaries });
                self.findings.len() - 1
            });
            self.findings[place].nodes.push(name.clone());
            self.findings[place].summaries.entry(summary).or_default().push(name.clone());
        }
    }

    pub fn live(&self) -> usize {
        self.nodes - self.stale_agent.len() - self.no_agent.len()
    }

    /// Nodes whose findings are known.
    pub fn checked(&self) -> usize {
        self.live() - self.unchecked.len()
    }
}

/// `None` until its agent has run the checks and recorded them.
pub fn findings_of(node: &Node) -> Option<Vec<Raised>> {
    let record = Some(node.record()).filter(|record| *record != Default::default())?;
    let has_verdict = node.verdict().is_some_and(|verdict| verdict != Verdict::Unknown);
    Some(record.findings).filter(|findings| has_verdict || !findings.is_empty())
}

/// `2 ipvs, 1 nftables, 1 unknown`
pub fn modes_text<'a>(pools: impl IntoIterator<Item = &'a Pool> + Clone) -> String {
    let count = |of: &dyn Fn(&Pool) -> usize| pools.clone().into_iter().map(of).sum();
    let known =
        Mode::ALL.map(|mode| (count(&|pool| pool.modes.get(&mode).copied().unwrap_or(0)), mode.as_str()));
    tally(
        known
            .into_iter()
            .chain([(count(&|pool| pool.nodes - pool.modes.values().sum::<usize>()), "unknown")]),
    )
}

/// `2 live, 1 stale`, without the zeros.
pub fn tally<'a>(counts: impl IntoIterator<Item = (usize, &'a str)>) -> String {
    let parts = counts.into_iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(parts.map(|(count, what)| format!("{count} {what}"))).join(", ")
}

pub fn answer(pools: &[Pool]) -> Conclusion {
    let sum = |of: fn(&Pool) -> usize| pools.iter().map(of).sum::<usize>();
    let names = |of: fn(&Pool) -> &Vec<String>| Vec::from_iter(pools.iter().flat_map(of).cloned());
    let (nodes, checked) = (sum(|pool| pool.nodes), sum(Pool::checked));
    if nodes == 0 {
        return Conclusion::new(State::Unknown, "no Linux node is selected");
    }
    let findings =
        pools.iter().flat_map(|pool| pool.findings.iter().map(move |finding| (&pool.name, finding)));
    let mut findings = Vec::from_iter(findings);
    findings.sort_by_key(|(_, finding)| Reverse(finding.status));
    let (old, stale) = (names(|pool| &pool.old_kernel), names(|pool| &pool.stale_agent));
    let status = match findings.iter().any(|(_, finding)| finding.status > Severity::Waived) {
        is_raised if is_raised || !old.is_empty() || !stale.is_empty() => State::Attention,
        _ if checked < nodes => State::Unknown,
        _ => State::Ok,
    };
    let counts = tally([
        (checked, "checked by an agent"),
        (sum(|pool| pool.unchecked.len()), "not checked yet"),
        (stale.len(), "with a stale agent"),
        (sum(|pool| pool.no_agent.len()), "without an agent"),
        (old.len(), "with too old a kernel"),
    ]);
    let lines = findings.iter().flat_map(|&(pool, finding @ Finding { id, status, .. })| {
        finding.wordings().into_iter().map(move |(summary, nodes)| {
            let nodes = if let [only] = *nodes { only.to_owned() } else { counted(nodes.len(), "node") };
            format!("{status} {id} on {nodes} in pool {pool}: {summary}")
        })
    });
    let answer = Conclusion::new(status, format!("{}: {counts}", counted(nodes, "node")))
        .group("old-kernel", "nftables mode needs Linux 5.13", old)
        .group("findings", "Findings", lines)
        .group("stale-agent", "The agent has stopped reporting", stale);
    match sum(|pool| pool.no_agent.len()) {
        0 => answer,
        _ => answer
            .advice("Only an agent sees a node's real mode and findings. Installing it changes no traffic."),
    }
}

#[cfg(test)]
pub mod tests {
    use proxyshift_model::{NodeRecord, keys};
    use serde_json::json;

    use super::*;

    pub const NOW: Timestamp = Timestamp::constant(86_400, 0);

    /// `age` is that of its agent's heartbeat, in minutes.
    pub fn node(name: &str, kernel: &str, age: Option<i64>, mode: &str, record: &NodeRecord) -> Node {
        let beat = age.map(|age| NOW - jiff::SignedDuration::from_mins(age));
        let record = NodeRecord { version: "1".into(), ..record.clone() }.to_annotation();
        let conditions =
            [json!({"type": keys::BLOCKED_CONDITION, "reason": "MigrationReady", "lastHeartbeatTime": beat})];
        serde_json::from_value(json!({
            "metadata": {"name": name, "labels": {keys::MODE_LABEL: mode}, "annotations": {keys::AGENT_ANNOTATION: record}},
            "status": {"nodeInfo": {"kernelVersion": kernel}, "conditions": conditions},
        }))
        .unwrap()
    }

    #[test]
    fn a_finding_keeps_each_nodes_own_words() {
        let nodes = [("a", "port 80"), ("b", "port 443"), ("c", "port 80")].map(|(name, summary)| {
            let findings =
                vec![Raised { id: "policy".into(), status: Severity::Block, summary: summary.into() }];
            node(name, "6.1.0", Some(1), "ipvs", &NodeRecord { findings, ..Default::default() })
        });
        let pool = Pool::of("p", &nodes.each_ref(), NOW);
        assert_eq!(pool.findings[0].wordings(), [("port 80", vec!["a", "c"]), ("port 443", vec!["b"])]);
    }

    #[test]
    fn only_a_live_agent_is_believed() {
        let finding = Raised { id: "policy".into(), status: Severity::Block, summary: "drops".into() };
        let (clean, raised) =
            (NodeRecord::default(), NodeRecord { findings: vec![finding], ..Default::default() });
        for (kernel, age, record, status, modes, outline) in [
            ("5.13.0", Some(1), &clean, State::Ok, "1 ipvs", ""),
            ("6.1.0", None, &raised, State::Unknown, "1 unknown", ""),
            ("4.18.0-553.el8", None, &clean, State::Attention, "1 unknown", "old-kernel: a"),
            ("6.1.0", Some(60), &raised, State::Attention, "1 unknown", "stale-agent: a"),
            (
                "6.1.0",
                Some(1),
                &raised,
                State::Attention,
                "1 ipvs",
                "findings: block policy on a in pool p: drops",
            ),
        ] {
            let pools = [Pool::of("p", &[&node("a", kernel, age, "ipvs", record)], NOW)];
            let answer = answer(&pools);
            assert_eq!((answer.status, &*modes_text(&pools), &*answer.outline()), (status, modes, outline));
        }
    }
}
