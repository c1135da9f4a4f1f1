//! Serves HTTP on a port that is open to the node's network, so all is bounded.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use hyper::{
    Method, Request, Response, StatusCode,
    header::{CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::warn;

const MOST_CONNECTIONS: usize = 64;
const LARGEST_HEAD: usize = 16 << 10;

/// One request a connection, within `limit`. `for_client` gives what answers that client's method and path.
pub async fn serve<A>(listener: TcpListener, limit: Duration, for_client: impl Fn(&TcpStream) -> A)
where
    A: Fn(&Method, &str) -> Response<String> + Send + 'static,
{
    let mut open: VecDeque<JoinHandle<_>> = VecDeque::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                warn!(%error, "cannot accept a connection");
                sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        open.retain(|connection| !connection.is_finished());
        // The oldest gives way, so that idle connections cannot lock out the kubelet's probes.
        if open.len() >= MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let answer = for_client(&stream);
        let service = service_fn(move |request: Request<_>| {
            std::future::ready(Ok::<_, Infallible>(answer(request.method(), request.uri().path())))
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .half_close(true)
            .max_header_size(LARGEST_HEAD)
            .max_buf_size(2 * LARGEST_HEAD)
            .serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(limit, connection)));
        tokio::task::yield_now().await;
    }
}

pub fn page(status: StatusCode, content_type: &'static str, body: impl Into<String>) -> Response<String> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
