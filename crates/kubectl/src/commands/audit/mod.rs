//! Which mode clusters run, and what a move or an upgrade would change. It only reads.

mod check;
mod cluster;
mod deprecated;
mod endpoints;
mod ingresses;
mod metrics_api;
mod objects;
pub mod pools;
mod proxy;
mod replacement;
mod services;
mod show;
mod static_pods;
mod webhooks;

use proxyshift_terminal::{Exit, Format};
use serde_json::json;

use crate::{connection::Connection, contexts::Contexts, fleet::Selection};
use cluster::Cluster;

#[derive(clap::Args, Debug)]
pub struct Args {
    #[command(flatten)]
    contexts: Contexts,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let clusters =
        args.contexts.read(connection, async |each| Cluster::audit(each, &args.selection).await).await?;
    let complete = clusters.iter().all(Cluster::is_complete);
    format.print(
        || json!({ "complete": complete, "contexts": clusters }),
        |page| show::all(page, &clusters, format == Format::Wide),
    );
    Ok(if complete { Exit::Done } else { Exit::CouldNotCheck })
}
