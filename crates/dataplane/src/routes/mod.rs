//! Decodes a plane into a [`ServiceMap`], by what its rules do rather than by their layout.

mod clients;
mod dispatch;
mod frame;
mod ipvs;
mod roles;
mod rules;
mod shapes;
mod trace;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use proxyshift_kernel::{Error, Snapshot, ruleset::Rule};
use proxyshift_model::{Backend, Frontend, Mode, ServiceMap, printable};
pub use roles::{cluster_ips, health_check_ports};

use self::dispatch::Dispatch;
use crate::{Assessment, Plane, Summary, scope::SummaryOf};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    pub map: ServiceMap,
    /// For sticky frontends, the `recent` list or the set that holds each backend's clients.
    pub affinity_lists: BTreeMap<(Frontend, SocketAddr), String>,
    /// Rules whose meaning is not known. While there are any, the map is not the whole truth.
    pub not_understood: BTreeSet<String>,
    /// The frontends that those rules concern.
    doubtful: BTreeSet<Frontend>,
}

/// How often frontends are read again because kube-proxy may have changed them under the reading.
const REREADINGS: usize = 8;

impl Decoded {
    fn note_unknown(&mut self, chain: &str, rule: &Rule) {
        self.not_understood.insert(format!("`{rule}` in chain {}", printable(chain)));
    }

    /// Takes `later`, which lacks the frontends that were beyond doubt, in place of the rest.
    fn amend(&mut self, later: Decoded) {
        let Decoded { map, affinity_lists, doubtful, .. } = std::mem::replace(self, later);
        // Only a frontend's own rules show how pods are told apart.
        self.map.pods = self.map.pods.take().or(map.pods);
        self.map.routes.extend(map.routes.into_iter().filter(|(frontend, _)| !doubtful.contains(frontend)));
        self.affinity_lists
            .extend(affinity_lists.into_iter().filter(|((frontend, _), _)| !doubtful.contains(frontend)));
    }
}

/// Reads the per-Service chains of the `wanted` frontends, and decodes those.
pub fn read(
    assessment: &mut Assessment,
    plane: Plane,
    wanted: &dyn Fn(&Frontend) -> bool,
) -> Result<Decoded, Error> {
    if plane.mode == Mode::Ipvs {
        return Ok(decode(assessment, plane, wanted));
    }
    let mut decoded = read_rules(&mut assessment.snapshot, plane, wanted)?;
    // A large node takes seconds to read and never holds still, so only what does not add up is read again.
    // A legacy table comes in one piece.
    let mut generation = assessment.snapshot.generation.filter(|_| plane.backend == Backend::Nft);
    for _ in 0..REREADINGS {
        let Some(then) = generation.filter(|_| !decoded.not_understood.is_empty()) else { break };
        let Some(mut now) = assessment.snapshot.nftables_since(then, &SummaryOf::plane(plane))? else {
            break;
        };
        let is_due = |frontend: &Frontend| {
            wanted(frontend)
                && (decoded.doubtful.contains(frontend) || !decoded.map.routes.contains_key(frontend))
        };
        let later = read_rules(&mut now, plane, &is_due)?;
        // A wipe is not the deletion of the doubtful Services.
        if now.problems().is_empty() && !frontends_in_rules(&now, plane).is_empty() {
            decoded.amend(later);
            generation = now.generation;
        }
    }
    Ok(decoded)
}

fn read_rules(
    snapshot: &mut Snapshot,
    plane: Plane,
    wanted: &dyn Fn(&Frontend) -> bool,
) -> Result<Decoded, Error> {
    let roots = entry_chains(snapshot, plane, wanted);
    snapshot.load_reachable(&plane.nat_table(), roots, &Summary)?;
    Ok(rules::decode(snapshot, plane, wanted))
}

/// A chain that was not read counts as not understood.
pub fn decode(assessment: &Assessment, plane: Plane, wanted: &dyn Fn(&Frontend) -> bool) -> Decoded {
    match plane.mode {
        Mode::Ipvs => ipvs::decode(assessment, plane, wanted),
        Mode::Iptables | Mode::Nftables => rules::decode(&assessment.snapshot, plane, wanted),
    }
}

/// The map without its routes. Needs no per-Service chain.
pub fn settings(assessment: &Assessment, plane: Plane) -> ServiceMap {
    // ipvs mode's NodePort addresses are those of its virtual servers.
    let wanted = |frontend: &Frontend| plane.mode == Mode::Ipvs && frontend.ip().is_none();
    ServiceMap { routes: Default::default(), ..decode(assessment, plane, &wanted).map }
}

/// The chains to which the `wanted` frontends' packets are first sent.
pub fn entry_chains(snapshot: &Snapshot, plane: Plane, wanted: &dyn Fn(&Frontend) -> bool) -> Vec<String> {
    Dispatch::find(snapshot, plane).chains_behind(wanted)
}

pub(crate) fn frontends_in_rules(snapshot: &Snapshot, plane: Plane) -> BTreeSet<Frontend> {
    Dispatch::find(snapshot, plane).frontends.into_keys().collect()
}

impl Assessment {
    /// What a plane listens to. Needs no per-Service chain.
    pub fn frontends(&self, plane: Plane) -> BTreeSet<Frontend> {
        match plane.mode {
            Mode::Ipvs => ipvs::servers(self, plane.family).map(|(frontend, ..)| frontend).collect(),
            Mode::Iptables | Mode::Nftables => frontends_in_rules(&self.snapshot, plane),
        }
    }
}
