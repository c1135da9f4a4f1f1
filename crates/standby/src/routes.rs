//! What the standby serves: the old rules' routes, and what clients remember of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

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
    /// The clients of sticky frontends that conntrack still knows, which covers those whom the standby placed.
    pub fn sticky_clients(&self, node_addresses: &BTreeSet<IpAddr>) -> Result<Vec<Record>, Error> {
        let mut records = BTreeMap::new();
        if self.routes().any(|(_, route)| route.affinity.is_some()) {
            proxyshift_kernel::conntrack::for_each(|flow| {
                let destination = flow.original.destination;
                if let Some(frontend) =
                    self.frontend_at(destination, flow.protocol, node_addresses.contains(&destination.ip()))
                    && flow.is_diverted()
                    && self.route(&frontend).is_some_and(|route| route.affinity.is_some())
                {
                    let client = flow.original.source.ip();
                    records.insert((frontend, client), Record { frontend, client, backend: flow.backend() });
                }
            })?;
        }
        Ok(records.into_values().collect())
    }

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

    /// False once something has flushed the standby.
    pub fn is_in_kernel(&self) -> Result<bool, Error> {
        let present = crate::families()?;
        Ok(self.families().iter().all(|family| present.contains(family)))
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

    /// Services do not go by the half, so that is taken for a wipe: `next` gets those frontends
    /// back, and keeps its other changes. Says whether it did.
    pub fn undo_mass_deletion(&self, next: &mut Routes) -> bool {
        let lost = self.routes().filter(|(frontend, _)| next.route(frontend).is_none()).count();
        if !(next.maps.is_empty() || (lost > 3 && lost * 2 > self.frontends())) {
            return false;
        }
        for (plane, old) in &self.maps {
            match next.maps.iter_mut().find(|(other, _)| other.family == plane.family) {
                Some((_, new)) => old.routes.iter().for_each(|(frontend, route)| {
                    _ = new.routes.entry(*frontend).or_insert_with(|| route.clone())
                }),
                None => next.maps.push((*plane, old.clone())),
            }
        }
        lost > 0
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Backend, Handling, Mode, Protocol};

    use super::*;

    fn copy(ports: std::ops::Range<u16>, handling: Handling) -> Routes {
        let route = Route {
            from_pod: handling.clone(),
            from_host: handling.clone(),
            from_outside: handling,
            allowed_sources: None,
            affinity: None,
        };
        let routes = ports
            .map(|port| (Frontend::at(([10, 96, 0, 1], port).into(), Protocol::Tcp), route.clone()))
            .collect();
        let plane = Plane { mode: Mode::Iptables, backend: Backend::Nft, family: Family::V4 };
        Routes { maps: vec![(plane, ServiceMap { routes, ..ServiceMap::default() })], ..Routes::default() }
    }

    #[test]
    fn a_mass_deletion_is_undone_but_what_remains_is_followed() {
        let old = copy(0..10, Handling::Reject);
        for (remaining, kept) in [(6, 6), (5, 5), (4, 10)] {
            let mut next = copy(0..remaining, Handling::Drop);
            assert_eq!(old.undo_mass_deletion(&mut next), kept != remaining);
            assert_eq!(next.frontends(), usize::from(kept));
            assert_eq!(
                next.routes().filter(|(_, route)| route.from_pod == Handling::Drop).count(),
                usize::from(remaining)
            );
        }
    }
}
