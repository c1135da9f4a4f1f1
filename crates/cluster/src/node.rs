use std::time::Duration;

use futures_util::{Stream, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event as CoreEvent, Node};
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams, PostParams},
    runtime::watcher,
};

use crate::{Error, Event, NodeState, NodeUpdate, Rest, rest::call};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// The next status waits behind an Event, and Events may have an etcd of their own.
const EVENT_TIMEOUT: Duration = Duration::from_secs(5);

/// The one Node that an agent may touch.
#[derive(Clone)]
pub struct OwnNode {
    name: String,
    selector: String,
    api: Rest,
    nodes: Api<Node>,
}

impl Rest {
    pub fn node(&self, name: &str) -> OwnNode {
        let (api, nodes) = (self.with_limit(CALL_TIMEOUT), Api::all(self.client.clone()));
        OwnNode { name: name.to_owned(), selector: format!("metadata.name={name}"), api, nodes }
    }
}

impl OwnNode {
    /// Each state of the Node, and `None` while there is none.
    pub fn states(&self) -> impl Stream<Item = Result<Option<NodeState>, Error>> + use<> {
        let (events, mut listed) = (
            self.api.watch::<Node>("watch the Node", watcher::Config::default().fields(&self.selector)),
            None,
        );
        events.filter_map(move |event| {
            std::future::ready(match event {
                Ok(watcher::Event::Init) => listed.take().and(None),
                Ok(watcher::Event::InitApply(node)) => listed.replace(node).and(None),
                Ok(watcher::Event::InitDone) => Some(Ok(listed.take().map(NodeState::of))),
                Ok(watcher::Event::Apply(node)) => Some(Ok(Some(NodeState::of(node)))),
                Ok(watcher::Event::Delete(_)) => Some(Ok(None)),
                Err(error) => Some(Err(error)),
            })
        })
    }

    /// Makes the Node say `update`, and returns whether that took a write. Costs nothing when `known`
    /// already says it.
    pub async fn publish(&self, update: &NodeUpdate, known: &NodeState) -> Result<bool, Error> {
        if update.patch(known, Timestamp::now()).is_none() {
            return Ok(false);
        }
        // The watch may not yet show our own last write.
        let Some(patch) = self.read().await?.and_then(|node| update.patch(&node, Timestamp::now())) else {
            return Ok(false);
        };
        let options = PatchParams { field_manager: Some("proxyshift".into()), ..PatchParams::default() };
        let patch = Patch::Strategic(patch);
        call("update the Node", CALL_TIMEOUT, self.nodes.patch_status(&self.name, &options, &patch)).await?;
        Ok(true)
    }

    pub async fn read(&self) -> Result<Option<NodeState>, Error> {
        let options = ListParams::default().fields(&self.selector);
        Ok(call("read the Node", CALL_TIMEOUT, self.nodes.list(&options))
            .await?
            .items
            .pop()
            .map(NodeState::of))
    }

    /// Safe to repeat.
    pub async fn record(&self, event: &Event, node: &NodeState) -> Result<(), Error> {
        // Where Kubernetes keeps the Events of objects that have no namespace.
        let events: Api<CoreEvent> = Api::namespaced(self.api.client.clone(), "default");
        let create = async {
            let event =
                serde_json::from_value(event.document(&self.name, node)).map_err(kube::Error::SerdeError)?;
            events.create(&PostParams::default(), &event).await
        };
        match call("record an Event", EVENT_TIMEOUT, create).await {
            Ok(_) | Err(Error::Refused { code: 409, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{
        io::{BufRead, BufReader, Write},
        net::TcpListener,
    };

    use serde_json::json;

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
        let states = Rest::new(config.try_into().unwrap(), CALL_TIMEOUT).node("n").states();
        let mut seen: Vec<_> = states.take(4).collect().await;
        let error = seen.pop().unwrap().unwrap_err();
        let seen = Vec::from_iter(seen.into_iter().map(|state| state.unwrap().map(|state| state.uid)));
        assert!(matches!(error, Error::Refused { code: 403, .. }), "{error}");
        assert_eq!(seen, [Some("first".into()), None, Some("second".into())]);
        server.join().unwrap();
    }
}
