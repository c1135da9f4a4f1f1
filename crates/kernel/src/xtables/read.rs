use std::{
    collections::BTreeMap,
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
use serde::{Deserialize, Serialize};

use super::{blob, extensions::Struct};
use crate::{
    Error, Source,
    netlink::name_bytes,
    ruleset::{Table, TableId},
};

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const INFO_SIZE: usize = 84;
/// Offsets in `ipt_getinfo`.
const HOOKS: usize = 32;
const STARTS: usize = 36;
const COUNT: usize = 76;
const SIZE: usize = 80;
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
    let raw = read_raw(family, name)?;
    blob::decode(family, name, raw.starts(), (raw.buffer, ENTRIES_HEADER), wants_rules)
}

/// A table as the kernel gives it: its `ipt_getinfo` and its `ipt_get_entries`.
#[derive(Serialize, Deserialize)]
pub(super) struct Raw {
    info: Vec<u8>,
    buffer: Vec<u8>,
}

impl Raw {
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }

    pub fn entries(&self) -> &[u8] {
        &self.buffer[ENTRIES_HEADER..]
    }

    /// The offset of each built-in chain that the table has, in hook order.
    pub fn starts(&self) -> [Option<usize>; 5] {
        let has = |hook| word(&self.info, HOOKS) >> hook & 1 != 0;
        [0, 1, 2, 3, 4].map(|hook| has(hook).then(|| word(&self.info, STARTS + 4 * hook) as usize))
    }

    /// `moved` says where the built-in chains' first entries are now, and where their policies.
    pub fn with_entries(&self, entries: &[u8], count: u32, moved: [&BTreeMap<usize, usize>; 2]) -> Raw {
        let offset = |slot: usize| {
            let old = word(&self.info, STARTS + 4 * slot);
            moved[slot / 5].get(&(old as usize)).map_or(old, |&new| new as u32)
        };
        let words = (0..10).map(offset).chain([count, entries.len() as u32]);
        Raw {
            info: self.info[..STARTS].iter().copied().chain(words.flat_map(u32::to_ne_bytes)).collect(),
            buffer: [&[0; ENTRIES_HEADER], entries].concat(),
        }
    }
}

fn word(info: &[u8], offset: usize) -> u32 {
    Struct(info).u32(offset).unwrap_or(0)
}

fn named(name: &str, size: usize) -> Vec<u8> {
    let mut buffer = vec![0; size];
    buffer.iter_mut().zip(name_bytes(name).iter().take(31)).for_each(|(slot, byte)| *slot = *byte);
    buffer
}

fn info(socket: &OwnedFd, level: i32, name: &str) -> Result<Vec<u8>, Errno> {
    let mut info = named(name, INFO_SIZE);
    get_option(socket, level, GET_INFO, &mut info).map(|()| info)
}

pub(super) fn read_raw(family: Family, name: &str) -> Result<Raw, Error> {
    let failed = |errno| Error::Kernel { action: format!("read the {family} x_tables table {name}"), errno };
    let (socket, level) = open(family).map_err(failed)?;
    for _ in 0..50 {
        let before = info(&socket, level, name).map_err(failed)?;
        let mut buffer = named(name, ENTRIES_HEADER + word(&before, SIZE) as usize);
        buffer[32..36].copy_from_slice(&word(&before, SIZE).to_ne_bytes());
        match get_option(&socket, level, GET_ENTRIES, &mut buffer) {
            // The table was replaced between the two calls.
            Err(Errno::EAGAIN) => continue,
            other => other.map_err(failed)?,
        }
        // A replacement of the same size can still move the built-in chains.
        if info(&socket, level, name).map_err(failed)? == before {
            return Ok(Raw { info: before, buffer });
        }
    }
    Err(failed(Errno::EAGAIN))
}

/// Takes no lock, so it is only for a twin.
#[allow(unsafe_code)]
pub(super) fn replace(family: Family, name: &str, table: &Raw) -> Result<(), Error> {
    const REPLACE: i32 = 64;
    let failed = |errno| Error::Kernel { action: format!("copy the {family} x_tables table {name}"), errno };
    if table.info.len() != INFO_SIZE || table.buffer.len() < ENTRIES_HEADER {
        return Err(failed(Errno::EINVAL));
    }
    let (socket, level) = open(family).map_err(failed)?;
    let old_count = word(&info(&socket, level, name).map_err(failed)?, COUNT);
    let mut old_counters = vec![[0_u64; 2]; old_count as usize];
    let info = &table.info;
    // An `ipt_replace`.
    let mut request =
        [&info[..STARTS], &info[COUNT..], &info[STARTS..COUNT], &old_count.to_ne_bytes()].concat();
    request.extend((old_counters.as_mut_ptr() as usize).to_ne_bytes());
    request.resize(request.len().next_multiple_of(align_of::<u64>()), 0);
    request.extend(table.entries());
    let length = libc::socklen_t::try_from(request.len()).map_err(|_| failed(Errno::E2BIG))?;
    // SAFETY: the kernel reads `length` bytes, and writes `old_count` counters to `old_counters`, which lives on.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, REPLACE, request.as_ptr().cast(), length) };
    Errno::result(result).map(drop).map_err(failed)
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
