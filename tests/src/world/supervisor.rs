//! The two processes above a world's server. When the server ends, so does the world's PID 1; the kernel
//! then kills every other process, which frees the mounts and the network namespaces.

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::wait::wait,
    unistd::Pid,
};

const NO_NAMESPACES: &str = "cannot make namespaces: the lab needs root with CAP_SYS_ADMIN and CAP_NET_ADMIN";

/// Stays outside the world, to remove its directory and cgroups afterwards.
pub fn supervise(dir: &Path) -> Result<()> {
    // A wrong argument must never cost a directory.
    let is_own =
        dir.to_string_lossy().starts_with("/tmp/proxyshift-lab-") && dir.parent() == Some(Path::new("/tmp"));
    ensure!(is_own, "{} is not a lab's directory", dir.display());
    let outcome = unshare(CloneFlags::CLONE_NEWPID)
        .context(NO_NAMESPACES)
        .and_then(|()| Ok(Command::new(env::current_exe()?).arg("init").arg(dir).status()?));
    let cgroups = super::cgroups::remove(dir.file_name().unwrap_or_default());
    fs::remove_dir_all(dir)?;
    outcome.and(cgroups)
}

/// PID 1.
pub fn init(dir: &Path) -> Result<()> {
    ensure!(std::process::id() == 1, "this must be the first process of a new PID namespace");
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET).context(NO_NAMESPACES)?;
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    for (kind, target, options) in
        [("proc", "/proc", none), ("sysfs", "/sys", none), ("tmpfs", "/run", Some("mode=755"))]
    {
        mount(Some(kind), target, Some(kind), MsFlags::empty(), options)
            .with_context(|| format!("cannot mount {target}"))?;
    }
    let server = Command::new("/proc/self/exe").arg("serve").arg(dir).spawn()?.id();
    while wait()?.pid() != Some(Pid::from_raw(server.try_into()?)) {}
    Ok(())
}
