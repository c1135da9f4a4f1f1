//! Conntrack entries that can outlive the rules that made them.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use proxyshift_kernel::{
    Error,
    conntrack::{self, Flow},
    links::Link,
};
use proxyshift_model::{Family, Frontend, Protocol};

pub fn local_addresses(links: &[Link]) -> HashSet<IpAddr> {
    links.iter().flat_map(|link| &link.addresses).map(|address| address.addr()).collect()
}

/// The entries for these frontends that would not end by themselves if they led nowhere. An
/// answered TCP or SCTP connection has a live peer; a UDP sender, or a handshake that nobody
/// answers, keeps its entry alive for ever. Only those `wanted` take memory.
pub fn suspects(
    frontends: &BTreeSet<Frontend>,
    local: &HashSet<IpAddr>,
    wanted: impl Fn(&Flow) -> bool,
) -> Result<Vec<Flow>, Error> {
    let mut found = Vec::new();
    if !frontends.is_empty() {
        conntrack::for_each(|flow| {
            let may_linger =
                !flow.has_reply() || flow.is_ipvs() || (flow.protocol == Protocol::Udp && flow.is_diverted());
            if may_linger
                && addressed(&flow, local).any(|frontend| frontends.contains(&frontend))
                && wanted(&flow)
            {
                found.push(flow);
            }
        })?;
    }
    Ok(found)
}

/// The frontends that a flow's first packet may have been meant for.
pub fn addressed(flow: &Flow, local: &HashSet<IpAddr>) -> impl Iterator<Item = Frontend> + use<> {
    let destination = flow.original.destination;
    let node_port = Frontend::node_port(Family::of(destination.ip()), flow.protocol, destination.port());
    [Frontend::at(destination, flow.protocol)]
        .into_iter()
        .chain(local.contains(&destination.ip()).then_some(node_port))
}
