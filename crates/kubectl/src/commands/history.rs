//! What has been done to the nodes, as their agents show it.

use proxyshift_model::{Phase, clipped};
use proxyshift_terminal::{Exit, Format, PLAIN, history};
use serde_json::{Map, json};

use crate::{
    connection::Connection,
    fleet::{Fleet, Selection, named},
};

const LONGEST_CAUSE: usize = 120;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Show this node's, step by step
    node: Option<String>,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let fleet = Fleet::list(&connection.open().await?, &args.selection.selector).await?;
    let all = Vec::from_iter(
        named(&fleet, args.node.as_slice())?.into_iter().map(|node| (node.name(), node.record().history)),
    );
    let data = || json!({ "nodes": Map::from_iter(all.iter().map(|(name, history)| (name.to_string(), json!(history)))) });
    format.print(data, |page| {
        let mut entries = Vec::from_iter(
            all.iter().flat_map(|(name, history)| history.0.iter().map(move |entry| (*name, entry))),
        );
        if args.node.is_some() || entries.is_empty() {
            return history::describe(
                page,
                &all.first().map(|(_, history)| history.clone()).unwrap_or_default(),
            );
        }
        entries.sort_by_key(|(_, entry)| entry.started);
        let rows = entries.into_iter().map(|(name, entry)| {
            let (style, cause) = match entry.phase {
                Phase::Succeeded => (PLAIN, String::new()),
                _ if format == Format::Wide => (history::style(entry), entry.message.clone()),
                _ => (history::style(entry), clipped(&entry.message, LONGEST_CAUSE)),
            };
            (
                style,
                [
                    format!("{:.0}", entry.started),
                    name.to_owned(),
                    entry.subject(),
                    entry.outcome(),
                    entry.asked_by.clone(),
                    cause,
                ],
            )
        });
        page.table(["STARTED", "NODE", "WHAT", "RESULT", "ASKED BY", "CAUSE"], rows);
        page.gap();
        page.line(PLAIN, "For one node's steps and waivers: kubectl proxyshift history NODE");
    });
    Ok(Exit::Done)
}
