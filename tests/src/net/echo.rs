use std::{
    io::{self, Read, Write},
    net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::Arc,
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

pub fn echo(name: &str, addresses: &[IpAddr]) -> Result<()> {
    let _servers = addresses.iter().map(|&address| Echo::start(name, address)).collect::<Result<Vec<_>>>()?;
    println!("{READY}");
    loop {
        thread::park();
    }
}

/// Takes no new connection and no datagram once it is dropped.
pub(crate) struct Echo(Arc<(TcpListener, UdpSocket)>);

impl Echo {
    /// Binds one address, so that a datagram's answer comes from the address that it was sent to.
    pub fn start(name: &str, address: IpAddr) -> Result<Echo> {
        let own = Arc::new((TcpListener::bind((address, TCP_PORT))?, UdpSocket::bind((address, UDP_PORT))?));
        SockRef::from(&own.0).listen(4096)?;
        let name = name.to_owned();
        let answer = move |peer: SocketAddr| format!("{name} {}\n", peer.ip().to_canonical());
        let (sockets, answer_datagram) = (own.clone(), answer.clone());
        thread::spawn(move || {
            let mut question = [0; 64];
            // After a shutdown there is no sender.
            while let Some(peer) =
                SockRef::from(&sockets.1).peek_sender().ok().and_then(|peer| peer.as_socket())
            {
                let _ = sockets
                    .1
                    .recv(&mut question)
                    .and_then(|_| sockets.1.send_to(answer_datagram(peer).as_bytes(), peer));
            }
        });
        let sockets = own.clone();
        thread::spawn(move || {
            loop {
                match sockets.0.accept() {
                    Ok((stream, peer)) => {
                        let answer = answer(peer);
                        thread::spawn(move || converse(stream, answer.as_bytes()));
                    }
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => {}
                }
            }
        });
        Ok(Echo(own))
    }
}

impl Drop for Echo {
    fn drop(&mut self) {
        let _ = [SockRef::from(&self.0.0), SockRef::from(&self.0.1)]
            .map(|socket| socket.shutdown(Shutdown::Read));
    }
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
