//! Every node's preflight, before any of them moves.

use std::collections::BTreeMap;

use anyhow::bail;
use proxyshift_model::{Mode, counted, keys};
use proxyshift_rollout::{Node, some_of};
use proxyshift_terminal::{BAD, Format, PLAIN, Page, WARN};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fleet::Requests;

/// Of one finding. Counters and addresses can give each node words of its own.
const WORDINGS_SHOWN: usize = 5;

#[derive(Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
struct Finding {
    status: String,
    id: String,
    summary: String,
    fix: Option<String>,
}

/// Nodes share an entry only if they say the same.
#[derive(Default)]
pub struct Findings(BTreeMap<Finding, Vec<String>>);

impl Findings {
    pub fn last_seen(nodes: &[&Node]) -> Findings {
        let mut findings = Findings::default();
        nodes.iter().for_each(|node| findings.add(node.name(), &json!(node.record().findings)));
        findings
    }

    fn add(&mut self, node: &str, findings: &Value) {
        for finding in Vec::deserialize(findings).unwrap_or_default() {
            self.0.entry(finding).or_default().push(node.to_owned());
        }
    }

    pub fn json(&self) -> Value {
        let with_nodes = |(finding, nodes)| {
            let mut object = json!(finding);
            object["nodes"] = json!(nodes);
            object
        };
        self.0.iter().map(with_nodes).collect()
    }

    pub fn describe(&self, page: &mut Page) {
        for same in
            Vec::from_iter(&self.0).chunk_by(|(a, _), (b, _)| (&a.status, &a.id) == (&b.status, &b.id))
        {
            let Finding { status, id, .. } = same[0].0;
            let stops = matches!(&**status, "block" | "unknown");
            let style = if stops { BAD } else { WARN };
            for (Finding { summary, fix, .. }, nodes) in same.iter().take(WORDINGS_SHOWN) {
                page.line(style, format!("{status} {id} on {}: {summary}", some_of(*nodes)));
                let fix = fix.as_deref().filter(|_| stops).unwrap_or_default();
                fix.lines().for_each(|line| page.line(PLAIN, format!("    {line}")));
            }
            let others = some_of(same.iter().skip(WORDINGS_SHOWN).flat_map(|(_, nodes)| *nodes));
            if !others.is_empty() {
                page.line(style, format!("{status} {id} on {others}, each in other words: see -o json"));
            }
        }
    }
}

pub async fn run(
    requests: &mut Requests,
    nodes: &[String],
    to: Mode,
    format: Format,
    findings: &mut Findings,
) -> anyhow::Result<()> {
    format.say(PLAIN, format!("Checking {}.", counted(nodes.len(), "node")));
    let progress = requests.progress.take();
    let earlier = std::mem::take(&mut requests.tracker.replies);
    let answers = requests.ask_all(nodes, &format!("check:{to}")).await;
    (requests.progress, requests.tracker.replies) = (progress, earlier);
    let (answers, mut page) = (answers?, Page::default());
    for (node, answer) in &answers {
        if !answer.summary["findings"].is_array() && !answer.is_success() {
            page.line(BAD, format!("{node}: {}. {}", answer.outcome(), answer.message));
        }
        findings.add(node, &answer.summary["findings"]);
    }
    findings.describe(&mut page);
    format.show(page);
    match some_of(answers.iter().filter(|(_, answer)| !answer.is_success()).map(|(node, _)| node)) {
        blocked if blocked.is_empty() => Ok(()),
        blocked => bail!(
            "these nodes are not ready: {blocked}. Fix the findings, or waive them with the annotation {}",
            keys::WAIVE_ANNOTATION
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_node_is_given_anothers_evidence() {
        let mut findings = Findings::default();
        for (node, port) in [("a", 80), ("b", 443), ("c", 80)] {
            findings.add(
                node,
                &json!([{"id": "input-policy", "status": "block", "summary": format!("port {port}")}]),
            );
        }
        let shown = findings.json();
        let pairs = Vec::from_iter(
            proxyshift_cluster::items(&shown).map(|one| json!([one["summary"], one["nodes"]])),
        );
        assert_eq!(pairs, [json!(["port 443", ["b"]]), json!(["port 80", ["a", "c"]])]);
    }
}
