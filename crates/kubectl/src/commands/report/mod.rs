//! A move's evidence, for a change review. It only reads.

mod compose;
mod document;
mod html;
mod markdown;
mod measures;
mod outcome;
mod review;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use proxyshift_cluster::{Error, Split};
use proxyshift_model::Mode;
use proxyshift_terminal::{Exit, Format, Page};
use serde_json::{Value, json};

use crate::{connection::Connection, contexts::Contexts, fleet::Fleet, fleet::Selection};
use document::Document;
use review::{Review, Scope, Verdict};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode that the nodes should be in
    #[arg(long, value_name = "MODE", default_value = "nftables")]
    to: Mode,

    /// Name every node in each list, as -o wide does
    #[arg(long)]
    all_nodes: bool,

    #[command(flatten)]
    contexts: Contexts,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let all_nodes = args.all_nodes || format == Format::Wide;
    if !args.contexts.are_named() {
        let review = read(connection, args).await?;
        print(format, || json!(review), || compose::document(&review, all_nodes));
        return Ok(Exit::Done);
    }
    let named = async |each: Connection| (each.context_name(), read(&each, args).await);
    let all = args.contexts.read(connection, named).await?;
    let data = |(name, review): &(String, Result<Review, Error>)| {
        review.as_ref().map_or_else(
            |error| json!({ "context": name, "error": error.to_string() }),
            |review| json!(review),
        )
    };
    let verdict = Verdict::of_all(all.iter().map(|(_, review)| review));
    print(
        format,
        || json!({ "verdict": verdict, "contexts": Vec::from_iter(all.iter().map(data)) }),
        || compose::several(&all, args.to, all_nodes),
    );
    Ok(if all.iter().all(|(_, review)| review.is_ok()) { Exit::Done } else { Exit::CouldNotCheck })
}

async fn read(connection: &Connection, args: &Args) -> Result<Review, Error> {
    let Selection { selector, pool_label } = &args.selection;
    let api = connection.open().await?;
    let fleet = Fleet::list(&api, selector).await?;
    // Without it, the agents still show what their kube-proxies would read next.
    let split = Split::read(&api).await.unwrap_or_default();
    let (context, selector) = (connection.context_name(), selector.clone());
    let scope = Scope { context, selector, to: args.to, written: Timestamp::now(), split };
    Ok(Review::of(scope, &fleet.pools(pool_label.as_deref())))
}

fn print(format: Format, data: impl FnOnce() -> Value, document: impl FnOnce() -> Document) {
    match format {
        Format::Json | Format::Yaml => format.print(data, |_| {}),
        Format::Html => Page::verbatim(html::render(&document())).show(),
        _ => Page::verbatim(markdown::render(&document())).show(),
    }
}
