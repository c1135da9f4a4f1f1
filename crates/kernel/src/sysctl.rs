//! Network sysctls of this namespace.

use std::{fs, io::ErrorKind};

use crate::{Error, Source};

/// Those that kube-proxy sets in some mode, or that change what its rules do.
pub(crate) const RELEVANT: [&str; 13] = [
    "net.ipv4.ip_forward",
    "net.ipv6.conf.all.forwarding",
    "net.ipv4.conf.all.route_localnet",
    "net.ipv4.conf.all.arp_ignore",
    "net.ipv4.conf.all.arp_announce",
    "net.bridge.bridge-nf-call-iptables",
    "net.ipv4.vs.conntrack",
    "net.ipv4.vs.conn_reuse_mode",
    "net.ipv4.vs.expire_nodest_conn",
    "net.ipv4.vs.expire_quiescent_template",
    "net.netfilter.nf_conntrack_tcp_be_liberal",
    "net.netfilter.nf_conntrack_tcp_timeout_established",
    "net.netfilter.nf_conntrack_tcp_timeout_close_wait",
];

pub fn read(name: &str) -> Source<String> {
    match fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))) {
        Ok(value) => Source::Present(value.trim().to_owned()),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Source::Absent,
        Err(cause) => Err(Error::io(format!("read {name}"), &cause)).into(),
    }
}

/// Changes at every boot.
pub fn boot_id() -> Result<String, Error> {
    let path = "/proc/sys/kernel/random/boot_id";
    fs::read_to_string(path)
        .map(|id| id.trim().to_owned())
        .map_err(|cause| Error::io(format!("read {path}"), &cause))
}
