//! What the traffic probes must know of this node.

use std::net::IpAddr;

use proxyshift_dataplane::{Assessment, routes};
use proxyshift_model::{Family, Fixtures, Mode, Observation};

use crate::Host;

#[derive(Default)]
pub(crate) struct NodeFacts {
    pub mode: Option<Mode>,
    pub spreads: bool,
    pub addresses: Vec<IpAddr>,
    /// All that the rules name, or else the Node's own.
    pub node_port_addresses: Vec<IpAddr>,
}

impl NodeFacts {
    pub fn read(host: &Host, fixtures: &Fixtures) -> NodeFacts {
        let observation = host.finder.observe();
        let assessment = Assessment::read(&host.finder.host_root, &observation, &[]);
        let mut all = Vec::from_iter(assessment.node_addresses());
        all.sort_by_key(|address| !fixtures.node_ips.contains(address));
        let of_family = |family| {
            // kube-proxy counts packets to loopback, and the check would take ours for a client's.
            let own = all
                .iter()
                .copied()
                .filter(move |address| Family::of(*address) == family && !address.is_loopback());
            let settings = assessment
                .live
                .as_ref()
                .and_then(|live| live.plane(family))
                .map(|plane| routes::settings(&assessment, plane));
            let named: Vec<IpAddr> = own
                .clone()
                .filter(|address| {
                    settings.as_ref().is_some_and(|map| map.node_port_addresses.include(*address))
                })
                .collect();
            if named.is_empty() {
                own.filter(|address| fixtures.node_ips.contains(address)).collect()
            } else {
                named
            }
        };
        let node_port_addresses = Family::ALL.into_iter().flat_map(of_family).collect();
        let scheduler = match &observation {
            Observation::Running(proxy) if proxy.mode == Mode::Ipvs => {
                proxy.config.as_ref().and_then(|config| config.scheduler.as_deref())
            }
            _ => None,
        };
        let spreads = matches!(scheduler, None | Some("" | "rr" | "wrr"));
        NodeFacts { mode: observation.running_mode(), spreads, addresses: all, node_port_addresses }
    }
}
