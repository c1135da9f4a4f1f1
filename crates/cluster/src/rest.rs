//! Any resource, by its path. Callers decode only the fields that they need.

use std::time::Duration;

use futures_util::{Stream, StreamExt};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::{
    Client,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{Error, FixtureSet, OwnNode, node::call};

const PAGE: u32 = 500;
const WATCH_SECONDS: u32 = 120;

/// Each call takes the `action` that its error should name, such as "list Nodes".
#[derive(Clone)]
pub struct Rest {
    client: Client,
    limit: Duration,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: Position,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    r#continue: String,
    resource_version: String,
}

impl Rest {
    /// `limit` is for each call, and each page of a list.
    pub fn new(client: Client, limit: Duration) -> Rest {
        Rest { client, limit }
    }

    pub fn node(&self, name: &str) -> OwnNode {
        OwnNode::new(self.client.clone(), name)
    }

    pub fn fixtures(&self, node_name: &str) -> FixtureSet {
        FixtureSet::new(self.client.clone(), node_name)
    }

    /// `None` if there is no such object.
    pub async fn get(&self, action: &'static str, path: &str) -> Result<Option<Value>, Error> {
        absent_is_none(self.send(action, Method::GET, path, None).await)
    }

    pub async fn text(&self, action: &'static str, path: &str) -> Result<String, Error> {
        let request = Request::get(path).body(Vec::new()).map_err(kube::Error::HttpError);
        call(action, self.limit, async { self.client.request_text(request?).await }).await
    }

    /// `labels` is a selector; an empty one selects everything.
    pub async fn list<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
    ) -> Result<Vec<T>, Error> {
        self.list_where(action, path, labels, "").await
    }

    pub async fn list_where<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
        fields: &str,
    ) -> Result<Vec<T>, Error> {
        let (mut items, options) = (Vec::new(), ListParams::default().labels(labels).fields(fields));
        self.pages(action, path, options, |item| items.push(item)).await.map(|_| items)
    }

    /// Holds one page at a time. Returns the version to watch from.
    pub async fn each<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
        take: impl FnMut(T),
    ) -> Result<String, Error> {
        self.pages(action, path, ListParams::default().labels(labels), take).await
    }

    async fn pages<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        options: ListParams,
        mut take: impl FnMut(T),
    ) -> Result<String, Error> {
        let mut options = options.limit(PAGE);
        loop {
            let request = kube::core::Request::new(path).list(&options).map_err(kube::Error::BuildRequest);
            let page: Page<T> =
                call(action, self.limit, async { self.client.request(request?).await }).await?;
            page.items.into_iter().flatten().for_each(&mut take);
            if page.metadata.r#continue.is_empty() {
                return Ok(page.metadata.resource_version);
            }
            options.continue_token = Some(page.metadata.r#continue);
        }
    }

    /// Each object that changes after `version`, and whether it still exists. It ends after two minutes.
    pub async fn watch<T: Clone + DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
        version: &str,
    ) -> Result<impl Stream<Item = Result<(T, bool), Error>> + use<T>, Error> {
        let options = WatchParams::default().labels(labels).timeout(WATCH_SECONDS).disable_bookmarks();
        let request =
            kube::core::Request::new(path).watch(&options, version).map_err(kube::Error::BuildRequest);
        let events =
            call(action, self.limit, async { self.client.request_events::<T>(request?).await }).await?;
        let silent = tokio::time::sleep(self.limit + Duration::from_secs(WATCH_SECONDS.into()));
        Ok(events.take_until(silent).filter_map(move |event| async move {
            match event {
                Ok(WatchEvent::Added(object) | WatchEvent::Modified(object)) => Some(Ok((object, true))),
                Ok(WatchEvent::Deleted(object)) => Some(Ok((object, false))),
                Ok(WatchEvent::Bookmark(_)) => None,
                Ok(WatchEvent::Error(status)) => Some(Err(Error::of(action, kube::Error::Api(status)))),
                Err(error) => Some(Err(Error::of(action, error))),
            }
        }))
    }

    pub async fn create(
        &self,
        action: &'static str,
        collection: &str,
        object: &Value,
    ) -> Result<Value, Error> {
        self.send(action, Method::POST, collection, Some(("json", object))).await
    }

    /// Refused with 409 if the object has changed since it was read.
    pub async fn replace(&self, action: &'static str, path: &str, object: &Value) -> Result<Value, Error> {
        self.send(action, Method::PUT, path, Some(("json", object))).await
    }

    /// A strategic merge patch.
    pub async fn patch(&self, action: &'static str, path: &str, patch: &Value) -> Result<Value, Error> {
        self.send(action, Method::PATCH, path, Some(("strategic-merge-patch+json", patch))).await
    }

    /// `propagation` is `Background` or `Orphan`. Deleting what is not there succeeds.
    pub async fn delete(&self, action: &'static str, path: &str, propagation: &str) -> Result<(), Error> {
        let options = json!({ "propagationPolicy": propagation });
        absent_is_none(self.send(action, Method::DELETE, path, Some(("json", &options))).await).map(drop)
    }

    async fn send(
        &self,
        action: &'static str,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value, Error> {
        let request = Request::builder().method(method).uri(path);
        let request = match body {
            Some((kind, body)) => {
                request.header(CONTENT_TYPE, format!("application/{kind}")).body(body.to_string().into())
            }
            None => request.body(Vec::new()),
        };
        call(action, self.limit, async {
            self.client.request(request.map_err(kube::Error::HttpError)?).await
        })
        .await
    }
}

/// The items of a list in an API object; none if the field is absent.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn absent_is_none(answer: Result<Value, Error>) -> Result<Option<Value>, Error> {
    match answer {
        Err(Error::Refused { code: 404, .. }) => Ok(None),
        answer => answer.map(Some),
    }
}
