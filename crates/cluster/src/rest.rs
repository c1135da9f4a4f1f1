//! Any resource, by its path. Callers decode only the fields that they need.

use std::time::Duration;

use http::{Method, Request, header::CONTENT_TYPE};
use kube::{Client, api::ListParams};
use proxyshift_model::{clipped, printable};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::Error;

const PAGE: u32 = 500;
const MANAGER: &str = "proxyshift";
const LONGEST_MANAGER: usize = 128;

/// Each call takes the `action` that its error should name, such as "list Nodes".
#[derive(Clone)]
pub struct Rest {
    pub(crate) client: Client,
    pub(crate) limit: Duration,
    /// The field manager of its writes.
    manager: String,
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
}

impl Rest {
    /// `limit` is for each call, and each page of a list.
    pub fn new(client: Client, limit: Duration) -> Rest {
        Rest { client, limit, manager: MANAGER.to_owned() }
    }

    pub fn with_limit(&self, limit: Duration) -> Rest {
        Rest { limit, ..self.clone() }
    }

    /// Its writes name `asker` in their field manager, from which an agent learns who made a request.
    pub fn on_behalf_of(&self, asker: &str) -> Rest {
        Rest {
            manager: clipped(&format!("{MANAGER} for {}", printable(asker)), LONGEST_MANAGER),
            ..self.clone()
        }
    }

    /// As the API server knows it, where it tells.
    pub async fn user_name(&self) -> Option<String> {
        let review = self
            .create("ask who we are", "/apis/authentication.k8s.io/v1/selfsubjectreviews", &json!({}))
            .await;
        Some(review.ok()?["status"]["userInfo"]["username"].as_str()?.to_owned())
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
        let mut items = Vec::new();
        self.each_where(action, path, labels, fields, |item| items.push(item)).await.map(|()| items)
    }

    /// Holds one page at a time.
    pub async fn each<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
        take: impl FnMut(T),
    ) -> Result<(), Error> {
        self.each_where(action, path, labels, "", take).await
    }

    pub async fn each_where<T: DeserializeOwned>(
        &self,
        action: &'static str,
        path: &str,
        labels: &str,
        fields: &str,
        mut take: impl FnMut(T),
    ) -> Result<(), Error> {
        let mut options = ListParams::default().labels(labels).fields(fields).limit(PAGE);
        loop {
            let request = kube::core::Request::new(path).list(&options).map_err(kube::Error::BuildRequest);
            let page: Page<T> =
                call(action, self.limit, async { self.client.request(request?).await }).await?;
            page.items.into_iter().flatten().for_each(&mut take);
            if page.metadata.r#continue.is_empty() {
                return Ok(());
            }
            options.continue_token = Some(page.metadata.r#continue);
        }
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

    /// Succeeds too if the object has gone, or another has taken its name.
    pub async fn delete_exactly(&self, action: &'static str, path: &str, uid: &str) -> Result<(), Error> {
        let options = json!({ "preconditions": { "uid": uid } });
        match self.send(action, Method::DELETE, path, Some(("json", &options))).await {
            Ok(_) | Err(Error::Refused { code: 404 | 409, .. }) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn send(
        &self,
        action: &'static str,
        method: Method,
        path: &str,
        body: Option<(&str, &Value)>,
    ) -> Result<Value, Error> {
        let is_write = ![Method::GET, Method::DELETE].contains(&method);
        // The API server refuses a name with anything but graphic characters and plain spaces.
        let name = self.manager.replace(|c: char| !c.is_ascii_graphic() && !c.is_alphanumeric(), " ");
        let name = String::from_iter(form_urlencoded::byte_serialize(name.as_bytes()));
        let manager = if is_write { format!("?fieldManager={name}") } else { String::new() };
        let request = Request::builder().method(method).uri(format!("{path}{manager}"));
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

pub(crate) async fn call<T>(
    action: &'static str,
    limit: Duration,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, Error> {
    match tokio::time::timeout(limit, request).await {
        Ok(answer) => answer.map_err(|error| Error::of(action, error)),
        Err(_) => Err(Error::Unreachable { action, cause: format!("no answer in {} s", limit.as_secs()) }),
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
