//! A node as it was, to be rehearsed on another machine. This is a stored format.

use std::{collections::BTreeMap, net::IpAddr, path::Path};

use ipnet::IpNet;
use proxyshift_dataplane::Summary;
use proxyshift_kernel::{
    Pruning, Snapshot, conntrack,
    ipvs::Listener,
    ruleset::TableId,
    twin::{Image, Network, Twin},
};
use proxyshift_kube_proxy::listening;
use proxyshift_model::{
    Backend, KubeProxy, Mode, Observation, ProxyConfig, ProxyProcess, Release, StoredConfig, SyncState,
};
use serde::{Deserialize, Serialize};

use crate::{AskedFlow, Error, Node, Rehearsal, copy::Recorded, error::failed_to, rehearse};

const MOST_CONNECTIONS: usize = 5000;

#[derive(Serialize, Deserialize)]
pub struct Recording {
    kernel: Recorded,
    proxy: Option<Proxy>,
    primary: Vec<IpAddr>,
    pod_ranges: Vec<IpNet>,
    service_ranges: Option<Vec<IpNet>>,
    failover: Vec<(IpAddr, Option<String>)>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Proxy {
    mode: Mode,
    release: Option<String>,
    process: Option<ProxyProcess>,
    sync: SyncState,
    iptables_backend: Option<Backend>,
    config: Option<ProxyConfig>,
    next_config: Option<ProxyConfig>,
}

/// Any flow may be asked for later, so every Service is kept.
struct Whole;

impl Pruning for Whole {
    fn is_optional(&self, _: &TableId, _: &str) -> bool {
        false
    }

    fn follows(&self, _: &TableId, _: &str, _: &str) -> bool {
        true
    }

    fn keeps_table(&self, table: &TableId) -> bool {
        !proxyshift_standby::is_owned(&table.name)
    }

    fn keeps_server(&self, _: Listener) -> bool {
        true
    }
}

impl Recording {
    pub fn of(node: Node<'_>) -> Result<Recording, Error> {
        let snapshot = Snapshot::read(node.host_root, &Summary);
        snapshot.problems().pop().map(Error::Unread).map_or(Ok(()), Err)?;
        let mut network = Network::read()?;
        // The other machine's kernel has tunnels of its own.
        network.renumbered.clear();
        let mut connections = BTreeMap::new();
        conntrack::for_each(|entry| {
            if entry.has_reply() && connections.len() < MOST_CONNECTIONS {
                connections
                    .insert((entry.original.source.ip(), entry.original.destination, entry.protocol), entry);
            }
        })?;
        let proxy = node.observation.proxy();
        let pid = proxy.and_then(|proxy| Some(proxy.process.as_ref()?.pid));
        Ok(Recording {
            kernel: Recorded {
                image: Image::read(network, &snapshot, &Whole)?,
                listeners: listening(pid).map_err(failed_to("list the node's listeners"))?,
                connections: connections.into_values().collect(),
            },
            proxy: proxy.map(Proxy::of),
            primary: node.primary.to_vec(),
            pod_ranges: node.pod_ranges.to_vec(),
            service_ranges: node.service_ranges.map(<[_]>::to_vec),
            failover: node.failover.to_vec(),
        })
    }

    pub fn rules_mut(&mut self) -> impl Iterator<Item = &mut [u8]> {
        self.kernel.image.bytes_mut()
    }

    pub fn mode(&self) -> Option<Mode> {
        self.proxy.as_ref().map(|proxy| proxy.mode)
    }

    /// Builds the node in a twin, and rehearses in there. It starts no program.
    pub fn rehearse(
        mut self,
        host_root: &Path,
        target: Mode,
        asked: &[AskedFlow],
    ) -> Result<Rehearsal, Error> {
        self.kernel.image.network.fit_this_kernel()?;
        let node = Node {
            host_root,
            observation: &self.proxy.clone().map_or(Observation::Absent, Proxy::observed),
            recorded: Some(&self.kernel),
            primary: &self.primary,
            pod_ranges: &self.pod_ranges,
            service_ranges: self.service_ranges.as_deref(),
            failover: &self.failover,
        };
        Twin::build(&self.kernel.image)?.enter(|_| rehearse(node, target, asked, &|_, _| false))
    }
}

impl Proxy {
    fn of(proxy: &KubeProxy) -> Proxy {
        Proxy {
            mode: proxy.mode,
            release: proxy.release.map(|release| release.to_string()),
            process: proxy.process.clone(),
            sync: proxy.sync.clone(),
            iptables_backend: proxy.iptables_backend,
            config: proxy.config.clone(),
            next_config: proxy.next_config().cloned(),
        }
    }

    fn observed(self) -> Observation {
        let stored = |config| StoredConfig { config, file: None, flags: Default::default(), document: None };
        Observation::Running(Box::new(KubeProxy {
            release: self.release.as_deref().and_then(Release::parse),
            process: self.process,
            iptables_backend: self.iptables_backend,
            config: self.config,
            stored: self.next_config.map(stored),
            ..KubeProxy::new(self.mode, self.sync)
        }))
    }
}
