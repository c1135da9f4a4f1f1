//! kube-proxy's objects in the files that the host loads at a boot or a reload.

mod contents;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

pub(crate) use contents::Saved;
use proxyshift_kube_proxy::ProcessView;

use super::{Read, files, glob, units::Unit};

/// The services that distributions have for this, and what those load.
const LOADERS: [(&str, &str); 6] = [
    ("netfilter-persistent", "/etc/iptables/rules.v[46] /etc/iptables/ipsets"),
    (
        "iptables iptables-restore",
        "/etc/sysconfig/iptables /etc/iptables/iptables.rules /etc/iptables/rules-save \
         /var/lib/iptables/rules-save /etc/systemd/scripts/ip[46]save",
    ),
    (
        "ip6tables ip6tables-restore",
        "/etc/sysconfig/ip6tables /etc/iptables/ip6tables.rules /etc/iptables/rules6-save \
         /var/lib/ip6tables/rules-save",
    ),
    ("ufw", "/etc/ufw/*.rules"),
    ("ipset", "/etc/sysconfig/ipset /etc/sysconfig/ipset.d/* /etc/ipset.conf /etc/iptables/ipsets"),
    ("ipvsadm", "/etc/sysconfig/ipvsadm /etc/ipvsadm.rules"),
];
/// Where people put a restore command of their own.
const SCRIPTS: &str = "/etc/rc.local /etc/rc.d/rc.local /etc/network/interfaces /etc/network/interfaces.d/* \
    /etc/network/if-*up.d/* /etc/networkd-dispatcher/*.d/* /etc/NetworkManager/dispatcher.d/* /etc/crontab \
    /etc/cron.d/* /var/spool/cron/root /var/spool/cron/crontabs/root /etc/systemd/system/*.wants/*.service";

/// Each file that holds anything of kube-proxy's, or virtual servers. `nft_files` are loaded too.
pub(super) fn read(root: &ProcessView, nft_files: BTreeSet<PathBuf>) -> Read<Vec<(PathBuf, Saved)>> {
    let mut paths = nft_files;
    for (services, patterns) in LOADERS {
        let mut units = Vec::new();
        for service in services.split(' ') {
            units.extend(Unit::read(root, &format!("{service}.service"))?);
        }
        // Without a unit, another init system may load them.
        if units.is_empty() || units.iter().any(|unit| unit.is_wanted) {
            for pattern in patterns.split_whitespace() {
                paths.extend(glob::expand(root, Path::new(pattern))?);
            }
        }
    }
    // Most of these have nothing to do with rules, so one that cannot be read stops nothing.
    let scripts =
        SCRIPTS.split_whitespace().flat_map(|pattern| glob::expand(root, Path::new(pattern))).flatten();
    for text in scripts.filter_map(|script| files::text(root, &script).ok().flatten()) {
        paths.extend(text.lines().flat_map(restored_by));
    }
    let mut found = Vec::new();
    for path in paths {
        let saved = Saved::from_lines(files::lines(root, &path)?)?;
        found.extend((!saved.is_empty()).then_some((path, saved)));
    }
    Ok(found)
}

/// The files on a line that runs a restore command.
fn restored_by(line: &str) -> Vec<PathBuf> {
    let code = line.split('#').next().unwrap_or_default();
    let words = Vec::from_iter(code.split(|c: char| c.is_whitespace() || "<=;|&'\"".contains(c)));
    let runs = |program: &str| words.iter().any(|word| word.rsplit('/').next() == Some(program));
    let restores = words.iter().any(|word| word.contains("tables") && word.ends_with("-restore"))
        || ["ipset", "ipvsadm", "ipvsadm-restore", "nft"].into_iter().any(runs);
    let is_data = |word: &&str| {
        word.starts_with('/')
            && !word.contains("bin/")
            && !["/proc/", "/sys/"].iter().any(|it| word.starts_with(it))
    };
    words.iter().copied().filter(|_| restores).filter(is_data).map(PathBuf::from).collect()
}
