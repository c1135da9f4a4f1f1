use std::{collections::BTreeMap, convert::Infallible, pin::pin, time::Duration};

use futures_util::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event as CoreEvent, Node};
use kube::{
    Api, Client,
    api::{ListParams, Patch, PatchParams, PostParams, WatchEvent, WatchParams},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Error, Event, Report};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// The next status waits behind an Event, and Events may have an etcd of their own.
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);
/// The server ends each watch after this many seconds. One that outlives it has lost its connection.
const WATCH_SECONDS: u32 = 120;
/// A server that ends every watch at once must not make us spin.
const LEAST_WATCH: Duration = Duration::from_secs(1);

/// The parts of a Node that the agent reads.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeState {
    pub uid: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub(crate) conditions: BTreeMap<String, Value>,
}

impl NodeState {
    pub fn has_condition(&self, kind: &str) -> bool {
        self.conditions.contains_key(kind)
    }

    fn of(node: Node) -> NodeState {
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        NodeState {
            uid: node.metadata.uid.unwrap_or_default(),
            labels: node.metadata.labels.unwrap_or_default(),
            annotations: node.metadata.annotations.unwrap_or_default(),
            conditions: conditions.into_iter().map(|one| (one.type_.clone(), json!(one))).collect(),
        }
    }
}

/// The one Node that an agent may touch.
pub struct OwnNode {
    name: String,
    selector: String,
    nodes: Api<Node>,
    events: Api<CoreEvent>,
}

impl OwnNode {
    pub(crate) fn new(client: Client, name: &str) -> OwnNode {
        OwnNode {
            name: name.to_owned(),
            selector: format!("metadata.name={name}"),
            nodes: Api::all(client.clone()),
            // Where Kubernetes keeps the Events of objects that have no namespace.
            events: Api::namespaced(client, "default"),
        }
    }

    /// Tells `seen` each state of the Node, `None` while there is none, until the API fails.
    pub async fn follow(&self, mut seen: impl FnMut(Option<NodeState>)) -> Result<Infallible, Error> {
        loop {
            let (node, mut version) = self.list().await?;
            seen(node);
            loop {
                let earliest_next = Instant::now() + LEAST_WATCH;
                let ended = self.watch(&mut version, &mut seen).await;
                sleep_until(earliest_next).await;
                match ended {
                    // Our version is too old to go on from.
                    Err(Error::Refused { code: 410, .. }) => break,
                    other => other?,
                }
            }
        }
    }

    /// Makes the Node say `report`, and returns whether that took a write. Costs nothing when `known`
    /// already says it.
    pub async fn publish(&self, report: &Report, known: &NodeState) -> Result<bool, Error> {
        if report.patch(known, Timestamp::now()).is_none() {
            return Ok(false);
        }
        // The watch may not yet show our own last write.
        let (node, _) = self.list().await?;
        let Some(patch) = node.and_then(|node| report.patch(&node, Timestamp::now())) else {
            return Ok(false);
        };
        let options = PatchParams { field_manager: Some("proxyshift".into()), ..PatchParams::default() };
        let patch = Patch::Strategic(patch);
        call("update the Node", CALL_TIMEOUT, self.nodes.patch_status(&self.name, &options, &patch)).await?;
        Ok(true)
    }

    pub async fn read(&self) -> Result<Option<NodeState>, Error> {
        Ok(self.list().await?.0)
    }

    /// Safe to repeat.
    pub async fn record(&self, event: &Event, node: &NodeState) -> Result<(), Error> {
        let create = async {
            let event =
                serde_json::from_value(event.document(&self.name, node)).map_err(kube::Error::SerdeError)?;
            self.events.create(&PostParams::default(), &event).await
        };
        match call("record an Event", EVENT_TIMEOUT, create).await {
            Ok(_) | Err(Error::Refused { code: 409, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn list(&self) -> Result<(Option<NodeState>, String), Error> {
        let options = ListParams::default().fields(&self.selector);
        let mut list = call("read the Node", CALL_TIMEOUT, self.nodes.list(&options)).await?;
        Ok((list.items.pop().map(NodeState::of), list.metadata.resource_version.unwrap_or_default()))
    }

    async fn watch(
        &self,
        version: &mut String,
        seen: &mut impl FnMut(Option<NodeState>),
    ) -> Result<(), Error> {
        let options = WatchParams::default().fields(&self.selector).timeout(WATCH_SECONDS);
        let action = "watch the Node";
        let mut changes = pin!(call(action, CALL_TIMEOUT, self.nodes.watch(&options, version)).await?);
        let follow = async {
            while let Some(change) = changes.next().await {
                let (node, exists) = match change? {
                    WatchEvent::Added(node) | WatchEvent::Modified(node) => (node, true),
                    WatchEvent::Deleted(node) => (node, false),
                    WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
                    WatchEvent::Bookmark(bookmark) => {
                        *version = bookmark.metadata.resource_version;
                        continue;
                    }
                };
                *version = node.metadata.resource_version.clone().unwrap_or_default();
                seen(exists.then(|| NodeState::of(node)));
            }
            Ok(())
        };
        call(action, CALL_TIMEOUT + Duration::from_secs(WATCH_SECONDS.into()), follow).await
    }
}

pub(crate) async fn call<T>(
    action: &'static str,
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match timeout(limit, request).await {
        Ok(answer) => answer.map_err(|error| Error::of(action, error)),
        Err(_) => Err(Error::Unreachable { action, cause: format!("no answer in {} s", limit.as_secs()) }),
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
    };

    use super::*;

    /// A real server cannot be made to expire a version on demand.
    #[tokio::test]
    async fn a_watch_resumes_from_its_version_and_lists_again_once_that_has_expired() {
        let node = |uid, version| json!({"metadata": {"name": "n", "uid": uid, "resourceVersion": version}});
        let list =
            |uid, version| json!({"metadata": {"resourceVersion": version}, "items": [node(uid, "1")]});
        let failure = |code| json!({"kind": "Status", "status": "Failure", "code": code, "message": "no"});
        let script = [
            ("metadata.name%3Dn", 200, list("first", "5")),
            ("resourceVersion=5", 200, json!({"type": "DELETED", "object": node("first", "6")})),
            ("resourceVersion=6", 200, json!({"type": "ERROR", "object": failure(410)})),
            ("metadata.name%3Dn", 200, list("second", "9")),
            ("resourceVersion=9", 403, failure(403)),
        ];
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        let server = std::thread::spawn(move || {
            for (expected, code, body) in script {
                let (stream, _) = listener.accept().unwrap();
                let head = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: String = head.take_while(|line| !line.is_empty()).collect();
                assert!(head.contains(expected), "{head}");
                writeln!(&stream, "HTTP/1.1 {code} \r\nConnection: close\r\n\r\n{body}").unwrap();
            }
        });
        let mut seen = Vec::new();
        let own = OwnNode::new(config.try_into().unwrap(), "n");
        let Err(error) = own.follow(|state| seen.push(state.map(|state| state.uid))).await;
        assert!(matches!(error, Error::Refused { code: 403, .. }), "{error}");
        assert_eq!(seen, [Some("first".into()), None, Some("second".into())]);
        server.join().unwrap();
    }
}
