//! One command on several clusters.

use std::collections::BTreeSet;

use futures_util::{StreamExt, stream};
use proxyshift_cluster::Error;

use crate::connection::Connection;

/// Each holds its Nodes while it is read.
const CLUSTERS_AT_ONCE: usize = 4;

#[derive(clap::Args, Debug)]
pub struct Contexts {
    /// Every context of the kubeconfig
    #[arg(long, conflicts_with = "contexts")]
    all_contexts: bool,

    /// These contexts
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    contexts: Vec<String>,
}

impl Contexts {
    pub fn are_named(&self) -> bool {
        self.all_contexts || !self.contexts.is_empty()
    }

    /// Reads each context that any flag names, or else the current one.
    pub async fn read<T>(
        &self,
        connection: &Connection,
        read: impl AsyncFn(Connection) -> T,
    ) -> Result<Vec<T>, Error> {
        let mut names = Vec::from_iter(connection.context.clone());
        names.extend(self.contexts.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()));
        if self.all_contexts {
            names.extend(connection.read()?.contexts.into_iter().map(|context| context.name));
        }
        let mut seen = BTreeSet::new();
        names.retain(|name| seen.insert(name.clone()));
        let names = match names.is_empty() {
            true if self.are_named() => return Err(Error::Kubeconfig("no context is named".into())),
            true => vec![None],
            false => names.into_iter().map(Some).collect(),
        };
        let reading = names.into_iter().map(|name| {
            let mut each = connection.clone();
            each.context = name;
            read(each)
        });
        Ok(stream::iter(reading).buffered(CLUSTERS_AT_ONCE).collect().await)
    }
}
