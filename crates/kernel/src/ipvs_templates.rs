//! IPVS's persistence templates, which only `/proc` shows.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use proxyshift_model::Protocol;

use crate::Error;

/// The real server that one client keeps at one virtual server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Template {
    pub protocol: Protocol,
    pub client: IpAddr,
    pub listener: SocketAddr,
    pub real_server: SocketAddr,
}

/// Reads every IPVS connection to find them, so it is slow on a busy node.
pub fn templates() -> Result<Vec<Template>, Error> {
    let failed = |cause| Error::io("read /proc/net/ip_vs_conn", &cause);
    let lines =
        BufReader::with_capacity(1 << 20, File::open("/proc/thread-self/net/ip_vs_conn").map_err(failed)?)
            .lines();
    lines.filter_map(|line| line.map(|line| template(&line)).map_err(failed).transpose()).collect()
}

/// A template is listed as a connection from port 0.
fn template(line: &str) -> Option<Template> {
    let words: Vec<&str> = line.split_whitespace().collect();
    let [protocol, client, "0000", listener, port, real_server, real_port, ..] = words[..] else {
        return None;
    };
    let address = |text: &str| {
        text.parse().ok().or_else(|| Some(Ipv4Addr::from(u32::from_str_radix(text, 16).ok()?).into()))
    };
    let socket = |host, port| Some(SocketAddr::new(address(host)?, u16::from_str_radix(port, 16).ok()?));
    Some(Template {
        protocol: Protocol::ALL.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(protocol))?,
        client: address(client)?,
        listener: socket(listener, port)?,
        real_server: socket(real_server, real_port)?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_connections_from_port_0_are_templates() {
        let found = template("TCP 0AF40002 0000 0A600015 0050 0AF40003 1F90 ASSURED         597").unwrap();
        assert_eq!(
            format!("{} {} {}", found.client, found.listener, found.real_server),
            "10.244.0.2 10.96.0.21:80 10.244.0.3:8080"
        );
        assert_eq!(template("TCP 0AF40002 C350 0A600015 0050 0AF40003 1F90 ESTABLISHED     897"), None);
        assert_eq!(
            template("Pro FromIP   FPrt ToIP     TPrt DestIP   DPrt State       Expires PEName PEData"),
            None
        );
    }
}
