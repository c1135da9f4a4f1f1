//! What the host's nftables service does to other programs' tables.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use proxyshift_kube_proxy::ProcessView;

use super::{Read, files};

const USUAL_FILES: [&str; 3] = ["/etc/nftables.conf", "/etc/sysconfig/nftables.conf", "/etc/nftables.nft"];
const UNIT_DIRECTORIES: [&str; 3] = ["/etc/systemd/system", "/usr/lib/systemd/system", "/lib/systemd/system"];
const UNIT: &str = "nftables.service";
const FAMILIES: [&str; 6] = ["ip", "ip6", "inet", "arp", "bridge", "netdev"];
const MOST_FILES: usize = 200;

/// Empty when the service is neither enabled nor running.
#[derive(Debug, Default)]
pub(crate) struct BootFirewall {
    /// The files that the service loads itself.
    pub loaded: Vec<PathBuf>,
    /// Each file and line number with a `flush ruleset` that takes kube-proxy's tables.
    pub flushes: Vec<(PathBuf, usize)>,
    /// The tables that the files define, as `FAMILY NAME`.
    pub tables: BTreeSet<String>,
    /// `ExecReload` and `ExecStop`, where they flush the ruleset themselves.
    pub flushing_commands: Vec<&'static str>,
}

pub(super) fn read(root: &ProcessView) -> Read<BootFirewall> {
    let mut firewall = BootFirewall::default();
    let unit = unit(root)?;
    // Without a unit, another init system may load the file.
    if unit.is_some() && !is_wanted(root)? {
        return Ok(firewall);
    }
    let unit = unit.unwrap_or_default();
    let flushes = |key: &&str| commands(&unit, key).iter().any(|command| command.contains("flush ruleset"));
    firewall.flushing_commands = ["ExecReload", "ExecStop"].into_iter().filter(flushes).collect();

    let started = commands(&unit, "ExecStart");
    let named = started.iter().filter_map(|command| command.split_once(" -f ")?.1.split_whitespace().next());
    firewall.loaded = named.map(PathBuf::from).collect();
    if firewall.loaded.is_empty() {
        firewall.loaded = USUAL_FILES.map(PathBuf::from).into();
    }
    let (mut ahead, mut seen) = (firewall.loaded.clone(), BTreeSet::new());
    while let Some(path) = ahead.pop() {
        if seen.len() > MOST_FILES {
            return Err(files::unreadable(&path, format!("more than {MOST_FILES} files are included")));
        }
        if seen.insert(path.clone()) {
            for pattern in firewall.scan(&path, &files::text(root, &path)?.unwrap_or_default()) {
                ahead.extend(expand(root, &Path::new("/etc").join(pattern))?);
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

/// The unit's text, followed by that of its drop-in files.
fn unit(root: &ProcessView) -> Read<Option<String>> {
    let mut paths = UNIT_DIRECTORIES.iter().map(|directory| Path::new(directory).join(UNIT));
    let Some(path) = paths.find(|path| root.resolve(path).is_ok()) else { return Ok(None) };
    let mut drop_ins = files::list(root, format!("{}/{UNIT}.d", UNIT_DIRECTORIES[0]))?;
    drop_ins.retain(|path| files::has_extension(path, &["conf"]));
    let texts = [path]
        .into_iter()
        .chain(drop_ins)
        .map(|path| Ok(files::text(root, &path)?.unwrap_or_default() + "\n"));
    texts.collect::<Read<String>>().map(Some)
}

fn is_wanted(root: &ProcessView) -> Read<bool> {
    // These are symlinks, which need not lead anywhere.
    let holds = |directory: &Path, name: &str| {
        root.list(directory).is_ok_and(|names| names.iter().any(|found| found == name))
    };
    let targets = files::list(root, UNIT_DIRECTORIES[0])?;
    Ok(targets.iter().any(|path| files::has_extension(path, &["wants", "requires"]) && holds(path, UNIT))
        || holds(Path::new("/run/systemd/units"), &format!("invocation:{UNIT}")))
}

/// An empty assignment drops those before it.
fn commands<'a>(unit: &'a str, key: &str) -> Vec<&'a str> {
    let settings = unit.lines().rev().filter_map(|line| line.split_once('='));
    let values = settings.filter(|(name, _)| name.trim() == key).map(|(_, value)| value.trim());
    values.take_while(|value| !value.is_empty()).collect()
}

/// Follows one `*` in the file's name.
fn expand(root: &ProcessView, pattern: &Path) -> Read<Vec<PathBuf>> {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let wanted = name(pattern);
    let (Some(directory), Some((start, end))) = (pattern.parent(), wanted.split_once('*')) else {
        return Ok(vec![pattern.into()]);
    };
    let fits = |name: String| !name.starts_with('.') && name.starts_with(start) && name.ends_with(end);
    Ok(files::list(root, directory)?.into_iter().filter(|path| fits(name(path))).collect())
}
