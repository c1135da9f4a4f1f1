//! The address lists of the `recent` match, in either iptables backend.

use std::{fs, io::Write, net::IpAddr, path::PathBuf};

use crate::Error;

fn path(list: &str) -> Result<PathBuf, Error> {
    match list.contains('/') {
        true => Err(Error::Malformed("the name of a recent list")),
        false => Ok(PathBuf::from("/proc/thread-self/net/xt_recent").join(list)),
    }
}

/// Each address, and when it was last seen, in ticks of the kernel's clock.
pub fn read(list: &str) -> Result<Vec<(IpAddr, u64)>, Error> {
    let text = fs::read_to_string(path(list)?)
        .map_err(|cause| Error::io(format!("read the recent list {list}"), &cause))?;
    Ok(text.lines().filter_map(entry).collect())
}

fn entry(line: &str) -> Option<(IpAddr, u64)> {
    let mut words = line.split(' ');
    let address = words.next()?.strip_prefix("src=")?.parse().ok()?;
    Some((address, words.skip_while(|word| *word != "last_seen:").nth(1)?.parse().ok()?))
}

/// Notes an address as seen now.
pub fn add(list: &str, address: IpAddr) -> Result<(), Error> {
    proxyshift_crash_points::before("add to a recent list");
    let write =
        |path| fs::File::options().write(true).open(path)?.write_all(format!("+{address}\n").as_bytes());
    write(path(list)?).map_err(|cause| Error::io(format!("add to the recent list {list}"), &cause))
}
