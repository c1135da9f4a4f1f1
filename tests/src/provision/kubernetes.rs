use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use super::{Cache, download::Official, run, tool, which};

/// The Kubernetes release that the lab installs.
pub const RELEASE: &str = "1.34.3";
/// Earlier releases of kube-proxy, installed when a test first asks for one.
pub const OLDER_RELEASES: [&str; 3] = ["1.31.4", "1.32.3", "1.33.4"];
pub const PROGRAMS: [&str; 5] =
    ["kube-proxy", "kube-apiserver", "kube-controller-manager", "kubectl", "etcd"];
/// What only a cluster with kubelets needs.
pub const CLUSTER_PROGRAMS: [&str; 3] = ["kubeadm", "kubelet", "kube-scheduler"];

pub fn program(cache: &Cache, name: &str) -> Result<PathBuf> {
    if let Some(path) = which(name) {
        return Ok(path);
    }
    let mut packages =
        ["server", "node", "client"].map(|part| format!("kubernetes-{part}={RELEASE}")).to_vec();
    packages.push("etcd".into());
    let dir =
        cache.entry(&format!("kubernetes-{RELEASE}"), |dir| install(dir, &packages, &PROGRAMS, RELEASE))?;
    let program = dir.join("bin").join(name);
    if program.exists() {
        return Ok(program);
    }
    // conda-forge's packages hold every program; the official releases come one at a time.
    let dir = cache.entry(&format!("official-{name}-{RELEASE}"), |dir| {
        fs::create_dir_all(dir)?;
        Official::SITES.install(name, RELEASE, dir)
    })?;
    Ok(dir.join(name))
}

pub fn kube_proxy(cache: &Cache, release: &str) -> Result<PathBuf> {
    let numbers: Vec<_> = release.split('.').map(str::parse::<u16>).collect();
    ensure!(matches!(numbers[..], [Ok(_), Ok(_), Ok(_)]), "{release:?} is not a release such as {RELEASE}");
    let packages = [format!("kubernetes-node={release}")];
    let dir = cache
        .entry(&format!("kube-proxy-{release}"), |dir| install(dir, &packages, &["kube-proxy"], release))?;
    Ok(dir.join("bin/kube-proxy"))
}

/// Puts `programs` in `dir/bin`: from conda-forge's `packages` if possible, else from their makers.
fn install(dir: &Path, packages: &[String], programs: &[&str], release: &str) -> Result<()> {
    if from_conda(dir, packages) {
        return Ok(());
    }
    let bin = dir.join("bin");
    fs::create_dir_all(&bin)?;
    programs.iter().try_for_each(|name| Official::SITES.install(name, release, &bin))
}

/// Whether conda-forge's `packages` could be put in `dir`.
pub(super) fn from_conda(dir: &Path, packages: &[String]) -> bool {
    let Some(conda) = ["micromamba", "conda"].into_iter().find(|name| which(name).is_some()) else {
        return false;
    };
    let options =
        ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
    run(tool(conda).args(options).arg(dir).args(packages))
        .inspect_err(|error| eprintln!("lab: {error:#}\nlab: trying the official releases instead"))
        .is_ok()
}
