//! A connection to try, and what becomes of it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use ipnet::IpNet;
use proxyshift_model::{Protocol, clipped, printable};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Flow {
    pub client: Client,
    pub protocol: Protocol,
    pub destination: SocketAddr,
    pub target: Target,
    pub origin: Origin,
    /// For a destination that is no Service: the network that the node routes it by, unless that is the default.
    #[serde(skip)]
    pub(crate) network: Option<IpNet>,
    /// How many backends it may be balanced over.
    #[serde(skip)]
    pub(crate) backends: usize,
    /// Few networks have such a client, and this node shows none.
    #[serde(skip)]
    pub is_unlikely: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Client {
    pub kind: ClientKind,
    /// Where its packets arrive, and from which address. The host has neither.
    pub link: Option<String>,
    pub address: Option<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClientKind {
    Outside,
    Pod,
    Host,
    /// Its own node translates its Service traffic.
    RemotePod,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    ClusterIp,
    /// A load balancer's address or an externalIP.
    External,
    NodePort,
    HealthCheck,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Asked,
    /// The node really carries it.
    Tracked,
    Chosen,
}

/// What became of one connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "fate", rename_all = "kebab-case")]
pub enum Fate {
    /// `link` is where it left, or `None` if the node itself answered.
    Answered {
        backend: SocketAddr,
        source: IpAddr,
        link: Option<String>,
    },
    /// It was for a Service's address, and left the node as it came.
    Untranslated,
    Rejected,
    /// Or its answer was.
    Dropped,
}

/// All that became of a flow's connections.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Fates(pub BTreeSet<Fate>);

/// `[LINK,]SOURCE,DESTINATION,PORT[/PROTOCOL]`, where the source is an address or `host`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AskedFlow {
    pub link: Option<String>,
    pub source: Option<IpAddr>,
    pub destination: SocketAddr,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidFlow {
    #[error("a flow is [LINK,]SOURCE,DESTINATION,PORT[/PROTOCOL], such as 192.0.2.7,10.96.0.10,53/udp")]
    Form,
    #[error("\"{}\" is not {}", printable(.0), .1)]
    Part(String, &'static str),
    #[error("its source and its destination are of different IP families")]
    Families,
    #[error("the host's packets arrive on no link")]
    HostWithLink,
}

impl Client {
    pub const HOST: Client = Client { kind: ClientKind::Host, link: None, address: None };
}

impl Fate {
    pub fn backend(&self) -> Option<SocketAddr> {
        if let Fate::Answered { backend, .. } = self { Some(*backend) } else { None }
    }
}

impl Fates {
    pub fn backends(&self) -> BTreeSet<SocketAddr> {
        self.0.iter().filter_map(Fate::backend).collect()
    }

    pub fn is_answered(&self) -> bool {
        self.0.iter().any(|fate| fate.backend().is_some())
    }

    pub fn fails(&self) -> bool {
        self.0.iter().any(|fate| fate.backend().is_none())
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {} {}/{}", self.client, self.target, self.destination, self.protocol)?;
        self.network.iter().try_for_each(|network| write!(f, " in {network}"))
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some(link), Some(address)) = (&self.link, self.address) else { return f.write_str("the host") };
        let kind = if self.kind == ClientKind::Outside { "client" } else { "pod" };
        write!(f, "{kind} {address} on {}", printable(link))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Target::ClusterIp => "ClusterIP",
            Target::External => "external address",
            Target::NodePort => "NodePort",
            Target::HealthCheck => "health check",
            Target::Other => "address",
        })
    }
}

/// The alternate form names each backend's link too.
impl fmt::Display for Fates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_BACKENDS: usize = 2;
        let (mut by_source, mut failures) = (BTreeMap::<_, Vec<String>>::new(), Vec::new());
        for fate in &self.0 {
            match fate {
                Fate::Answered { backend, source, link } => {
                    let link = link
                        .as_deref()
                        .filter(|_| f.alternate())
                        .map(|link| format!(" by {}", printable(link)));
                    by_source
                        .entry(source)
                        .or_default()
                        .push(format!("{backend}{}", link.unwrap_or_default()));
                }
                Fate::Untranslated => failures.push("sent on untranslated".to_owned()),
                Fate::Rejected => failures.push("rejected".to_owned()),
                Fate::Dropped => failures.push("dropped".to_owned()),
            }
        }
        let answers =
            by_source.into_iter().map(|(source, backends)| match backends.split_at_checked(MOST_BACKENDS) {
                Some((first, more @ [_, ..])) => {
                    format!("reaches {} and {} more as {source}", first.join(", "), more.len())
                }
                _ => format!("reaches {} as {source}", backends.join(", ")),
            });
        f.write_str(&answers.chain(failures).collect::<Vec<_>>().join(", or "))
    }
}

impl FromStr for AskedFlow {
    type Err = InvalidFlow;

    fn from_str(text: &str) -> Result<AskedFlow, InvalidFlow> {
        let mut parts: Vec<&str> = text.split(',').map(str::trim).collect();
        // The table of flows writes ADDRESS:PORT, and that is what people paste.
        if let Some((address, port)) = parts
            .last()
            .and_then(|last| last.rsplit_once(':'))
            .filter(|(address, _)| address.ends_with(']') || !address.contains(':'))
        {
            parts.splice(parts.len() - 1.., [address, port]);
        }
        let (link, source, destination, port) = match parts[..] {
            [link, source, destination, port] => (Some(link.to_owned()), source, destination, port),
            [source, destination, port] => (None, source, destination, port),
            _ => return Err(InvalidFlow::Form),
        };
        let not = |text: &str, what| InvalidFlow::Part(clipped(text, 64), what);
        let address = |text: &str| {
            text.trim_matches(['[', ']']).parse::<IpAddr>().map_err(|_| not(text, "an IP address"))
        };
        let (port, protocol) =
            port.split_once('/').map_or((port, "tcp"), |(port, protocol)| (port.trim(), protocol.trim()));
        let port = port.parse().ok().filter(|&port| port != 0).ok_or_else(|| not(port, "a port"))?;
        let known = Protocol::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(protocol));
        let flow = AskedFlow {
            source: (!source.eq_ignore_ascii_case("host")).then(|| address(source)).transpose()?,
            destination: SocketAddr::new(address(destination)?, port),
            protocol: known.ok_or_else(|| not(protocol, "tcp, udp or sctp"))?,
            link,
        };
        match flow.source {
            None if flow.link.is_some() => Err(InvalidFlow::HostWithLink),
            Some(source) if source.is_ipv4() != flow.destination.is_ipv4() => Err(InvalidFlow::Families),
            _ => Ok(flow),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flow_is_read_as_people_type_it() {
        let clean: AskedFlow = "eth0,fd00::1,fd00:96::10,53/udp".parse().unwrap();
        assert_eq!(
            (clean.protocol, clean.destination.port(), clean.link.as_deref()),
            (Protocol::Udp, 53, Some("eth0"))
        );
        assert_eq!(" eth0, FD00::1 , [fd00:96::10], 53 / UDP\r".parse(), Ok(clean.clone()));
        assert_eq!("eth0,fd00::1,[fd00:96::10]:53/udp".parse(), Ok(clean));
        assert_eq!("host,10.96.0.1:443".parse::<AskedFlow>(), "host,10.96.0.1,443".parse());
        assert_eq!("Host,10.96.0.1,443".parse::<AskedFlow>().unwrap().source, None);
        for (text, cause) in [
            ("10.96.0.1:443", "a flow is"),
            ("pod,10.96.0.1,443", "\"pod\" is not an IP address"),
            ("host,10.96.0.1,0", "not a port"),
            ("host,10.96.0.1,1/icmp", "not tcp"),
            ("fd00::1,10.96.0.1,1", "families"),
            ("eth0,host,10.96.0.1,1", "no link"),
        ] {
            assert!(text.parse::<AskedFlow>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
