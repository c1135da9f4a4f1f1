//! Addresses that are on no link now, perhaps, and arrive at a failover.

mod keepalived;
mod kube_vip;

use std::{net::IpAddr, path::PathBuf};

use proxyshift_kube_proxy::ProcessView;

use super::{Read, kubelet::Manifest, processes};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FailoverAddress {
    pub address: IpAddr,
    pub link: Option<String>,
    /// Where it is configured.
    pub file: PathBuf,
}

/// Sorted, each address once. Those that the node holds just now are among them.
pub(super) fn read(
    root: &ProcessView,
    static_pods: &[Read<(PathBuf, Manifest)>],
) -> Read<Vec<FailoverAddress>> {
    let mut found = keepalived::addresses(root, processes::named("keepalived"))?;
    for (file, manifest) in static_pods.iter().flatten() {
        if let Manifest::Pod(pod) = manifest {
            found.extend(kube_vip::addresses(file, pod));
        }
    }
    found.sort();
    found.dedup_by_key(|found| found.address);
    Ok(found)
}

/// With or without a prefix length.
fn address(word: &str) -> Option<IpAddr> {
    word.split('/').next()?.trim().parse().ok()
}
