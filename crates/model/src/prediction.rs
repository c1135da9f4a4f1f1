//! The route that a kube-proxy would give a Service, for the time in which none runs.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;

use crate::{Client, Declared, DeclaredEndpoint, DeclaredRoute, Frontend, Handling, Mode, Route, ServiceMap};

/// How one kube-proxy treats Services of one IP family, as its rules show.
#[derive(Clone, Debug)]
pub struct Predictor {
    mode: Mode,
    tells_pods_apart: bool,
    /// At a ClusterIP, in the order of [`Client::ALL`].
    masquerades: [bool; 3],
    node_addresses: BTreeSet<IpAddr>,
}

impl Predictor {
    pub fn learn(
        mode: Mode,
        map: &ServiceMap,
        declared: &Declared,
        node_addresses: BTreeSet<IpAddr>,
    ) -> Predictor {
        let is_example = |(frontend, route): &(&Frontend, &Route)| {
            !route.from_pod.backends().is_empty()
                && declared.claim(frontend).is_some_and(|claim| !claim.is_external)
        };
        let tells_pods_apart = map.pods.is_some();
        let masquerades = match map.routes.iter().find(is_example) {
            Some((_, route)) => Client::ALL.map(|client| route.handling(client).masquerades()),
            None => [false, tells_pods_apart, tells_pods_apart],
        };
        Predictor { mode, tells_pods_apart, masquerades, node_addresses }
    }

    /// `old` shows which endpoints are local, where this node's name is not known.
    pub fn route(&self, frontend: &Frontend, claim: &DeclaredRoute, old: Option<&Route>) -> Route {
        let is_local = |endpoint: &DeclaredEndpoint| {
            let was_local = || old.is_some_and(|old| old.from_outside.backends().contains(&endpoint.address));
            endpoint.on_this_node.unwrap_or_else(was_local)
        };
        let local = serving(claim.endpoints.iter().filter(|endpoint| is_local(endpoint)));
        let is_preferred =
            |one: &&DeclaredEndpoint| claim.preferred.is_empty() || claim.preferred.contains(&one.address);
        let anywhere = serving(claim.endpoints.iter().filter(is_preferred));
        let is_ipvs = self.mode == Mode::Ipvs;
        let [from_pod, from_host, from_outside] = Client::ALL.map(|client| {
            let (backends, masquerade) = match (claim.is_external, claim.local_only, client) {
                (false, false, _) => (&anywhere, self.masquerades[client as usize]),
                (false, true, _) if is_ipvs && claim.is_exposed && local.is_empty() => {
                    (&anywhere, self.masquerades[client as usize])
                }
                (false, true, _) => (&local, self.masquerades[client as usize]),
                (true, false, _) => (&anywhere, true),
                (true, true, _) if is_ipvs => (if local.is_empty() { &anywhere } else { &local }, false),
                (true, true, Client::Pod) if self.tells_pods_apart => (&anywhere, false),
                (true, true, Client::Host) => (&anywhere, true),
                (true, true, _) => (&local, false),
            };
            match backends.is_empty() {
                false => Handling::Forward { backends: backends.clone(), masquerade },
                true if is_ipvs || claim.endpoints.is_empty() => Handling::Reject,
                true => Handling::Drop,
            }
        });
        let is_answered = !from_host.backends().is_empty();
        let allowed_sources = self.allowed_sources(frontend, &claim.source_ranges);
        Route {
            from_pod,
            from_host,
            from_outside,
            allowed_sources,
            affinity: claim.affinity.filter(|_| is_answered),
        }
    }

    /// A node that is within the ranges may also send from the load balancer's own address.
    fn allowed_sources(&self, frontend: &Frontend, ranges: &[IpNet]) -> Option<BTreeSet<IpNet>> {
        let has_node = ranges.iter().any(|range| self.node_addresses.iter().any(|own| range.contains(own)));
        let own = frontend.ip().filter(|_| has_node).map(IpNet::from);
        let all = IpNet::aggregate(&ranges.iter().copied().chain(own).collect());
        all.first().filter(|first| first.prefix_len() > 0)?;
        Some(all.into_iter().collect())
    }
}

/// The ready ones, or else those that still serve while they terminate.
fn serving<'a>(endpoints: impl Iterator<Item = &'a DeclaredEndpoint> + Clone) -> Vec<SocketAddr> {
    let any_ready = endpoints.clone().any(|endpoint| endpoint.ready);
    let chosen = endpoints.filter(|endpoint| endpoint.ready || !any_ready);
    BTreeSet::from_iter(chosen.map(|endpoint| endpoint.address)).into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Protocol;

    /// `a` and `b` are on this node, and capitals are terminating. Gives what a pod, the host and others get.
    fn predicted(mode: Mode, endpoints: &str, claim: DeclaredRoute) -> String {
        let address = |letter: u8| SocketAddr::from(([10, 0, 0, 1], letter.to_ascii_lowercase().into()));
        let endpoint = |letter: u8| DeclaredEndpoint {
            address: address(letter),
            ready: letter.is_ascii_lowercase(),
            on_this_node: Some(letter.to_ascii_lowercase() <= b'b'),
        };
        let preferred = Vec::from_iter(claim.hinted.then(|| address(b'r')));
        let claim =
            DeclaredRoute { endpoints: endpoints.bytes().map(endpoint).collect(), preferred, ..claim };
        let predictor = Predictor {
            mode,
            tells_pods_apart: true,
            masquerades: [false, true, true],
            node_addresses: [].into(),
        };
        let route = predictor.route(&Frontend::at(address(0), Protocol::Tcp), &claim, None);
        let show = |client| match route.handling(client) {
            Handling::Forward { backends, masquerade } => backends
                .iter()
                .map(|one| char::from(one.port() as u8))
                .chain(masquerade.then_some('*'))
                .collect(),
            refusal => refusal.to_string(),
        };
        Client::ALL.map(show).join(" ")
    }

    #[test]
    fn each_policy_gets_the_backends_that_kube_proxy_gives_it() {
        use Mode::*;
        let claim = |is_external, local_only, hinted| DeclaredRoute {
            is_external,
            local_only,
            hinted,
            ..DeclaredRoute::default()
        };
        for (mode, endpoints, claim, expected) in [
            (Iptables, "raB", claim(false, false, false), "ar ar* ar*"),
            (Iptables, "AR", claim(false, false, false), "ar ar* ar*"),
            (Iptables, "", claim(true, true, false), "rejected rejected rejected"),
            (Iptables, "ar", claim(true, false, true), "r* r* r*"),
            (Nftables, "Ar", claim(false, true, false), "a a* a*"),
            (Nftables, "r", claim(false, true, false), "dropped dropped dropped"),
            (Nftables, "ars", claim(true, true, true), "r r* a"),
            (Nftables, "r", claim(true, true, false), "r r* dropped"),
            (Ipvs, "r", claim(false, true, false), "rejected rejected rejected"),
            (Ipvs, "r", DeclaredRoute { is_exposed: true, ..claim(false, true, false) }, "r r* r*"),
            (Ipvs, "ar", claim(true, true, false), "a a a"),
            (Ipvs, "r", claim(true, true, false), "r r r"),
        ] {
            assert_eq!(predicted(mode, endpoints, claim.clone()), expected, "{mode} {endpoints} {claim:?}");
        }
    }
}
