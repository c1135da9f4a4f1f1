use std::{
    io::{self, Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::Result;
use socket2::SockRef;

use super::{READY, STREAM, TCP_PORT, UDP_PORT};
use crate::{Host, Process, eventually};

impl Host {
    /// Starts an echo server on TCP 8080 and UDP 5353 of `addresses`. A lab's pods have theirs already.
    #[track_caller]
    pub fn serve_echo(&self, name: &str, addresses: &[&str]) -> Process {
        let server = self.spawn_program("echo", &[&["proxyshift-lab", "echo", name], addresses].concat());
        eventually("the echo server listens", || server.stdout().contains(READY) || !server.is_running());
        assert!(server.is_running(), "the echo server ended: {}", server.stderr());
        server
    }
}

/// Binds each address by itself, so that a datagram's answer comes from the address that it was sent to.
pub fn echo(name: &str, addresses: &[IpAddr]) -> Result<()> {
    let bind = |&address: &IpAddr| {
        let listener = TcpListener::bind((address, TCP_PORT))?;
        SockRef::from(&listener).listen(4096)?;
        Ok((listener, UdpSocket::bind((address, UDP_PORT))?))
    };
    let sockets = addresses.iter().map(bind).collect::<Result<Vec<_>>>()?;
    println!("{READY}");
    let answer = &|peer: SocketAddr| format!("{name} {}\n", peer.ip().to_canonical());
    thread::scope(|scope| {
        for (listener, datagrams) in &sockets {
            scope.spawn(move || {
                loop {
                    if let Ok((stream, peer)) = listener.accept() {
                        thread::spawn({
                            let answer = answer(peer);
                            move || converse(stream, answer.as_bytes())
                        });
                    }
                }
            });
            scope.spawn(move || {
                loop {
                    if let Ok((_, peer)) = datagrams.recv_from(&mut [0; 64]) {
                        let _ = datagrams.send_to(answer(peer).as_bytes(), peer);
                    }
                }
            });
        }
    });
    Ok(())
}

fn converse(mut stream: TcpStream, answer: &[u8]) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buffer = [0; 1024];
    while stream.read(&mut buffer)? > 0 {
        stream.write_all(answer)?;
        while buffer.starts_with(STREAM) {
            thread::sleep(Duration::from_millis(50));
            stream.write_all(answer)?;
        }
    }
    Ok(())
}
