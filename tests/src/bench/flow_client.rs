//! The client's side of many UDP flows. It runs in a pod.

use std::{
    io,
    net::UdpSocket,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;

pub(super) const FLOWS: usize = 100_000;
pub(super) const SOURCES: [&str; 2] = ["10.244.0.2", "10.244.0.5"];
pub(super) const VIRTUAL_IP: &str = "10.96.0.100";
pub(super) const FIRST_PORT: u16 = 1000;
/// So many questions at once overflow no queue.
const WINDOW: usize = 100;

fn open(flow: usize, server: usize) -> io::Result<UdpSocket> {
    let socket = UdpSocket::bind((SOURCES[flow % 2], 10_000 + (flow / 2) as u16))?;
    socket.connect((VIRTUAL_IP, FIRST_PORT + server as u16))?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    Ok(socket)
}

/// The first letter of the backend's name.
fn answer(socket: &UdpSocket) -> io::Result<char> {
    let mut letter = [0];
    socket.recv(&mut letter).map(|_| letter[0].into())
}

/// Asks on every flow, and prints a letter for each: its backend's, or `-`.
pub(crate) fn ask_flows(servers: usize) -> Result<()> {
    for first in (0..FLOWS).step_by(WINDOW) {
        let sockets = (first..first + WINDOW).map(|flow| open(flow, flow % servers));
        let sockets = sockets.collect::<io::Result<Vec<_>>>()?;
        sockets.iter().try_for_each(|socket| socket.send(b"?").map(drop))?;
        for socket in &sockets {
            let again = |_| socket.send(b"?").and_then(|_| answer(socket));
            print!("{}", answer(socket).or_else(again).unwrap_or('-'));
        }
    }
    Ok(())
}

/// Asks on a few more flows until it is killed, and prints each new record for the seconds without an
/// answer. Unlike TCP, it does not back off. Round robin gives each real server one of a pair.
pub(crate) fn watch_flows(servers: usize) -> Result<()> {
    let mut watched = Vec::new();
    for (n, server) in [0, 0, servers / 2, servers / 2].into_iter().enumerate() {
        let socket = open(FLOWS + n, server)?;
        socket.send(b"?").and_then(|_| answer(&socket))?;
        socket.set_nonblocking(true)?;
        watched.push((socket, Instant::now()));
    }
    let mut longest = Duration::ZERO;
    loop {
        for (socket, heard) in &mut watched {
            if heard.elapsed() > longest {
                longest = heard.elapsed();
                println!("{}", longest.as_secs_f64());
            }
            while answer(socket).is_ok() {
                *heard = Instant::now();
            }
            socket.send(b"?")?;
        }
        sleep(Duration::from_millis(40));
    }
}
