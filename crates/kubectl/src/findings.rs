//! What several nodes' checks have found, by cause.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_cluster::Error;
use proxyshift_model::{Mode, Severity, Verdict, counted, keys, known_id};
use proxyshift_rollout::{Node, Reply, some_of};
use proxyshift_terminal::{BAD, Format, GOOD, PLAIN, Page, WARN};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::fleet::Requests;

/// Of one finding. Counters and addresses can give each node words of its own.
const WORDINGS_SHOWN: usize = 5;

/// The mildest sort first, so that what needs the operator stays on the screen.
#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Finding {
    status: Severity,
    id: String,
    #[serde(default)]
    summary: String,
    fix: Option<String>,
}

#[derive(Default)]
pub struct Findings {
    /// Nodes share an entry only if they say the same. Each has its own evidence.
    raised: BTreeMap<Finding, BTreeMap<String, Vec<String>>>,
    pub replies: BTreeMap<String, Reply>,
}

/// Which findings get their evidence and their fix.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Blocking,
    Warnings,
    /// With each node's evidence, instead of the first's.
    Everything,
}

impl Findings {
    pub fn last_seen(nodes: &[&Node]) -> Findings {
        let mut findings = Findings::default();
        nodes.iter().for_each(|node| findings.add(node.name(), &json!(node.record().findings)));
        findings
    }

    /// Has these nodes' agents check them now.
    pub async fn fresh(
        requests: &mut Requests,
        nodes: &[String],
        to: Mode,
        format: Format,
    ) -> Result<Findings, Error> {
        if !nodes.is_empty() {
            format.say(PLAIN, format!("Checking {}.", counted(nodes.len(), "node")));
        }
        let (tells, earlier) =
            (std::mem::take(&mut requests.tells), std::mem::take(&mut requests.tracker.replies));
        let replies = requests.ask_all(nodes, &format!("check:{to}")).await;
        (requests.tells, requests.tracker.replies) = (tells, earlier);
        let (replies, mut findings) = (replies?, Findings::default());
        replies.iter().for_each(|(node, reply)| findings.add(node, &reply.summary["findings"]));
        Ok(Findings { replies, ..findings })
    }

    fn add(&mut self, node: &str, findings: &Value) {
        for one in proxyshift_cluster::items(findings) {
            let Ok(finding) = Finding::deserialize(one) else { continue };
            self.raised
                .entry(finding)
                .or_default()
                .insert(node.to_owned(), Vec::deserialize(&one["evidence"]).unwrap_or_default());
        }
    }

    pub fn not_ready(&self) -> impl Iterator<Item = &String> {
        self.replies.iter().filter(|(_, reply)| !reply.is_success()).map(|(node, _)| node)
    }

    /// `Unknown` for a node that gave none.
    pub fn verdicts(&self) -> BTreeMap<&String, Verdict> {
        let verdict =
            |reply: &Reply| Verdict::deserialize(&reply.summary["verdict"]).unwrap_or(Verdict::Unknown);
        self.replies.iter().map(|(node, reply)| (node, verdict(reply))).collect()
    }

    pub fn json(&self) -> Value {
        let with_nodes = |(finding, evidence): (_, &BTreeMap<_, _>)| {
            let mut object = json!(finding);
            (object["nodes"], object["evidence"]) = (json!(Vec::from_iter(evidence.keys())), json!(evidence));
            object
        };
        self.raised.iter().map(with_nodes).collect()
    }

    pub fn describe(&self, page: &mut Page, detail: Detail) {
        let most = if detail == Detail::Everything { usize::MAX } else { WORDINGS_SHOWN };
        for same in
            Vec::from_iter(&self.raised).chunk_by(|(a, _), (b, _)| (a.status, &a.id) == (b.status, &b.id))
        {
            let Finding { status, id, .. } = same[0].0;
            let nodes_from = |first| {
                some_of(BTreeSet::from_iter(same.iter().skip(first).flat_map(|(_, nodes)| nodes.keys())))
            };
            if *status == Severity::Waived && detail != Detail::Everything {
                page.line(PLAIN, format!("{status} {id} on {}", nodes_from(0)));
                continue;
            }
            let style = if *status > Severity::Warn { BAD } else { WARN };
            for (Finding { summary, fix, .. }, nodes) in same.iter().take(most) {
                page.line(style, format!("{status} {id} on {}: {summary}", some_of(nodes.keys())));
                if *status <= Severity::Warn && detail == Detail::Blocking {
                    continue;
                }
                let evidence = nodes.iter().filter(|(_, lines)| !lines.is_empty());
                for (node, lines) in evidence.take(if detail == Detail::Everything { usize::MAX } else { 1 })
                {
                    page.line(PLAIN, format!("  Seen on {node}:"));
                    lines.iter().for_each(|line| page.line(PLAIN, format!("  - {line}")));
                }
                fix.iter().for_each(|_| {
                    page.line(PLAIN, "  Fix (kubectl from here, anything else on each of those nodes):")
                });
                // At the margin, so that configuration can be pasted as it stands.
                fix.iter().flat_map(|fix| fix.lines()).for_each(|line| page.line(GOOD, line));
            }
            if same.len() > most {
                page.line(
                    style,
                    format!("{status} {id} on {}, each in other words: see check -o wide", nodes_from(most)),
                );
            }
        }
        self.advise(page);
    }

    fn advise(&self, page: &mut Page) {
        for (node, reply) in self
            .replies
            .iter()
            .filter(|(_, reply)| !reply.is_success() && !reply.summary["findings"].is_array())
        {
            page.line(BAD, format!("{node} was not checked: {}", reply.message));
        }
        let cut = self
            .replies
            .iter()
            .filter(|(_, reply)| reply.summary["truncated"] == true && !reply.is_success());
        if let Some((node, _)) = cut.into_iter().next() {
            page.line(WARN, format!("Not all of it fits a Node. `kubectl proxyshift bundle {node}` has the whole, in check.json."));
        }
        let mut blocking = self.raised.keys().rev().filter(|finding| finding.status > Severity::Warn);
        if let Some(id) = blocking.find_map(|finding| known_id(&finding.id).ok()) {
            page.line(PLAIN, format!("To learn more: kubectl proxyshift explain {id}"));
            page.line(
                PLAIN,
                format!(
                    "To accept it:  kubectl annotate node NODE --overwrite {}={id}[,ID...]",
                    keys::WAIVE_ANNOTATION
                ),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_node_is_given_anothers_evidence() {
        let mut findings = Findings::default();
        for (node, port) in [("a", 80), ("b", 443), ("c", 80)] {
            let found = json!([{"id": "input-policy", "status": "block", "summary": format!("port {port}"), "evidence": [node]}]);
            findings.add(node, &found);
        }
        let shown = findings.json();
        let all = Vec::from_iter(
            proxyshift_cluster::items(&shown)
                .map(|one| json!([one["summary"], one["nodes"], one["evidence"]])),
        );
        assert_eq!(
            all,
            [
                json!(["port 443", ["b"], {"b": ["b"]}]),
                json!(["port 80", ["a", "c"], {"a": ["a"], "c": ["c"]}])
            ]
        );
    }
}
