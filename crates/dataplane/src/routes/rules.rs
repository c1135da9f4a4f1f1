//! The routes of iptables and nftables modes.

use std::mem::take;

use ipnet::IpNet;
use proxyshift_kernel::{Snapshot, ruleset::Table};
use proxyshift_model::{Client, Frontend, Route};

use super::{
    Decoded,
    clients::Clients,
    dispatch::{Dispatch, Entries, Entry},
    frame,
    trace::Tracer,
};
use crate::Plane;

pub(super) fn decode(snapshot: &Snapshot, plane: Plane, wanted: &dyn Fn(&Frontend) -> bool) -> Decoded {
    let Dispatch { frontends, marking, decoded, .. } = Dispatch::find(snapshot, plane);
    let Some(nat) = snapshot.table(&plane.nat_table()) else { return decoded };
    let filter = snapshot.table(&plane.filter_table()).unwrap_or(nat);
    let mut tracer = Tracer::new(snapshot, decoded);
    frame::check(snapshot, plane, &mut tracer.decoded);
    let mut not_understood = take(&mut tracer.decoded.not_understood);
    for (frontend, entries) in frontends.iter().filter(|(frontend, _)| wanted(frontend)) {
        let route = route(&mut tracer, (nat, filter), *frontend, &marking, entries);
        let mut unknown = take(&mut tracer.decoded.not_understood);
        if let Some(route) = route {
            // A filter that comes after translation sees the backend's address.
            let backends =
                route.backends().into_iter().map(|backend| Frontend::at(backend, frontend.protocol));
            let filtered =
                backends.filter(|at| frontends.get(at).is_some_and(|met| !met.filtering.is_empty()));
            unknown.extend(filtered.map(|backend| format!("the filter for {backend}, which is an endpoint")));
            tracer.decoded.map.routes.insert(*frontend, route);
        } else {
            unknown.insert(format!("{frontend}, whose rules do not add up to one route"));
        }
        if !unknown.is_empty() {
            tracer.decoded.doubtful.insert(*frontend);
            not_understood.extend(unknown);
        }
    }
    Decoded { not_understood, ..tracer.decoded }
}

fn route<'a>(
    tracer: &mut Tracer<'a>,
    (nat, filter): (&'a Table, &'a Table),
    frontend: Frontend,
    marking: &[Entry<'a>],
    entries: &Entries<'a>,
) -> Option<Route> {
    let translated =
        tracer.trace(nat, frontend, None, Clients::ALL, marking.iter().chain(&entries.translating).copied());
    let mut allowed_sources = translated.allowed_sources.clone();
    let (mut early, mut late) = (Vec::new(), Vec::new());
    for &(entry, before_translation) in &entries.filtering {
        let mut outcome = tracer.trace(filter, frontend, None, Clients::ALL, [entry].into_iter());
        if let Some(ranges) = outcome.allowed_sources.take() {
            (*allowed_sources.get_or_insert_with(|| ranges.clone()) == ranges).then_some(())?;
        }
        early.extend(
            Client::ALL
                .into_iter()
                .filter(|&client| before_translation.has(client))
                .filter_map(|client| Some((client, outcome.refusal(client)?))),
        );
        late.push(outcome);
    }
    let handling = |client| {
        let refused_early =
            early.iter().find(|(refused, _)| *refused == client).map(|(_, refusal)| refusal.clone());
        refused_early
            .or_else(|| translated.forwarding(client))
            .or_else(|| late.iter().find_map(|outcome| outcome.refusal(client)))
    };
    Some(Route {
        from_pod: handling(Client::Pod)?,
        from_host: handling(Client::Host)?,
        from_outside: handling(Client::Outside)?,
        allowed_sources: allowed_sources.and_then(|sources| restriction(sources.into_iter().collect())),
        affinity: translated.affinity,
    })
}

/// The shortest list of the same addresses, or `None` if that is everyone.
pub(super) fn restriction(sources: Vec<IpNet>) -> Option<std::collections::BTreeSet<IpNet>> {
    let merged = IpNet::aggregate(&sources);
    merged.iter().all(|network| network.prefix_len() > 0).then(|| merged.into_iter().collect())
}
