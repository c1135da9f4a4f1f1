use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs, UdpSocket},
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use proxyshift_kernel::wildcard;
use proxyshift_model::ECHO_PORT;

use crate::client::{LONGEST_LINE, PATIENCE, Question, Reply, read_line};

/// More clients at once are turned away.
const MOST_CLIENTS: usize = 128;

/// Tells each client who answered and what address it saw, and asks other echo servers on request.
#[derive(Clone, Debug)]
pub struct Echo {
    pub name: String,
    pub port: u16,
    /// It asks only these ports and the echo port, at any address.
    pub relay_ports: Vec<u16>,
    /// The one name that it resolves.
    pub dns_name: Option<String>,
}

impl Echo {
    /// Returns only if it cannot listen.
    pub fn serve(&self) -> io::Result<()> {
        let (tcp, udp, clients) =
            (wildcard::listen(self.port)?, wildcard::datagrams(self.port)?, AtomicUsize::new(0));
        thread::scope(|scope| {
            scope.spawn(|| self.answer_datagrams(&udp));
            for client in tcp.incoming().flatten().filter(|_| clients.load(Ordering::Relaxed) < MOST_CLIENTS)
            {
                clients.fetch_add(1, Ordering::Relaxed);
                let clients = &clients;
                let answer = move || {
                    let _ = self.answer(client);
                    clients.fetch_sub(1, Ordering::Relaxed);
                };
                if thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, answer).is_err() {
                    clients.fetch_sub(1, Ordering::Relaxed);
                }
            }
        });
        Ok(())
    }

    fn greeting(&self, client: SocketAddr) -> String {
        Reply::Answer { backend: self.name.clone(), source: client.ip().to_canonical() }.line()
    }

    fn answer_datagrams(&self, socket: &UdpSocket) {
        let mut buffer = [0; LONGEST_LINE];
        loop {
            // A shorter datagram may be another echo server's answer, or ask for amplification.
            if let Ok((LONGEST_LINE, client)) = socket.recv_from(&mut buffer) {
                let _ = socket.send_to(self.greeting(client).as_bytes(), client);
            }
        }
    }

    fn answer(&self, mut client: TcpStream) -> io::Result<()> {
        let line = read_line(&client, 2 * PATIENCE)?;
        let answer = match (line.trim(), Question::parse(&line)) {
            ("hello", _) => self.greeting(client.peer_addr()?),
            ("resolve", _) => self
                .resolve()
                .iter()
                .fold("addresses".to_owned(), |line, address| format!("{line} {address}")),
            (_, Some(question))
                if question.to.port() == ECHO_PORT || self.relay_ports.contains(&question.to.port()) =>
            {
                question.ask().line()
            }
            _ => "no".to_owned(),
        };
        writeln!(client, "{answer}")
    }

    fn resolve(&self) -> Vec<IpAddr> {
        let found = self.dns_name.iter().flat_map(|name| (name.as_str(), 0).to_socket_addrs()).flatten();
        found.map(|address| address.ip()).take(4).collect()
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Protocol;

    use std::net::TcpListener;

    use super::*;

    #[test]
    fn it_answers_and_asks_only_the_ports_that_it_was_given() {
        let (own, other) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        let (address, forbidden) = (own.local_addr().unwrap(), other.local_addr().unwrap());
        let echo = Echo {
            name: "a".into(),
            port: address.port(),
            relay_ports: vec![address.port()],
            dns_name: None,
        };
        thread::spawn(move || {
            for client in own.incoming().flatten() {
                let echo = echo.clone();
                thread::spawn(move || echo.answer(client));
            }
        });
        let question = |to| Question { protocol: Protocol::Tcp, to, source_port: 0 };
        assert_eq!(
            question(address).ask_through(address).unwrap(),
            Reply::Answer { backend: "a".into(), source: address.ip() }
        );
        assert!(matches!(question(forbidden).ask_through(address).unwrap(), Reply::Other(_)));
        other.set_nonblocking(true).unwrap();
        assert!(other.accept().is_err());
    }
}
