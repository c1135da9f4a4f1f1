//! Answers load balancers' health checks as the old kube-proxy did, while no kube-proxy listens.
//!
//! kube-proxy's ports are never bound: the standby redirects them to a port of ours.

use std::{
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use hyper::{Response, StatusCode};
use nix::sys::socket::{getsockopt, sockopt};
use proxyshift_kube_proxy::listening;
use proxyshift_model::{Form, KubeProxy, OWN_LOOPBACK, Protocol};
use proxyshift_standby::HealthReply;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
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
    let own =
        own.filter(|one| one.is_held && one.protocol == Protocol::Tcp && !one.address.ip().is_loopback());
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

/// Repeats replies until it is dropped.
pub(crate) struct Responder {
    pub port: u16,
    replies: watch::Sender<Vec<HealthReply>>,
    task: JoinHandle<()>,
}

impl Responder {
    pub fn start() -> io::Result<Responder> {
        let (listener, (replies, current)) =
            (proxyshift_kernel::wildcard::listen(0)?, watch::channel(Vec::new()));
        listener.set_nonblocking(true)?;
        let listener = runtime::block_on(async { TcpListener::from_std(listener) })?;
        let port = listener.local_addr()?.port();
        let for_client = move |client: &TcpStream| {
            let (asked, current) = (original_destination(client).ok(), current.clone());
            move |_: &_, path: &str| {
                let replies = current.borrow();
                let there =
                    replies.iter().filter(|one: &&HealthReply| asked.is_some_and(|asked| one.is_for(asked)));
                there
                    .max_by_key(|one| one.livez == (path == "/livez"))
                    .and_then(|one| response(&one.reply))
                    .unwrap_or_else(|| http::page(StatusCode::NOT_FOUND, "text/plain", ""))
            }
        };
        Ok(Responder { port, replies, task: runtime::spawn(http::serve(listener, TO_ANSWER, for_client)) })
    }

    pub fn set(&self, replies: &[HealthReply]) {
        self.replies.send_replace(replies.to_vec());
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn response(recorded: &str) -> Option<Response<String>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = head.parse(recorded.as_bytes()).ok()? else { return None };
    let response = Response::builder().status(head.code?);
    let response = head.headers.iter().fold(response, |response, one| response.header(one.name, one.value));
    response.body(recorded.get(length..)?.to_owned()).ok()
}

fn original_destination(client: &TcpStream) -> io::Result<SocketAddr> {
    if client.peer_addr()?.ip().to_canonical().is_ipv4() {
        let address = getsockopt(client, sockopt::OriginalDst)?;
        return Ok((address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port)).into());
    }
    let address = getsockopt(client, sockopt::Ip6tOriginalDst)?;
    Ok((address.sin6_addr.s6_addr, u16::from_be(address.sin6_port)).into())
}
