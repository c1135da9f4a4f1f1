//! Decodes a plane into a [`ServiceMap`], by what its rules do rather than by their layout.

mod dispatch;
mod frame;
mod ipvs;
mod rules;
mod shapes;
mod trace;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

pub(crate) use ipvs::IpvsSets;
use proxyshift_kernel::{Error, Snapshot, ruleset::Rule};
use proxyshift_model::{Frontend, Mode, ServiceMap, printable};

use self::dispatch::Dispatch;
use crate::{Assessment, Plane, Summary};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoded {
    pub map: ServiceMap,
    /// For sticky frontends, the `recent` list or the set that holds each backend's clients.
    pub affinity_lists: BTreeMap<(Frontend, SocketAddr), String>,
    /// Rules whose meaning is not known. While there are any, the map is not the whole truth.
    pub not_understood: BTreeSet<String>,
}

impl Decoded {
    fn puzzle(&mut self, chain: &str, rule: &Rule) {
        self.not_understood.insert(format!("`{rule}` in chain {}", printable(chain)));
    }
}

/// Reads the per-Service chains of the `wanted` frontends, and decodes those.
pub fn read(
    assessment: &mut Assessment,
    plane: Plane,
    wanted: &dyn Fn(&Frontend) -> bool,
) -> Result<Decoded, Error> {
    if plane.mode != Mode::Ipvs {
        let roots = Dispatch::find(&assessment.snapshot, plane).chains_behind(wanted);
        assessment.snapshot.load_reachable(&plane.nat_table(), roots, &Summary)?;
    }
    Ok(decode(assessment, plane, wanted))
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

pub(crate) fn frontends(assessment: &Assessment, plane: Plane) -> BTreeSet<Frontend> {
    match plane.mode {
        Mode::Ipvs => ipvs::servers(assessment, plane.family).map(|(frontend, ..)| frontend).collect(),
        Mode::Iptables | Mode::Nftables => frontends_in_rules(&assessment.snapshot, plane),
    }
}

pub(crate) fn frontends_in_rules(snapshot: &Snapshot, plane: Plane) -> BTreeSet<Frontend> {
    Dispatch::find(snapshot, plane).frontends.into_keys().collect()
}
