//! An operator's own targets, which the host tries beside the fixtures.

use std::{
    fmt,
    net::{TcpStream, ToSocketAddrs},
    str::FromStr,
    time::Duration,
};

use proxyshift_model::printable;
use ureq::http::Uri;

const PATIENCE: Duration = Duration::from_millis(2500);

/// `tcp://HOST:PORT` passes on a connection, `http://HOST/PATH` on a status below 400.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target(Uri);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{}\" is not a target: use tcp://HOST:PORT or http://HOST[:PORT]/PATH", printable(.0))]
pub struct InvalidTarget(String);

impl FromStr for Target {
    type Err = InvalidTarget;

    fn from_str(text: &str) -> Result<Target, InvalidTarget> {
        let is_usable = |uri: &Uri| match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
            Some("tcp") => uri.port_u16().is_some(),
            scheme => scheme == Some("http"),
        };
        text.trim().parse().ok().filter(is_usable).map(Target).ok_or_else(|| InvalidTarget(text.to_owned()))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Target {
    pub(crate) fn try_once(&self) -> Result<String, ureq::Error> {
        if self.0.scheme_str() == Some("http") {
            let status = get(&self.0.to_string())?;
            return if status < 400 {
                Ok(format!("status {status}"))
            } else {
                Err(ureq::Error::StatusCode(status))
            };
        }
        let mut addresses =
            self.0.authority().map_or("", |authority| authority.as_str()).to_socket_addrs()?;
        let address = addresses.next().ok_or(ureq::Error::HostNotFound)?;
        TcpStream::connect_timeout(&address, PATIENCE)?;
        Ok(format!("connected to {address}"))
    }
}

/// The status of one request, made directly: a proxy from the environment would prove nothing about this node.
pub(crate) fn get(url: &str) -> Result<u16, ureq::Error> {
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(PATIENCE));
    config.build().new_agent().get(url).call().map(|response| response.status().as_u16())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tcp_with_a_port_and_plain_http_are_targets() {
        for (text, valid) in [
            (" TCP://[::1]:53 ", true),
            ("http://web/healthz?x=1", true),
            ("tcp://db", false),
            ("https://web", false),
            ("db:5432", false),
        ] {
            assert_eq!(text.parse::<Target>().is_ok(), valid, "{text}");
        }
    }
}
