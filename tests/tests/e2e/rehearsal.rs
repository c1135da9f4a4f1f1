//! Nodes on which a move changes traffic. Each is refused with its cause named, a plain restart shows
//! that the change is real, and a printed fix saves the traffic.

use std::time::Duration;

use proxyshift_lab::{Backend, Host, Lab, Pod, Proxy, Question, Reply, Service, eventually, tcp};
use serde_json::{Value, json};

use crate::scenes::expect;

const RESET: &str = "nft flush ruleset; conntrack -F
    for table in filter nat; do iptables-legacy -t $table -F; iptables-legacy -t $table -X; done
    iptables-legacy -P FORWARD ACCEPT; iptables-legacy -P INPUT ACCEPT";

fn check(lab: &Lab, args: &str) -> Value {
    lab.sh("mkdir -p root/etc");
    lab.proxyshift(&format!("--host-root root check -o json {args}")).json()
}

#[track_caller]
fn blocks(report: &Value, id: &str, names: &[&str]) -> Value {
    let found = expect(report, id, "block");
    let evidence = found["evidence"].to_string();
    assert!(report["verdict"] == "blocked" && names.iter().all(|name| evidence.contains(name)), "{found:#}");
    found
}

fn commands(finding: &Value) -> Vec<&str> {
    finding["fix"].as_str().unwrap().lines().filter(|line| !line.starts_with('#')).collect()
}

/// The backend and the source that it saw, or nothing.
fn ask(from: &Host, question: Question) -> String {
    match from.ask(question.timeout(Duration::from_secs(2))) {
        Reply::Answer { backend, source } => format!("{backend} {source}"),
        _ => String::new(),
    }
}

fn plain_lab() -> Lab {
    let lab = Lab::new();
    lab.sh("ip address flush dev eth1");
    lab
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn what_only_kube_forward_admits_is_found_and_its_fix_keeps_a_ban() {
    const BANNED: &str = "192.168.50.66";
    let lab = plain_lab();
    let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 32000});
    lab.ext.sh(&format!("ip address add {BANNED}/24 dev eth0"));
    lab.ext.serve_echo("machine", &["192.168.50.1"]).detach();
    lab.api.create([
        Service::new("near", "10.96.0.11", &[Pod::A]).node_port(30080),
        Service::new("remote", "10.96.0.12", &[Pod::Remote]).node_port(30081),
        Service::new("machine", "10.96.0.13", &[]).endpoint("192.168.50.1").node_port(30082),
        Service::new("guarded", "10.96.0.14", &[Pod::B]).load_balancer(30083, &["192.0.2.14"]).spec(local),
    ]);
    let node_port = |port: u16| tcp(&format!("192.168.50.10:{port}"));
    let paths = || {
        let open = [30080, 30081, 30082, 30083].map(|port| !ask(&lab.ext, node_port(port)).is_empty());
        let health = lab.ext.try_sh("curl -sfm 2 --noproxy '*' 192.168.50.10:32000").code == 0;
        (open, health, !ask(&lab.ext, node_port(30083).from(BANNED)).is_empty())
    };
    let like_calico =
        "iptables -P FORWARD DROP; iptables -N cali-FORWARD; iptables -I FORWARD -j cali-FORWARD
        iptables -A cali-FORWARD -i pod-+ -j MARK --set-xmark 0x10000/0x10000
        iptables -A cali-FORWARD -o pod-+ -j MARK --set-xmark 0x10000/0x10000
        iptables -A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT";
    let like_ufw = format!(
        "iptables -N ufw-user-forward; iptables -A FORWARD -j ufw-user-forward; iptables -A FORWARD -j REJECT
         iptables -A ufw-user-forward -m conntrack --ctstate ESTABLISHED -j ACCEPT
         iptables -A ufw-user-forward -s {BANNED} -j REJECT
         iptables -A ufw-user-forward -d 10.244.0.4 -j ACCEPT; iptables -A ufw-user-forward -s 10.244.0.0/16 -j ACCEPT
         iptables -A INPUT -i lo -j ACCEPT; iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
         iptables -A INPUT -s 192.168.70.0/24 -j ACCEPT; iptables -A INPUT -j REJECT"
    );
    for (backend, firewall, findings, after) in [
        (
            Backend::Legacy,
            like_calico,
            &[("forward-policy", &["30081", "30082", "DROP policy of FORWARD in iptables-legacy"][..])][..],
            ([true, false, false, true], true, true),
        ),
        (
            Backend::Nft,
            &like_ufw,
            &[("forward-policy", &["30080", "`reject` in chain FORWARD"]), ("input-policy", &[":32000"])],
            ([false, false, false, true], false, false),
        ),
    ] {
        let (node, proxy) = (lab.backend(backend), |mode| Proxy::mode(mode).backend(backend));
        lab.start_proxy(proxy("iptables"));
        node.sh(firewall);
        let report = check(&lab, "");
        let found: Vec<Value> = findings.iter().map(|(id, names)| blocks(&report, id, names)).collect();
        let before = paths();
        assert_eq!(before, ([true; 4], true, after.2));

        found.iter().for_each(|finding| _ = node.sh(&commands(finding).join("\n")));
        assert_eq!(paths(), before, "the fix changes nothing by itself");
        lab.proxyshift(&format!("migrate --exec '{}'", lab.restart_command(proxy("nftables")))).success();
        assert_eq!(paths(), before);
        for command in found.iter().flat_map(commands) {
            let words = command.split(' ').enumerate().filter(|(place, _)| *place != 5).map(|(_, word)| word);
            node.sh(&Vec::from_iter(words).join(" ").replace(" -I ", " -D "));
        }
        assert_eq!(paths(), after, "without the fix");
        lab.sh(RESET);
    }
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_neighbours_nat_that_loses_its_turn_is_found() {
    let lab = plain_lab();
    lab.api.create([
        Service::new("web", "10.96.0.12", &[Pod::A]).load_balancer(30080, &["192.168.50.10"]),
        Service::new("remote", "10.96.0.13", &[Pod::Remote]),
    ]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh(
        "iptables -t nat -N CNI-DN-1; iptables -t nat -I PREROUTING -m addrtype --dst-type LOCAL -j CNI-DN-1
            iptables -t nat -A CNI-DN-1 -p tcp --dport 80 -j DNAT --to 10.244.0.4:8080
            iptables -t nat -N CILIUM_POST_nat; iptables -t nat -I POSTROUTING -j CILIUM_POST_nat
            iptables -t nat -A CILIUM_POST_nat ! -s 10.244.0.0/24 -d 10.244.1.0/24 -j SNAT --to 10.244.0.1",
    );
    let paths = || [ask(&lab.ext, tcp("192.168.50.10:80")), ask(&lab, tcp("10.96.0.13:80"))];
    let found = blocks(&check(&lab, ""), "hook-order", &["192.168.50.10:80", "CNI-DN-1", "CILIUM_POST_nat"]);
    assert_eq!(commands(&found), [""; 0], "no command can keep these");
    assert_eq!(paths(), ["b 192.168.50.1", "remote 10.244.0.1"]);
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(paths(), ["a 10.244.0.1", "remote 192.168.50.10"]);

    lab.sh(RESET);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -t nat -I PREROUTING -d 10.96.0.12 -p tcp --dport 80 -j DNAT --to 10.244.0.4:8080
            iptables -t nat -I PREROUTING -d 10.96.0.13 -j RETURN");
    let paths = || [12, 13].map(|last| ask(&lab.client, tcp(&format!("10.96.0.{last}:80"))));
    assert_eq!(paths(), ["b 10.244.0.2", ""]);
    let found = blocks(&check(&lab, ""), "hook-order", &["dnat", "return"]);
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(paths(), ["a 10.244.0.2", "remote 10.244.0.2"]);
    lab.sh(&commands(&found).join("\n"));
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(paths(), ["b 10.244.0.2", ""], "the fix outlasts a restart");

    lab.sh("iptables -t nat -A POSTROUTING -s 172.30.0.0/24 -j MASQUERADE; iptables -t nat -F POSTROUTING
            nft add rule ip nat POSTROUTING ip saddr 172.30.0.0/24 oifname eth1 masquerade");
    blocks(&check(&lab, "--to iptables"), "rehearsal", &["table `nat' is incompatible"]);
    lab.spawn_proxy(Proxy::mode("iptables"));
    eventually("kube-proxy has died of it", || lab.proxy_pid().is_none());
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn what_else_lies_in_the_service_range_is_found_and_no_other_waiver_hides_it() {
    let lab = plain_lab();
    lab.sh("ip address add 10.96.0.9/32 dev lo; ip route add 10.96.200.0/24 via 192.168.50.1
            ip address add 192.168.60.10/24 dev eth1");
    lab.ext.sh("ip address add 10.96.200.5/32 dev lo; ip address add 10.96.201.5/32 dev lo");
    lab.serve_echo("resolver", &["10.96.0.9"]).detach();
    lab.ext.serve_echo("squatter", &["10.96.200.5", "10.96.201.5"]).detach();
    lab.api.create([Service::new("resolver", "10.96.0.53", &[]).endpoint("10.96.0.9").node_port(30080)]);
    lab.start_proxy(Proxy::mode("iptables"));
    // No route tells of the last. Only its connection does.
    let paths =
        [(lab.node(), "10.96.0.53:80"), (&lab.client, "10.96.200.5:8080"), (&lab.client, "10.96.201.5:8080")];
    let answered = || paths.map(|(from, to)| !ask(from, tcp(to)).is_empty());
    assert_eq!(answered(), [true; 3]);
    let report = check(&lab, "--waive nodeport-addresses,forward-policy");
    blocks(
        &report,
        "rehearsal",
        &["10.96.0.9", "10.96.200.0/24", "10.96.201.5:8080/tcp, in use", "cluster-ips-check"],
    );
    // With no credentials of its own, it learns the range with kube-proxy's.
    let report = lab.try_sh("env -u KUBECONFIG proxyshift --host-root root check -o json").json();
    blocks(&report, "rehearsal", &["10.96.0.9"]);
    lab.start_proxy(Proxy::mode("nftables"));
    assert_eq!(answered(), [false; 3]);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn node_ports_follow_the_nodes_address_and_one_that_may_arrive() {
    let lab = Lab::new();
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A]).node_port(30080)]);
    let addresses = json!([{"type": "InternalIP", "address": "192.168.60.10"}, {"type": "ExternalIP", "address": "192.168.50.10"}]);
    lab.api.patch(
        &format!("/api/v1/nodes/{}/status", proxyshift_lab::NODE_NAME),
        json!({"status": {"addresses": addresses}}),
    );
    lab.start_proxy(Proxy::mode("iptables"));
    expect(&check(&lab, ""), "nodeport-addresses", "warn");
    lab.write(
        "root/etc/keepalived/keepalived.conf",
        "vrrp_instance a {\n interface eth0\n virtual_ipaddress {\n 192.168.50.100/24\n }\n}\n",
    );
    let answers = |address| !ask(&lab.ext, tcp(&format!("{address}:30080"))).is_empty();
    assert!(answers("192.168.50.10"));
    let names = [
        "192.168.50.10:30080/tcp: 1 tracked",
        "keepalived.conf names 192.168.50.100",
        "192.168.60.10 is primary",
    ];
    let found = blocks(&check(&lab, ""), "nodeport-addresses", &names);

    let fixed = |mode| Proxy::mode(mode).config(found["fix"].as_str().unwrap());
    lab.start_proxy(fixed("iptables"));
    let migrate =
        |proxy| lab.proxyshift(&format!("--host-root root migrate --exec '{}'", lab.restart_command(proxy)));
    // A switch that loses the setting is not the move that was rehearsed.
    migrate(Proxy::mode("")).exits(1).says("NodePorts no longer answer on");
    lab.start_proxy(fixed("iptables"));
    migrate(fixed("")).success();
    lab.sh("ip address add 192.168.50.100/24 dev eth0");
    assert!(answers("192.168.50.10") && answers("192.168.50.100"));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_docker_host_with_flannel_is_ready_and_a_bad_configuration_is_not() {
    let lab = plain_lab();
    lab.api.create([Service::new("web", "10.96.0.12", &[Pod::A, Pod::Remote]).node_port(30080)]);
    lab.start_proxy(Proxy::mode("iptables"));
    lab.sh("iptables -P FORWARD DROP; iptables -N DOCKER; iptables -N FLANNEL-FWD; iptables -t nat -N FLANNEL-POSTRTG
            for bridge in docker0:17 br-0123456789ab:18; do name=${bridge%:*} network=172.${bridge#*:}.0
                ip link add $name up type bridge; ip address add $network.1/16 dev $name
                iptables -A FORWARD -o $name -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
                iptables -A FORWARD -o $name -j DOCKER; iptables -A FORWARD -i $name -j ACCEPT
                iptables -A DOCKER ! -i $name -o $name -j DROP
                iptables -t nat -A POSTROUTING -s $network.0/16 ! -o $name -j MASQUERADE
            done
            iptables -A FORWARD -j FLANNEL-FWD; iptables -t nat -A POSTROUTING -j FLANNEL-POSTRTG
            iptables -A FLANNEL-FWD -s 10.244.0.0/16 -j ACCEPT; iptables -A FLANNEL-FWD -d 10.244.0.0/16 -j ACCEPT
            iptables -t nat -A FLANNEL-POSTRTG -m mark --mark 0x4000/0x4000 -j RETURN
            iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 -d 10.244.0.0/16 -j RETURN
            iptables -t nat -A FLANNEL-POSTRTG -s 10.244.0.0/16 -j MASQUERADE
            iptables -t nat -A FLANNEL-POSTRTG ! -s 10.244.0.0/16 -d 10.244.0.0/16 -j MASQUERADE");
    let report = check(&lab, "");
    assert!(report["verdict"] == "ready" && !report.to_string().contains("172.1"), "{report:#}");
    expect(&report, "hook-order", "pass");

    // It would end at a write to its file.
    lab.sh("echo 'nftables: {masqueradeBit: 99}' | cat kube-proxy.yaml - >next; mv next kube-proxy.yaml");
    blocks(&check(&lab, ""), "rehearsal", &["MasqueradeBit: Invalid value: 99"]);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn leaving_ipvs_mode_past_a_firewall_neither_opens_nor_closes_a_port() {
    let lab = Lab::with_ipvs();
    lab.api.create([Service::new("web", "10.96.0.13", &[Pod::A]).node_port(30080)]);
    let proxy = |mode| Proxy::mode(mode).config("nodePortAddresses: [192.168.50.0/24]");
    lab.start_proxy(proxy("ipvs"));
    lab.sh("nft 'table inet fw { chain in { type filter hook input priority 10; ct status dnat accept; tcp dport 30080 reject; }
                 chain relay { type filter hook forward priority 0; policy drop; ct state established accept; }; }'");
    let works = || lab.ext.ask(tcp("192.168.50.10:30080").timeout(Duration::from_secs(5))).answered();
    assert!(!works());
    // The ClusterIP closes. The accept that would save it would also open the NodePort.
    let found = blocks(&check(&lab, ""), "forward-policy", &["10.96.0.13:80", "DROP policy of relay"]);
    assert_eq!(commands(&found), [""; 0]);
    lab.sh("nft insert rule inet fw relay ct status dnat accept");
    blocks(
        &check(&lab, ""),
        "input-policy",
        &["192.168.50.10:30080/tcp; before: rejected; after: reaches", "chain in"],
    );
    lab.start_proxy(proxy("nftables"));
    eventually("the NodePort has opened", works);
}
