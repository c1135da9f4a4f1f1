//! The programs that kube-proxy and the host would run.

use std::{
    fmt,
    io::ErrorKind,
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use proxyshift_kernel::confined;
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{Observation, clipped, printable};

use super::{Read, Unreadable, files};

pub(crate) const SKIP_KERNEL_CHECK: &str = "KUBE_PROXY_NFTABLES_SKIP_KERNEL_VERSION_CHECK";
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Never run: `iptables` may be a wrapper that settles on a backend for good, by the rules that it sees.
const LOOKED_FOR: [&str; 4] = ["iptables", "iptables-save", "iptables-restore", "ipset"];

/// nft's stable releases have a fourth part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(pub [u32; 4]);

#[derive(Clone, Debug, Default)]
pub(crate) enum Nft {
    #[default]
    Absent,
    Works(PathBuf, Version),
    Fails(String),
    Untried(String),
}

/// What kube-proxy finds around it.
#[derive(Debug, Default)]
pub(crate) struct Surroundings {
    pub nft: Nft,
    /// Those of iptables's and ipset's programs that are not on its `PATH`.
    pub lacks: Vec<&'static str>,
    pub has_skip_variable: bool,
}

impl Surroundings {
    pub(super) fn read(observation: &Observation, uses_nft: bool) -> Option<Read<Surroundings>> {
        let process = match observation {
            Observation::Absent => return None,
            Observation::Unknown(reason) => Err(Unreadable::Proxy(reason.clone())),
            Observation::Running(proxy) => proxy.process.as_ref().ok_or(Unreadable::ProxyProcess),
        };
        Some(process.and_then(|process| {
            let view =
                ProcessView::open(process).map_err(|error| Unreadable::ProxyFiles(error.to_string()))?;
            Ok(Surroundings {
                nft: view.which("nft").filter(|_| uses_nft).map_or(Nft::Absent, |path| Nft::ask(&view, path)),
                lacks: LOOKED_FOR.into_iter().filter(|program| view.which(program).is_none()).collect(),
                has_skip_variable: view.variable(SKIP_KERNEL_CHECK).is_some_and(|value| !value.is_empty()),
            })
        }))
    }
}

impl Nft {
    pub(super) fn of_host(root: &ProcessView) -> Nft {
        let mut paths = HOST_PATH.split(':').map(|directory| Path::new(directory).join("nft"));
        paths.find(|path| files::is_file(root, path)).map_or(Nft::Absent, |path| Nft::ask(root, path))
    }

    fn ask(root: &ProcessView, path: PathBuf) -> Nft {
        let shown = printable(&path.to_string_lossy()).to_string();
        let Some(program) = only_roots(root, &path) else {
            return Nft::Untried(format!("{shown} was not run, since others than root can change it"));
        };
        let mut command = Command::new(program);
        command.arg0(&path).arg("--version").env_clear().env("PATH", HOST_PATH);
        // A snap's programs find their libraries this way.
        if let Some(directories) = root.variable("LD_LIBRARY_PATH") {
            let safe = directories.split(':').filter_map(|directory| only_roots(root, Path::new(directory)));
            command.env("LD_LIBRARY_PATH", std::env::join_paths(safe).unwrap_or_default());
        }
        match confined::run(command, &root.root(), TIME_LIMIT) {
            Ok((status, output)) => {
                let said = clipped(output.lines().next().unwrap_or_default(), 200);
                match Version::parse(&output) {
                    Some(version) if status.success() => Nft::Works(path, version),
                    _ => Nft::Fails(format!(
                        "`{shown} --version` ended with {status}, and said \"{}\"",
                        printable(&said)
                    )),
                }
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Nft::Fails(format!("{shown} lacks its interpreter"))
            }
            Err(error) => Nft::Untried(format!("cannot run {shown}: {error}")),
        }
    }
}

/// Where `path` leads, if nobody but root can change or replace what is there.
fn only_roots(root: &ProcessView, path: &Path) -> Option<PathBuf> {
    const STICKY: u32 = 0o1000;
    let found = root.resolve(path).ok()?.path;
    let is_safe = |step: &Path| {
        files::outside(root, step).metadata().is_ok_and(|metadata| {
            let shields_entries = step != found && metadata.mode() & STICKY != 0;
            metadata.uid() == 0 && (metadata.mode() & 0o022 == 0 || shields_entries)
        })
    };
    found.ancestors().all(is_safe).then(|| found.clone())
}

impl Version {
    /// From `nftables v1.0.6 (Lester Gooch #5)`.
    pub fn parse(output: &str) -> Option<Version> {
        let numbers =
            output.split_once("nftables v")?.1.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut version = [0; 4];
        for (part, number) in version.iter_mut().zip(numbers.split('.')) {
            *part = number.parse().ok()?;
        }
        Some(Version(version))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [major, minor, patch, 0] => write!(f, "{major}.{minor}.{patch}"),
            [major, minor, patch, stable] => write!(f, "{major}.{minor}.{patch}.{stable}"),
        }
    }
}
