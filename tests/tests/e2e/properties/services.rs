//! The standby beside real kube-proxy, on generated Services.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use proxyshift_lab::{Backend, Lab, Pod, Port, Proxy, Reply, Service, tcp};
use serde_json::json;

use super::{cases, one_in, pick};
use crate::routes::{Routes, behind_standby_alone, decode, differences, replies};

/// The last part of each Service's addresses.
const NUMBERS: std::ops::Range<u16> = 11..23;

const CONFIGS: [&str; 4] = [
    "",
    "iptables: {masqueradeAll: true, masqueradeBit: 9}\nnftables: {masqueradeAll: true, masqueradeBit: 9}",
    "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: pod-}",
    "nodePortAddresses: [192.168.60.0/24, 'fd00:50::/64']",
];

/// They overlap, touch, and hold some of the clients.
const RANGES: [&str; 9] = [
    "192.168.50.0/24",
    "192.168.50.1/32",
    "192.168.50.0/31",
    "192.168.50.2/31",
    "10.244.0.2/32",
    "0.0.0.0/0",
    "fd00:50::/64",
    "fd00:50::1/128",
    "fd00:244::/32",
];

fn some<T: Clone>(rng: &mut Rng, items: &[T], one_of: u8) -> Vec<T> {
    items.iter().filter(|_| one_in(rng, one_of)).cloned().collect()
}

fn service(rng: &mut Rng, number: u16) -> Service {
    let (name, pods) = (format!("s{number}"), some(rng, &[Pod::A, Pod::B, Pod::Remote], 2));
    let (v4, v6) = pick(rng, &[(true, false), (true, false), (false, true), (true, true)]);
    let addresses = |prefixes: [&str; 2]| -> Vec<String> {
        let used = prefixes.into_iter().zip([v4, v6]).filter(|(_, is_used)| *is_used);
        used.map(|(prefix, _)| format!("{prefix}{number}")).collect()
    };
    let mut service = Service::new(&name, &addresses(["10.96.0.", "fd00:96::"])[0], &pods);
    if v4 && v6 {
        service = service.dual_stack();
    }
    let port = pick(rng, &[1, 53, 80, 8080, 65535]);
    let (tcp, udp) = (Port { port, ..Port::TCP }, Port { port, ..Port::UDP });
    service = service.ports(pick(rng, &[&[tcp][..], &[tcp], &[udp], &[tcp, udp]]));

    let (node_port, kind) = (30000 + 3 * number, rng.u8(..4));
    if kind == 1 {
        service = service.node_port(node_port);
    } else if kind > 1 {
        let ingress = addresses(["192.0.2.", "2001:db8::"]);
        service = service.load_balancer(node_port, &Vec::from_iter(ingress.iter().map(String::as_str)));
        if rng.bool() {
            service = service.spec(json!({"loadBalancerSourceRanges": some(rng, &RANGES, 3)}));
        }
    }
    let has_external_ips = one_in(rng, 3);
    if has_external_ips {
        service = service.spec(json!({"externalIPs": addresses(["198.51.100.", "2001:db8:1::"])}));
    }
    if (kind > 0 || has_external_ips) && rng.bool() {
        let health = (kind > 1).then_some(node_port + 2);
        service = service.spec(json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": health}));
    }
    if one_in(rng, 3) {
        service = service.spec(json!({"internalTrafficPolicy": "Local"}));
    }
    if one_in(rng, 3) {
        service = service.spec(json!({"sessionAffinity": "ClientIP"}));
    }
    service
}

/// kube-proxy falls back on such endpoints where a policy leaves it no ready one.
fn let_some_endpoints_terminate(rng: &mut Rng, lab: &Lab) {
    let slices = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    for slice in lab.api.get(slices)["items"].as_array_mut().unwrap() {
        let name = slice["metadata"]["name"].as_str().unwrap().to_owned();
        let Some(endpoints) = slice["endpoints"].as_array_mut().filter(|_| name != "kubernetes") else {
            continue;
        };
        for endpoint in endpoints.iter_mut().filter(|_| one_in(rng, 5)) {
            endpoint["conditions"] = json!({"ready": false, "serving": true, "terminating": true});
        }
        lab.api.patch(&format!("{slices}/{name}"), json!({"endpoints": endpoints}));
    }
}

/// Asks each sticky TCP address that a pod may use several times.
fn assert_sticky(lab: &Lab, routes: &Routes) {
    for (frontend, route) in routes.iter().filter(|(frontend, _)| !frontend.starts_with("IPv")) {
        if let (Some(to), [pods, _, _, "10800s"]) =
            (frontend.strip_suffix("/tcp"), &Vec::from_iter(route.split(" | "))[..])
            && !["drop", "reject"].contains(pods)
        {
            let ask = |_| lab.client.ask(tcp(to).timeout(Duration::from_secs(10))).to_string();
            let backends: BTreeSet<_> = (0..6).map(ask).collect();
            assert_eq!(backends.len(), 1, "{frontend}: {backends:?}");
        }
    }
}

/// The host's own packets to a Service without endpoints are turned away earlier by the standby.
fn is_known(difference: &str, mode: &str, routes: &Routes, before: &BTreeMap<String, Reply>) -> bool {
    let Some((to, now)) = difference.strip_prefix("host to ").and_then(|rest| rest.split_once(' ')) else {
        return false;
    };
    let fails_to_send = to.ends_with("/udp") && now.starts_with("Operation not permitted");
    match before[&format!("host to {to}")] {
        Reply::Refused => fails_to_send,
        // iptables mode lets those to an external address leave the node.
        Reply::Timeout if mode == "iptables" => {
            (fails_to_send || now == "refused")
                && routes.get(to).is_some_and(|route| route.starts_with("reject"))
        }
        _ => false,
    }
}

#[test]
#[ignore = "needs root"]
fn the_standby_treats_packets_as_kube_proxy_did() {
    let lab = Lab::new();
    // `decode` expects routes in both families.
    lab.api.create([Service::new("both", "10.96.0.10", &[Pod::A]).dual_stack()]);
    for mut rng in cases(1) {
        let services: Vec<_> = NUMBERS.map(|number| service(&mut rng, number)).collect();
        lab.api.create(services);
        let_some_endpoints_terminate(&mut rng, &lab);
        let (backend, config) = (pick(&mut rng, &Backend::ALL), pick(&mut rng, &CONFIGS));
        let proxy = |mode| Proxy::mode(mode).backend(backend).config(config);
        lab.start_proxy(proxy("iptables"));

        for (mode, other) in [("iptables", "nftables"), ("nftables", "iptables")] {
            let routes = decode(&lab, mode).routes;
            let before = replies(&lab, &routes);
            let after = behind_standby_alone(&lab, other, proxy(other), || {
                assert_sticky(&lab, &routes);
                replies(&lab, &routes)
            });
            let mut differences = differences(&before, &after);
            differences.retain(|line| !is_known(line, mode, &routes, &before));
            // iptables mode drops for a Local NodePort even at an address that serves no NodePorts.
            if mode == "iptables" && config.starts_with("nodePortAddresses") {
                differences.retain(|line| {
                    let port = line
                        .split_once(" to 192.168.50.10")
                        .and_then(|(_, rest)| rest.strip_suffix(" refused"));
                    !port.is_some_and(|port| routes[&format!("IPv4{port}")].contains("drop"))
                });
            }
            assert!(
                differences.is_empty(),
                "from {mode} mode, {config:?}: {differences:#?} with {routes:#?}"
            );
        }

        lab.stop_proxy();
        lab.proxyshift("cleanup --mode iptables,nftables --apply").success();
        NUMBERS.for_each(|number| lab.api.delete_service(&format!("s{number}")));
    }
}
