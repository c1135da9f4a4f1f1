//! Reads Services and EndpointSlices as kube-proxy does.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_model::{Declared, DeclaredEndpoint, DeclaredRoute, Family, Frontend};

use crate::{
    Error, Rest,
    rest::call,
    services::{Endpoint, EndpointSlice, Metadata, Port, Service},
};

/// For both lists together. The standby may be serving meanwhile.
const LIMIT: std::time::Duration = std::time::Duration::from_secs(10);
/// kube-proxy does not see objects with these labels.
const NOT_FOR_KUBE_PROXY: [&str; 2] =
    ["service.kubernetes.io/service-proxy-name", "service.kubernetes.io/headless"];

impl Rest {
    /// What the node of this name should route.
    pub async fn declared(&self, node_name: Option<&str>) -> Result<Declared, Error> {
        let (api, action) = (self.with_limit(LIMIT), "list Services and EndpointSlices");
        let selector = NOT_FOR_KUBE_PROXY.map(|label| format!("!{label}")).join(",");
        let both = async {
            Ok(tokio::try_join!(
                api.list(action, "/api/v1/services", &selector),
                api.list(action, "/apis/discovery.k8s.io/v1/endpointslices", &selector)
            ))
        };
        let (services, slices) = call(action, LIMIT, both).await??;
        Ok(declare(&services, &slices, node_name))
    }
}

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

pub(crate) fn declare(services: &[Service], slices: &[EndpointSlice], node_name: Option<&str>) -> Declared {
    let mut slices_of: HashMap<(&str, &str), Vec<&EndpointSlice>> = HashMap::new();
    for slice in slices.iter().filter(|slice| is_proxied(&slice.metadata)) {
        if let Some(service) = slice.metadata.labels.get("kubernetes.io/service-name") {
            slices_of.entry((&slice.metadata.namespace, service)).or_default().push(slice);
        }
    }
    let mut declared = Declared::default();
    for service in services {
        let Service { metadata, spec, .. } = service;
        if !is_proxied(metadata) || spec.r#type == "ExternalName" {
            continue;
        }
        let slices = slices_of.get(&(&*metadata.namespace, &*metadata.name)).map_or(&[][..], Vec::as_slice);
        // A headless Service's "None" is no address.
        for cluster_ip in spec.cluster_ips.iter().filter_map(|text| text.parse().ok()) {
            for port in &spec.ports {
                let endpoints = endpoints(slices, Family::of(cluster_ip), port);
                let route = route(service, &endpoints, node_name);
                for (frontend, route) in frontends(service, cluster_ip, port, route).into_iter().flatten() {
                    declared.frontends.entry(frontend).or_default().push(route);
                }
            }
        }
    }
    declared
}

fn is_proxied(metadata: &Metadata) -> bool {
    !NOT_FOR_KUBE_PROXY.iter().any(|label| metadata.labels.contains_key(*label))
}

fn endpoints<'a>(
    slices: &[&'a EndpointSlice],
    family: Family,
    port: &Port,
) -> Vec<(SocketAddr, &'a Endpoint)> {
    let mut found = Vec::new();
    for slice in slices.iter().filter(|slice| slice.address_type == family.as_str()) {
        let ports = slice.ports.iter().flatten();
        let same = ports.filter(|target| target.name == port.name && target.protocol() == port.protocol());
        for number in same.filter_map(Port::number) {
            found.extend(slice.endpoints.iter().flatten().filter_map(|endpoint| {
                Some((SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, number), endpoint))
            }));
        }
    }
    found
}

/// The route of the ClusterIP.
fn route(service: &Service, endpoints: &[(SocketAddr, &Endpoint)], node_name: Option<&str>) -> DeclaredRoute {
    let Service { metadata, spec, .. } = service;
    let is_ready = |endpoint: &Endpoint| endpoint.conditions.ready.unwrap_or(true);
    let is_draining = |endpoint: &Endpoint| {
        endpoint.conditions.serving.unwrap_or(true) && endpoint.conditions.terminating.unwrap_or(false)
    };
    let usable = endpoints.iter().filter(|(_, endpoint)| is_ready(endpoint) || is_draining(endpoint));
    let mut ready = endpoints.iter().filter(|(_, endpoint)| is_ready(endpoint)).peekable();
    let seconds = spec.session_affinity_config.client_ip.timeout_seconds;
    DeclaredRoute {
        service: format!("{}/{}", metadata.namespace, metadata.name),
        endpoints: usable
            .map(|&(address, endpoint)| DeclaredEndpoint {
                address,
                ready: is_ready(endpoint),
                on_this_node: node_name.map(|name| endpoint.node_name.as_deref() == Some(name)),
            })
            .collect(),
        local_only: spec.internal_traffic_policy == "Local",
        // One ready endpoint without hints turns them off for all.
        hinted: ready.peek().is_some() && ready.all(|(_, endpoint)| endpoint.hints.is_some()),
        source_ranges: Vec::new(),
        affinity: (spec.session_affinity == "ClientIP").then(|| seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS)),
    }
}

/// One port's frontends in the family of `cluster_ip`.
fn frontends(
    Service { spec, status, .. }: &Service,
    cluster_ip: IpAddr,
    port: &Port,
    internal: DeclaredRoute,
) -> Option<Vec<(Frontend, DeclaredRoute)>> {
    let (family, protocol, number) = (Family::of(cluster_ip), port.protocol()?, port.number()?);
    let at = |text: &String| {
        let address = text.parse().ok().filter(|address| Family::of(*address) == family)?;
        Some(Frontend::at(SocketAddr::new(address, number), protocol))
    };
    let external =
        || DeclaredRoute { local_only: spec.external_traffic_policy == "Local", ..internal.clone() };
    let source_ranges: Vec<IpNet> = (spec.load_balancer_source_ranges.iter())
        .filter_map(|text| text.trim().parse::<IpNet>().ok())
        .filter(|range| Family::of(range.addr()) == family)
        .map(|range| range.trunc())
        .collect();
    let balancers = status.load_balancer.ingress.iter().filter(|ingress| ingress.ip_mode != "Proxy");
    let mut all: Vec<_> = balancers
        .filter_map(|ingress| at(&ingress.ip))
        .map(|frontend| (frontend, DeclaredRoute { source_ranges: source_ranges.clone(), ..external() }))
        .collect();
    let node_port = port.node_port.map(|number| Frontend::node_port(family, protocol, number));
    let open = spec.external_ips.iter().filter_map(at).chain(node_port);
    all.extend(open.map(|frontend| (frontend, external())));
    all.push((Frontend::at(SocketAddr::new(cluster_ip, number), protocol), internal));
    Some(all)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn declared(service: Value, endpoints: Value, node_name: Option<&str>) -> Vec<(String, DeclaredRoute)> {
        let slice = |namespace, family, endpoints: &Value| {
            let metadata = json!({"namespace": namespace, "labels": {"kubernetes.io/service-name": ""}});
            let ports = json!([{"port": 8080}, {"name": "other", "port": 1}, {"protocol": "UDP", "port": 2}]);
            json!({"metadata": metadata, "addressType": family, "ports": ports, "endpoints": endpoints})
        };
        let slices = json!([
            slice("", "IPv4", &endpoints),
            slice("", "IPv6", &Value::Null),
            slice("elsewhere", "IPv4", &json!([{"addresses": ["10.9.9.9"]}])),
        ]);
        let all = declare(&[from_value(service).unwrap()], &from_value::<Vec<_>>(slices).unwrap(), node_name);
        all.frontends
            .into_iter()
            .map(|(frontend, routes)| (frontend.to_string(), routes[0].clone()))
            .collect()
    }

    #[test]
    fn what_kube_proxy_skips_is_skipped() {
        let count = |labels: Value, kind, address| {
            let spec = json!({"type": kind, "clusterIPs": [address], "ports": [{"port": 80}]});
            declared(json!({"metadata": {"labels": labels}, "spec": spec}), json!([]), None).len()
        };
        assert_eq!(count(json!({}), "ClusterIP", "10.96.0.1"), 1);
        assert_eq!(count(json!({}), "ClusterIP", "None"), 0);
        assert_eq!(count(json!({}), "ExternalName", "10.96.0.1"), 0);
        assert_eq!(
            count(json!({"service.kubernetes.io/service-proxy-name": ""}), "ClusterIP", "10.96.0.1"),
            0
        );
    }

    #[test]
    fn each_frontend_gets_its_own_policy_and_ranges() {
        let spec = json!({
            "clusterIPs": ["10.96.0.1", "fd00::1"],
            "ports": [{"port": 80, "nodePort": 30080}],
            "externalIPs": ["198.51.100.1"],
            "externalTrafficPolicy": "Local",
            "loadBalancerSourceRanges": [" 203.0.113.9/24 "],
            "sessionAffinity": "ClientIP",
        });
        let ingress =
            json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"ip": "2001:db8::1"}, {}]);
        let service = json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}});
        let routes = declared(service, json!([{"addresses": ["10.0.0.1"]}]), None);
        assert!(routes.iter().all(|(_, route)| route.affinity == Some(10_800)));
        let line = |(frontend, route): &(String, DeclaredRoute)| {
            format!("{frontend} {} {:?} {}", route.local_only, route.source_ranges, route.endpoints.len())
        };
        assert_eq!(
            routes.iter().map(line).collect::<Vec<_>>(),
            [
                "10.96.0.1:80/tcp false [] 1",
                "192.0.2.1:80/tcp true [203.0.113.0/24] 1",
                "198.51.100.1:80/tcp true [] 1",
                "[2001:db8::1]:80/tcp true [] 0",
                "[fd00::1]:80/tcp false [] 0",
                "IPv4 NodePort 30080/tcp true [] 1",
                "IPv6 NodePort 30080/tcp true [] 0",
            ]
        );
    }

    #[test]
    fn endpoints_count_when_ready_or_serving_while_they_terminate() {
        let route = |endpoints, name| {
            let service = json!({"spec": {"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]}});
            declared(service, endpoints, name).remove(0).1
        };
        let endpoints = json!([
            {"addresses": ["10.0.0.1", "10.0.0.9"], "nodeName": "here", "hints": {"forZones": [{"name": "z"}]}},
            {"addresses": ["10.0.0.2"], "conditions": {"ready": false, "serving": true, "terminating": true}},
            {"addresses": ["10.0.0.3"], "conditions": {"ready": false, "serving": false, "terminating": true}},
            {"addresses": ["10.0.0.4"], "conditions": {"ready": false}},
        ]);
        let endpoint = |last, ready, here| DeclaredEndpoint {
            address: ([10, 0, 0, last], 8080).into(),
            ready,
            on_this_node: Some(here),
        };
        let named = route(endpoints.clone(), Some("here"));
        assert_eq!(named.endpoints, [endpoint(1, true, true), endpoint(2, false, false)]);
        assert!(named.hinted);
        assert_eq!(route(endpoints.clone(), None).endpoints[0].on_this_node, None);
        assert!(!route(json!([endpoints[0], {"addresses": ["10.0.0.5"]}]), None).hinted);
    }
}
