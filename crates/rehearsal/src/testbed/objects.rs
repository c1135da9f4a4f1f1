//! The Services that would have made the decoded routes, one for each frontend.
//!
//! They are not taken from the cluster, which is always a little ahead of the node's rules: a pod that
//! rolls during the rehearsal would look like a change that the move makes.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_model::{Family, Frontend, Handling, Route};
use serde_json::{Value, json};

use crate::{Target, plan::Services};

pub const NODE_NAME: &str = "twin";

#[derive(Clone, Debug, Default)]
pub struct Objects {
    pub node: Value,
    pub services: Vec<Value>,
    pub slices: Vec<Value>,
    pub service_ranges: Vec<Value>,
}

impl Objects {
    /// `on_this_node` has the local endpoints where the routes do not show them.
    pub fn new(
        services: &Services,
        on_this_node: Option<&BTreeSet<IpAddr>>,
        (primary, pod_ranges, service_ranges): (&[IpAddr], &[IpNet], &[IpNet]),
    ) -> Objects {
        let addresses: Value =
            primary.iter().map(|address| json!({"type": "InternalIP", "address": address})).collect();
        let range = |(number, range)| json!({"metadata": {"name": format!("range-{number}")}, "spec": {"cidrs": [range]}});
        let mut objects = Objects {
            node: json!({
                "apiVersion": "v1",
                "kind": "Node",
                "metadata": {"name": NODE_NAME},
                "spec": {"podCIDRs": pod_ranges},
                "status": {"addresses": addresses},
            }),
            service_ranges: service_ranges.iter().enumerate().map(range).collect(),
            ..Objects::default()
        };
        for (frontend, route) in services.routes() {
            objects.add(*frontend, services.target(*frontend), route, on_this_node);
        }
        for &(family, port) in &services.health_checks {
            let spec = json!({
                "type": "LoadBalancer",
                "externalTrafficPolicy": "Local",
                "healthCheckNodePort": port,
                "ports": [{"protocol": "TCP", "port": 1}],
            });
            objects.push(family, None, spec, None);
        }
        objects
    }

    fn add(
        &mut self,
        frontend: Frontend,
        target: Target,
        route: &Route,
        on_this_node: Option<&BTreeSet<IpAddr>>,
    ) {
        let (family, protocol) = (frontend.family(), frontend.protocol.to_string().to_uppercase());
        let is_internal = target == Target::ClusterIp;
        // Only a Local policy drops, or keeps an outside client's address.
        let is_local = match &route.from_outside {
            Handling::Drop => true,
            Handling::Forward { masquerade, .. } => !is_internal && !masquerade,
            Handling::Reject => false,
        };
        let policy = if is_local { "Local" } else { "Cluster" };
        let mut spec = json!({"ports": [{"protocol": protocol, "port": frontend.port}]});
        if is_internal {
            spec["internalTrafficPolicy"] = json!(policy);
        } else {
            spec["type"] = json!(if target == Target::NodePort { "NodePort" } else { "LoadBalancer" });
            spec["externalTrafficPolicy"] = json!(policy);
            spec["ports"][0]["nodePort"] = json!((target == Target::NodePort).then_some(frontend.port));
        }
        if let Some(allowed) = &route.allowed_sources {
            // An empty list would admit everyone.
            let nobody = [IpNet::from(unused_address(family, 0))];
            spec["loadBalancerSourceRanges"] =
                if allowed.is_empty() { json!(nobody) } else { json!(allowed) };
        }
        if let Some(seconds) = route.affinity {
            spec["sessionAffinity"] = json!("ClientIP");
            spec["sessionAffinityConfig"] = json!({"clientIP": {"timeoutSeconds": seconds}});
        }
        let (cluster_ip, ingress) = if is_internal { (frontend.ip(), None) } else { (None, frontend.ip()) };
        let service = self.push(family, cluster_ip, spec, ingress);

        let mut backends = route.backends();
        if backends.is_empty() && is_local {
            backends.insert((unused_address(family, 0), 1).into());
        }
        // Endpoints of one Service may listen on different ports.
        for port in BTreeSet::from_iter(backends.iter().map(|backend| backend.port())) {
            let endpoints = backends.iter().filter(|backend| backend.port() == port).map(|backend| {
                let is_here = !is_local
                    || (route.from_outside.backends().contains(backend)
                        && on_this_node.is_none_or(|local| local.contains(&backend.ip())));
                json!({
                    "addresses": [backend.ip()],
                    "nodeName": if is_here { NODE_NAME } else { "another" },
                    "conditions": {"ready": !is_terminating(route, backend), "serving": true, "terminating": is_terminating(route, backend)},
                })
            });
            self.slices.push(json!({
                "metadata": {
                    "namespace": NODE_NAME,
                    "name": format!("{service}-{port}"),
                    "labels": {"kubernetes.io/service-name": service},
                },
                "addressType": family,
                "ports": [{"name": "", "protocol": protocol, "port": port}],
                "endpoints": endpoints.collect::<Value>(),
            }));
        }
    }

    /// Says the name that it got.
    fn push(
        &mut self,
        family: Family,
        cluster_ip: Option<IpAddr>,
        mut spec: Value,
        ingress: Option<IpAddr>,
    ) -> String {
        let number = self.services.len() as u16 + 1;
        let (name, cluster_ip) =
            (format!("service-{number}"), cluster_ip.unwrap_or(unused_address(family, number)));
        (spec["clusterIP"], spec["clusterIPs"], spec["ipFamilies"]) =
            (json!(cluster_ip), json!([cluster_ip]), json!([family]));
        let ingress: Value = ingress.iter().map(|address| json!({"ip": address})).collect();
        self.services.push(json!({
            "metadata": {"namespace": NODE_NAME, "name": name},
            "spec": spec,
            "status": {"loadBalancer": {"ingress": ingress}},
        }));
        name
    }
}

/// A Local policy falls back on this node's terminating endpoints, while the cluster's own clients have ready ones.
fn is_terminating(route: &Route, backend: &SocketAddr) -> bool {
    let shuns =
        |handling: &Handling| !handling.backends().is_empty() && !handling.backends().contains(backend);
    route.from_outside.backends().contains(backend) && (shuns(&route.from_pod) || shuns(&route.from_host))
}

/// From the ranges that are set aside for benchmarks.
fn unused_address(family: Family, number: u16) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(Ipv4Addr::new(198, 19, 0, 0).to_bits() + u32::from(number)).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 1, number).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_that_only_outside_clients_reach_is_terminating() {
        let [here, there] = [1, 2].map(|host| SocketAddr::from(([10, 244, 0, host], 80)));
        let to =
            |backends: &[SocketAddr]| Handling::Forward { backends: backends.to_vec(), masquerade: false };
        let route = |inside: &[SocketAddr]| Route {
            from_pod: to(inside),
            from_host: to(inside),
            from_outside: to(&[here]),
            allowed_sources: None,
            affinity: None,
        };
        assert!(is_terminating(&route(&[there]), &here));
        assert!(!is_terminating(&route(&[there]), &there));
        assert!(!is_terminating(&route(&[here, there]), &here));
    }
}
