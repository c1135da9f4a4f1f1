//! Connections that the node really carries, a few of each class.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_kernel::conntrack;
use proxyshift_model::{ECHO_PORT, OWN_LOOPBACK};

use super::{
    Ground,
    prefixes::{Prefixes, is_routable},
};
use crate::{ClientKind, Error, Flow, Origin, Target};

const MOST_CLASSES: usize = 256;
const MOST_OF_A_CLASS: usize = 4;

/// Each with whether the node translated it. `recorded` ones stand for this kernel's.
pub fn tracked(
    ground: &Ground<'_>,
    recorded: Option<&[conntrack::Flow]>,
) -> Result<BTreeMap<Flow, bool>, Error> {
    let mut classes: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    let mut flows = BTreeMap::new();
    let named = Prefixes::new(ground.named.sources.keys().map(|&network| (network, ())));
    let offer = |entry: conntrack::Flow| {
        let (from, to) = (entry.original.source.ip(), entry.original.destination);
        // Our own probes try every address, and are nobody's use of it.
        let is_ours = entry.backend().port() == ECHO_PORT || to.ip() == OWN_LOOPBACK;
        let client = ground.topology.client_at(from).filter(|_| entry.has_reply() && !is_ours);
        let Some(client) = client.filter(|client| client.kind == ClientKind::Host || is_routable(from))
        else {
            return;
        };
        let flow = ground.flow(&client, entry.protocol, to, Origin::Tracked);
        let is_local = ground.topology.is_local(to.ip());
        let is_internal = flow.target == Target::Other && client.kind == ClientKind::Host && is_local;
        if is_internal && !entry.is_diverted() && !ground.is_in_service_range(to.ip()) {
            return;
        }
        let place = match flow.target {
            Target::NodePort | Target::HealthCheck => Some(to.ip().into()),
            Target::Other if is_local || ground.is_in_service_range(to.ip()) => Some(to.ip().into()),
            Target::Other => ground.topology.way_to(to.ip()).map(|(route, _)| route.destination),
            Target::ClusterIp | Target::External => None,
        };
        let uplink = client.link.filter(|_| client.kind == ClientKind::Outside);
        // Two sources are alike if the same route leads to both, and no rule tells them apart.
        let route =
            ground.topology.way_to(from).filter(|_| uplink.is_some()).map(|(route, _)| route.destination);
        let source = (client.kind, uplink, route, named.find(from).map(|(network, _)| network));
        let class = (source, flow.target, flow.protocol, to.is_ipv4(), place, entry.is_diverted());
        let room = if flow.target == Target::Other { MOST_CLASSES } else { 2 * MOST_CLASSES };
        if classes.len() < room || classes.contains_key(&class) {
            let seen = classes.entry(class).or_default();
            if seen.len() < MOST_OF_A_CLASS && seen.insert(to) {
                flows.insert(flow, entry.is_diverted());
            }
        }
    };
    match recorded {
        Some(entries) => entries.iter().cloned().for_each(offer),
        None => conntrack::for_each(offer)?,
    }
    Ok(flows)
}
