//! Finds or installs the programs that the lab runs.

mod actionlint;
mod cache;
mod debian;
mod download;
mod helm;
mod kernel;
mod kubernetes;
mod prometheus;
mod runtime;

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub use actionlint::actionlint;
use anyhow::{Context, Result, ensure};
pub(crate) use cache::Cache;
pub(crate) use download::go_arch;
pub use helm::helm;
pub(crate) use kernel::GuestKernel;
pub use kubernetes::{OLDER_RELEASES, RELEASE};
pub use prometheus::{node_exporter, prometheus};

/// Where Debian keeps its programs. `sudo` and `su` do not always put all of it on PATH.
pub(crate) const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Fails, saying what to do, unless this process is root.
pub fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the lab needs root: it makes network namespaces and installs missing Debian packages.\n\
         Run it as: sudo -E env \"PATH=$PATH\" cargo lab ..."
    );
    Ok(())
}

/// The tools that every node needs: `ip`, `nft`, `iptables` and their kin.
pub fn node_tools() -> Result<()> {
    require_root()?;
    debian::install(&Cache::open()?, debian::NODE_TOOLS)
}

/// The paths of kube-proxy, kube-apiserver, kubectl and etcd.
pub fn kubernetes() -> Result<Vec<PathBuf>> {
    let cache = Cache::open()?;
    kubernetes::PROGRAMS.iter().map(|name| kubernetes::program(&cache, name)).collect()
}

/// The paths of all that a [`crate::Cluster`] runs.
pub fn cluster() -> Result<Vec<PathBuf>> {
    let cache = Cache::open()?;
    let mut programs = kubernetes()?;
    for name in kubernetes::CLUSTER_PROGRAMS {
        programs.push(kubernetes::program(&cache, name)?);
    }
    programs.extend(runtime::containerd(&cache)?);
    programs.extend([runtime::busybox(&cache)?, helm()?]);
    Ok(programs)
}

/// Debian's Chromium, as `chromium`.
pub fn browser() -> Result<()> {
    debian::install(&Cache::open()?, &[("chromium", "chromium")])
}

/// The path of one release of kube-proxy, such as `1.31.4`.
pub fn kube_proxy(release: &str) -> Result<PathBuf> {
    kubernetes::kube_proxy(&Cache::open()?, release)
}

/// QEMU, Debian's kernel and an initramfs.
pub fn vm() -> Result<()> {
    GuestKernel::provide(&Cache::open()?).map(drop)
}

/// Whether this machine's kernel has IPVS at hand. The lab does not load it here.
pub fn host_has_ipvs() -> bool {
    Path::new("/proc/net/ip_vs").exists()
}

pub(crate) fn which(name: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let dirs = env::split_paths(&path).chain(env::split_paths(SYSTEM_PATH));
    dirs.filter(|dir| dir.is_absolute()).map(|dir| dir.join(name)).find(|file| file.is_file())
}

fn tool(name: &str) -> Command {
    let mut command = Command::new(which(name).unwrap_or_else(|| name.into()));
    command.stdin(Stdio::null());
    command
}

/// Runs a command to its end and gives its standard output.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
