//! Picks the frontends that stand for all.

use std::collections::BTreeSet;

use proxyshift_model::{Client, Frontend, Handling, Route};

use super::{Ground, prefixes::Prefixes, topology::Role};
use crate::Target;

const MOST_SINGLED_OUT: usize = 64;
const MOST_OTHERS: usize = 128;

#[derive(Default)]
pub struct Sample {
    /// One of each kind that kube-proxy or the routes treat differently.
    pub kinds: Vec<Frontend>,
    /// One more for each way in which other programs' rules tell frontends apart.
    pub singled_out: Vec<Frontend>,
    /// As many more as are cheap to try.
    pub others: Vec<Frontend>,
}

pub fn sample(ground: &Ground<'_>) -> Sample {
    let named = Prefixes::new(ground.named.destinations.iter().map(|&network| (network, ())));
    let kind = |frontend: Frontend, route: &Route, backends: &BTreeSet<std::net::SocketAddr>| {
        let shape = Client::ALL.map(|client| match route.handling(client) {
            Handling::Forward { backends: own, masquerade } => {
                (true, *masquerade, own.len() == backends.len())
            }
            refusal => (false, *refusal == Handling::Drop, false),
        });
        let place = |address| {
            let way = ground.topology.way_to(address);
            let way = way.map(|(route, role)| (role, (role != Role::Pods).then_some(route.link)));
            (ground.topology.is_local(address), way, ground.is_in_service_range(address))
        };
        let places = BTreeSet::from_iter(backends.iter().map(|backend| place(backend.ip())));
        let options = (route.allowed_sources.is_some(), route.affinity.is_some(), backends.len() > 1);
        (
            frontend.family(),
            frontend.protocol,
            ground.services.target(frontend),
            shape,
            options,
            places,
            frontend.ip().map(place),
        )
    };
    let names = |frontend: Frontend, backends: &BTreeSet<std::net::SocketAddr>| {
        let addresses = frontend.ip().into_iter().chain(backends.iter().map(|backend| backend.ip()));
        let networks =
            BTreeSet::from_iter(addresses.map(|address| named.find(address).map(|(network, _)| network)));
        let ports = BTreeSet::from_iter(backends.iter().map(|backend| backend.port()).chain([frontend.port]));
        let has_port =
            |(first, last): &&(u16, u16)| first <= last && ports.range(first..=last).next().is_some();
        (networks, Vec::from_iter(ground.named.ports.iter().filter(has_port).copied()))
    };
    // The fewer its backends, the fewer tries it takes.
    let mut all: Vec<_> = ground.services.routes().collect();
    all.sort_by_key(|(_, route)| route.from_pod.backends().len());
    let (mut sample, mut kinds, mut named_kinds) = (Sample::default(), BTreeSet::new(), BTreeSet::new());
    for (&frontend, route) in all {
        let backends = route.backends();
        let kind = kind(frontend, route, &backends);
        let has_room = sample.singled_out.len() < MOST_SINGLED_OUT;
        let is_singled_out = has_room && named_kinds.insert((kind.clone(), names(frontend, &backends)));
        match (kinds.insert(kind), is_singled_out) {
            (true, _) => sample.kinds.push(frontend),
            (_, true) => sample.singled_out.push(frontend),
            _ => sample.others.push(frontend),
        }
    }
    sample.others.sort_by_key(|&frontend| ground.services.target(frontend) == Target::ClusterIp);
    sample.others.truncate(MOST_OTHERS);
    sample
}
