//! kube-proxy's metrics port: where it is, whether to believe it, and what it says.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, ErrorKind},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream},
    time::Duration,
};

use proxyshift_model::{Family, Mode, ProxyConfig, SyncState, printable};
use ureq::{Agent, http::Uri};

use crate::{
    error::Error,
    listener::{self, Listener},
    metrics::{LatencyKind, Metrics},
    process::Candidate,
};

const DEFAULT_PORT: u16 = 10249;
const TIMEOUT: Duration = Duration::from_secs(3);
const KNOCK_TIMEOUT: Duration = Duration::from_millis(100);
const LARGEST_HEAD: usize = 16 << 10;
const LARGEST_MODE: u64 = 64;
const LARGEST_CONFIGZ: u64 = 1 << 20;
/// k3s serves the API server's metrics here too.
const LARGEST_METRICS: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Port {
    pub address: SocketAddr,
    pub listener: Listener,
}

pub struct Answers {
    pub mode: Mode,
    pub metrics: Result<Metrics, Error>,
    pub config: Result<ProxyConfig, Error>,
}

/// The addresses that `--kube-proxy-url` stands for.
pub fn addresses_of_url(url: &str) -> Result<Vec<SocketAddr>, Error> {
    let url = url.trim().to_ascii_lowercase();
    let wrong = |problem| Error::Url(printable(&url).into_owned(), problem);
    let uri: Uri = url.parse().map_err(|_| wrong("is not like http://127.0.0.1:10249"))?;
    if uri.scheme_str().is_some_and(|scheme| scheme != "http") {
        return Err(wrong("must start with http://"));
    }
    let addresses = uri.authority().and_then(|authority| addresses_of(authority.as_str()));
    let addresses =
        addresses.ok_or_else(|| wrong("must name an IP address or localhost, and a valid port"))?;
    if !addresses.iter().copied().all(listener::is_local) {
        return Err(wrong("is not an address of this node"));
    }
    Ok(addresses)
}

/// The configured address, then the defaults: the file may have been edited since the start.
pub fn likely_addresses(config: Option<&ProxyConfig>) -> Vec<SocketAddr> {
    let configured = config.and_then(|config| addresses_of(config.metrics_bind_address.as_deref()?));
    let mut addresses = configured.unwrap_or_default();
    addresses.retain(|address| listener::is_local(*address) && !loopbacks(DEFAULT_PORT).contains(address));
    addresses.extend(loopbacks(DEFAULT_PORT));
    addresses
}

fn loopbacks(port: u16) -> Vec<SocketAddr> {
    vec![(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()]
}

fn addresses_of(text: &str) -> Option<Vec<SocketAddr>> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if text.parse::<IpAddr>().is_err() && !text.ends_with(']') => {
            (host, port.parse().ok()?)
        }
        _ => (text, DEFAULT_PORT),
    };
    match host.trim_matches(['[', ']']) {
        "" | "localhost" | "0.0.0.0" | "::" => Some(loopbacks(port)),
        ip => Some(vec![SocketAddr::new(ip.parse().ok()?, port)]),
    }
}

/// The first of `addresses` that has a listener, preferring one that root owns.
pub fn listening(addresses: &[SocketAddr]) -> Result<Option<Port>, Error> {
    let mut other = None;
    for &address in addresses {
        // Proving from /proc that nobody listens makes the kernel walk its whole table of connections.
        let knock = TcpStream::connect_timeout(&address, KNOCK_TIMEOUT);
        if knock.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
            continue;
        }
        match find(address)? {
            Some(port) if port.listener.uid == 0 => return Ok(Some(port)),
            port => other = other.or(port),
        }
    }
    Ok(other)
}

/// The first of `addresses` on which this very process listens.
pub fn held_by(candidate: &Candidate, addresses: &[SocketAddr]) -> Result<Option<Port>, Error> {
    for &address in addresses {
        if let Some(port) =
            find(address)?.filter(|port| candidate.sockets().any(|inode| inode == port.listener.inode))
        {
            return Ok(Some(port));
        }
    }
    Ok(None)
}

/// For a kube-proxy whose file no longer names its port. It opens that port and its health port before
/// any for a Service.
pub fn among_first_listeners(candidate: &Candidate) -> Option<Port> {
    let all = listener::all().ok()?;
    let own =
        candidate.sockets().filter_map(|inode| all.iter().find(|(_, listener)| listener.inode == inode));
    let mut ports = own.take(2).filter_map(|&(bound, listener)| {
        Some(Port { address: *addresses_of(&bound.to_string())?.first()?, listener })
    });
    ports.find(|port| port.mode(&agent()).is_ok())
}

/// How far the kube-proxy with this configuration has come: its syncs, and how many it has tried,
/// failed ones too. `None` while it does not answer.
pub fn progress(config: &ProxyConfig) -> Option<(SyncState, BTreeMap<Option<Family>, u64>)> {
    let port = listening(&likely_addresses(Some(config))).ok()??;
    let metrics = port.get(&agent(), "metrics", LARGEST_METRICS, |page| Ok(Metrics::read(page)?)).ok()?;
    let syncs = metrics.histograms.iter().filter(|((kind, _), _)| *kind == LatencyKind::Sync);
    Some((metrics.sync(), syncs.map(|((_, family), histogram)| (*family, histogram.count)).collect()))
}

/// False only if nothing listens where this configuration puts the metrics.
pub fn has_metrics_port(config: &ProxyConfig) -> bool {
    !matches!(listening(&likely_addresses(Some(config))), Ok(None))
}

fn agent() -> Agent {
    let settings = Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(TIMEOUT));
    let settings = settings.max_response_header_size(LARGEST_HEAD);
    settings.input_buffer_size(2 * LARGEST_HEAD).output_buffer_size(4 << 10).build().new_agent()
}

fn find(address: SocketAddr) -> Result<Option<Port>, Error> {
    let found = listener::find(address).map_err(|error| Error::List("TCP listeners", error))?;
    Ok(found.map(|listener| Port { address, listener }))
}

impl Port {
    pub fn ask(&self) -> Result<Answers, Error> {
        let Port { address, listener } = *self;
        if listener.uid != 0 {
            return Err(Error::PortNotRoots(address, listener.uid));
        }
        let agent = agent();
        let mode = self.mode(&agent)?;
        let metrics = self.get(&agent, "metrics", LARGEST_METRICS, |page| Ok(Metrics::read(page)?));
        let config = self.get(&agent, "configz", LARGEST_CONFIGZ, |page| {
            Ok(ProxyConfig::from_configz(std::io::read_to_string(page)?.as_bytes())?)
        });
        // Otherwise one process's mode could be paired with its successor's sync.
        if find(address)?.map(|now| now.listener) != Some(listener) {
            return Err(Error::PortChangedHands(address));
        }
        Ok(Answers { mode, metrics, config })
    }

    fn mode(&self, agent: &Agent) -> Result<Mode, Error> {
        self.get(agent, "proxyMode", LARGEST_MODE, |page| Ok(std::io::read_to_string(page)?.parse()?))
    }

    fn get<T>(
        &self,
        agent: &Agent,
        page: &str,
        limit: u64,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T, Box<dyn std::error::Error + Send + Sync>>,
    ) -> Result<T, Error> {
        let url = format!("http://{}/{page}", self.address);
        let fetch = || {
            let response = agent.get(&url).call()?;
            if response.status() != 200 {
                return Err(format!("it answered {}", response.status()).into());
            }
            read(&mut BufReader::new(response.into_body().into_with_config().limit(limit).reader()))
        };
        fetch().map_err(|error| Error::Page(url, error))
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, net::TcpListener, thread};

    use super::*;

    #[test]
    fn bind_addresses_become_addresses_to_dial() {
        for (text, expected) in [
            ("0.0.0.0:1", "127.0.0.1:1 [::1]:1"),
            (":1", "127.0.0.1:1 [::1]:1"),
            ("[::]", "127.0.0.1:10249 [::1]:10249"),
            ("10.0.0.1", "10.0.0.1:10249"),
            ("fd00::1", "[fd00::1]:10249"),
            ("[fd00::1]:2", "[fd00::1]:2"),
            ("node:1", ""),
            ("127.0.0.1:99999", ""),
        ] {
            let addresses: Vec<_> = addresses_of(text).iter().flatten().map(ToString::to_string).collect();
            assert_eq!(addresses.join(" "), expected, "{text}");
        }
    }

    #[test]
    fn urls_are_read_as_people_type_them() {
        for url in ["http://127.0.0.1:9/", " HTTP://127.0.0.1:9/metrics\n", "127.0.0.1:9"] {
            assert_eq!(addresses_of_url(url).unwrap(), ["127.0.0.1:9".parse().unwrap()], "{url}");
        }
        assert!(
            addresses_of_url("https://127.0.0.1:9")
                .unwrap_err()
                .to_string()
                .ends_with("must start with http://")
        );
    }

    #[test]
    fn redirects_and_oversized_pages_are_errors() {
        let long = format!("200 OK\r\nContent-Length: 100\r\n\r\n{}", " ".repeat(100));
        for (reply, problem) in
            [("302 Found\r\nLocation: /x\r\nContent-Length: 0\r\n\r\n", "302"), (&long, "limit")]
        {
            let server = TcpListener::bind("127.0.0.1:0").unwrap();
            let port =
                Port { address: server.local_addr().unwrap(), listener: Listener { uid: 0, inode: 0 } };
            thread::scope(|scope| {
                scope.spawn(|| {
                    let (stream, _) = server.accept().unwrap();
                    BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
                    write!(&stream, "HTTP/1.1 {reply}").unwrap();
                });
                let error = port.ask().err().unwrap();
                assert!(error.to_string().contains(problem), "{error}");
            });
        }
    }
}
