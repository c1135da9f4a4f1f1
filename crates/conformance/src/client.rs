//! The echo protocol. A question is one line, and so is its answer.
//!
//! | Question | Answer |
//! |---|---|
//! | `hello` | `echo NAME SOURCE` |
//! | `tcp ADDRESS`, `udp ADDRESS [PORT]` | What that address answers to `hello`, `refused` or `silence` |
//! | `resolve` | `addresses A B ...`, of the one name that the server was started with |

use std::{
    fmt,
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use proxyshift_model::{Protocol, clipped, printable};

/// Long enough for one lost SYN to be sent again.
pub(crate) const PATIENCE: Duration = Duration::from_millis(1300);
/// No line is longer. A UDP question is padded to this, so that no answer is larger than its question.
pub(crate) const LONGEST_LINE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Question {
    pub protocol: Protocol,
    pub to: SocketAddr,
    /// UDP questions from one port are one flow.
    pub source_port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Answer { backend: String, source: IpAddr },
    Refused,
    Silence,
    Other(String),
}

impl Question {
    pub fn ask(self) -> Reply {
        let answer = match self.protocol {
            Protocol::Udp => datagram(self.to, self.source_port),
            _ => exchange(self.to, "hello", PATIENCE),
        };
        match answer {
            Ok(line) => Reply::parse(&line),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Reply::Refused,
            // A local drop fails a UDP send with "not permitted".
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::TimedOut | ErrorKind::WouldBlock | ErrorKind::PermissionDenied
                ) =>
            {
                Reply::Silence
            }
            Err(error) => Reply::Other(error.to_string()),
        }
    }

    /// Has the echo server at `relay` ask. Fails if that server cannot be reached.
    pub fn ask_through(self, relay: SocketAddr) -> io::Result<Reply> {
        Ok(Reply::parse(&exchange(
            relay,
            &format!("{} {} {}", self.protocol, self.to, self.source_port),
            3 * PATIENCE,
        )?))
    }

    pub fn parse(line: &str) -> Option<Question> {
        let mut words = line.split_whitespace();
        let name = words.next()?;
        Some(Question {
            protocol: [Protocol::Tcp, Protocol::Udp]
                .into_iter()
                .find(|protocol| protocol.to_string() == name)?,
            to: words.next()?.parse().ok()?,
            source_port: words.next().map_or(Some(0), |port| port.parse().ok())?,
        })
    }
}

impl Reply {
    /// Anything that is no echo server's answer is not passed on.
    fn parse(line: &str) -> Reply {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["echo", backend, source] if let Ok(source) = source.parse() => {
                Reply::Answer { backend: printable(&clipped(backend, 32)).into_owned(), source }
            }
            ["refused"] => Reply::Refused,
            ["silence"] => Reply::Silence,
            _ => {
                Reply::Other("something other than an echo server answered, or there is no route".to_owned())
            }
        }
    }

    pub fn line(&self) -> String {
        match self {
            Reply::Answer { backend, source } => format!("echo {backend} {source}"),
            Reply::Refused => "refused".to_owned(),
            Reply::Silence => "silence".to_owned(),
            Reply::Other(_) => "other".to_owned(),
        }
    }
}

impl fmt::Display for Reply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Reply::Answer { backend, source } => write!(f, "pod {backend} answered, and saw {source}"),
            Reply::Refused => f.write_str("it was refused"),
            Reply::Silence => f.write_str("nothing answered"),
            Reply::Other(what) => f.write_str(what),
        }
    }
}

pub(crate) fn exchange(to: SocketAddr, question: &str, patience: Duration) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(&to, PATIENCE)?;
    stream.write_all(format!("{question}\n").as_bytes())?;
    read_line(&stream, patience)
}

/// `patience` is for the whole line, so a peer gains nothing by sending it a byte at a time.
pub(crate) fn read_line(stream: &TcpStream, patience: Duration) -> io::Result<String> {
    let mut line = String::new();
    let timed = Timed { stream, deadline: Instant::now() + patience };
    BufReader::new(timed.take(LONGEST_LINE as u64)).read_line(&mut line)?;
    Ok(line)
}

struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Never zero, which is no valid timeout: what has already arrived is still taken.
        let left = self.deadline.saturating_duration_since(Instant::now()).max(Duration::from_micros(1));
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(buffer)
    }
}

fn datagram(to: SocketAddr, source_port: u16) -> io::Result<String> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, source_port))?;
    socket.connect(to)?;
    socket.set_read_timeout(Some(PATIENCE / 2))?;
    let mut buffer = [0; LONGEST_LINE];
    let mut once = || {
        socket.send(format!("{:LONGEST_LINE$}", "hello").as_bytes()).and_then(|_| socket.recv(&mut buffer))
    };
    let length =
        once().or_else(|error| if error.kind() == ErrorKind::WouldBlock { once() } else { Err(error) })?;
    Ok(String::from_utf8_lossy(&buffer[..length]).into_owned())
}
