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

use futures_util::{StreamExt, stream};
use proxyshift_cluster::Error;
use proxyshift_terminal::{Exit, Format};
use serde_json::json;

use crate::{connection::Connection, fleet::Selection};
use cluster::Cluster;

/// Each holds its Nodes while it is read.
const CLUSTERS_AT_ONCE: usize = 4;

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Audit every context of the kubeconfig
    #[arg(long, conflicts_with = "contexts")]
    all_contexts: bool,

    /// Audit these contexts
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    contexts: Vec<String>,

    #[command(flatten)]
    selection: Selection,
}

pub async fn run(connection: &Connection, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let audits = connections(connection, args)?.into_iter().map(|each| Cluster::audit(each, &args.selection));
    let clusters: Vec<_> = stream::iter(audits).buffered(CLUSTERS_AT_ONCE).collect().await;
    let complete = clusters.iter().all(Cluster::is_complete);
    format.print(
        || json!({ "complete": complete, "contexts": clusters }),
        |page| show::all(page, &clusters, format == Format::Wide),
    );
    Ok(if complete { Exit::Done } else { Exit::CouldNotCheck })
}

/// One for each context that any flag names.
fn connections(connection: &Connection, args: &Args) -> Result<Vec<Connection>, Error> {
    let mut names = Vec::from_iter(connection.context.clone());
    names.extend(args.contexts.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()));
    if args.all_contexts {
        names.extend(connection.read()?.contexts.into_iter().map(|context| context.name));
    }
    if names.is_empty() {
        return match args.all_contexts || !args.contexts.is_empty() {
            true => Err(Error::Kubeconfig("no context is named".into())),
            false => Ok(vec![connection.clone()]),
        };
    }
    let mut seen = std::collections::BTreeSet::new();
    names.retain(|name| seen.insert(name.clone()));
    let of = |name| {
        let mut each = connection.clone();
        each.context = Some(name);
        each
    };
    Ok(names.into_iter().map(of).collect())
}

/// The context that a connection uses. There is none in a pod.
pub fn context_name(connection: &Connection) -> String {
    let current = || connection.read().ok()?.current_context;
    connection.context.clone().or_else(current).unwrap_or_else(|| "(no context)".to_owned())
}
