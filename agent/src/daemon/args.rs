use std::{fmt, io, str::FromStr};

use anyhow::{Context, anyhow};
use proxyshift_cluster::Server;
use proxyshift_model::printable;
use tokio::net::TcpListener;

use crate::{logging::Logging, soaking::Soaking, switching::Switching};

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The Node to watch [default: the host name]
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = node_name)]
    node_name: Option<String>,

    /// Where to serve /metrics, /healthz and /readyz; without a host, on every address
    #[arg(long, value_name = "[HOST]:PORT", default_value = ":19249")]
    pub(super) listen: Listen,

    /// Use no API server and take no requests. It still exports metrics, and finishes interrupted changes
    #[arg(long)]
    pub(super) standalone: bool,

    /// The API server's own address [default: KUBECONFIG's, else the one that kube-proxy uses]
    #[arg(long, value_name = "URL", conflicts_with = "standalone")]
    pub(super) api_server: Option<Server>,

    /// Refuse every request that would change the node, and finish no change that a crash left
    #[arg(long)]
    pub(super) observe_only: bool,

    /// Move only while holding a Lease proxyshift-slot-N of this namespace [default: proxyshift, if it has any]
    #[arg(long, value_name = "NAME", value_parser = namespace, conflicts_with = "standalone")]
    pub(super) slots_namespace: Option<String>,

    #[command(flatten)]
    pub(super) switching: Switching,

    #[command(flatten)]
    pub(super) soaking: Soaking,

    #[command(flatten)]
    pub(super) logging: Logging,
}

impl Args {
    pub(super) fn node_name(&self) -> anyhow::Result<String> {
        if let Some(name) = &self.node_name {
            return Ok(name.clone());
        }
        let host =
            std::fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read the host name")?;
        node_name(&host).map_err(|problem| anyhow!("{problem}: give --node-name"))
    }
}

/// The kubelet trims and lower-cases its node's name too.
fn node_name(text: &str) -> anyhow::Result<String> {
    let name = text.trim().to_ascii_lowercase();
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
    if (1..=253).contains(&name.len()) && name.chars().all(allowed) {
        Ok(name)
    } else {
        Err(anyhow!("\"{}\" is not a Node's name: use letters, digits, - and .", printable(&name)))
    }
}

fn namespace(text: &str) -> anyhow::Result<String> {
    node_name(text).ok().filter(|name| !name.contains('.')).context("use letters, digits and -")
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listen {
    host: String,
    port: u16,
}

impl Listen {
    pub async fn bind(&self) -> io::Result<TcpListener> {
        if !self.host.is_empty() {
            return TcpListener::bind((self.host.as_str(), self.port)).await;
        }
        let listener = proxyshift_kernel::wildcard::listen(self.port)?;
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Listen, Self::Err> {
        let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
        let port = port.parse().map_err(|_| "it must end in a port, as :19249 or 127.0.0.1:19249 do")?;
        Ok(Listen { host: host.trim_matches(['[', ']']).to_owned(), port })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_and_names_parse_as_people_type_them() {
        for (text, clean) in [("80", ":80"), (" [::1]:80 ", "[::1]:80"), ("[10.0.0.1]:80", "10.0.0.1:80")] {
            assert_eq!(text.parse::<Listen>().unwrap().to_string(), clean);
        }
        assert!("127.0.0.1".parse::<Listen>().is_err());
        assert_eq!(node_name("Node-1.example\n").unwrap(), "node-1.example");
        assert!(node_name("a,metadata.name=b").is_err() && node_name(" ").is_err());
    }
}
