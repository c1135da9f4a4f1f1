//! What the host's nftables service does to other programs' tables.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use proxyshift_kube_proxy::ProcessView;

use super::{Read, files, glob, units::Unit};

const USUAL_FILES: [&str; 3] = ["/etc/nftables.conf", "/etc/sysconfig/nftables.conf", "/etc/nftables.nft"];
const FAMILIES: [&str; 6] = ["ip", "ip6", "inet", "arp", "bridge", "netdev"];

/// Empty when the service is neither enabled nor running.
#[derive(Debug, Default)]
pub(crate) struct BootFirewall {
    /// The files that the service loads itself.
    pub loaded: Vec<PathBuf>,
    /// Those, and all that they include.
    pub files: BTreeSet<PathBuf>,
    /// Each file and line number with a `flush ruleset` that takes kube-proxy's tables.
    pub flushes: Vec<(PathBuf, usize)>,
    /// The tables that the files define, as `FAMILY NAME`.
    pub tables: BTreeSet<String>,
    /// `ExecReload` and `ExecStop`, where they flush the ruleset themselves.
    pub flushing_commands: Vec<&'static str>,
}

pub(super) fn read(root: &ProcessView) -> Read<BootFirewall> {
    let mut firewall = BootFirewall::default();
    let unit = Unit::read(root, "nftables.service")?;
    // Without a unit, another init system may load the file.
    if unit.as_ref().is_some_and(|unit| !unit.is_wanted) {
        return Ok(firewall);
    }
    let unit = unit.unwrap_or_default();
    let flushes = |key: &&str| unit.commands(key).iter().any(|command| command.contains("flush ruleset"));
    firewall.flushing_commands = ["ExecReload", "ExecStop"].into_iter().filter(flushes).collect();

    let started = unit.commands("ExecStart");
    let named = started.iter().filter_map(|command| command.split_once(" -f ")?.1.split_whitespace().next());
    firewall.loaded = named.map(PathBuf::from).collect();
    if firewall.loaded.is_empty() {
        firewall.loaded = USUAL_FILES.map(PathBuf::from).into();
    }
    let mut ahead = firewall.loaded.clone();
    while let Some(path) = ahead.pop() {
        if firewall.files.len() > glob::MOST_FILES {
            return Err(glob::too_many(&path));
        }
        if firewall.files.insert(path.clone()) {
            for pattern in firewall.scan(&path, &files::text(root, &path)?.unwrap_or_default()) {
                ahead.extend(glob::expand(root, &Path::new("/etc").join(pattern))?);
            }
        }
    }
    Ok(firewall)
}

impl BootFirewall {
    /// Returns what the file includes.
    fn scan(&mut self, path: &Path, text: &str) -> Vec<String> {
        let mut includes = Vec::new();
        for (line, number) in text.lines().zip(1..) {
            let mut quoted = false;
            let code = line.split('#').next().unwrap_or_default();
            let statements = code.split(|c| {
                quoted ^= c == '"';
                !quoted && matches!(c, ';' | '{' | '}')
            });
            for statement in statements {
                let words: Vec<_> = statement.split_whitespace().collect();
                match *words.strip_prefix(&["add"]).unwrap_or(&words) {
                    ["flush", "ruleset"] | ["flush", "ruleset", "ip" | "ip6"] => {
                        self.flushes.push((path.into(), number))
                    }
                    ["include", pattern] => includes.push(pattern.trim_matches('"').to_owned()),
                    ["table", name] => self.define("ip", name),
                    ["table", family, name] => self.define(family, name),
                    _ => {}
                }
            }
        }
        includes
    }

    fn define(&mut self, family: &str, name: &str) {
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        if is_plain && FAMILIES.contains(&family) {
            self.tables.insert(format!("{family} {name}"));
        }
    }
}
