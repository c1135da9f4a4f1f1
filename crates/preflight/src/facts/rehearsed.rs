//! The rehearsal, as one of the facts. It costs more than all the others, so it is run apart.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::IpAddr,
    path::Path,
};

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ruleset::Rule;
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{ClusterNetwork, Severity};
use proxyshift_rehearsal::{AskedFlow, Error, Node, Recording, Rehearsal, rehearse};

use super::{Facts, grade, replacement, traffic::primary};

pub struct Rehearsed {
    pub result: Result<Rehearsal, Error>,
    /// Each with the reason for taking it as primary.
    pub(crate) primary: Vec<(IpAddr, &'static str)>,
}

pub struct Rehearsing<'a> {
    pub host_root: &'a Path,
    /// `None` if the API cannot be asked.
    pub cluster: &'a dyn Fn() -> Option<ClusterNetwork>,
    pub asked: &'a [AskedFlow],
    /// Whether to seek a fix for a finding with this id and status. Each takes another rehearsal.
    pub wants_fix: &'a dyn Fn(&str, Severity) -> bool,
}

impl Facts {
    /// Whether there is a move to rehearse.
    pub fn needs_rehearsal(&self) -> bool {
        (self.is_move() || self.is_restart) && replacement(self).is_none()
    }

    pub fn rehearse(&self, how: &Rehearsing<'_>) -> Rehearsed {
        let wants_fix = |flow: &_, change: &_| {
            let (id, status) = grade(self, flow, change);
            status != Severity::Pass && (how.wants_fix)(id, status)
        };
        let (result, primary) =
            self.with_node(how, |node| rehearse(node, self.target, how.asked, &wants_fix));
        Rehearsed { result, primary }
    }

    /// All that it takes to rehearse on another machine.
    pub fn record(&self, how: &Rehearsing<'_>) -> Result<Recording, Error> {
        self.with_node(how, Recording::of).0
    }

    /// Also gives the primary addresses.
    fn with_node<T>(
        &self,
        how: &Rehearsing<'_>,
        work: impl FnOnce(Node<'_>) -> T,
    ) -> (T, Vec<(IpAddr, &'static str)>) {
        let cluster = self.proxy().and_then(|_| (how.cluster)());
        let host = ProcessView::of_root(how.host_root).ok();
        let primary =
            primary::addresses(host.as_ref(), self.proxy(), cluster.as_ref(), &self.assessment.snapshot);
        let node = Node {
            host_root: how.host_root,
            observation: &self.observation,
            recorded: None,
            primary: &Vec::from_iter(primary.iter().map(|(address, _)| *address)),
            pod_ranges: cluster.as_ref().map_or(&[], |cluster| &cluster.pod_ranges),
            service_ranges: cluster.as_ref().map(|cluster| &cluster.service_ranges[..]),
            failover: &Vec::from_iter(
                self.failover_addresses().iter().map(|one| (one.address, one.link.clone())),
            ),
        };
        (work(node), primary)
    }

    /// Changes with what a rehearsal depends on: others' rules, the node's addresses, kube-proxy and its
    /// frontends. Endpoints and pods' links come and go all the time, and are left out.
    pub fn fingerprint(&self) -> u64 {
        let (snapshot, mut hasher) = (&self.assessment.snapshot, DefaultHasher::new());
        for (table, chain, rule) in catalogue::foreign_rules(snapshot) {
            (&table.id, chain, format!("{:?}", Rule { packets: None, handle: 0, ..rule.clone() }))
                .hash(&mut hasher);
        }
        for table in snapshot.tables() {
            table.hooked().for_each(|chain| format!("{chain:?}").hash(&mut hasher));
        }
        self.serving().into_iter().for_each(|plane| self.assessment.frontends(plane).hash(&mut hasher));
        let proxy = self
            .proxy()
            .map(|proxy| (proxy.mode, &proxy.process, &proxy.stored, proxy.sync.latest().is_some()));
        let failover = Vec::from_iter(self.failover_addresses().iter().map(|one| one.address));
        (self.assessment.node_addresses(), failover, format!("{proxy:?}{:?}", snapshot.sysctls))
            .hash(&mut hasher);
        hasher.finish()
    }
}
