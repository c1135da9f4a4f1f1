//! kube-runtime's watcher, with the limits that it lacks.

use std::{fmt::Debug, time::Duration};

use futures_util::{Stream, StreamExt, stream};
use http::{Request, Response};
use kube::{Api, Client, Resource, client::Body, runtime::watcher};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout};

use crate::{Error, Rest};

/// The server ends each watch after this many seconds. One that outlives it has lost its connection.
const WATCH_SECONDS: u32 = 120;
/// A server that ends every watch at once must not make us spin.
const LEAST_WATCH: Duration = Duration::from_secs(1);

impl Rest {
    /// After an error it lists again. A version that has expired is no error.
    pub fn watch<K>(
        &self,
        action: &'static str,
        config: watcher::Config,
    ) -> impl Stream<Item = Result<watcher::Event<K>, Error>> + Send + use<K>
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (api, config) = (Api::<K>::all(self.paced()), config.timeout(WATCH_SECONDS));
        let until_it_fails = move || {
            let events = watcher(api.clone(), config.clone()).boxed();
            stream::unfold(Some(events), async |events| {
                let mut events = events?;
                let event = events.next().await?;
                let rest = event.is_ok().then_some(events);
                Some((event, rest))
            })
        };
        let events = stream::repeat_with(until_it_fails).flatten().filter(|event| {
            use watcher::Error::{WatchError, WatchFailed, WatchStartFailed};
            let status = match event {
                Err(
                    WatchError(status)
                    | WatchStartFailed(kube::Error::Api(status))
                    | WatchFailed(kube::Error::Api(status)),
                ) => Some(status),
                _ => None,
            };
            std::future::ready(status.is_none_or(|status| status.code != 410))
        });
        events.map(move |event| {
            event.map_err(|error| match error {
                watcher::Error::InitialListFailed(cause)
                | watcher::Error::WatchStartFailed(cause)
                | watcher::Error::WatchFailed(cause) => Error::of(action, cause),
                watcher::Error::WatchError(status) => Error::of(action, kube::Error::Api(status)),
                other => Error::Unreachable { action, cause: other.to_string() },
            })
        })
    }

    fn paced(&self) -> Client {
        let (client, limit, mut earliest) = (self.client.clone(), self.limit, Instant::now());
        let send = move |request: Request<Body>| {
            let (client, mut start) = (client.clone(), Instant::now());
            let is_watch = request.uri().query().is_some_and(|query| query.contains("watch=true"));
            if is_watch {
                start = start.max(earliest);
                earliest = start + LEAST_WATCH;
            }
            async move {
                sleep_until(start).await;
                let late = |_| kube::Error::Service(format!("no answer in {} s", limit.as_secs()).into());
                let answer = async {
                    let (head, body) = client.send(request).await?.into_parts();
                    let body = if is_watch { body } else { body.collect_bytes().await?.into() };
                    Ok::<_, kube::Error>(Response::from_parts(head, body))
                };
                timeout(limit, answer).await.map_err(late)?
            }
        };
        Client::new(tower::service_fn(send), "default")
    }
}
