//! Who listens on an address of our network namespace.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufRead, BufReader, ErrorKind},
    net::{IpAddr, SocketAddr, UdpSocket},
};

use proxyshift_model::Protocol;
use serde::{Deserialize, Serialize};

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

/// A socket that waits for clients.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listening {
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The process that was asked about holds it.
    pub is_held: bool,
}

/// Every TCP listener and unconnected UDP socket.
pub fn listening(holder: Option<i32>) -> io::Result<BTreeSet<Listening>> {
    let held: BTreeSet<u64> = holder.into_iter().flat_map(sockets_of).collect();
    let mut all = BTreeSet::new();
    for (protocol, tables) in [(Protocol::Tcp, ["tcp", "tcp6"]), (Protocol::Udp, ["udp", "udp6"])] {
        search(&tables, |address, listener| {
            all.insert(Listening { protocol, address, is_held: held.contains(&listener.inode) });
            false
        })?;
    }
    Ok(all)
}

/// The inodes of a process's sockets, lowest descriptor first.
pub fn sockets_of(pid: i32) -> impl Iterator<Item = u64> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten();
    descriptors.flatten().filter_map(|descriptor| {
        let target = fs::read_link(descriptor.path()).ok()?;
        target.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    })
}

fn search(
    tables: &[&str],
    mut wanted: impl FnMut(SocketAddr, Listener) -> bool,
) -> io::Result<Option<Listener>> {
    for table in tables {
        let file = match File::open(format!("/proc/thread-self/net/{table}")) {
            Err(error) if error.kind() == ErrorKind::NotFound && table.ends_with('6') => continue,
            opened => opened?,
        };
        let is_tcp = table.starts_with("tcp");
        // TCP listeners come first. Reading less than a line at a time stops the kernel from walking on
        // through every connection of the node to fill a page.
        for line in BufReader::with_capacity(128, file).lines().skip(1) {
            match parse(&line?, if is_tcp { "0A" } else { "07" }) {
                Some((bound, listener)) if wanted(bound, listener) => return Ok(Some(listener)),
                None if is_tcp => break,
                _ => {}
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

/// `None` for a socket in another state.
fn parse(line: &str, wanted: &str) -> Option<(SocketAddr, Listener)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let [_, local, _, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    (state == wanted).then_some(())?;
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
