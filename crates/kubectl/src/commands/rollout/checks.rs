//! Every node's preflight, before any of them moves.

use std::collections::BTreeMap;

use anyhow::bail;
use proxyshift_model::{Mode, counted, keys};
use proxyshift_rollout::some_of;
use proxyshift_terminal::{BAD, Format, PLAIN, Page, WARN};

use crate::fleet::Requests;

pub async fn run(requests: &mut Requests, nodes: &[String], to: Mode, format: Format) -> anyhow::Result<()> {
    format.say(PLAIN, format!("Checking {}.", counted(nodes.len(), "node")));
    let progress = requests.progress.take();
    let earlier = std::mem::take(&mut requests.tracker.replies);
    let answers = requests.ask_all(nodes, &format!("check:{to}")).await;
    (requests.progress, requests.tracker.replies) = (progress, earlier);
    let answers = answers?;

    // One entry for each finding, with the words of the first node that has it.
    let (mut raised, mut page) = (BTreeMap::new(), Page::default());
    for (node, answer) in &answers {
        let findings = answer.summary["findings"].as_array();
        if findings.is_none() && !answer.is_success() {
            page.line(BAD, format!("{node}: {}. {}", answer.outcome(), answer.message));
        }
        for finding in findings.into_iter().flatten() {
            let key = ["status", "id"].map(|field| finding[field].as_str().unwrap_or_default());
            raised.entry(key).or_insert((finding, Vec::new())).1.push(node);
        }
    }
    for ([status, id], (finding, nodes)) in raised {
        let stops = matches!(status, "block" | "unknown");
        let summary = finding["summary"].as_str().unwrap_or_default();
        page.line(if stops { BAD } else { WARN }, format!("{status} {id} on {}: {summary}", some_of(nodes)));
        let fix = finding["fix"].as_str().filter(|_| stops).unwrap_or_default();
        fix.lines().for_each(|line| page.line(PLAIN, format!("    {line}")));
    }
    format.show(page);
    match some_of(answers.iter().filter(|(_, answer)| !answer.is_success()).map(|(node, _)| node)) {
        blocked if blocked.is_empty() => Ok(()),
        blocked => bail!(
            "these nodes are not ready: {blocked}. Fix the findings, or waive them with the annotation {}",
            keys::WAIVE_ANNOTATION
        ),
    }
}
