//! What the node serves, and the signs that it is used.

mod mirrors;
mod node_ports;
pub(super) mod primary;
mod replacement;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::Path,
};

pub(crate) use mirrors::Mirror;
pub(crate) use node_ports::{NodePorts, localhost_proxy_is_on};
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{conntrack, sysctl};
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{Observation, Protocol, Release};

#[derive(Debug, Default)]
pub(crate) struct TrafficFacts {
    pub kernel: Option<Release>,
    /// Distinct Service addresses, in all families.
    pub services: usize,
    pub node_ports: NodePorts,
    /// Tracked connections to the NodePorts that would go dark.
    pub flows: BTreeMap<(SocketAddr, Protocol), usize>,
    pub flows_problem: Option<String>,
    /// Those on loopback, read only if loopback NodePorts would go dark.
    pub mirrors: Vec<Mirror>,
    pub mirror_problems: Vec<String>,
    /// What Cilium's own files say about its replacing kube-proxy.
    pub cilium_replaces: Option<bool>,
}

impl TrafficFacts {
    pub fn gather(host_root: &Path, observation: &Observation, assessment: &Assessment) -> TrafficFacts {
        let kernel = sysctl::read("kernel.osrelease").get().and_then(|text| Release::parse(text));
        let mut facts = TrafficFacts { kernel, ..TrafficFacts::default() };
        if observation.proxy().is_none() {
            facts.cilium_replaces =
                ProcessView::of_root(host_root).ok().and_then(|host| replacement::cilium_replaces(&host));
            return facts;
        }
        let planes = assessment.serving();
        let frontends: Vec<_> = planes.iter().flat_map(|&plane| assessment.frontends(plane)).collect();
        facts.services = frontends.iter().filter_map(|frontend| frontend.ip()).collect::<BTreeSet<_>>().len();
        facts.node_ports = NodePorts::served(assessment, &planes, &frontends);
        facts
    }

    /// Of the addresses that go dark.
    pub fn look_for_use(&mut self, host_root: &Path) {
        if !self.node_ports.dark.is_empty() {
            self.count_flows();
        }
        if self.node_ports.dark.iter().any(IpAddr::is_loopback) {
            (self.mirrors, self.mirror_problems) = match ProcessView::of_root(host_root) {
                Ok(host) => mirrors::on_loopback(&host),
                Err(error) => (Vec::new(), vec![format!("{}: {error}", host_root.display())]),
            };
        }
    }

    fn count_flows(&mut self) {
        let counted = conntrack::for_each(|flow| {
            if self.node_ports.loses(&flow) {
                *self.flows.entry((flow.original.destination, flow.protocol)).or_default() += 1;
            }
        });
        self.flows_problem = counted.err().map(|error| error.to_string());
    }
}
