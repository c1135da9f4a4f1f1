//! Answers load balancers' health checks as the old kube-proxy did, while no kube-proxy listens.
//!
//! kube-proxy's ports are never bound: the standby passes each one's checks to a port of ours.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use hyper::{Response, StatusCode};
use proxyshift_kube_proxy::listening;
use proxyshift_model::{Form, KubeProxy, OWN_LOOPBACK, Protocol};
use proxyshift_standby::{HealthReply, Shared};
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

use crate::{http, runtime};

const TO_ASK: Duration = Duration::from_secs(2);
const TO_ANSWER: Duration = Duration::from_secs(1);
const LARGEST_MESSAGE: usize = 4096;
const HEALTHZ_PORT: u16 = 10256;

/// Asks each health port that the process listens on.
pub(crate) fn record(proxy: &KubeProxy) -> Vec<HealthReply> {
    let (Some(process), config) = (&proxy.process, proxy.config.as_ref()) else { return Vec::new() };
    let port_of = |address: &Option<String>| address.as_deref()?.rsplit(':').next()?.parse::<u16>().ok();
    let healthz = config.and_then(|config| port_of(&config.healthz_bind_address)).unwrap_or(HEALTHZ_PORT);
    let metrics = config.and_then(|config| port_of(&config.metrics_bind_address));
    // A program that embeds kube-proxy has many other ports.
    let may_be_node_port =
        |port| Some(port) != metrics && (process.form != Form::Embedded || (30000..=32767).contains(&port));
    let own = listening(Some(process.pid)).unwrap_or_default().into_iter();
    let own = own.filter(|one| one.is_held && one.protocol == Protocol::Tcp);
    let mut replies = Vec::new();
    for listener in own.map(|one| one.address) {
        if listener.port() == healthz {
            replies.extend([false, true].into_iter().filter_map(|livez| ask(listener, livez)));
        } else if may_be_node_port(listener.port()) {
            replies.extend(ask(listener, false).filter(|one| one.reply.contains("localEndpoints")));
        }
    }
    replies
}

fn ask(listener: SocketAddr, livez: bool) -> Option<HealthReply> {
    let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let agent =
        settings.timeout_global(Some(TO_ASK)).max_response_header_size(LARGEST_MESSAGE).build().new_agent();
    let path = if livez { "livez" } else { "healthz" };
    let at = |address: IpAddr| {
        agent.get(format!("http://{}/{path}", SocketAddr::new(address, listener.port()))).call()
    };
    let response = match listener.ip().is_unspecified() {
        true => at(OWN_LOOPBACK).or_else(|_| at(Ipv6Addr::LOCALHOST.into())),
        false => at(listener.ip()),
    };
    let (head, body) = response.ok()?.into_parts();
    let body = body.into_with_config().limit(LARGEST_MESSAGE as u64).read_to_string().ok()?;
    let headers =
        head.headers.iter().filter_map(|(name, value)| Some(format!("{name}: {}\r\n", value.to_str().ok()?)));
    Some(HealthReply {
        listener,
        livez,
        reply: format!("HTTP/1.0 {}\r\n{}\r\n{body}", head.status, String::from_iter(headers)),
    })
}

/// Answers for one of kube-proxy's ports until it is dropped.
pub(crate) struct Responder {
    pub port: u16,
    task: JoinHandle<()>,
}

impl Responder {
    pub fn start(for_port: u16, standby: Shared) -> io::Result<Responder> {
        let listener = proxyshift_kernel::wildcard::listen(0)?;
        listener.set_nonblocking(true)?;
        let listener = runtime::block_on(async { TcpListener::from_std(listener) })?;
        let port = listener.local_addr()?.port();
        let for_client = move |client: &TcpStream| {
            let asked =
                client.local_addr().map(|local| SocketAddr::new(local.ip().to_canonical(), for_port)).ok();
            let standby = standby.clone();
            move |_: &_, path: &str| {
                let answer = |asked| {
                    let standby = standby.lock();
                    let routes = standby.routes();
                    let there = routes.health.iter().filter(|one| one.is_for(asked));
                    response(&there.max_by_key(|one| one.livez == (path == "/livez"))?.reply, || {
                        standby.local_endpoints(asked)
                    })
                };
                asked.and_then(answer).unwrap_or_else(|| http::page(StatusCode::NOT_FOUND, "text/plain", ""))
            }
        };
        Ok(Responder { port, task: runtime::spawn(http::serve(listener, TO_ANSWER, for_client)) })
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// A Service's own check gives the number of endpoints that it has here now, where that is known.
fn response(recorded: &str, local_endpoints: impl FnOnce() -> Option<usize>) -> Option<Response<String>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(recorded.as_bytes()).ok()? else { return None };
    let response = Response::builder().status(head.code?);
    let response = head.headers.iter().fold(response, |response, one| response.header(one.name, one.value));
    let mut response = response.body(recorded.get(length..)?.to_owned()).ok()?;
    if let Ok(mut body) = serde_json::from_str::<Value>(response.body())
        && let Some(known) = body.get_mut("localEndpoints")
        && let Some(count) = local_endpoints().filter(|count| *known != *count)
    {
        *known = count.into();
        *response.status_mut() = if count > 0 { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        response.headers_mut().insert("x-load-balancing-endpoint-weight", count.into());
        response.headers_mut().remove("content-length");
        *response.body_mut() = format!("{body:#}");
    }
    Some(response)
}
