//! The main routing table, which must lead to Service addresses once ipvs mode no longer makes them local.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    path::Path,
};

use ipnet::IpNet;

use super::{Read, files};

/// The destinations that packets can be sent to.
pub(super) fn read() -> Read<Vec<IpNet>> {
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
