//! Both ends of many TCP connections. They run in pods.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    path::Path,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use socket2::{Domain, Socket, Type};

use super::flow_client::{FIRST_PORT, FLOWS, SOURCES, VIRTUAL_IP};

pub(super) const POD_PORT: u16 = 9090;
/// One process may not have descriptors for them all.
pub(super) const CLIENTS: usize = 10;
/// Round robin gives each real server one of a pair.
const WATCHED_PAIRS: usize = 2;

fn connect(flow: usize, server: usize) -> Result<TcpStream> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(SOURCES[flow % 2].parse()?, 10_000 + (flow / 2) as u16).into())?;
    socket.connect(&SocketAddr::new(VIRTUAL_IP.parse()?, FIRST_PORT + server as u16).into())?;
    Ok(socket.into())
}

/// Echoes on the watched connections, which come first. The kernel alone keeps the others, in the backlog.
pub(crate) fn serve_tcp_flows() -> Result<()> {
    let listener = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    listener.bind(&SocketAddr::from(([0; 4], POD_PORT)).into())?;
    listener.listen(FLOWS as i32)?;
    println!("listening");
    for _ in 0..WATCHED_PAIRS {
        let stream = TcpStream::from(listener.accept()?.0);
        thread::spawn(move || io::copy(&mut &stream, &mut &stream));
    }
    loop {
        thread::park();
    }
}

/// Opens its share of the connections, and sends a byte on each once the file `cue` exists.
pub(crate) fn hold_tcp_flows(client: usize, servers: usize, cue: &Path) -> Result<()> {
    let own = (0..FLOWS / CLIENTS).map(|n| client * FLOWS / CLIENTS + n);
    let streams = own.map(|flow| connect(flow, flow % servers)).collect::<Result<Vec<_>>>()?;
    println!("open");
    while !cue.exists() {
        sleep(Duration::from_secs(1));
    }
    for mut stream in &streams {
        let _ = stream.write(b"?");
        sleep(Duration::from_millis(5));
    }
    println!("sent");
    loop {
        thread::park();
    }
}

/// Prints the seconds of each connection's longest round trip so far, until it is killed.
pub(crate) fn watch_tcp_flows(servers: usize) -> Result<()> {
    let watch = |mut stream: TcpStream| -> io::Result<()> {
        let mut longest = Duration::ZERO;
        loop {
            let start = Instant::now();
            stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0]))?;
            if start.elapsed() > longest {
                longest = start.elapsed();
                println!("{}", longest.as_secs_f64());
            }
            sleep(Duration::from_millis(10));
        }
    };
    let streams = (0..2 * WATCHED_PAIRS).map(|n| connect(FLOWS + n, n / 2 * servers / WATCHED_PAIRS));
    for stream in streams.collect::<Result<Vec<_>>>()? {
        thread::spawn(move || watch(stream).inspect_err(|error| println!("broken: {error}")));
    }
    loop {
        thread::park();
    }
}
