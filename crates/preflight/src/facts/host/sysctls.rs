//! IPv4 settings that a mode turns on by the way: as they are now, and as the next boot leaves them.

use std::{collections::BTreeMap, fs, path::PathBuf};

use proxyshift_kube_proxy::ProcessView;

use super::{Read, files, glob};

/// A file hides those of the same name in the directories before its own.
const DIRECTORIES: [&str; 5] =
    ["/lib/sysctl.d", "/usr/lib/sysctl.d", "/usr/local/lib/sysctl.d", "/run/sysctl.d", "/etc/sysctl.d"];

/// What the sysctl files assign, in order. Names are written with dots.
#[derive(Debug, Default)]
pub(crate) struct BootSysctls(Vec<(String, bool)>);

impl BootSysctls {
    pub(super) fn read(root: &ProcessView) -> Read<BootSysctls> {
        let mut by_name = BTreeMap::new();
        for directory in DIRECTORIES {
            let paths = files::list(root, directory)?
                .into_iter()
                .filter(|path| files::has_extension(path, &["conf"]));
            by_name.extend(paths.map(|path| (path.file_name().map(ToOwned::to_owned), path)));
        }
        // systemd reads sysctl.conf only through a link, 99-sysctl.conf, so later names win over it.
        by_name.entry(Some("99-sysctl.conf".into())).or_insert(PathBuf::from("/etc/sysctl.conf"));
        let mut assigned = Vec::new();
        for path in by_name.values() {
            let text = files::text(root, path)?.unwrap_or_default();
            assigned.extend(text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| {
                let is_on = value.split_whitespace().next().is_some_and(|value| value != "0");
                (name.trim().trim_start_matches('-').replace('/', "."), is_on)
            }));
        }
        Ok(BootSysctls(assigned))
    }

    /// `names` are those of one setting. A pattern counts only where no file names the setting itself.
    pub fn is_on(&self, names: &[&str]) -> Option<bool> {
        let last = |fits: fn(&[u8], &[u8]) -> bool| {
            let is_meant = |given: &str| names.iter().any(|name| fits(given.as_bytes(), name.as_bytes()));
            self.0.iter().rev().find_map(|(given, is_on)| is_meant(given).then_some(*is_on))
        };
        last(|given, name| given == name).or_else(|| last(glob::fits))
    }
}

/// The present value of `net.ipv4.conf.LINK.NAME` for each link, and for `all` and `default`.
pub(super) fn by_link(name: &str) -> BTreeMap<String, u32> {
    let links = fs::read_dir("/proc/sys/net/ipv4/conf").into_iter().flatten().flatten();
    let value = |link: &fs::DirEntry| fs::read_to_string(link.path().join(name)).ok()?.trim().parse().ok();
    links.filter_map(|link| Some((link.file_name().to_string_lossy().into_owned(), value(&link)?))).collect()
}
