use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::{Cache, require_root, run, tool, which};

/// Packages, each with a program that shows that it is there.
type Packages = &'static [(&'static str, &'static str)];

pub const NODE_TOOLS: Packages = &[
    ("bsdutils", "script"),
    ("ca-certificates", "update-ca-certificates"),
    ("conntrack", "conntrack"),
    ("containernetworking-plugins", "/usr/lib/cni/portmap"),
    ("curl", "curl"),
    ("dnsmasq-base", "dnsmasq"),
    ("iproute2", "ip"),
    ("ipset", "ipset"),
    ("iptables", "xtables-legacy-multi"),
    ("ipvsadm", "ipvsadm"),
    ("kmod", "modprobe"),
    ("lua5.1", "lua5.1"),
    ("nfacct", "nfacct"),
    ("nftables", "nft"),
    ("openssl", "openssl"),
    ("procps", "sysctl"),
];
pub const VM_TOOLS: Packages =
    &[("cpio", "cpio"), ("kmod", "depmod"), ("qemu-system-x86", "qemu-system-x86_64")];

/// Installs those of `packages` that are missing.
pub fn install(cache: &Cache, packages: Packages) -> Result<()> {
    let missing = || -> Vec<&str> {
        packages.iter().filter(|(_, program)| which(program).is_none()).map(|(name, _)| *name).collect()
    };
    if missing().is_empty() {
        return Ok(());
    }
    let lock = cache.lock_file("apt")?;
    lock.lock()?;
    let missing = missing();
    if !missing.is_empty() {
        let names = missing.join(" ");
        ensure!(which("apt-get").is_some(), "there is no apt-get: install the equivalents of {names}");
        require_root()?;
        eprintln!("lab: installing {names}");
        run(apt_get().arg("update"))?;
        run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing))?;
    }
    Ok(())
}

/// Unpacks a package into `dir` without installing it. `name` is asked once the package lists are fresh.
pub fn unpack(cache: &Cache, dir: &Path, name: impl FnOnce() -> Result<String>) -> Result<()> {
    let lock = cache.lock_file("apt")?;
    lock.lock()?;
    run(apt_get().arg("update"))?;
    let downloads = tempfile::tempdir()?;
    run(apt_get().arg("download").arg(name()?).current_dir(&downloads))?;
    let package = fs::read_dir(&downloads)?.next().context("apt-get downloaded nothing")??;
    run(tool("dpkg").arg("--extract").arg(package.path()).arg(dir)).map(drop)
}

/// The package of Debian's current kernel. The smaller cloud kernel has no 9p.
pub fn kernel_package() -> Result<String> {
    let depends = run(tool("apt-cache").args(["depends", "linux-image-amd64"]).env("LC_ALL", "C"))?;
    let name = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
    name.map(str::to_owned).context("apt does not know linux-image-amd64: the VM needs Debian on x86-64")
}

fn apt_get() -> Command {
    let mut command = tool("apt-get");
    command.args(["-qq", "-o", "DPkg::Lock::Timeout=300"]).env("DEBIAN_FRONTEND", "noninteractive");
    command
}
