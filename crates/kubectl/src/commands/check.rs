//! A fresh check of some nodes.

use anyhow::ensure;
use jiff::Timestamp;
use proxyshift_model::{Mode, Verdict, counted};
use proxyshift_rollout::{Agent, Node, Reply, some_of};
use proxyshift_terminal::{BAD, Exit, Format, GOOD};
use serde_json::{Value, json};

use crate::{
    connection::Connection,
    findings::{Detail, Findings},
    fleet::{Fleet, Requests, Selection},
};

const BUSY: &str = "It is busy with another request. If a rollout was interrupted, run it again to end it.";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Only these nodes
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,

    /// The mode to move to
    #[arg(long, value_name = "MODE", default_value_t = Mode::Nftables)]
    to: Mode,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(
    connection: &Connection,
    Args { nodes, to, selection }: &Args,
    format: Format,
) -> anyhow::Result<Exit> {
    let api = connection.open().await?;
    let fleet = Fleet::list(&api, &selection.selector).await?;
    let chosen = crate::fleet::named(&fleet, nodes)?;
    ensure!(!chosen.is_empty(), "no Linux node is selected");
    let unanswered = |why: &str| Reply { phase: None, message: why.to_owned(), summary: Value::Null };
    let passed_over = Vec::from_iter(
        chosen.iter().filter_map(|node| Some((node.name().to_owned(), unanswered(obstacle(node)?)))),
    );
    let asked = Vec::from_iter(
        chosen.iter().filter(|node| obstacle(node).is_none()).map(|node| node.name().to_owned()),
    );

    let mut requests = Requests::new(&api, fleet, format).await;
    requests.yields = true;
    let mut findings = Findings::fresh(&mut requests, &asked, *to, format).await?;
    asked.into_iter().for_each(|name| _ = findings.replies.entry(name).or_insert_with(|| unanswered(BUSY)));
    findings.replies.extend(passed_over);
    let verdicts = findings.verdicts();
    let with =
        |verdict| some_of(verdicts.iter().filter(|(_, found)| **found == verdict).map(|(node, _)| node));
    let ready = verdicts.values().filter(|verdict| **verdict == Verdict::Ready).count();
    let mut message = format!("{ready} of {} can move to {to} mode.", counted(verdicts.len(), "node"));
    let mut exit = Exit::Done;
    for (verdict, label, then) in [
        (Verdict::NotApplicable, "No kube-proxy", Exit::Done),
        (Verdict::Unknown, "Could not check", Exit::CouldNotCheck),
        (Verdict::Blocked, "Blocked", Exit::NotDone),
    ] {
        if !with(verdict).is_empty() {
            (message, exit) = (format!("{message} {label}: {}.", with(verdict)), then);
        }
    }
    format.print(
        || json!({ "target": to, "verdicts": verdicts, "findings": findings.json(), "nodes": findings.replies, "message": message }),
        |page| {
            findings.describe(page, if format == Format::Wide { Detail::Everything } else { Detail::Warnings });
            page.line(if exit == Exit::Done { GOOD } else { BAD }, &message);
        },
    );
    Ok(exit)
}

fn obstacle(node: &Node) -> Option<&'static str> {
    match node.agent(Timestamp::now()) {
        Agent::None => Some("It has no agent."),
        Agent::Stale => Some("Its agent has stopped reporting."),
        Agent::Live if node.is_not_ready() => Some("It is not Ready."),
        Agent::Live => node.is_busy().then_some(BUSY),
    }
}
