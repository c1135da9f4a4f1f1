use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Cache, debian};

/// Debian's containerd and runc. They are unpacked, since installing starts a service.
pub fn containerd(cache: &Cache) -> Result<Vec<PathBuf>> {
    let root = cache.entry("containerd", |dir| {
        ["containerd", "runc"].into_iter().try_for_each(|name| debian::unpack(cache, dir, || Ok(name.into())))
    })?;
    ["containerd", "containerd-shim-runc-v2", "ctr", "runc"].iter().map(|name| find(&root, name)).collect()
}

/// A busybox that needs no library.
pub fn busybox(cache: &Cache) -> Result<PathBuf> {
    let root = cache.entry("busybox", |dir| debian::unpack(cache, dir, || Ok("busybox-static".into())))?;
    find(&root, "busybox")
}

fn find(root: &Path, name: &str) -> Result<PathBuf> {
    let mut places = ["usr/bin", "usr/sbin", "bin"].iter().map(|dir| root.join(dir).join(name));
    places.find(|path| path.exists()).with_context(|| format!("{} holds no {name}", root.display()))
}
