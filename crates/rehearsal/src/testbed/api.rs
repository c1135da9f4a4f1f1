//! All that the twin's kube-proxy sees of a cluster: fixed lists, on the twin's own loopback.

use std::{
    convert::Infallible,
    future,
    net::SocketAddr,
    sync::{Arc, OnceLock},
    thread,
    time::{Duration, Instant},
};

use hyper::{
    Method, Request, Response, StatusCode, header::CONTENT_TYPE, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    runtime::Builder,
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use super::objects::Objects;
use crate::{Error, error::failed_to};

/// kube-proxy does not wait for its ServiceCIDRs, so its Services are held back until it has those.
const RANGES_FIRST: Duration = Duration::from_secs(1);

/// Serves until it is dropped.
pub struct Api {
    pub address: SocketAddr,
    served: Arc<Served>,
    _stop: oneshot::Sender<()>,
}

struct Served {
    objects: Objects,
    has_ranges: watch::Sender<bool>,
    services_listed: OnceLock<Instant>,
}

impl Api {
    /// Listens in the calling thread's network namespace.
    pub fn serve(objects: Objects) -> Result<Api, Error> {
        let has_ranges = watch::Sender::new(objects.service_ranges.is_empty());
        let served = Arc::new(Served { objects, has_ranges, services_listed: OnceLock::new() });
        let serve = || -> std::io::Result<Api> {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
            let (address, (stop, stopped)) = (listener.local_addr()?, oneshot::channel());
            runtime.spawn(accept(listener, served.clone()));
            thread::Builder::new().spawn(move || runtime.block_on(stopped))?;
            Ok(Api { address, served, _stop: stop })
        };
        serve().map_err(failed_to("serve the twin's API"))
    }

    /// How long ago the Services were first listed.
    pub fn since_listing(&self) -> Option<Duration> {
        self.served.services_listed.get().map(Instant::elapsed)
    }
}

async fn accept(listener: TcpListener, served: Arc<Served>) {
    while let Ok((stream, _)) = listener.accept().await {
        let served = served.clone();
        let service = service_fn(move |request| answer(request, served.clone()));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn answer<B>(request: Request<B>, served: Arc<Served>) -> Result<Response<String>, Infallible> {
    let Served { objects, has_ranges, services_listed } = &*served;
    let asks =
        |option: &str| request.uri().query().is_some_and(|query| query.split('&').any(|one| one == option));
    let path = request.uri().path();
    let (group, resource) =
        path.trim_start_matches("/apis").trim_start_matches("/api/").rsplit_once('/').unwrap_or_default();
    let list = |kind: &str, items: &[Value]| {
        let version = group.trim_start_matches('/');
        Some(
            json!({"apiVersion": version, "kind": kind, "metadata": {"resourceVersion": "1"}, "items": items}),
        )
    };
    let body = match resource {
        // A client that is refused a streamed list asks for a plain one.
        _ if request.method() != Method::GET || asks("sendInitialEvents=true") => None,
        _ if asks("watch=true") => {
            has_ranges.send_modify(|has| *has |= resource == "servicecidrs");
            future::pending().await
        }
        "services" => {
            let _ = timeout(RANGES_FIRST, has_ranges.subscribe().wait_for(|has| *has)).await.map(drop);
            sleep(Duration::from_millis(10)).await;
            services_listed.get_or_init(Instant::now);
            list("ServiceList", &objects.services)
        }
        "endpointslices" => list("EndpointSliceList", &objects.slices),
        "servicecidrs" => list("ServiceCIDRList", &objects.service_ranges),
        "nodes" => list("NodeList", std::slice::from_ref(&objects.node)),
        _ => group.ends_with("/nodes").then(|| objects.node.clone()),
    };
    let status = if body.is_some() { StatusCode::OK } else { StatusCode::UNPROCESSABLE_ENTITY };
    let response = Response::builder().status(status).header(CONTENT_TYPE, "application/json");
    Ok(response.body(body.as_ref().map(Value::to_string).unwrap_or_default()).unwrap_or_default())
}
