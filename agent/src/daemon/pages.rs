//! `/metrics`, `/healthz` and `/readyz`.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::{
    Method, Response, StatusCode,
    header::{ALLOW, HeaderValue},
};
use proxyshift_driver::http::{self, page};
use tokio::{net::TcpListener, sync::watch};

use super::{View, metrics};

const CONNECTION_TIME: Duration = Duration::from_secs(10);
/// The worker looks at kube-proxy at least twice a minute, except during a request that is no handover.
const STUCK: Duration = Duration::from_secs(600);

const PLAIN: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone)]
pub struct Pages {
    pub view: watch::Receiver<View>,
    /// Whether the Node is being watched; `None` when standalone.
    pub connected: Option<Arc<AtomicBool>>,
}

pub async fn serve(listener: TcpListener, pages: Pages) {
    let for_client = |_: &_| {
        let pages = pages.clone();
        move |method: &Method, path: &str| pages.answer(method, path)
    };
    http::serve(listener, CONNECTION_TIME, for_client).await;
}

impl Pages {
    fn answer(&self, method: &Method, path: &str) -> Response<String> {
        if method != Method::GET && method != Method::HEAD {
            let mut response = page(StatusCode::METHOD_NOT_ALLOWED, PLAIN, "only GET and HEAD\n");
            response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return response;
        }
        let connected = self.connected.as_ref().map(|flag| flag.load(Ordering::Relaxed));
        let view = self.view.borrow();
        let in_request = view.handovers.step.is_none()
            && view.status.as_ref().is_some_and(|status| !status.phase.is_final());
        let unavailable = |reason| page(StatusCode::SERVICE_UNAVAILABLE, PLAIN, reason);
        match path {
            "/metrics" => match metrics::render(view.clone(), connected) {
                Ok(text) => page(StatusCode::OK, OPEN_METRICS, text),
                Err(_) => page(StatusCode::INTERNAL_SERVER_ERROR, PLAIN, "cannot encode the metrics\n"),
            },
            "/healthz" if !in_request && view.observed_at.is_some_and(|at| at.elapsed() > STUCK) => {
                unavailable("the node has not been read for 10 minutes\n")
            }
            "/readyz" if view.residue.is_none() => unavailable("the node has not been read yet\n"),
            "/readyz" if connected == Some(false) => unavailable("the Node is not being watched\n"),
            "/healthz" | "/readyz" => page(StatusCode::OK, PLAIN, "ok\n"),
            _ => page(StatusCode::NOT_FOUND, PLAIN, "try /metrics, /healthz or /readyz\n"),
        }
    }
}
