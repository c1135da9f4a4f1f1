//! Conntrack entries that outlive the rules that made them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::SocketAddr,
};

use proxyshift_dataplane::{
    Assessment,
    flows::{addressed, local_addresses, suspects},
    routes,
};
use proxyshift_kernel::{conntrack, ipvs::Listener};
use proxyshift_model::Frontend;

use crate::Error;

type Backends = BTreeMap<Frontend, BTreeSet<SocketAddr>>;

/// Deletes the entries for `frontends` that lead where the rules now in the kernel would not.
pub(crate) fn delete_misdirected(
    assessment: &mut Assessment,
    frontends: &BTreeSet<Frontend>,
) -> Result<usize, Error> {
    let local = local_addresses(assessment.snapshot.links.items());
    let mut suspects = suspects(frontends, &local, |_| true)?;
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
            return !still_served.contains(&Listener::Address(flow.protocol, flow.original.destination));
        }
        !addressed(flow, &local)
            .any(|frontend| backends.get(&frontend).is_some_and(|known| known.contains(&flow.backend())))
    });
    Ok(conntrack::delete(&suspects)?)
}
