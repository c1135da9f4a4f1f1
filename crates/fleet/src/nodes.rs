//! A fleet's Nodes, kept current.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures_util::{StreamExt, stream::BoxStream};
use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::runtime::watcher::{Config, Event};
use proxyshift_cluster::{Backoff, Error, Rest};
use proxyshift_rollout::{Action, Node};
use tokio::time::{Instant, sleep, timeout_at};

pub const NODES: &str = "/api/v1/nodes";
/// A page of a list is in memory twice over.
const PAGE: u32 = 200;
/// For so long, an API server that is away is waited for.
const PATIENCE: Duration = Duration::from_secs(120);
/// A watch that was left alone for so long may have ended. A failure so long after the last starts a new run.
const LONG_AGO: Duration = Duration::from_secs(45);

/// Linux hosts only, each kept as a `T`.
pub struct Fleet<T = Node> {
    pub nodes: BTreeMap<String, T>,
    /// The versions that our writes have made, until the watch shows them.
    unseen: BTreeMap<String, String>,
    open: Box<dyn Fn() -> Events>,
    events: Events,
    /// When `follow` last returned, unless a new list is due.
    followed: Option<Instant>,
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
        Fleet::list_as(api, selector).await
    }

    /// The nodes of each pool.
    pub fn pools<'a>(&'a self, label: Option<&str>) -> BTreeMap<&'a str, Vec<&'a Node>> {
        let mut pools = BTreeMap::<_, Vec<_>>::new();
        self.nodes.values().for_each(|node| pools.entry(node.pool(label)).or_default().push(node));
        pools
    }
}

impl<T: From<Node>> Fleet<T> {
    pub async fn list_as(api: &Rest, selector: &str) -> Result<Fleet<T>, Error> {
        let (api, config) = (api.clone(), Config::default().labels(selector.trim()).page_size(PAGE));
        let open = Box::new(move || api.watch("list Nodes", config.clone()).boxed());
        let (nodes, unseen) = (BTreeMap::new(), BTreeMap::new());
        let mut fleet =
            Fleet { nodes, unseen, events: open(), open, followed: Some(Instant::now()), away: None };
        fleet.relist().await.map(|()| fleet)
    }

    /// Takes in what changes during `period`, and says whether anything has.
    pub async fn follow(&mut self, period: Duration) -> Result<bool, Error> {
        let mut has_changed = self.followed.is_none_or(|followed| followed.elapsed() > LONG_AGO);
        if has_changed {
            self.events = (self.open)();
            self.relist_patiently(None).await?;
        }
        let end = Instant::now() + period;
        while let Ok(Some(event)) = timeout_at(end, self.events.next()).await {
            has_changed = true;
            match event {
                Ok(Event::Apply(Watched(_, node))) if node.is_linux_host() => {
                    self.unseen
                        .retain(|name, version| (&**name, &**version) != (node.name(), node.version()));
                    self.nodes.insert(node.name().to_owned(), node.into());
                }
                Ok(Event::Apply(Watched(_, node)) | Event::Delete(Watched(_, node))) => {
                    self.unseen.remove(node.name());
                    self.nodes.remove(node.name());
                }
                other => self.relist_patiently(other.err()).await?,
            }
        }
        self.followed = Some(Instant::now());
        Ok(has_changed)
    }

    /// Whether `nodes` shows every write of ours. A plan made before that could start a node too many.
    pub fn is_current(&self) -> bool {
        self.followed.is_some() && self.unseen.is_empty()
    }

    /// False if the Node has changed or gone since the plan was made. `part` is a subresource, or empty.
    pub async fn write(&mut self, api: &Rest, action: &Action, part: &str) -> Result<bool, Error> {
        let (name, patch) = (&action.node.name, action.patch());
        match api.patch("update a Node", &format!("{NODES}/{name}{part}"), &patch).await {
            Ok(node) => {
                let version = &node["metadata"]["resourceVersion"];
                let new = version.as_str().filter(|_| *version != patch["metadata"]["resourceVersion"]);
                self.unseen.extend(new.map(|version| (name.clone(), version.to_owned())));
                Ok(true)
            }
            Err(Error::Refused { code: 404 | 409, .. }) => Ok(false),
            Err(error) => {
                // It may have landed, which only a new list can show for sure.
                self.followed.take_if(|_| error.is_transient());
                Err(error)
            }
        }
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

    /// In place, so that no second fleet is in memory.
    async fn relist(&mut self) -> Result<(), Error> {
        let mut listed = BTreeSet::new();
        while let Some(event) = self.events.next().await.transpose()? {
            match event {
                Event::InitApply(Watched(_, node)) if node.is_linux_host() => {
                    listed.insert(node.name().to_owned());
                    self.nodes.insert(node.name().to_owned(), node.into());
                }
                Event::InitApply(_) => {}
                Event::InitDone => break,
                _ => listed.clear(),
            }
        }
        self.nodes.retain(|name, _| listed.contains(name));
        self.unseen.clear();
        Ok(())
    }
}
