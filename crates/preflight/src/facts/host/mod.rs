//! The host's kernel, programs and files.

pub(crate) mod cni;
pub(crate) mod failover;
mod files;
pub(crate) mod firewall;
mod glob;
pub(crate) mod kubelet;
mod processes;
pub(crate) mod programs;
mod routes;
pub(crate) mod saved;
pub(crate) mod sysctls;
mod units;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use ipnet::IpNet;
use proxyshift_kernel::features::kernel_release;
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{Mode, Observation, printable};

use self::programs::{Nft, Surroundings};

pub(crate) type Read<T> = Result<T, Unreadable>;

/// Why a fact is missing.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("cannot read {}: {}", printable(&path.to_string_lossy()), printable(cause))]
    File { path: PathBuf, cause: String },
    #[error("{0}")]
    Proxy(String),
    #[error("kube-proxy's process cannot be seen")]
    ProxyProcess,
    #[error("cannot see kube-proxy's files: {0}")]
    ProxyFiles(String),
}

/// For a finding's text.
impl From<&Unreadable> for String {
    fn from(problem: &Unreadable) -> String {
        problem.to_string()
    }
}

#[derive(Debug)]
pub(crate) struct HostFacts {
    pub kernel: Result<String, proxyshift_kernel::Error>,
    /// `None` when no kube-proxy runs.
    pub surroundings: Option<Read<Surroundings>>,
    pub nft: Nft,
    pub static_pods: Vec<Read<(PathBuf, kubelet::Manifest)>>,
    pub networks: Vec<Read<cni::Network>>,
    pub firewall: Read<firewall::BootFirewall>,
    pub saved: Read<Vec<(PathBuf, saved::Saved)>>,
    pub metallb: bool,
    pub kube_vip: bool,
    /// `FELIX_NFTABLESMODE`, where Calico is given it.
    pub felix_nftables_mode: Option<String>,
    pub failover_addresses: Read<Vec<failover::FailoverAddress>>,
    /// Read only when leaving a mode that sets some.
    pub boot_sysctls: Option<Read<sysctls::BootSysctls>>,
    /// By link. Read only when leaving iptables mode.
    pub route_localnet: BTreeMap<String, u32>,
    /// By link. Read only when leaving ipvs mode.
    pub arp_ignore: BTreeMap<String, u32>,
    /// Read only when leaving ipvs mode.
    pub routes: Option<Read<Vec<IpNet>>>,
}

impl Default for HostFacts {
    fn default() -> HostFacts {
        HostFacts {
            kernel: kernel_release(),
            surroundings: None,
            nft: Nft::Absent,
            static_pods: Vec::new(),
            networks: Vec::new(),
            firewall: Ok(Default::default()),
            saved: Ok(Vec::new()),
            metallb: false,
            kube_vip: false,
            felix_nftables_mode: None,
            failover_addresses: Ok(Vec::new()),
            boot_sysctls: None,
            route_localnet: BTreeMap::new(),
            arp_ignore: BTreeMap::new(),
            routes: None,
        }
    }
}

impl HostFacts {
    /// `now` are the modes that serve.
    pub fn gather(host_root: &Path, target: Mode, observation: &Observation, now: &[Mode]) -> HostFacts {
        let uses_nft = target == Mode::Nftables || now.contains(&Mode::Nftables);
        let leaves = |mode| target != mode && now.contains(&mode);
        let by_link = |mode, name| if leaves(mode) { sysctls::by_link(name) } else { BTreeMap::new() };
        let live = HostFacts {
            surroundings: Surroundings::read(observation, uses_nft),
            felix_nftables_mode: processes::named("calico-node")
                .find_map(|one| one.variable("FELIX_NFTABLESMODE")),
            routes: leaves(Mode::Ipvs).then(routes::read),
            route_localnet: by_link(Mode::Iptables, "route_localnet"),
            arp_ignore: by_link(Mode::Ipvs, "arp_ignore"),
            ..HostFacts::default()
        };
        match ProcessView::of_root(host_root) {
            Ok(root) => {
                let static_pods = kubelet::static_pods(&root, &kubelet::arguments());
                let firewall = firewall::read(&root);
                let nft_files = firewall.as_ref().map(|firewall| firewall.files.clone()).unwrap_or_default();
                HostFacts {
                    nft: if target == Mode::Nftables { Nft::of_host(&root) } else { Nft::Absent },
                    failover_addresses: failover::read(&root, &static_pods),
                    static_pods,
                    networks: cni::networks(&root),
                    firewall,
                    saved: saved::read(&root, nft_files),
                    metallb: kubelet::runs_pod(&root, &["metallb", "speaker"]),
                    kube_vip: kubelet::runs_pod(&root, &["kube-vip"]),
                    boot_sysctls: (leaves(Mode::Iptables) || leaves(Mode::Ipvs))
                        .then(|| sysctls::BootSysctls::read(&root)),
                    ..live
                }
            }
            Err(error) => {
                let problem = files::unreadable(host_root, error);
                HostFacts {
                    nft: Nft::Untried(problem.to_string()),
                    static_pods: vec![Err(problem.clone())],
                    networks: vec![Err(problem.clone())],
                    failover_addresses: Err(problem.clone()),
                    saved: Err(problem.clone()),
                    firewall: Err(problem),
                    ..live
                }
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use std::fs;

    use proxyshift_model::{KubeProxy, Release, SyncState};

    use super::*;
    use crate::Facts;

    pub fn root_with(files: &[(&str, impl AsRef<[u8]>)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        root
    }

    pub fn running(mode: Mode, release: &str) -> Observation {
        let proxy = KubeProxy::new(mode, SyncState::Shared { last: None });
        Observation::Running(Box::new(KubeProxy { release: Release::parse(release), ..proxy }))
    }

    /// A node with these files.
    pub fn moving(from: Mode, to: Mode, files: &[(&str, impl AsRef<[u8]>)]) -> Facts {
        let (root, observation) = (root_with(files), running(from, "1.34.3"));
        let host = HostFacts::gather(root.path(), to, &observation, &[from]);
        Facts { host, ..Facts::bare(to, observation) }
    }
}
