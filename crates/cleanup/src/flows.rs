//! Conntrack entries that outlive the rules that made them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::{IpAddr, SocketAddr},
};

use proxyshift_dataplane::{Assessment, routes};
use proxyshift_kernel::conntrack::{self, Flow};
use proxyshift_model::{Family, Frontend, Protocol};

use crate::Error;

type Backends = BTreeMap<Frontend, BTreeSet<SocketAddr>>;

/// Deletes the entries for `frontends` that lead where the rules now in the kernel would not.
pub fn delete_misdirected(
    assessment: &mut Assessment,
    frontends: &BTreeSet<Frontend>,
) -> Result<usize, Error> {
    if frontends.is_empty() {
        return Ok(0);
    }
    let links = assessment.snapshot.links.items();
    let local: HashSet<IpAddr> =
        links.iter().flat_map(|link| &link.addresses).map(|address| address.addr()).collect();
    let mut suspects = Vec::new();
    conntrack::for_each(|flow| {
        if is_suspect(&flow) && addressed(&flow, &local).any(|frontend| frontends.contains(&frontend)) {
            suspects.push(flow);
        }
    })?;

    let wanted: BTreeSet<Frontend> = suspects.iter().flat_map(|flow| addressed(flow, &local)).collect();
    let mut backends = Backends::new();
    for plane in assessment.programmed.clone() {
        if wanted.iter().any(|frontend| frontend.family() == plane.family) {
            for (frontend, route) in
                routes::read(assessment, plane, &|frontend| wanted.contains(frontend))?.map.routes
            {
                backends.entry(frontend).or_default().extend(route.backends());
            }
        }
    }
    let still_served: HashSet<_> =
        assessment.snapshot.ipvs.items().iter().map(|server| server.listener).collect();
    suspects.retain(|flow| {
        if flow.is_ipvs() {
            return !still_served.contains(&proxyshift_kernel::ipvs::Listener::Address(
                flow.protocol,
                flow.original.destination,
            ));
        }
        !addressed(flow, &local)
            .any(|frontend| backends.get(&frontend).is_some_and(|known| known.contains(&flow.backend())))
    });
    Ok(conntrack::delete(&suspects)?)
}

/// An answered TCP or SCTP connection has a live peer and ends by itself. A UDP sender, or a
/// handshake that nobody answers, keeps its entry alive for ever.
fn is_suspect(flow: &Flow) -> bool {
    !flow.has_reply() || flow.is_ipvs() || (flow.protocol == Protocol::Udp && flow.is_diverted())
}

/// The frontends that a flow's first packet may have been meant for.
fn addressed(flow: &Flow, local: &HashSet<IpAddr>) -> impl Iterator<Item = Frontend> + use<> {
    let destination = flow.original.destination;
    let node_port = Frontend::node_port(Family::of(destination.ip()), flow.protocol, destination.port());
    [Frontend::at(destination, flow.protocol)]
        .into_iter()
        .chain(local.contains(&destination.ip()).then_some(node_port))
}
