//! The Nodes that a command is about, kept current.

mod drift;
mod requests;

use std::{collections::BTreeMap, time::Duration};

use futures_util::{StreamExt, stream::BoxStream};
use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::runtime::watcher::{Config, Event};
use proxyshift_cluster::{Backoff, Error, Rest};
use proxyshift_rollout::{Node, Nodes};
use tokio::time::{Instant, sleep, timeout_at};

pub use self::{
    drift::drift,
    requests::{Requests, patch_nodes},
};

pub const NODES: &str = "/api/v1/nodes";
/// For so long, an API server that is away is waited for.
const PATIENCE: Duration = Duration::from_secs(120);
/// A watch that was left alone for so long may have ended. A failure so long after the last starts a new run.
const LONG_AGO: Duration = Duration::from_secs(45);

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Selection {
    /// Only the nodes with these labels, as for kubectl get
    #[arg(short = 'l', long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    pub selector: String,

    /// The label that names a node's pool [default: the provider's]
    #[arg(long, value_name = "LABEL")]
    pub pool_label: Option<String>,
}

/// Linux hosts only.
pub struct Fleet {
    pub nodes: Nodes,
    open: Box<dyn Fn() -> Events>,
    events: Events,
    /// When `follow` last returned.
    followed: Instant,
    away: Option<Absence>,
}

type Events = BoxStream<'static, Result<Event<Watched>, Error>>;

/// A run of failures.
struct Absence {
    first: Instant,
    last: Instant,
    backoff: Backoff,
}

/// A Node with the least that the watcher needs.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(from = "Node")]
struct Watched(ObjectMeta, Node);

impl From<Node> for Watched {
    fn from(node: Node) -> Watched {
        Watched(
            ObjectMeta { resource_version: Some(node.version().to_owned()), ..ObjectMeta::default() },
            node,
        )
    }
}

impl k8s_openapi::Resource for Watched {
    const API_VERSION: &'static str = "v1";
    const GROUP: &'static str = "";
    const KIND: &'static str = "Node";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "nodes";
    type Scope = ClusterResourceScope;
}

impl k8s_openapi::Metadata for Watched {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.0
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.0
    }
}

impl Fleet {
    pub async fn list(api: &Rest, selector: &str) -> Result<Fleet, Error> {
        let (api, config) = (api.clone(), Config::default().labels(selector.trim()));
        let open = Box::new(move || api.watch("list Nodes", config.clone()).boxed());
        let mut fleet =
            Fleet { nodes: Nodes::new(), events: open(), open, followed: Instant::now(), away: None };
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
        if self.followed.elapsed() > LONG_AGO {
            self.events = (self.open)();
            self.relist_patiently(None).await?;
        }
        let end = Instant::now() + period;
        while let Ok(Some(event)) = timeout_at(end, self.events.next()).await {
            match event {
                Ok(Event::Apply(Watched(_, node))) if node.is_linux_host() => {
                    _ = self.nodes.insert(node.name().to_owned(), node)
                }
                Ok(Event::Apply(Watched(_, node)) | Event::Delete(Watched(_, node))) => {
                    _ = self.nodes.remove(node.name())
                }
                other => self.relist_patiently(other.err()).await?,
            }
        }
        self.followed = Instant::now();
        Ok(())
    }

    async fn relist_patiently(&mut self, mut failure: Option<Error>) -> Result<(), Error> {
        self.away.take_if(|away| away.last.elapsed() > LONG_AGO);
        loop {
            if let Some(error) = failure {
                let now = Instant::now();
                let away = self.away.get_or_insert_with(|| Absence {
                    first: now,
                    last: now,
                    backoff: Backoff::default(),
                });
                if !error.is_transient() || away.first.elapsed() > PATIENCE {
                    return Err(error);
                }
                sleep(away.backoff.pause()).await;
                away.last = Instant::now();
            }
            let Err(error) = self.relist().await else { return Ok(()) };
            failure = Some(error);
        }
    }

    async fn relist(&mut self) -> Result<(), Error> {
        let mut nodes = Nodes::new();
        while let Some(event) = self.events.next().await.transpose()? {
            match event {
                Event::InitApply(Watched(_, node)) => {
                    nodes.extend(node.is_linux_host().then(|| (node.name().to_owned(), node)))
                }
                Event::InitDone => break,
                _ => nodes.clear(),
            }
        }
        self.nodes = nodes;
        Ok(())
    }
}
