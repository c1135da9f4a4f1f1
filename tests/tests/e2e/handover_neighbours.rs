//! Handovers beside a neighbour's source NAT and virtual servers.

use std::time::Duration;

use proxyshift_lab::{Backend, Host, Lab, Pod, Proxy, Service, Traffic, eventually, tcp};
use serde_json::json;

use crate::handover::assert_settled;

/// The source that the backend sees.
fn seen_as(client: &Host, to: &str) -> String {
    let reply = client.ask(tcp(to).timeout(Duration::from_secs(10)));
    reply.source().map_or("nothing".to_owned(), |source| source.to_string())
}

/// Asserts the same sources with the old rules alone, with the standby in front, and with the standby alone.
/// It leaves kube-proxy running as `old`.
#[track_caller]
fn assert_sources_stay(lab: &Lab, old: Proxy, to: &str, expected: &[(&Host, &str, &str)]) {
    let assert_sources = |when: &str| {
        for (client, frontend, source) in expected {
            assert_eq!(seen_as(client, frontend), *source, "at {frontend}, {when}");
        }
    };
    assert_sources("before");
    let migration = lab.spawn_proxyshift(&format!("migrate --to {to} --waive hook-order,nodeport-addresses"));
    eventually("the node to be armed", || !migration.is_running() || migration.stdout().contains("is armed"));
    assert!(migration.is_running(), "{}{}", migration.stdout(), migration.stderr());
    assert_sources("while armed");

    lab.stop_proxy();
    Backend::ALL.into_iter().for_each(|backend| drop(lab.backend(backend).sh("kube-proxy --cleanup")));
    assert!(!lab.dump().contains("KUBE-POSTROUTING") && !lab.sh("nft list tables").contains("kube-proxy"));
    assert_sources("in the gap");

    // Whoever takes the handover up has only the journal to go by.
    migration.kill();
    lab.sh("nft delete table ip proxyshift");
    let resumed = lab.spawn_proxyshift(&format!("migrate --to {to}"));
    eventually("the node to be armed again", || resumed.stdout().contains("is armed"));
    assert_sources("after a crash");
    resumed.kill();
    lab.start_proxy(old);
    lab.proxyshift("abort").success();
}

#[test]
#[ignore = "needs root"]
fn the_standby_masquerades_behind_the_neighbours_that_kube_proxy_did_and_ahead_of_the_rest() {
    let lab = Lab::new();
    lab.api.create([
        Service::new("a", "10.96.0.11", &[Pod::A]).node_port(30081),
        Service::new("b", "10.96.0.12", &[Pod::B]).node_port(30082),
        Service::new("remote", "10.96.0.13", &[Pod::Remote]).node_port(30083),
    ]);
    let (a, b, remote) = ("192.168.50.10:30081", "192.168.50.10:30082", "192.168.50.10:30083");
    let (masqueraded, snat) = (&*seen_as(lab.node(), "10.244.0.4:8080"), "192.168.60.10");

    for backend in Backend::ALL {
        let (node, proxy) = (lab.backend(backend), || Proxy::mode("iptables").backend(backend));
        lab.start_proxy(proxy());
        node.sh("iptables -t nat -N CNI; iptables -t nat -I POSTROUTING -j CNI
                 iptables -t nat -A CNI -d 10.244.0.4 -p tcp --dport 8080 -j RETURN
                 iptables -t nat -A CNI -s 10.244.0.2 -o eth0 -j ACCEPT
                 iptables -t nat -A CNI -d 10.244.0.0/24 ! -s 10.244.0.0/24 -j SNAT --to-source 192.168.60.10
                 iptables -t nat -A CNI -o eth0 -m ttl --ttl-eq 1 -j SNAT --to-source 192.168.60.10
                 iptables -t nat -A POSTROUTING -d 10.244.0.0/24 -j SNAT --to-source 192.168.50.10");
        let expected = [
            (&lab.ext, a, snat),
            (&lab.ext, b, masqueraded),
            (&lab.b, "10.96.0.12:80", masqueraded),
            (&lab.client, remote, "10.244.0.2"),
            // The standby cannot repeat the test of the TTL, and masquerades once that rule has passed.
            (&lab.a, remote, "192.168.50.10"),
        ];
        assert_sources_stay(&lab, proxy(), "nftables", &expected);
        node.sh("iptables -t nat -F POSTROUTING");
    }

    // At kube-proxy's own priority, the table that came later runs first.
    let neighbour = |name: &str, rule: &str| {
        lab.sh(&format!(
            "nft 'add table inet {name}; add chain inet {name} out {{ type nat hook postrouting priority 100; }}
                  add rule inet {name} out {rule}'"
        ))
    };
    neighbour("earlier", "ip daddr 10.244.0.0/24 snat ip to 192.168.50.10");
    lab.start_proxy(Proxy::mode("nftables"));
    neighbour("later", "ip daddr 10.244.0.3 snat ip to 192.168.60.10");
    let expected = [(&lab.ext, a, snat), (&lab.ext, b, masqueraded)];
    assert_sources_stay(&lab, Proxy::mode("nftables"), "iptables", &expected);
}

#[test]
#[ignore = "needs root"]
fn leaving_ipvs_tells_kube_proxys_servers_from_a_neighbours_and_accepts_no_black_hole() {
    let lab = Lab::with_ipvs();
    lab.api.create([
        Service::new("web", "10.96.0.11", &[Pod::A]).node_port(30080),
        // So that the handover waits for both families before it tidies.
        Service::new("dual", "10.96.0.14", &[Pod::A]).dual_stack(),
        Service::new("local", "10.96.0.12", &[Pod::A])
            .node_port(30081)
            .spec(json!({"externalTrafficPolicy": "Local"})),
        Service::new("doomed", "10.96.0.13", &[Pod::B]).node_port(30082),
    ]);
    let add_server = |address: &str, weight: u8| {
        lab.sh(&format!(
            "printf '%s\\n' '-A -t {address} -s rr' '-a -t {address} -r 10.244.0.4:8080 -m -w {weight}' | ipvsadm -R"
        ))
    };
    let servers = || lab.sh("ipvsadm -Sn | grep ^-A | cut -d' ' -f3 | sort");
    lab.sh("ip address add 192.168.50.200/32 dev eth0");
    add_server("192.168.50.200:6443", 1);
    let proxy = || {
        Proxy::mode("ipvs")
            .config("ipvs: {excludeCIDRs: [192.168.50.200/32], syncPeriod: 10m}")
            .config("nodePortAddresses: [192.168.50.0/24]")
    };
    lab.start_proxy(proxy());

    let foreign = || {
        let report = lab.proxyshift("check --to nftables -o json").json();
        let findings = report["findings"].as_array().unwrap();
        findings.iter().find(|finding| finding["id"] == "foreign-ipvs").unwrap()["evidence"].to_string()
    };
    // A sync deletes a Service's virtual servers well after its ipset entries.
    let window = lab.spawn("while ipset -q test KUBE-NODE-PORT-TCP 30082; do :; done");
    lab.api.delete_service("doomed");
    window.wait();
    let evidence = foreign();
    assert!(evidence.contains(":6443") && !evidence.contains("192.168.50.10:"), "{evidence}");
    eventually("the Service to be gone", || !servers().contains("192.168.50.10:30082"));
    // On an excluded address kube-proxy leaves it for good, and nothing tells it from a neighbour's.
    lab.sh("ipvsadm -D -t 192.168.50.200:30082");
    add_server("10.96.0.99:80", 0);
    assert_eq!(foreign(), r#"["192.168.50.200:6443/tcp: 1 real server, 0 open connections"]"#);

    let shape = Traffic {
        new_per_second: 2,
        deadline: Duration::from_secs(10),
        busy: 2,
        idle: 2,
        ..Traffic::to("192.168.50.200:30080")
    };
    let traffic = lab.ext.traffic(shape);

    // The last local endpoint goes after the check, and ipvs mode falls back to the other node's.
    let migration = lab.spawn_proxyshift("migrate --to iptables");
    eventually("the node to be armed", || !migration.is_running() || migration.stdout().contains("is armed"));
    lab.api.set_endpoints("local", &[Pod::Remote]);
    eventually("the standby to follow", || lab.sh("nft list table ip proxyshift").contains("10.244.1.2"));
    lab.start_proxy(Proxy::mode("iptables").config("nodePortAddresses: [192.168.50.0/24]"));
    migration.wait().exits(1).says("30081/tcp: from outside");
    lab.start_proxy(proxy());
    lab.proxyshift("abort").success();

    let exec = lab.restart_command(proxy());
    let output = lab.proxyshift(&format!("migrate --to iptables --waive config-carry-over --exec '{exec}'"));
    println!("{}", output.success().stdout);
    let report = traffic.stop();
    assert!(report.established > 0 && report.new_failed + report.broken == 0, "{report:#?}");
    assert_eq!(servers(), "192.168.50.200:6443\n");
    assert_settled(&lab, "iptables");
}
