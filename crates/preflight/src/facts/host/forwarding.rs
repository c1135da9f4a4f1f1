//! What ipvs mode provides by the way: forwarding, and a route to each Service address.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use ipnet::IpNet;
use proxyshift_kube_proxy::ProcessView;

use super::{Read, files};

/// A file hides those of the same name in the directories before its own.
const SYSCTL_DIRECTORIES: [&str; 5] =
    ["/lib/sysctl.d", "/usr/lib/sysctl.d", "/usr/local/lib/sysctl.d", "/run/sysctl.d", "/etc/sysctl.d"];
const NAMES: [&str; 2] = ["net.ipv4.ip_forward", "net.ipv4.conf.all.forwarding"];

pub(super) fn is_on_at_boot(root: &ProcessView) -> Read<bool> {
    let mut by_name = BTreeMap::new();
    for directory in SYSCTL_DIRECTORIES {
        let paths =
            files::list(root, directory)?.into_iter().filter(|path| files::has_extension(path, &["conf"]));
        by_name.extend(paths.map(|path| (path.file_name().map(ToOwned::to_owned), path)));
    }
    // systemd reads sysctl.conf only through a link, 99-sysctl.conf, so later names win over it.
    by_name.entry(Some("99-sysctl.conf".into())).or_insert(PathBuf::from("/etc/sysctl.conf"));
    let mut is_on = false;
    for path in by_name.values() {
        for (name, value) in
            files::text(root, path)?.unwrap_or_default().lines().filter_map(|line| line.split_once('='))
        {
            if NAMES.contains(&&*name.trim().trim_start_matches('-').replace('/', ".")) {
                is_on = value.split_whitespace().next().is_some_and(|value| value != "0");
            }
        }
    }
    Ok(is_on)
}

/// The destinations that packets can be sent to.
pub(super) fn routes() -> Read<Vec<IpNet>> {
    let path = Path::new("/proc/thread-self/net/route");
    let v4 = fs::read_to_string(path).map_err(|error| files::unreadable(path, error))?;
    // A kernel without IPv6 has no such file.
    let v6 = fs::read_to_string(path.with_file_name("ipv6_route")).unwrap_or_default();
    Ok(v4.lines().filter_map(v4_route).chain(v6.lines().filter_map(v6_route)).collect())
}

fn leads_out(flags: &str) -> bool {
    const REJECT_OR_LOCAL: u32 = 0x8000_0200;
    u32::from_str_radix(flags, 16).is_ok_and(|flags| flags & REJECT_OR_LOCAL == 0)
}

fn v4_route(line: &str) -> Option<IpNet> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let address = |index: usize| {
        Some(IpAddr::V4(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_ne_bytes())))
    };
    IpNet::with_netmask(address(1)?, address(7)?).ok().filter(|_| fields[0] != "*" && leads_out(fields[3]))
}

fn v6_route(line: &str) -> Option<IpNet> {
    let [address, length, .., flags, link] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let address = Ipv6Addr::from(u128::from_str_radix(address, 16).ok()?);
    let network = IpNet::new(address.into(), u8::from_str_radix(length, 16).ok()?).ok();
    network.filter(|_| leads_out(flags) && link != proxyshift_dataplane::catalogue::IPVS_LINK)
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn only_routes_that_lead_somewhere_count() {
        assert_eq!(v4_route("eth0 0000600A 0132A8C0 0003 0 0 0 0000FFFF 0 0 0"), "10.96.0.0/16".parse().ok());
        assert_eq!(v4_route("* 00000000 00000000 0201 0 0 0 00000000 0 0 0"), None);
        let default = |flags| v6_route(&format!("{0:032} 00 {0:032} 00 {0:032} 0 1 0 {flags} eth0", 0));
        assert_eq!((default("00000003"), default("00200200")), ("::/0".parse().ok(), None));
    }
}
