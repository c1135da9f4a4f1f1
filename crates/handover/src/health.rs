//! Answers load balancers' health checks as the old kube-proxy did, while no kube-proxy listens.
//!
//! kube-proxy's ports are never bound: the standby redirects them to a port of ours.

use std::{
    collections::HashSet,
    io::{self, BufReader, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use nix::sys::socket::{Shutdown, getsockopt, shutdown, sockopt};
use procfs::{
    net::TcpState,
    process::{FDTarget, Process},
};
use proxyshift_model::{Form, KubeProxy, OWN_LOOPBACK};
use serde::{Deserialize, Serialize};

const PATIENCE: Duration = Duration::from_secs(1);
const LARGEST_MESSAGE: u64 = 4096;
const MOST_CLIENTS: usize = 64;
const HEALTHZ_PORT: u16 = 10256;

/// One of kube-proxy's replies, as it came.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Answer {
    pub listener: SocketAddr,
    /// To `/livez`, which unlike every other path ignores whether the Node is going away.
    pub livez: bool,
    pub reply: String,
}

/// Asks each health port that the process listens on.
pub(crate) fn record(proxy: &KubeProxy) -> Vec<Answer> {
    let Some(process) = &proxy.process else { return Vec::new() };
    let port_of = |address: &Option<String>| address.as_deref()?.rsplit(':').next()?.parse::<u16>().ok();
    let healthz = proxy
        .config
        .as_ref()
        .and_then(|config| port_of(&config.healthz_bind_address))
        .unwrap_or(HEALTHZ_PORT);
    let metrics = proxy.config.as_ref().and_then(|config| port_of(&config.metrics_bind_address));
    // A program that embeds kube-proxy has many other ports.
    let may_be_node_port =
        |port| Some(port) != metrics && (process.form != Form::Embedded || (30000..=32767).contains(&port));
    let mut answers = Vec::new();
    for listener in
        listeners(process.pid).unwrap_or_default().into_iter().filter(|listener| !listener.ip().is_loopback())
    {
        if listener.port() == healthz {
            answers.extend([false, true].into_iter().filter_map(|livez| ask(listener, livez).ok()));
        } else if may_be_node_port(listener.port()) {
            answers
                .extend(ask(listener, false).ok().filter(|answer| answer.reply.contains("localEndpoints")));
        }
    }
    answers
}

fn listeners(pid: i32) -> procfs::ProcResult<Vec<SocketAddr>> {
    let process = Process::new(pid)?;
    let own: HashSet<u64> = process
        .fd()?
        .flatten()
        .filter_map(|fd| if let FDTarget::Socket(inode) = fd.target { Some(inode) } else { None })
        .collect();
    let sockets = process.tcp()?.into_iter().chain(process.tcp6().unwrap_or_default());
    Ok(sockets
        .filter(|socket| socket.state == TcpState::Listen && own.contains(&socket.inode))
        .map(|socket| socket.local_address)
        .collect())
}

fn ask(listener: SocketAddr, livez: bool) -> io::Result<Answer> {
    let at =
        |address: IpAddr| TcpStream::connect_timeout(&SocketAddr::new(address, listener.port()), PATIENCE);
    let mut stream = match listener.ip().is_unspecified() {
        true => at(OWN_LOOPBACK).or_else(|_| at(Ipv6Addr::LOCALHOST.into()))?,
        false => at(listener.ip())?,
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    stream
        .write_all(format!("GET /{} HTTP/1.0\r\n\r\n", if livez { "livez" } else { "healthz" }).as_bytes())?;
    // The timeout is for each read, which a dripping reply would never reach.
    let (start, mut bytes) = (Instant::now(), Vec::new());
    for byte in BufReader::new(stream.take(LARGEST_MESSAGE)).bytes() {
        if start.elapsed() > 2 * PATIENCE {
            return Err(io::ErrorKind::TimedOut.into());
        }
        bytes.push(byte?);
    }
    let reply = io::read_to_string(&bytes[..])?;
    if reply.starts_with("HTTP/") {
        Ok(Answer { listener, livez, reply })
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

/// Replays answers until it is dropped.
pub(crate) struct Responder {
    listener: TcpListener,
    answers: Arc<Mutex<Vec<Answer>>>,
}

impl Responder {
    pub fn start() -> io::Result<Responder> {
        let responder =
            Responder { listener: proxyshift_kernel::wildcard::listen(0)?, answers: Arc::default() };
        let (listener, answers) = (responder.listener.try_clone()?, responder.answers.clone());
        thread::Builder::new().name("health".into()).spawn(move || {
            // Shutting the listener down makes `accept` fail with "invalid argument".
            let open = listener.incoming().take_while(|client| {
                !client.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
            });
            // Each client's thread holds one reference, and this thread and the responder one each.
            for client in open.flatten().filter(|_| Arc::strong_count(&answers) < MOST_CLIENTS + 2) {
                let answers = answers.clone();
                let _ = thread::Builder::new().spawn(move || respond(client, &answers));
            }
        })?;
        Ok(responder)
    }

    pub fn port(&self) -> Option<u16> {
        self.listener.local_addr().ok().map(|address| address.port())
    }

    pub fn set(&self, answers: &[Answer]) {
        *self.answers.lock().unwrap_or_else(PoisonError::into_inner) = answers.to_vec();
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        let _ = shutdown(std::os::fd::AsRawFd::as_raw_fd(&self.listener), Shutdown::Both);
    }
}

fn respond(mut client: TcpStream, answers: &Mutex<Vec<Answer>>) -> io::Result<()> {
    let asked = original_destination(&client)?;
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let mut request = [0; LARGEST_MESSAGE as usize];
    let length = client.read(&mut request)?;
    let livez = request[..length].split(|&byte| byte == b' ').nth(1) == Some(b"/livez");
    let reply = {
        let answers = answers.lock().unwrap_or_else(PoisonError::into_inner);
        let there = answers.iter().filter(|answer| {
            answer.listener.port() == asked.port()
                && (answer.listener.ip().is_unspecified() || answer.listener.ip() == asked.ip())
        });
        there.max_by_key(|answer| answer.livez == livez).map(|answer| answer.reply.clone())
    };
    client.write_all(reply.unwrap_or_default().as_bytes())
}

fn original_destination(client: &TcpStream) -> io::Result<SocketAddr> {
    if client.peer_addr()?.ip().to_canonical().is_ipv4() {
        let address = getsockopt(client, sockopt::OriginalDst)?;
        return Ok((address.sin_addr.s_addr.to_ne_bytes(), u16::from_be(address.sin_port)).into());
    }
    let address = getsockopt(client, sockopt::Ip6tOriginalDst)?;
    Ok((address.sin6_addr.s6_addr, u16::from_be(address.sin6_port)).into())
}
