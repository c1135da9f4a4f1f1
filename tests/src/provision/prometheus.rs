use std::path::PathBuf;

use anyhow::Result;

use super::{Cache, debian};

/// The directory of Debian's `prometheus` and `promtool`. They are unpacked, since installing starts a service.
pub fn prometheus() -> Result<PathBuf> {
    let cache = Cache::open()?;
    let root = cache.entry("prometheus", |dir| {
        debian::unpack(&cache, dir, || Ok("prometheus".into()))?;
        if !dir.join("usr/bin/promtool").exists() {
            // Later releases of Debian package it apart.
            debian::unpack(&cache, dir, || Ok("promtool".into()))?;
        }
        Ok(())
    })?;
    Ok(root.join("usr/bin"))
}

/// Debian's node_exporter, unpacked likewise.
pub fn node_exporter() -> Result<PathBuf> {
    let cache = Cache::open()?;
    let root = cache.entry("node-exporter", |dir| {
        debian::unpack(&cache, dir, || Ok("prometheus-node-exporter".into()))
    })?;
    Ok(root.join("usr/bin/prometheus-node-exporter"))
}
