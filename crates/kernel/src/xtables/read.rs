use std::{
    fs,
    io::ErrorKind,
    os::fd::{AsRawFd, OwnedFd},
    path::Path,
};

use nix::{
    errno::Errno,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use proxyshift_model::Family;

use super::{blob, extensions::Struct};
use crate::{
    Error, Source,
    netlink::name_bytes,
    ruleset::{Table, TableId},
};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const INFO_SIZE: usize = 84;
const ENTRIES_HEADER: usize = 40;

type WantsRules<'a> = &'a dyn Fn(&TableId, &str) -> bool;

/// Asking for a table creates it, so only those that the kernel lists are read.
pub(crate) fn read_all(wants_rules: WantsRules<'_>) -> Source<Vec<Table>> {
    let mut tables = None;
    for (family, file) in [(Family::V4, "ip_tables_names"), (Family::V6, "ip6_tables_names")] {
        let names = match fs::read_to_string(format!("/proc/thread-self/net/{file}")) {
            Ok(names) => names,
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) => return Err(Error::io(format!("read /proc/net/{file}"), &cause)).into(),
        };
        let tables: &mut Vec<Table> = tables.get_or_insert_default();
        for name in names.lines() {
            match read_table(family, name, wants_rules) {
                Ok(table) => tables.push(table),
                // Booted with ipv6.disable=1, an older kernel lists tables that no packet or socket can reach.
                Err(error) if error.errno() == Some(Errno::EAFNOSUPPORT) && !has_ipv6() => break,
                Err(error) => return Err(error).into(),
            }
        }
    }
    tables.map_or(Source::Absent, Source::Present)
}

fn has_ipv6() -> bool {
    Path::new("/proc/thread-self/net/if_inet6").exists()
}

pub(crate) fn read_table(family: Family, name: &str, wants_rules: WantsRules<'_>) -> Result<Table, Error> {
    let failed = |errno| Error::Kernel { action: format!("read the {family} x_tables table {name}"), errno };
    let (socket, level) = open(family).map_err(failed)?;
    let named = |size: usize| {
        let mut buffer = vec![0; size];
        buffer.iter_mut().zip(name_bytes(name).iter().take(31)).for_each(|(slot, byte)| *slot = *byte);
        buffer
    };

    for _ in 0..50 {
        let mut info = named(INFO_SIZE);
        get_option(&socket, level, GET_INFO, &mut info).map_err(failed)?;
        let word = |offset| Struct(&info).u32(offset).unwrap_or(0);
        let mut entries = named(ENTRIES_HEADER + word(80) as usize);
        entries[32..36].copy_from_slice(&word(80).to_ne_bytes());
        match get_option(&socket, level, GET_ENTRIES, &mut entries) {
            // The table was replaced between the two calls.
            Err(Errno::EAGAIN) => continue,
            other => other.map_err(failed)?,
        }
        // A replacement of the same size can still move the built-in chains.
        let mut after = named(INFO_SIZE);
        get_option(&socket, level, GET_INFO, &mut after).map_err(failed)?;
        if after == info {
            let starts =
                [0, 1, 2, 3, 4].map(|hook| (word(32) >> hook & 1 != 0).then(|| word(36 + 4 * hook) as usize));
            return blob::decode(family, name, starts, (entries, ENTRIES_HEADER), wants_rules);
        }
    }
    Err(failed(Errno::EAGAIN))
}

/// Fails with "protocol not supported" if the extension exists in other revisions only.
pub(crate) fn find_extension(family: Family, name: &str, revision: u8, is_target: bool) -> Result<(), Error> {
    let option = if family == Family::V4 { 66 } else { 68 } + i32::from(is_target);
    let mut request: Vec<u8> = name.bytes().chain([0; 29]).take(29).chain([revision]).collect();
    open(family)
        .and_then(|(socket, level)| get_option(&socket, level, option, &mut request))
        .map_err(|errno| Error::Kernel { action: format!("find {name}"), errno })
}

fn open(family: Family) -> Result<(OwnedFd, i32), Errno> {
    let (domain, level) = match family {
        Family::V4 => (AddressFamily::Inet, libc::IPPROTO_IP),
        Family::V6 => (AddressFamily::Inet6, libc::IPPROTO_IPV6),
    };
    Ok((socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?, level))
}

/// These options carry their arguments in the buffer that they fill, which no safe wrapper offers.
#[allow(unsafe_code)]
fn get_option(socket: &OwnedFd, level: i32, option: i32, buffer: &mut [u8]) -> Result<(), Errno> {
    let mut length = libc::socklen_t::try_from(buffer.len()).map_err(|_| Errno::E2BIG)?;
    // SAFETY: the kernel reads and writes at most `length` bytes, and `buffer` is that long and ours alone.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &mut length)
    };
    Errno::result(result).map(drop)
}
