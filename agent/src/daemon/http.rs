//! `/metrics`, `/healthz` and `/readyz`. The port is open to the node's network, so all is bounded.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::{
    Method, Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{View, metrics};

const MOST_CONNECTIONS: usize = 64;
const LARGEST_HEAD: usize = 16 << 10;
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
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                open.retain(|connection| !connection.is_finished());
                // The oldest gives way, so that idle connections cannot lock out the kubelet's probes.
                if open.len() >= MOST_CONNECTIONS
                    && let Some(oldest) = open.pop_front()
                {
                    oldest.abort();
                }
                open.push_back(tokio::spawn(converse(stream, pages.clone())));
                tokio::task::yield_now().await;
            }
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

async fn converse(stream: TcpStream, pages: Pages) {
    let service = service_fn(|request| {
        std::future::ready(Ok::<_, Infallible>(pages.answer(request.method(), request.uri().path())))
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_header_size(LARGEST_HEAD)
        .max_buf_size(2 * LARGEST_HEAD)
        .serve_connection(TokioIo::new(stream), service);
    let _ = timeout(CONNECTION_TIME, connection).await;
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

fn page(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
