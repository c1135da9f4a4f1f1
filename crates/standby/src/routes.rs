//! What the standby serves: the old rules' routes, and what clients remember of them.

use std::{collections::BTreeSet, net::SocketAddr};

use proxyshift_dataplane::{Assessment, Plane, routes};
use proxyshift_model::{Family, Frontend, Route, ServiceMap};
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{Error, Precedence, Record, affinity};

const FILE: &str = "handover.routes";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Routes {
    /// Only the families that have Services.
    pub maps: Vec<(Plane, ServiceMap)>,
    pub affinity: Vec<Record>,
    pub health: Vec<HealthReply>,
    #[serde(default)]
    pub precedence: Vec<Precedence>,
}

impl Document for Routes {
    const KIND: &'static str = "handover-routes";
    const VERSION: u32 = 1;
}

/// One of kube-proxy's replies to a health check, as HTTP.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HealthReply {
    pub listener: SocketAddr,
    /// To `/livez`, which unlike every other path ignores whether the Node is going away.
    pub livez: bool,
    pub reply: String,
}

impl HealthReply {
    pub fn is_for(&self, asked: SocketAddr) -> bool {
        self.listener == asked
            || (self.listener.port() == asked.port() && self.listener.ip().is_unspecified())
    }
}

/// The running kube-proxy's routes, in each family that has any.
pub fn decode_live(assessment: &mut Assessment) -> Result<Vec<(Plane, routes::Decoded)>, Error> {
    let planes: Vec<Plane> =
        Family::ALL.into_iter().filter_map(|family| assessment.live.as_ref()?.plane(family)).collect();
    let mut decoded = Vec::new();
    for plane in planes.into_iter() {
        if assessment.programmed.contains(&plane) && !assessment.frontends(plane).is_empty() {
            decoded.push((plane, routes::read(assessment, plane, &|_| true)?));
        }
    }
    Ok(decoded)
}

/// The rules that stand in the way of a copy, in a sentence.
pub fn not_understood(decoded: &[(Plane, routes::Decoded)]) -> Option<String> {
    let mut rules = decoded.iter().flat_map(|(_, decoded)| &decoded.not_understood);
    let first = rules.next()?;
    Some(match rules.count() {
        0 => first.clone(),
        more => format!("{first}, and {more} more"),
    })
}

impl Routes {
    /// A rule is never guessed at: a standby without it might let in what it keeps out.
    pub fn read(assessment: &mut Assessment) -> Result<Routes, Error> {
        let decoded = decode_live(assessment)?;
        if let Some(problem) = assessment.snapshot.problems().pop() {
            return Err(Error::Unread(problem));
        }
        if let Some(rules) = not_understood(&decoded) {
            return Err(Error::NotUnderstood(rules));
        }
        let affinity = decoded.iter().flat_map(|(plane, decoded)| affinity::read(*plane, decoded)).collect();
        Ok(Routes {
            maps: decoded.into_iter().map(|(plane, decoded)| (plane, decoded.map)).collect(),
            affinity,
            health: Vec::new(),
            precedence: Precedence::read(assessment),
        })
    }

    /// Those from before the latest handover, finished or not.
    pub fn last(state: &StateDir) -> Result<Option<Routes>, proxyshift_state::Error> {
        state.read(FILE)
    }

    pub fn save(&self, state: &StateDir) -> Result<(), proxyshift_state::Error> {
        state.write(FILE, self)
    }

    pub fn map(&self, family: Family) -> Option<&ServiceMap> {
        self.maps.iter().find(|(plane, _)| plane.family == family).map(|(_, map)| map)
    }

    pub fn families(&self) -> Vec<Family> {
        self.maps.iter().map(|(plane, _)| plane.family).collect()
    }

    pub fn health_ports(&self) -> BTreeSet<u16> {
        self.health.iter().map(|answer| answer.listener.port()).collect()
    }

    pub fn routes(&self) -> impl Iterator<Item = (&Frontend, &Route)> {
        self.maps.iter().flat_map(|(_, map)| &map.routes)
    }

    pub fn route(&self, frontend: &Frontend) -> Option<&Route> {
        self.maps.iter().find_map(|(_, map)| map.routes.get(frontend))
    }

    pub fn frontends(&self) -> usize {
        self.maps.iter().map(|(_, map)| map.routes.len()).sum()
    }

    /// The frontend that takes packets for this destination.
    pub fn frontend_at(
        &self,
        destination: SocketAddr,
        protocol: proxyshift_model::Protocol,
        is_local: bool,
    ) -> Option<Frontend> {
        let family = Family::of(destination.ip());
        let map = self.map(family)?;
        let on_node = is_local && map.node_port_addresses.include(destination.ip());
        let node_port = on_node.then(|| Frontend::node_port(family, protocol, destination.port()));
        [Frontend::at(destination, protocol)]
            .into_iter()
            .chain(node_port)
            .find(|frontend| map.routes.contains_key(frontend))
    }

    /// Only in a family that it has.
    pub(crate) fn set(&mut self, frontend: Frontend, route: Option<Route>) {
        let Some((_, map)) = self.maps.iter_mut().find(|(plane, _)| plane.family == frontend.family()) else {
            return;
        };
        match route {
            Some(route) => map.routes.insert(frontend, route),
            None => map.routes.remove(&frontend),
        };
    }

    /// Whether the two have the same base chains, and differ only in elements.
    pub(crate) fn has_the_frame_of(&self, other: &Routes) -> bool {
        let frames = |routes: &Routes| {
            let frame = |(plane, map): &(Plane, ServiceMap)| {
                let ServiceMap { pods, masquerade_mark, node_port_addresses, dropped_ranges, .. } = map;
                (
                    *plane,
                    pods.clone(),
                    *masquerade_mark,
                    node_port_addresses.clone(),
                    dropped_ranges.clone(),
                    map.closed_addresses.is_empty(),
                )
            };
            Vec::from_iter(routes.maps.iter().map(frame))
        };
        self.precedence == other.precedence && frames(self) == frames(other)
    }

    /// Gives `next`, a reading of the same kube-proxy's rules, the frontends back that something else has
    /// wiped. However many Services are deleted, kube-proxy leaves its rules whole. Says whether it did.
    pub fn undo_wipe(&self, next: &mut Routes, assessment: &Assessment) -> bool {
        let (mut has_undone, is_all_gone) = (false, next.maps.is_empty());
        for (plane, old) in &self.maps {
            let mut gone = old.routes.keys().filter(|frontend| next.route(frontend).is_none()).peekable();
            if gone.peek().is_none() {
                continue;
            }
            let left = BTreeSet::from_iter(next.routes().filter_map(|(frontend, _)| frontend.ip()));
            let listed = routes::cluster_ips(assessment, *plane);
            let is_still_listed = gone
                .filter_map(|frontend| frontend.ip())
                .any(|address| listed.contains(&address) && !left.contains(&address));
            match next.maps.iter_mut().find(|(other, _)| other.family == plane.family) {
                Some((_, new)) if is_still_listed => {
                    new.routes =
                        old.routes.clone().into_iter().chain(std::mem::take(&mut new.routes)).collect()
                }
                None if is_still_listed
                    || is_all_gone
                    || !routes::decode(assessment, *plane, &|_| false).not_understood.is_empty() =>
                {
                    next.maps.push((*plane, old.clone()))
                }
                _ => continue,
            }
            has_undone = true;
        }
        next.maps.sort_by_key(|(plane, _)| plane.family);
        has_undone
    }
}
