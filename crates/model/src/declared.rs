//! What the Kubernetes API says a node should route.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use ipnet::IpNet;

use crate::{Frontend, Handling, Route, printable};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    pub frontends: BTreeMap<Frontend, DeclaredRoute>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeclaredRoute {
    /// `namespace/name`
    pub service: String,
    /// Those that are ready, or serving while they terminate.
    pub endpoints: Vec<DeclaredEndpoint>,
    /// The traffic policy for this frontend is `Local`.
    pub local_only: bool,
    /// Topology hints may narrow the endpoints.
    pub hinted: bool,
    /// Of this frontend's family. Empty for everyone.
    pub source_ranges: Vec<IpNet>,
    pub affinity: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeclaredEndpoint {
    pub address: SocketAddr,
    pub ready: bool,
    /// `None` when this node's name is not known.
    pub on_this_node: Option<bool>,
}

impl Declared {
    /// Why the API would not have a frontend routed this way, or `None` if it would.
    pub fn disagreement(&self, frontend: &Frontend, route: Option<&Route>) -> Option<String> {
        match (self.frontends.get(frontend), route) {
            (None, None) => None,
            (None, Some(_)) => Some("the API has no such Service".to_owned()),
            (Some(declared), route) => {
                let objection = route.map_or(Some("is not routed here".to_owned()), |route| {
                    declared.objection(frontend, route)
                })?;
                Some(format!("Service {} {objection}", printable(&declared.service)))
            }
        }
    }
}

impl DeclaredRoute {
    fn objection(&self, frontend: &Frontend, route: &Route) -> Option<String> {
        let backends = route.backends();
        if let Some(stranger) = backends
            .iter()
            .find(|backend| !self.endpoints.iter().any(|endpoint| endpoint.address == **backend))
        {
            return Some(format!("has no endpoint {stranger}"));
        }
        let reached: BTreeSet<SocketAddr> = route.from_outside.backends().iter().copied().collect();
        let is_right = match self.expected() {
            _ if self.endpoints.is_empty() => true,
            Some(expected) if !expected.is_empty() => reached == expected,
            // With no local endpoint, ipvs mode uses the others, and the other modes drop.
            _ => !reached.is_empty() || (self.local_only && route.from_outside == Handling::Drop),
        };
        if !is_right {
            return Some("has other endpoints for this node".to_owned());
        }
        if backends.is_empty() {
            return None;
        }
        if route.affinity != self.affinity {
            return Some("has another affinity".to_owned());
        }
        // kube-proxy also allows the load balancer's own address, where the node may send from it.
        let with_own: Vec<IpNet> =
            self.source_ranges.iter().copied().chain(frontend.ip().map(IpNet::from)).collect();
        let is_open = self.source_ranges.is_empty()
            || IpNet::aggregate(&self.source_ranges).iter().any(|range| range.prefix_len() == 0);
        let ranges_agree = match &route.allowed_sources {
            None => is_open,
            Some(allowed) => [&self.source_ranges, &with_own]
                .iter()
                .any(|ranges| IpNet::aggregate(ranges).iter().eq(allowed)),
        };
        (!ranges_agree).then(|| "has other source ranges".to_owned())
    }

    /// The backends for an outside client, where they can be told exactly.
    fn expected(&self) -> Option<BTreeSet<SocketAddr>> {
        let mut eligible = Vec::new();
        for endpoint in &self.endpoints {
            if !self.local_only || endpoint.on_this_node? {
                eligible.push(endpoint);
            }
        }
        let any_ready = eligible.iter().any(|endpoint| endpoint.ready);
        let chosen = eligible
            .into_iter()
            .filter(|endpoint| endpoint.ready || !any_ready)
            .map(|endpoint| endpoint.address);
        (self.local_only || !self.hinted).then(|| chosen.collect())
    }
}
