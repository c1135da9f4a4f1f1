//! What the Kubernetes API says a node should route.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use ipnet::IpNet;

use crate::{Frontend, Route, printable};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declared {
    /// Several Services may claim one external address, and kube-proxy then serves any of them.
    pub frontends: BTreeMap<Frontend, Vec<DeclaredRoute>>,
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
    /// Those that the hints name for this node. Empty if they name none.
    pub preferred: Vec<SocketAddr>,
    /// It is no ClusterIP.
    pub is_external: bool,
    /// The Service has such a frontend for this port.
    pub is_exposed: bool,
    pub health_check_port: Option<u16>,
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

/// What one Service declares.
pub type Claims = Vec<(Frontend, DeclaredRoute)>;

/// What a watch of the Services gives.
#[derive(Debug)]
pub enum ServiceEvent {
    Listed(Declared),
    Changed {
        before: Claims,
        now: Claims,
    },
    /// Why the watch has broken. It lists again once it can.
    Lost(String),
}

impl Declared {
    pub fn add(&mut self, claims: Claims) {
        claims
            .into_iter()
            .for_each(|(frontend, route)| self.frontends.entry(frontend).or_default().push(route));
    }

    pub fn withdraw(&mut self, claims: &Claims) {
        for (frontend, route) in claims {
            let mut others = self.frontends.remove(frontend).unwrap_or_default();
            others.retain(|other| other.service != route.service);
            self.frontends.extend((!others.is_empty()).then_some((*frontend, others)));
        }
    }

    /// Of several Services that claim a frontend, one with endpoints.
    pub fn claim(&self, frontend: &Frontend) -> Option<&DeclaredRoute> {
        self.frontends.get(frontend)?.iter().min_by_key(|claim| (claim.endpoints.is_empty(), &claim.service))
    }

    /// Why the API would not have a frontend routed this way, or `None` if it would.
    pub fn disagreement(&self, frontend: &Frontend, route: Option<&Route>) -> Option<String> {
        match (self.frontends.get(frontend), route) {
            (None, None) => None,
            (None, Some(_)) => Some("the API has no such Service".to_owned()),
            (Some(claims), route) => {
                let objections = claims.iter().map(|declared| {
                    let objection = route.map_or(Some("is not routed here".to_owned()), |route| {
                        declared.objection(frontend, route)
                    })?;
                    Some(format!("Service {} {objection}", printable(&declared.service)))
                });
                objections.collect::<Option<Vec<_>>>()?.into_iter().next()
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
            // With no local endpoint, ipvs mode rejects or uses the others, and the other modes drop.
            _ => !reached.is_empty() || self.local_only,
        };
        if !is_right {
            return Some("has other endpoints for this node".to_owned());
        }
        if !reached.is_empty()
            && (route.from_pod.backends().is_empty() || route.from_host.backends().is_empty())
        {
            return Some("is closed to this node's own clients".to_owned());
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Handling, Protocol};

    fn frontend() -> Frontend {
        Frontend::at(([192, 0, 2, 1], 80).into(), Protocol::Tcp)
    }

    fn address(letter: u8) -> SocketAddr {
        ([10, 0, 0, letter.to_ascii_lowercase()], 80).into()
    }

    /// `a` and `b` are on this node, `r` is not, and the place of `u` is unknown. Capitals are terminating.
    fn service(endpoints: &str) -> DeclaredRoute {
        let endpoint = |letter: u8| DeclaredEndpoint {
            address: address(letter),
            ready: letter.is_ascii_lowercase(),
            on_this_node: (letter != b'u').then_some(!letter.eq_ignore_ascii_case(&b'r')),
        };
        let endpoints = endpoints.bytes().map(endpoint).collect();
        DeclaredRoute { service: "ns/web".into(), endpoints, ..DeclaredRoute::default() }
    }

    fn route(backends: &str) -> Route {
        let handling = match backends {
            "drop" => Handling::Drop,
            "reject" => Handling::Reject,
            _ => Handling::Forward { backends: backends.bytes().map(address).collect(), masquerade: false },
        };
        let [from_pod, from_host, from_outside] = [(); 3].map(|()| handling.clone());
        Route { from_pod, from_host, from_outside, allowed_sources: None, affinity: None }
    }

    fn objection(claims: &[DeclaredRoute], route: Option<Route>) -> String {
        let frontends = (!claims.is_empty()).then(|| (frontend(), claims.to_vec())).into_iter().collect();
        let found = Declared { frontends }.disagreement(&frontend(), route.as_ref());
        found.unwrap_or_default().replace("Service ns/web ", "")
    }

    #[test]
    fn backends_are_those_that_kube_proxy_would_choose() {
        let local = |endpoints| DeclaredRoute { local_only: true, ..service(endpoints) };
        let hinted = |endpoints| DeclaredRoute { hinted: true, ..service(endpoints) };
        let other = "has other endpoints for this node";
        for (declared, backends, expected) in [
            (service("ar"), "ar", ""),
            (service("ar"), "a", other),
            (service("ar"), "reject", other),
            (service("a"), "ab", "has no endpoint 10.0.0.98:80"),
            (service(""), "reject", ""),
            (service("aB"), "a", ""),
            (service("aB"), "ab", other),
            (service("AB"), "ab", ""),
            (local("ar"), "a", ""),
            (local("ar"), "ar", other),
            (local("ar"), "drop", other),
            (local("Ar"), "a", ""),
            (local("r"), "drop", ""),
            (local("r"), "reject", ""),
            (local("u"), "u", ""),
            (local("u"), "drop", ""),
            (hinted("ar"), "r", ""),
            (hinted("ar"), "drop", other),
        ] {
            let found = objection(std::slice::from_ref(&declared), Some(route(backends)));
            assert_eq!(found, expected, "{declared:?} as {backends}");
        }
    }

    #[test]
    fn presence_affinity_and_source_ranges_must_agree() {
        assert_eq!(objection(&[], None), "");
        assert_eq!(objection(&[], Some(route("a"))), "the API has no such Service");
        assert_eq!(objection(&[service("a")], None), "is not routed here");
        assert_eq!(objection(&[service("a"), service("b")], Some(route("b"))), "");
        let judged = |route| objection(&[service("a")], Some(route));
        assert_eq!(judged(Route { affinity: Some(5), ..route("a") }), "has another affinity");
        assert!(judged(Route { from_pod: Handling::Drop, ..route("a") }).contains("own clients"));

        let networks =
            |text: &str| text.split_whitespace().map(|net| net.parse().unwrap()).collect::<Vec<_>>();
        for (declared, allowed, agrees) in [
            ("10.0.0.0/9 10.128.0.0/9", Some("10.0.0.0/8"), true),
            ("10.0.0.0/8", Some("10.0.0.0/8 192.0.2.1/32"), true),
            ("10.0.0.0/8", Some("10.0.0.0/8 192.0.2.2/32"), false),
            ("10.0.0.0/8", None, false),
            ("0.0.0.0/0", None, true),
            ("", Some("10.0.0.0/8"), false),
        ] {
            let service = DeclaredRoute { source_ranges: networks(declared), ..service("a") };
            let allowed_sources = allowed.map(|text| networks(text).into_iter().collect());
            let found = objection(&[service], Some(Route { allowed_sources, ..route("a") }));
            assert_eq!(found.is_empty(), agrees, "{declared} as {allowed:?}");
        }
    }
}
