//! Handovers while the cluster changes.

use std::{collections::BTreeMap, thread, time::Duration};

use proxyshift_lab::{Deployment, Lab, Pod, Proxy, RunningTraffic, Service, Traffic, eventually, tcp, udp};
use serde_json::json;

use crate::{
    handover::{assert_settled, services},
    handover_faults::{arm, serving_in_iptables_mode},
    routes::{decode, differences, replies},
};

/// They outlast a busy machine's slowest sync.
fn pods(replicas: usize) -> Deployment {
    Deployment { replicas, per_second: 4, grace: Duration::from_secs(6), ..Deployment::default() }
}

fn new_connections(lab: &Lab) -> RunningTraffic {
    eventually("the Service answers", || lab.client.ask(tcp(Deployment::TCP)).answered());
    let deadline = Duration::from_secs(10);
    lab.client.traffic(Traffic {
        new_per_second: 20,
        busy: 0,
        idle: 0,
        deadline,
        ..Traffic::to(Deployment::TCP)
    })
}

#[track_caller]
fn assert_none_failed(traffic: RunningTraffic) {
    let report = traffic.stop();
    assert!(report.new > 0 && report.new_failed == 0, "{report:#?}");
}

fn standby(lab: &Lab) -> String {
    lab.try_sh("nft list table ip proxyshift").stdout
}

#[track_caller]
fn await_backend(lab: &Lab, to: &str, name: &str) {
    eventually(&format!("{name} answers at {to}"), || lab.client.ask(tcp(to)).backend() == Some(name));
}

#[test]
#[ignore = "needs root"]
fn a_deployment_rolls_through_a_slow_restart_in_each_direction() {
    let lab = serving_in_iptables_mode();
    let rolling = lab.deploy(pods(3));
    let (traffic, restart) = (new_connections(&lab), lab.restart_command(Proxy::mode("iptables")));
    let exec = format!("--exec 'proxyshift-lab stop-proxy {}; sleep 8; {restart}'", lab.dir().display());
    rolling.replace_up_to(usize::MAX);
    lab.proxyshift(&format!("migrate {exec}")).success().says("found by KUBECONFIG");
    lab.env("KUBECONFIG", "")
        .proxyshift(&format!("rollback {exec}"))
        .success()
        .says("found by kube-proxy's own kubeconfig");
    assert_none_failed(traffic);
    assert!(rolling.delays().len() > 40);
    assert_settled(&lab, "iptables");
}

#[test]
#[ignore = "needs root"]
fn services_that_only_the_api_has_told_of_are_served_as_kube_proxy_then_serves_them() {
    let lab = Lab::new();
    lab.api.create([Service::new("first", "10.96.0.99", &[Pod::A]).dual_stack().node_port(30999)]);
    let proxy = |mode| Proxy::mode(mode).config("nodePortAddresses: [primary]");
    lab.start_proxy(proxy("iptables"));
    let migration = arm(&lab, "");
    lab.stop_proxy();
    lab.sh("kube-proxy --cleanup");
    lab.api.create(Service::rich());
    lab.api.delete_service("first");
    eventually("the standby has the last change", || !standby(&lab).contains("10.96.0.99 "));
    let mut routes = crate::routes::captured(proxyshift_lab::Capture::Nftables, "nftables");
    routes.retain(|frontend, _| !frontend.starts_with("10.96.1."));
    let mut predicted = replies(&lab, &routes);
    assert_eq!(predicted.values().filter(|reply| reply.answered()).count().min(100), 100, "{predicted:#?}");

    lab.start_proxy(proxy("nftables"));
    migration.wait().success();
    assert_eq!(decode(&lab, "nftables").routes, routes);
    // Only nftables mode refuses a ClusterIP's other ports.
    predicted.retain(|question, _| !question.contains("10.96.0.11:81"));
    let mut real = replies(&lab, &routes);
    real.retain(|question, _| predicted.contains_key(question));
    assert_eq!(differences(&real, &predicted), [""; 0]);
}

#[test]
#[ignore = "needs root"]
fn with_no_kube_proxy_flows_hints_terminating_pods_and_health_checks_follow_the_api() {
    let lab = serving_in_iptables_mode();
    lab.api.patch(
        "/api/v1/nodes/node1",
        json!({"metadata": {"labels": {"topology.kubernetes.io/zone": "here"}}}),
    );
    let local = json!({ "externalTrafficPolicy": "Local", "healthCheckNodePort": 32000 });
    lab.api.create([Service::new("local", "10.96.0.17", &[Pod::A, Pod::Remote])
        .load_balancer(30083, &["192.0.2.17"])
        .spec(local)]);
    let health = || lab.ext.http_get("http://192.168.50.10:32000/healthz").map(|(status, _)| status);
    eventually("the health check", || health() == Some(200));
    let migration = arm(&lab, "");
    lab.stop_proxy();
    let set = |service: &str, endpoints: &[(Pod, bool, &str)]| {
        let endpoint = |&(pod, ready, zone): &(Pod, bool, &str)| {
            let (conditions, hints) = (
                json!({"ready": ready, "serving": true, "terminating": !ready}),
                json!({"forZones": [{"name": zone}]}),
            );
            json!({"addresses": [pod.ipv4()], "conditions": conditions, "hints": hints, "nodeName": if pod == Pod::Remote { "node2" } else { "node1" }})
        };
        let slice = format!("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/{service}-ipv4");
        lab.api.patch(&slice, json!({"endpoints": Vec::from_iter(endpoints.iter().map(endpoint))}));
    };
    let only = |pod: &str| {
        eventually(&format!("only {pod} answers"), || {
            (0..12).all(|_| lab.client.ask(tcp("10.96.0.100:80")).backend() == Some(pod))
        })
    };
    let flow = || lab.client.ask(udp("10.96.0.100:53").source_port(4000)).backend().map(str::to_owned);

    set("probe", &[(Pod::A, true, "here"), (Pod::B, true, "there")]);
    only("a");
    assert_eq!(flow().as_deref(), Some("a"));
    set("probe", &[(Pod::A, false, "here"), (Pod::B, true, "there")]);
    only("b");
    assert_eq!(flow().as_deref(), Some("a"), "a pod keeps its flows while it serves");
    set("probe", &[(Pod::B, false, "there")]);
    eventually("the flow has moved", || flow().as_deref() == Some("b"));
    only("b");

    set("local", &[(Pod::A, false, "here"), (Pod::Remote, true, "here")]);
    eventually("the load balancer is told to leave", || health() == Some(503));
    assert_eq!(lab.ext.ask(tcp("192.0.2.17:80")).backend(), Some("a"));
    await_backend(&lab, "192.0.2.17:80", "remote");
    set("local", &[(Pod::B, true, "here")]);
    eventually("the load balancer is told to return", || health() == Some(200));

    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
}

#[test]
#[ignore = "needs root"]
fn without_an_api_deletions_are_followed_a_wipe_is_not_and_no_change_fails_the_move() {
    let lab = Lab::new();
    lab.api.create(services().into_iter().chain(Service::fillers(12)));
    lab.start_proxy(Proxy::mode("nftables"));
    let migration = lab
        .env("KUBECONFIG", lab.api.unreachable_kubeconfig())
        .spawn_proxyshift("migrate --to iptables --waive nodeport-addresses");
    eventually("the node to be armed", || migration.stdout().contains("is armed"));
    let is_open = || lab.ext.ask(tcp("192.168.50.10:30080")).answered();
    assert!(is_open());
    (0..12).map(|n| format!("svc-{n}")).chain(["edge".into()]).for_each(|name| lab.api.delete_service(&name));
    eventually("the NodePort closes", || !is_open() && !standby(&lab).contains("10.96.1."));

    // A sync of the other family makes it read the rules.
    lab.sh("nft flush map ip kube-proxy service-ips");
    lab.api.patch(
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/probe-ipv6",
        json!({"endpoints": []}),
    );
    eventually("the wipe is seen", || migration.stdout().contains("has wiped"));
    assert!(lab.client.ask(tcp("10.96.0.100:80")).answered());

    lab.stop_proxy();
    lab.api.set_endpoints("probe", &[Pod::Remote]);
    lab.api.patch("/api/v1/namespaces/default/services/sticky", json!({"spec": {"sessionAffinity": "None"}}));
    lab.start_proxy(Proxy::mode("iptables"));
    migration.wait().success().says("does not follow the API").says("with no API to confirm it");
    assert_settled(&lab, "iptables");
}

#[test]
#[ignore = "needs root"]
fn a_sticky_client_keeps_its_pod_whenever_it_first_came() {
    let lab = serving_in_iptables_mode();
    lab.sh("ip route add 10.244.9.0/24 via 10.244.0.2 dev pod-client onlink");
    lab.client.sh("ip route add local 10.244.9.0/24 dev lo");
    lab.api.set_endpoints("sticky", &[Pod::A, Pod::B]);
    eventually("the Service has two pods", || {
        decode(&lab, "iptables").routes["10.96.0.21:80/tcp"].starts_with("ab ")
    });
    let ask = |clients: std::ops::Range<u8>| {
        let backend = |client| {
            lab.client
                .ask(tcp("10.96.0.21:80").from(&format!("10.244.9.{client}")))
                .backend()
                .unwrap()
                .to_owned()
        };
        BTreeMap::from_iter(clients.map(|client| (client, backend(client))))
    };
    let mut known = ask(1..15);
    let migration = arm(&lab, "");
    known.extend(ask(15..30));
    lab.api.set_endpoints("sticky", &[Pod::A, Pod::B, Pod::Remote]);
    eventually("the standby has the third pod", || standby(&lab).contains("10.244.1.2 . 8080"));
    lab.stop_proxy();
    known.extend(ask(30..60));
    assert!(known.values().any(|backend| backend == "remote"));
    assert_eq!(ask(1..60), known);

    lab.api.set_endpoints("sticky", &[Pod::B, Pod::Remote]);
    eventually("a has lost its clients", || ask(1..60).values().all(|backend| backend != "a"));
    let (stayed, now) = (known.iter().filter(|(_, backend)| *backend != "a"), ask(1..60));
    assert!(stayed.into_iter().all(|(client, backend)| now[client] == *backend), "{known:?} {now:?}");
    lab.sh("conntrack -F");
    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
    assert_eq!(ask(1..60), now);
}

#[test]
#[ignore = "needs root"]
fn an_api_server_that_stalls_does_not_keep_the_standby_in_front() {
    let lab = serving_in_iptables_mode();
    let rolling = lab.deploy(pods(1));
    let (traffic, migration) = (new_connections(&lab), arm(&lab, ""));
    lab.stop_proxy();
    rolling.replace(1);
    migration.signal(proxyshift_lab::Signal::SIGSTOP);
    lab.api.delete_service("edge");
    lab.start_proxy(Proxy::mode("nftables"));
    lab.ext.sh("nft 'add table ip stall { chain out { type filter hook output priority 0; tcp sport 6443 drop; }; }'");
    migration.signal(proxyshift_lab::Signal::SIGCONT);
    migration.wait().success();
    assert_settled(&lab, "nftables");
    assert_none_failed(traffic);
}

#[test]
#[ignore = "needs root"]
fn once_its_owner_is_killed_the_standby_stays_current_and_then_steps_aside() {
    let lab = serving_in_iptables_mode();
    let rolling = lab.deploy(pods(1));
    let traffic = new_connections(&lab);
    arm(&lab, "").kill();
    rolling.replace(1);
    await_backend(&lab, Deployment::TCP, "pod-2");
    lab.stop_proxy();
    lab.sh("kube-proxy --cleanup");
    rolling.replace(1);
    await_backend(&lab, Deployment::TCP, "pod-3");
    assert_eq!(lab.ext.http_get("http://192.168.50.10:10256/healthz").map(|(status, _)| status), Some(200));
    lab.start_proxy(Proxy::mode("nftables"));
    eventually("the standby has gone", || standby(&lab).is_empty());
    lab.proxyshift("inspect").says("unfinished");

    lab.proxyshift("migrate").success();
    assert_settled(&lab, "nftables");
    assert_none_failed(traffic);
    eventually("the guard has ended", || {
        lab.try_sh("grep -qsa 'proxyshift.guar[d]' /proc/[0-9]*/cmdline").code != 0
    });
}

#[test]
#[ignore = "needs root"]
fn health_checks_are_answered_to_exactly_the_clients_that_a_firewall_admits() {
    let lab = serving_in_iptables_mode();
    lab.sh("iptables -P INPUT DROP; iptables -A INPUT -i lo -j ACCEPT
            iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
            iptables -A INPUT -i eth0 -p tcp --dport 10256 -j ACCEPT; iptables -A INPUT -i pod-a -p tcp --dport 32768:65535 -j ACCEPT");
    let answers = |port: &str| {
        let ask = |host: &proxyshift_lab::Host| {
            host.ask(tcp(&format!("192.168.50.10:{port}")).only_connecting()).answered()
        };
        thread::scope(|scope| {
            [&lab.ext, lab.node(), &lab.a]
                .map(|host| scope.spawn(move || ask(host)))
                .map(|one| one.join().unwrap())
        })
    };
    let before = answers("10256");
    assert_eq!(before, [true, true, false]);
    let migration = arm(&lab, "");
    lab.stop_proxy();
    assert_eq!(answers("10256"), before);
    assert_eq!(lab.ext.http_get("http://192.168.50.10:10256/healthz").map(|(status, _)| status), Some(200));
    let own = lab.sh("nft list set ip proxyshift responders | grep -o '[0-9]\\{5\\}'");
    assert_eq!(answers(own.trim()), [false; 3]);
    lab.start_proxy(Proxy::mode("nftables"));
    migration.wait().success();
    assert_eq!(answers("10256"), before);
}
