//! What the node serves, and the signs that it is used.

mod mirrors;
mod node_ports;
mod primary;
mod replacement;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::Path,
};

pub(crate) use mirrors::Mirror;
pub(crate) use node_ports::{NodePorts, localhost_proxy_is_on};
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{conntrack, ipset, sysctl};
use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{Mode, Observation, Protocol, Release};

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
    /// The endpoints that ipvs mode knows to be on this node, read only when leaving that mode.
    pub local_endpoints: Option<Result<BTreeSet<IpAddr>, String>>,
    /// What Cilium's own files say about its replacing kube-proxy.
    pub cilium_replaces: Option<bool>,
}

impl TrafficFacts {
    pub fn gather(
        host_root: &Path,
        target: Mode,
        observation: &Observation,
        assessment: &Assessment,
    ) -> TrafficFacts {
        let host =
            ProcessView::of_root(host_root).map_err(|error| format!("{}: {error}", host_root.display()));
        let kernel = sysctl::read("kernel.osrelease").get().and_then(|text| Release::parse(text));
        let mut facts = TrafficFacts { kernel, ..TrafficFacts::default() };
        let Some(proxy) = observation.proxy() else {
            facts.cilium_replaces = host.ok().and_then(|host| replacement::cilium_replaces(&host));
            return facts;
        };
        let planes = super::serving(assessment);
        let frontends: Vec<_> = planes.iter().flat_map(|&plane| assessment.frontends(plane)).collect();
        facts.services = frontends.iter().filter_map(|frontend| frontend.ip()).collect::<BTreeSet<_>>().len();
        facts.node_ports = NodePorts::served(assessment, &planes, &frontends);
        if proxy.mode == target {
            return facts;
        }
        if !facts.node_ports.addresses.is_empty() {
            facts.node_ports.primary = primary::addresses(host.as_ref().ok(), proxy, &assessment.snapshot);
            facts.node_ports.foresee(proxy, target);
        }
        if !facts.node_ports.dark.is_empty() {
            facts.count_flows();
        }
        if facts.node_ports.dark.iter().any(IpAddr::is_loopback) {
            (facts.mirrors, facts.mirror_problems) = match host {
                Ok(host) => mirrors::on_loopback(&host),
                Err(problem) => (Vec::new(), vec![problem]),
            };
        }
        facts.local_endpoints = (proxy.mode == Mode::Ipvs).then(local_endpoints);
        facts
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

/// ipvs mode lists the node's own endpoints, so as to masquerade those that call themselves.
fn local_endpoints() -> Result<BTreeSet<IpAddr>, String> {
    let sets = ipset::read(&|name| ["KUBE-LOOP-BACK", "KUBE-6-LOOP-BACK"].contains(&name));
    let sets = sets.map_err(|error| error.to_string())?;
    Ok(sets.iter().flat_map(|set| set.members()).filter_map(|member| member.address).collect())
}
