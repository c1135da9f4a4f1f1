//! Who listens on a TCP address of our network namespace.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind},
    net::{IpAddr, SocketAddr, UdpSocket},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listener {
    pub uid: u32,
    pub inode: u64,
}

/// The socket that a connection to `address` would reach. Two users cannot listen on addresses that
/// overlap, so the first match decides.
pub fn find(address: SocketAddr) -> io::Result<Option<Listener>> {
    // Go opens a dual-stack socket for 0.0.0.0, which only the IPv6 table lists.
    let tables: &[_] = if address.is_ipv4() { &["tcp", "tcp6"] } else { &["tcp6"] };
    search(tables, |bound, _| {
        bound.port() == address.port() && (bound.ip().is_unspecified() || bound.ip() == address.ip())
    })
}

/// Every listener, with the address that it is bound to.
pub fn all() -> io::Result<Vec<(SocketAddr, Listener)>> {
    let mut all = Vec::new();
    search(&["tcp", "tcp6"], |bound, listener| {
        all.push((bound, listener));
        false
    })?;
    Ok(all)
}

fn search(
    tables: &[&str],
    mut wanted: impl FnMut(SocketAddr, Listener) -> bool,
) -> io::Result<Option<Listener>> {
    for table in tables {
        let file = match File::open(format!("/proc/thread-self/net/{table}")) {
            Err(error) if error.kind() == ErrorKind::NotFound && *table == "tcp6" => continue,
            opened => opened?,
        };
        // Listeners come first. Reading less than a line at a time stops the kernel from walking on
        // through every connection of the node to fill a page.
        for line in BufReader::with_capacity(128, file).lines().skip(1) {
            let Some((bound, listener)) = parse(&line?) else { break };
            if wanted(bound, listener) {
                return Ok(Some(listener));
            }
        }
    }
    Ok(None)
}

/// Whether packets to `address` stay on this node. Connecting a UDP socket only looks up the route.
pub fn is_local(address: SocketAddr) -> bool {
    let any = if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" };
    let source = || UdpSocket::bind(any).and_then(|socket| socket.connect(address).and(socket.local_addr()));
    address.ip().is_loopback() || source().is_ok_and(|source| source.ip() == address.ip())
}

/// `None` for a socket that does not listen.
fn parse(line: &str) -> Option<(SocketAddr, Listener)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, "0A", _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let (words, port) = local.split_once(':')?;
    let mut bytes = Vec::new();
    for start in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    let listener = Listener { uid: uid.parse().ok()?, inode: inode.parse().ok()? };
    Some((SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?), listener))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_listener_is_found_at_its_own_address_only() {
        let socket = TcpListener::bind("127.0.0.7:0").unwrap();
        let address = socket.local_addr().unwrap();
        let inode = nix::sys::stat::fstat(&socket).unwrap().st_ino;
        assert_eq!(find(address).unwrap(), Some(Listener { uid: nix::unistd::geteuid().as_raw(), inode }));
        assert_eq!(find(([127, 0, 0, 8], address.port()).into()).unwrap(), None);
    }
}
