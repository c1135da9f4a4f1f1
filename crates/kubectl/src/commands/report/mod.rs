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
use proxyshift_cluster::Split;
use proxyshift_model::Mode;
use proxyshift_terminal::{Exit, Format, Page};
use serde_json::json;

use super::audit::context_name;
use crate::{connection::Connection, fleet::Fleet, fleet::Selection};
use review::{Review, Scope};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The mode that the nodes should be in
    #[arg(long, value_name = "MODE", default_value = "nftables")]
    to: Mode,

    /// Name every node in each list, as -o wide does
    #[arg(long)]
    all_nodes: bool,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let Selection { selector, pool_label } = &args.selection;
    let api = connection.open().await?;
    let fleet = Fleet::list(&api, selector).await?;
    // Without it, the agents still show what their kube-proxies would read next.
    let split = Split::read(&api).await.unwrap_or_default();
    let (context, selector) = (context_name(connection), selector.clone());
    let scope = Scope { context, selector, to: args.to, written: Timestamp::now(), split };
    let review = Review::of(scope, &fleet.pools(pool_label.as_deref()));
    let document = || compose::document(&review, args.all_nodes || format == Format::Wide);
    match format {
        Format::Json | Format::Yaml => format.print(|| json!(review), |_| {}),
        Format::Html => Page::verbatim(html::render(&document())).show(),
        _ => Page::verbatim(markdown::render(&document())).show(),
    }
    Ok(Exit::Done)
}
