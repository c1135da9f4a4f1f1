//! What the node serves, as its rules have it.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Plane, routes};
use proxyshift_model::{Family, Frontend, PodTraffic, Protocol, Route, ServiceMap};

use crate::{Error, Target};

#[derive(Clone, Debug, Default)]
pub struct Services {
    /// One for each family that has any.
    pub maps: Vec<(Plane, ServiceMap)>,
    pub cluster_ips: BTreeSet<IpAddr>,
    /// Health-check NodePorts.
    pub health_checks: BTreeSet<(Family, u16)>,
    /// The first rule that is not understood.
    pub not_understood: Option<String>,
}

impl Services {
    pub fn read(
        assessment: &mut Assessment,
        planes: &[Plane],
        health_checks: BTreeSet<(Family, u16)>,
    ) -> Result<Services, Error> {
        let mut services = Services { health_checks, ..Services::default() };
        for &plane in planes {
            if services.map(plane.family).is_none() && !assessment.frontends(plane).is_empty() {
                let decoded = routes::read(assessment, plane, &|_| true)?;
                services.not_understood =
                    services.not_understood.or(decoded.not_understood.into_iter().next());
                services.cluster_ips.extend(routes::cluster_ips(assessment, plane));
                services.maps.push((plane, decoded.map));
            }
        }
        Ok(services)
    }

    pub fn map(&self, family: Family) -> Option<&ServiceMap> {
        self.maps.iter().find(|(plane, _)| plane.family == family).map(|(_, map)| map)
    }

    pub fn families(&self) -> Vec<Family> {
        self.maps.iter().map(|(plane, _)| plane.family).collect()
    }

    /// The sources that the rules take for pods'.
    pub fn pod_ranges(&self) -> impl Iterator<Item = IpNet> {
        self.maps.iter().flat_map(|(_, map)| match &map.pods {
            Some(PodTraffic::Sources(ranges)) => ranges.clone(),
            _ => Vec::new(),
        })
    }

    pub fn routes(&self) -> impl Iterator<Item = (&Frontend, &Route)> + Clone {
        self.maps.iter().flat_map(|(_, map)| &map.routes)
    }

    pub fn route(&self, frontend: Frontend) -> Option<&Route> {
        self.map(frontend.family())?.routes.get(&frontend)
    }

    pub fn target(&self, frontend: Frontend) -> Target {
        match frontend.ip() {
            None => Target::NodePort,
            Some(address) if self.cluster_ips.contains(&address) => Target::ClusterIp,
            Some(_) => Target::External,
        }
    }

    /// What a connection to `to` is meant for, whether or not NodePorts answer on that address.
    pub fn at(&self, to: SocketAddr, protocol: Protocol, is_local: bool) -> (Target, Option<Frontend>) {
        let family = Family::of(to.ip());
        let is_the_nodes = is_local && !self.cluster_ips.contains(&to.ip());
        let node_port = is_the_nodes.then(|| Frontend::node_port(family, protocol, to.port()));
        match [Frontend::at(to, protocol)].into_iter().chain(node_port).find(|&one| self.route(one).is_some())
        {
            Some(frontend) => (self.target(frontend), Some(frontend)),
            None if is_the_nodes
                && protocol == Protocol::Tcp
                && self.health_checks.contains(&(family, to.port())) =>
            {
                (Target::HealthCheck, None)
            }
            None => (Target::Other, None),
        }
    }
}
