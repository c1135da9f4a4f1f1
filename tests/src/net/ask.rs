use std::{
    fmt,
    io::{self, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::atomic::{AtomicU16, Ordering},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

/// One exchange with an echo server, for [`crate::Host::ask`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Question {
    to: SocketAddr,
    udp: bool,
    source: Option<IpAddr>,
    source_port: Option<u16>,
    timeout: Duration,
    only_connects: bool,
    is_http: bool,
}

/// A question to `to`, such as `10.96.0.100:80` or `[fd00:96::25]:80`.
#[track_caller]
pub fn tcp(to: &str) -> Question {
    Question {
        to: address(to),
        udp: false,
        source: None,
        only_connects: false,
        is_http: false,
        source_port: None,
        timeout: Duration::from_secs(3),
    }
}

#[track_caller]
pub fn udp(to: &str) -> Question {
    Question { udp: true, ..tcp(to) }
}

#[track_caller]
pub(super) fn address(text: &str) -> SocketAddr {
    text.parse().expect("expected ADDRESS:PORT")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// `backend` is the server's name, and `source` the address that it saw.
    Answer {
        backend: String,
        source: IpAddr,
    },
    Refused,
    Timeout,
    /// Anything else, such as a reset or no route.
    Failed(String),
}

impl Reply {
    pub fn answered(&self) -> bool {
        self.backend().is_some()
    }

    pub fn backend(&self) -> Option<&str> {
        match self {
            Reply::Answer { backend, .. } => Some(backend),
            _ => None,
        }
    }

    pub fn source(&self) -> Option<IpAddr> {
        match self {
            Reply::Answer { source, .. } => Some(*source),
            _ => None,
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reply::Answer { backend, .. } => write!(f, "pod {backend}"),
            Reply::Refused => f.write_str("refused"),
            Reply::Timeout => f.write_str("no answer"),
            Reply::Failed(cause) => f.write_str(cause),
        }
    }
}

impl Question {
    /// Sends from this port, so that UDP questions belong to one flow.
    pub fn source_port(self, port: u16) -> Self {
        Self { source_port: Some(port), ..self }
    }

    /// Sends from this one of the host's addresses.
    #[track_caller]
    pub fn from(self, source: &str) -> Self {
        Self { source: Some(source.parse().expect("expected an address")), ..self }
    }

    /// For a server that is no echo server. The answer names no backend.
    pub fn only_connecting(self) -> Self {
        Self { only_connects: true, ..self }
    }

    /// For an HTTP server. Any response is an answer, which names no backend.
    pub fn by_http(self) -> Self {
        Self { is_http: true, ..self }
    }

    /// In place of 3 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn put(&self) -> Reply {
        match self.exchange() {
            Ok(line) => match line.trim().split_once(' ').map(|(name, source)| (name, source.parse())) {
                Some((name, Ok(source))) => Reply::Answer { backend: name.into(), source },
                _ => Reply::Failed(format!("the server said {line:?}")),
            },
            Err(error) => match error.kind() {
                ErrorKind::ConnectionRefused => Reply::Refused,
                ErrorKind::TimedOut | ErrorKind::WouldBlock => Reply::Timeout,
                _ => Reply::Failed(error.to_string()),
            },
        }
    }

    fn exchange(&self) -> io::Result<String> {
        let kind = if self.udp { Type::DGRAM } else { Type::STREAM };
        let mut socket = Socket::new(Domain::for_address(self.to), kind, None)?;
        if self.source_port.is_some() {
            // No TIME_WAIT, so that the port is free for the next question.
            socket.set_linger(Some(Duration::ZERO))?;
        }
        socket.set_reuse_address(true)?;
        let source = self.source.unwrap_or(any_address(self.to));
        socket.bind(&SocketAddr::new(source, self.source_port.unwrap_or_else(fresh_port)).into())?;
        socket.connect_timeout(&self.to.into(), self.timeout)?;
        if self.only_connects {
            return Ok(format!("- {}", any_address(self.to)));
        }
        socket.set_read_timeout(Some(self.timeout))?;
        socket.write_all(if self.is_http { b"GET / HTTP/1.0\r\n\r\n" } else { super::ONCE })?;
        let mut buffer = [0; 256];
        let length = socket.read(&mut buffer)?;
        if self.is_http && buffer.starts_with(b"HTTP/") {
            return Ok(format!("- {}", any_address(self.to)));
        }
        Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
    }
}

/// A question put before a Service has rules leaves an untranslated conntrack entry, which for two minutes
/// fails any connection from its port. So questions take turns with the ports above the ephemeral ones.
fn fresh_port() -> u16 {
    const FIRST: u16 = 61_440;
    static ASKED: AtomicU16 = AtomicU16::new(0);
    FIRST + ASKED.fetch_add(1, Ordering::Relaxed) % (u16::MAX - FIRST + 1)
}

pub(super) fn any_address(peer: SocketAddr) -> IpAddr {
    if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}
