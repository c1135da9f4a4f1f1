//! Reads Services and EndpointSlices as kube-proxy does.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use kube::ResourceExt;
use proxyshift_model::{Claims, DeclaredEndpoint, DeclaredRoute, Family, Frontend};

use crate::services::{Endpoint, EndpointSlice, Hints, Named, Port, Service};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

/// The node that the Services are routed on.
#[derive(Clone, Debug, Default)]
pub(crate) struct Place {
    pub node: Option<String>,
    pub zone: Option<String>,
}

pub(crate) fn claims(service: &Service, slices: &[EndpointSlice], place: &Place) -> Claims {
    let (spec, mut claims) = (&service.spec, Claims::new());
    // A headless Service's "None" is no address.
    for cluster_ip in spec.cluster_ips.iter().filter_map(|text| text.parse().ok()) {
        for port in spec.ports.iter().filter(|_| spec.r#type != "ExternalName") {
            let route = route(service, &endpoints(slices, Family::of(cluster_ip), port), place);
            claims.extend(frontends(service, cluster_ip, port, route).into_iter().flatten());
        }
    }
    claims
}

fn endpoints<'a>(
    slices: &'a [EndpointSlice],
    family: Family,
    port: &Port,
) -> Vec<(SocketAddr, &'a Endpoint)> {
    let mut found = Vec::new();
    for slice in slices.iter().filter(|slice| slice.address_type == family.as_str()) {
        let ports = slice.ports.iter().flatten();
        let same = ports.filter(|target| target.name == port.name && target.protocol() == port.protocol());
        for number in same.filter_map(Port::number) {
            found.extend(slice.endpoints.iter().flatten().filter_map(|endpoint| {
                let address = endpoint.addresses.first()?.parse::<IpAddr>().ok()?.to_canonical();
                (Family::of(address) == family).then_some((SocketAddr::new(address, number), endpoint))
            }));
        }
    }
    found
}

/// The route of the ClusterIP.
fn route(service: &Service, endpoints: &[(SocketAddr, &Endpoint)], place: &Place) -> DeclaredRoute {
    let spec = &service.spec;
    let is_ready = |endpoint: &Endpoint| endpoint.conditions.ready.unwrap_or(true);
    let is_draining = |endpoint: &Endpoint| {
        endpoint.conditions.serving.unwrap_or(true) && endpoint.conditions.terminating.unwrap_or(false)
    };
    let usable = endpoints.iter().filter(|(_, endpoint)| is_ready(endpoint) || is_draining(endpoint));
    let ready = endpoints.iter().filter(|(_, endpoint)| is_ready(endpoint));
    // One ready endpoint without hints turns them off for all.
    let hinted_for = |own: &Option<String>, hints: fn(&Hints) -> &[Named]| {
        let mut chosen = Vec::new();
        for (address, endpoint) in ready.clone() {
            let names = endpoint.hints.as_deref().map(hints).filter(|names| !names.is_empty())?;
            chosen.extend(names.iter().any(|one| Some(&one.name) == own.as_ref()).then_some(*address));
        }
        Some(chosen)
    };
    let hinted = [
        hinted_for(&place.node, |hints| &hints.for_nodes),
        hinted_for(&place.zone, |hints| &hints.for_zones),
    ];
    let seconds = spec.session_affinity_config.client_ip.timeout_seconds;
    DeclaredRoute {
        service: format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any()),
        endpoints: usable
            .map(|&(address, endpoint)| DeclaredEndpoint {
                address,
                ready: is_ready(endpoint),
                on_this_node: place.node.as_ref().map(|name| endpoint.node_name.as_ref() == Some(name)),
            })
            .collect(),
        local_only: spec.internal_traffic_policy == "Local",
        hinted: ready.count() > 0 && hinted.iter().any(Option::is_some),
        preferred: hinted.into_iter().flatten().find(|chosen| !chosen.is_empty()).unwrap_or_default(),
        is_external: false,
        is_exposed: false,
        health_check_port: spec.health_check_node_port,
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
    let external = || DeclaredRoute {
        local_only: spec.external_traffic_policy == "Local",
        is_external: true,
        ..internal.clone()
    };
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
    all.push((
        Frontend::at(SocketAddr::new(cluster_ip, number), protocol),
        DeclaredRoute { is_exposed: !all.is_empty(), ..internal },
    ));
    Some(all)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn declared(service: Value, endpoints: Value, node_name: Option<&str>) -> Vec<(String, DeclaredRoute)> {
        let slice = |family, endpoints: &Value| {
            let ports = json!([{"port": 8080}, {"name": "other", "port": 1}, {"protocol": "UDP", "port": 2}]);
            from_value(json!({"addressType": family, "ports": ports, "endpoints": endpoints})).unwrap()
        };
        let slices = [slice("IPv4", &endpoints), slice("IPv6", &Value::Null)];
        let mut all = claims(
            &from_value(service).unwrap(),
            &slices,
            &Place { node: node_name.map(Into::into), zone: Some("z".into()) },
        );
        all.sort_by_key(|(frontend, _)| *frontend);
        all.into_iter().map(|(frontend, route)| (frontend.to_string(), route)).collect()
    }

    #[test]
    fn hints_count_only_if_every_ready_endpoint_has_them_and_one_is_for_here() {
        let (zone, node) = (
            |name| json!({"forZones": [{"name": name}]}),
            |name| json!({"forNodes": [{"name": name}], "forZones": [{"name": "z"}]}),
        );
        for (hints, preferred) in [
            ([zone("z"), zone("y")], &[1][..]),
            ([zone("x"), zone("y")], &[]),
            ([zone("z"), Value::Null], &[]),
            ([node("there"), node("here")], &[2]),
            ([node("there"), node("there")], &[1, 2]),
            ([zone("y"), node("here")], &[2]),
        ] {
            let endpoints = hints
                .iter()
                .zip(1..)
                .map(|(hints, n)| json!({"addresses": [format!("10.0.0.{n}")], "hints": hints}));
            let service = json!({"spec": {"clusterIPs": ["10.96.0.1"], "ports": [{"port": 80}]}});
            let expected = Vec::from_iter(preferred.iter().map(|&n| SocketAddr::from(([10, 0, 0, n], 8080))));
            assert_eq!(
                declared(service, endpoints.collect(), Some("here"))[0].1.preferred,
                expected,
                "{hints:?}"
            );
        }
    }

    #[test]
    fn what_kube_proxy_skips_is_skipped() {
        let count = |kind, address| {
            let spec = json!({"type": kind, "clusterIPs": [address], "ports": [{"port": 80}]});
            declared(json!({"spec": spec}), json!([]), None).len()
        };
        assert_eq!(
            [count("ClusterIP", "10.96.0.1"), count("ClusterIP", "None"), count("ExternalName", "10.96.0.1")],
            [1, 0, 0]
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
            {"addresses": ["fd00::2"]},
            {"addresses": ["::ffff:10.0.0.2"], "conditions": {"ready": false, "serving": true, "terminating": true}},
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
