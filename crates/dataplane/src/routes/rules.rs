//! The routes of iptables and nftables modes.

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Table, Test},
};
use proxyshift_model::{Client, Frontend, Route};

use super::{
    Decoded,
    dispatch::{Dispatch, Entries, Entry},
    trace::{Clients, Tracer},
};
use crate::Plane;

pub(super) fn decode(snapshot: &Snapshot, plane: Plane, wanted: &dyn Fn(&Frontend) -> bool) -> Decoded {
    let Dispatch { frontends, marking, decoded } = Dispatch::find(snapshot, plane);
    let Some(nat) = snapshot.table(&plane.nat_table()) else { return decoded };
    let filter = snapshot.table(&plane.filter_table()).unwrap_or(nat);
    let mut tracer = Tracer::new(snapshot, decoded);
    tracer.decoded.map.masquerade_mark = masquerade_mark(nat);
    for (frontend, entries) in frontends.iter().filter(|(frontend, _)| wanted(frontend)) {
        if let Some(route) = route(&mut tracer, (nat, filter), *frontend, &marking, entries) {
            tracer.decoded.map.routes.insert(*frontend, route);
        } else {
            tracer
                .decoded
                .not_understood
                .insert(format!("{frontend}, which is neither forwarded nor refused"));
        }
    }
    tracer.decoded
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
        allowed_sources = outcome.allowed_sources.take().or(allowed_sources);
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

/// The mark that the postrouting chain masquerades on.
pub(super) fn masquerade_mark(nat: &Table) -> Option<u32> {
    let rules = ["KUBE-POSTROUTING", "masquerading"].into_iter().flat_map(|chain| nat.rules(chain));
    rules.flat_map(|rule| &rule.matches).find_map(|condition| match condition.test {
        Test::Mark { mask, .. } => Some(mask),
        _ => None,
    })
}
