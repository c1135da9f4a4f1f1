//! The sysctls that bear on where a packet goes.
//!
//! Each is named here, since older kernels let a namespace write some that belong to the whole machine.

use std::{
    ffi::OsStr,
    fs,
    io::ErrorKind,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{Error, netlink::name_bytes};

const ROOT: &str = "/proc/sys/net";
const OF_THE_NAMESPACE: [&str; 13] = [
    "ipv4/ip_nonlocal_bind",
    "ipv6/ip_nonlocal_bind",
    "ipv4/ip_forward",
    "ipv4/fwmark_reflect",
    "ipv4/tcp_fwmark_accept",
    "ipv4/vs/conntrack",
    "ipv4/vs/snat_reroute",
    "ipv4/fib_multipath_hash_policy",
    "ipv6/fib_multipath_hash_policy",
    "ipv6/fwmark_reflect",
    "ipv6/bindv6only",
    "netfilter/nf_conntrack_tcp_be_liberal",
    "netfilter/nf_conntrack_tcp_loose",
];
const OF_A_LINK: [(&str, &str); 8] = [
    ("ipv4", "forwarding"),
    ("ipv4", "rp_filter"),
    ("ipv4", "route_localnet"),
    ("ipv4", "accept_local"),
    ("ipv4", "src_valid_mark"),
    ("ipv6", "forwarding"),
    ("ipv6", "force_forwarding"),
    ("ipv6", "disable_ipv6"),
];
/// Every refusal is sent, listeners have room, and links get no address by themselves.
pub(super) const OF_EVERY_TWIN: [(&str, &str); 6] = [
    ("ipv4/icmp_ratemask", "0"),
    ("ipv6/icmp/ratelimit", "0"),
    ("ipv6/icmp/ratemask", "\n"),
    ("core/somaxconn", "65535"),
    ("ipv6/conf/default/addr_gen_mode", "1"),
    ("ipv6/conf/default/router_solicitations", "0"),
];

/// In the order in which they must be written: `all` overwrites each link's.
pub(super) fn read<'a>(links: impl Iterator<Item = &'a str>) -> Vec<(PathBuf, String)> {
    let of_links = ["all", "default"].into_iter().chain(links).flat_map(|link| {
        OF_A_LINK.map(|(family, name)| {
            Path::new(family).join("conf").join(OsStr::from_bytes(&name_bytes(link))).join(name)
        })
    });
    let paths = OF_THE_NAMESPACE.into_iter().map(PathBuf::from).chain(of_links);
    paths
        .filter_map(|path| Some((path.clone(), fs::read_to_string(Path::new(ROOT).join(path)).ok()?)))
        .collect()
}

/// Whether [`read`] could have given it.
pub(super) fn is_copied(path: &Path) -> bool {
    let of_a_link = match Vec::from_iter(path.as_os_str().as_bytes().split(|&byte| byte == b'/'))[..] {
        [family, b"conf", link, name] if link != b".." => {
            OF_A_LINK.iter().any(|known| (known.0.as_bytes(), known.1.as_bytes()) == (family, name))
        }
        _ => false,
    };
    of_a_link || OF_THE_NAMESPACE.iter().any(|known| path.as_os_str() == *known)
}

/// One that this kernel lacks is no error.
pub(super) fn write(path: &Path, value: &str) -> Result<(), Error> {
    match fs::write(Path::new(ROOT).join(path), value) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => {
            Err(Error::io(format!("set the twin's sysctl {}", path.display()), &cause))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_copy_can_name_no_other_file() {
        assert!(read(["lo"].into_iter()).iter().all(|(path, _)| is_copied(path)));
        assert!(is_copied(Path::new("ipv4/conf/eth0.1/rp_filter")));
        for path in [
            "/etc/passwd",
            "ipv4/conf/../forwarding",
            "../kernel/panic",
            "netfilter/nf_conntrack_max",
            "/ipv4/ip_forward",
        ] {
            assert!(!is_copied(Path::new(path)), "{path}");
        }
    }
}
