//! The Nodes that a command is about, kept current.

mod asking;
mod drift;
mod node;

use std::{collections::BTreeMap, pin::Pin, time::Duration};

use futures_util::{Stream, StreamExt};
use proxyshift_cluster::{Backoff, Error, Rest};
use tokio::time::{Instant, sleep, timeout_at};

pub use asking::{Answer, Asking, patch_nodes};
pub use drift::drift;
pub use node::{Agent, CORDONED_ANNOTATION, Node};

pub const NODES: &str = "/api/v1/nodes";
/// For so long, an API server that is away is waited for.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Selection {
    /// Only the nodes with these labels, as for kubectl get
    #[arg(short = 'l', long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    pub selector: String,

    /// The label that names a node's pool [default: the provider's]
    #[arg(long, value_name = "LABEL")]
    pub pool_label: Option<String>,
}

type Changes = Pin<Box<dyn Stream<Item = Result<(Node, bool), Error>>>>;

/// Linux hosts only, by name.
pub struct Fleet {
    api: Rest,
    selector: String,
    pub nodes: BTreeMap<String, Node>,
    /// `None` once the API server has forgotten it.
    version: Option<String>,
    changes: Option<Changes>,
    away: Option<(Instant, Backoff)>,
}

impl Fleet {
    pub async fn list(api: &Rest, selector: &str) -> Result<Fleet, Error> {
        let (api, selector) = (api.clone(), selector.trim().to_owned());
        let mut fleet =
            Fleet { api, selector, nodes: BTreeMap::new(), version: None, changes: None, away: None };
        fleet.relist().await.map(|()| fleet)
    }

    /// The nodes of each pool.
    pub fn pools<'a>(&'a self, label: Option<&str>) -> BTreeMap<&'a str, Vec<&'a Node>> {
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        self.nodes.values().for_each(|node| pools.entry(node.pool(label)).or_default().push(node));
        pools
    }

    /// Takes in what changes during `period`.
    pub async fn follow(&mut self, period: Duration) -> Result<(), Error> {
        let (mut end, mut has_reopened) = (Instant::now() + period, false);
        loop {
            match self.follow_until(end).await {
                // The watch has ended, and what came after that is not in yet.
                Ok(()) if self.changes.is_none() && !std::mem::replace(&mut has_reopened, true) => {
                    end = Instant::now() + period
                }
                Ok(()) => {
                    self.away = None;
                    return Ok(());
                }
                Err(error) if error.is_transient() || matches!(error, Error::Refused { code: 410, .. }) => {
                    (self.version, self.changes) = (None, None);
                    let (since, backoff) =
                        self.away.get_or_insert_with(|| (Instant::now(), Backoff::default()));
                    if since.elapsed() > PATIENCE {
                        return Err(error);
                    }
                    sleep(backoff.pause()).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn follow_until(&mut self, end: Instant) -> Result<(), Error> {
        if self.version.is_none() {
            self.relist().await?;
        }
        let mut changes = match self.changes.take() {
            Some(changes) => changes,
            None => {
                let version = self.version.as_deref().unwrap_or_default();
                Box::pin(self.api.watch("watch Nodes", NODES, &self.selector, version).await?)
            }
        };
        while let Ok(change) = timeout_at(end, changes.next()).await {
            let Some((node, exists)) = change.transpose()? else {
                tokio::time::sleep_until(end).await;
                return Ok(());
            };
            self.version = Some(node.version().to_owned());
            match exists && node.is_linux_host() {
                true => self.nodes.insert(node.name().to_owned(), node),
                false => self.nodes.remove(node.name()),
            };
        }
        self.changes = Some(changes);
        Ok(())
    }

    async fn relist(&mut self) -> Result<(), Error> {
        let mut nodes = BTreeMap::new();
        let keep = |node: Node| nodes.extend(node.is_linux_host().then(|| (node.name().to_owned(), node)));
        self.version = Some(self.api.each("list Nodes", NODES, &self.selector, keep).await?);
        self.nodes = nodes;
        Ok(())
    }
}

/// `a, b, c and 4 more`
pub fn some_of<T: AsRef<str>>(names: impl IntoIterator<Item = T>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(5).map(|name| name.as_ref().to_owned()).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
