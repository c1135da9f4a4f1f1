//! The routes that are decoded from each mode, release and configuration, and the standby's copy of them.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use proxyshift_lab::{
    Backend, Capture, Host, Lab, Pod, Proxy, Reply, Sandbox, Service, eventually, provision, tcp, udp,
};
use serde_json::Value;

/// From `192.0.2.15:80/tcp` to `ar | ar masq | a | 192.168.50.0/24 | 600s`: what a pod, the host and an
/// outside client get, with pods by their first letter, then any source ranges and affinity.
pub type Routes = BTreeMap<String, String>;

pub struct Decoded {
    pub routes: Routes,
    /// The whole IPv4 map.
    map: Value,
}

fn pod_at(backend: &Value) -> char {
    let address = backend.as_str().unwrap().parse::<std::net::SocketAddr>().unwrap().ip().to_string();
    let pod =
        [Pod::A, Pod::B, Pod::Remote].into_iter().find(|pod| [pod.ipv4(), pod.ipv6()].contains(&&*address));
    pod.map_or('?', |pod| pod.name().chars().next().unwrap())
}

#[track_caller]
pub fn decode(node: &Host, mode: &str) -> Decoded {
    let report = node.proxyshift("routes -o json").json();
    let planes: Vec<_> =
        report["planes"].as_array().unwrap().iter().filter(|plane| plane["mode"] == mode).collect();
    assert_eq!(planes.len(), 2, "{report}");
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut routes = Routes::new();
    for plane in &planes {
        assert_eq!(plane["not_understood"], Value::Array(Vec::new()), "{mode}");
        for pair in plane["map"]["routes"].as_array().unwrap() {
            let (frontend, route) = (&pair[0], &pair[1]);
            let address = match frontend["address"]["ip"].as_str() {
                Some(ip) if ip.contains(':') => format!("[{ip}]"),
                Some(ip) => ip.to_owned(),
                None => text(&frontend["address"]["node_port"]),
            };
            let handlings =
                ["from_pod", "from_host", "from_outside"].map(|client| match &route[client]["forward"] {
                    Value::Null => text(&route[client]),
                    to => {
                        let pods: String = to["backends"].as_array().unwrap().iter().map(pod_at).collect();
                        pods + if to["masquerade"] == true { " masq" } else { "" }
                    }
                });
            let ranges = route["allowed_sources"]
                .as_array()
                .map(|all| all.iter().map(text).collect::<Vec<_>>().join(","));
            let affinity = route["affinity"].as_u64().map(|seconds| format!("{seconds}s"));
            let parts: Vec<_> = handlings.into_iter().chain(ranges).chain(affinity).collect();
            routes.insert(
                format!("{address}:{}/{}", frontend["port"], text(&frontend["protocol"])),
                parts.join(" | "),
            );
        }
    }
    Decoded { routes, map: planes.iter().find(|plane| plane["family"] == "IPv4").unwrap()["map"].clone() }
}

pub fn captured(capture: Capture, mode: &str) -> Routes {
    let node = Sandbox::new();
    node.load(capture);
    decode(&node, mode).routes
}

/// The routes of `new` that `old` has otherwise or not at all, and those that `new` lacks.
fn changes(old: &Routes, new: &Routes) -> Vec<String> {
    let changed = new.iter().filter(|(frontend, route)| old.get(*frontend) != Some(route));
    let missing = old.keys().filter(|frontend| !new.contains_key(*frontend));
    let changed = changed.map(|(frontend, route)| format!("{frontend} {route}"));
    changed.chain(missing.map(|frontend| format!("{frontend} missing"))).collect()
}

fn rich_lab() -> Lab {
    let lab = Lab::new();
    lab.api.create(Service::rich());
    lab
}

#[test]
#[ignore = "needs root"]
fn every_release_gives_the_same_routes_in_both_modes_and_the_api_agrees() {
    let expected = captured(Capture::Iptables, "iptables");
    for (frontend, route) in [
        ("10.96.0.11:80/tcp", "abr | abr masq | abr masq"),
        ("10.96.0.19:80/tcp", "a | a masq | a masq"),
        ("10.96.0.20:80/tcp", "drop | drop | drop"),
        ("10.96.0.21:80/tcp", "abr | abr masq | abr masq | 600s"),
        ("198.51.100.22:80/tcp", "reject | reject | reject"),
        ("192.0.2.17:80/tcp", "ar | ar masq | a"),
        ("192.0.2.18:80/tcp", "r | r masq | drop"),
        ("192.0.2.15:80/tcp", "ar masq | ar masq | ar masq | 192.0.2.15/32,192.168.50.0/24,203.0.113.0/25"),
        ("IPv4:30099/sctp", "ab masq | ab masq | ab masq"),
        ("[fd00:96::26]:53/udp", "ab | ab masq | ab masq | 10800s"),
    ] {
        assert_eq!(expected[frontend], route, "{frontend}");
    }
    let lab = rich_lab();
    for release in provision::OLDER_RELEASES.map(Some).into_iter().chain([None]) {
        for mode in ["iptables", "nftables"] {
            lab.start_proxy(release.into_iter().fold(Proxy::mode(mode), Proxy::release));
            let known: &[&str] = if release.is_some() && mode == "nftables" {
                &["192.0.2.18:80/tcp r | drop | drop"]
            } else {
                &[]
            };
            assert_eq!(changes(&expected, &decode(&lab, mode).routes), known, "{release:?} {mode}");
            let report = lab.proxyshift("verify -o json").success().json();
            assert!(report["api"]["wrong"] == 0 && report["frontends"] == expected.len(), "{report:#}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn other_configurations_give_the_same_routes_in_both_modes() {
    let lab = rich_lab();
    lab.api.patch(
        "/api/v1/nodes/node1",
        serde_json::json!({"spec": {"podCIDRs": ["10.244.0.0/24", "fd00:244::/64"]}}),
    );
    let (usual, local) = ("abr | abr masq | abr masq", "ar | ar masq | a");
    for (config, cluster_ip, load_balancer, setting, value) in [
        (
            "MODE: {masqueradeAll: true, masqueradeBit: 9}",
            "abr masq | abr masq | abr masq",
            local,
            "masquerade_mark",
            "512",
        ),
        ("detectLocalMode: NodeCIDR", usual, local, "pods", r#"{"sources":["10.244.0.0/24"]}"#),
        (
            "detectLocalMode: InterfaceNamePrefix\ndetectLocal: {interfaceNamePrefix: pod-}",
            usual,
            local,
            "pods",
            r#"{"interface_prefix":"pod-"}"#,
        ),
        (
            "clusterCIDR: ''\nnodePortAddresses: [0.0.0.0/0, '::/0']",
            "abr | abr | abr",
            "a | ar masq | a",
            "pods",
            "null",
        ),
        (
            "nodePortAddresses: [192.168.0.0/16, 'fd00:50::/64']",
            usual,
            local,
            "node_port_addresses",
            r#"{"only":["192.168.50.10","192.168.60.10"]}"#,
        ),
    ] {
        let [iptables, nftables] = ["iptables", "nftables"].map(|mode| {
            lab.start_proxy(Proxy::mode(mode).backend(Backend::Legacy).config(&config.replace("MODE", mode)));
            let Decoded { routes, map } = decode(&lab, mode);
            assert_eq!(map[setting].to_string(), value, "{mode}: {config}");
            assert_eq!(
                [&routes["10.96.0.11:80/tcp"], &routes["192.0.2.17:80/tcp"]],
                [cluster_ip, load_balancer]
            );
            lab.proxyshift("verify").success();
            routes
        });
        assert_eq!(changes(&iptables, &nftables), [""; 0], "{config}");
    }
}

#[test]
#[ignore = "needs root"]
fn ipvs_mode_differs_only_as_documented() {
    let expected = captured(Capture::Iptables, "iptables");
    let node = Sandbox::with_ipvs();
    node.sh("ip link add eth9 type dummy; ip address add 192.168.50.10/24 dev eth9; ip address add fd00:50::10/64 dev eth9");
    node.load(Capture::Ipvs);
    let mut routes = decode(&node, "ipvs").routes;
    routes.retain(|frontend, _| !frontend.starts_with("10.96.1.") && !frontend.starts_with("10.96.0.100:"));
    assert_eq!(
        changes(&expected, &routes),
        [
            "10.96.0.20:80/tcp reject | reject | reject",
            "192.0.2.17:80/tcp a | a | a",
            "192.0.2.18:80/tcp r | r | r",
            "IPv4:30083/tcp a | a | a",
            "IPv4:30084/tcp r | r | r",
        ]
    );
    node.sh("iptables -I KUBE-SOURCE-RANGES-FIREWALL -s 192.168.50.66 -j DROP
             iptables -t nat -I KUBE-SERVICES -d 10.96.0.11 -p tcp -j DNAT --to 10.0.0.9:80");
    node.proxyshift("routes").exits(3).says("192.168.50.66").says("takes before IPVS");
}

#[test]
#[ignore = "needs root"]
fn the_inline_layout_of_later_releases_gives_the_same_routes() {
    let expected = captured(Capture::Nftables, "nftables");
    let node = Sandbox::new();
    node.sh("nft -f \"$FIXTURES/inline-dnat.nft\"");
    let routes = decode(&node, "nftables").routes;
    assert_eq!(routes.len(), 16, "{routes:#?}");
    routes.iter().for_each(|(frontend, route)| assert_eq!(*route, expected[frontend], "{frontend}"));
}

#[test]
#[ignore = "needs root"]
fn the_layout_with_one_map_of_all_endpoints_is_decoded() {
    let node = Sandbox::new();
    node.sh("nft -f \"$FIXTURES/inline-dnat.nft\"");
    let before = decode(&node, "nftables").routes;
    node.sh("nft -f \"$FIXTURES/shared-endpoints.nft\"");
    assert_eq!(
        changes(&before, &decode(&node, "nftables").routes),
        [
            "10.96.0.30:80/tcp ab | ab masq | ab masq",
            "10.96.0.31:53/udp br | br masq | br masq",
            "10.96.0.32:80/tcp r | r masq | r masq"
        ]
    );
    node.sh("nft delete element ip kube-proxy endpoints '{ 10.96.0.30 . tcp . 80 . 1 }'");
    node.proxyshift("routes").exits(3).says("dispatch-2");
}

#[test]
#[ignore = "needs root"]
fn an_odd_rule_is_never_taken_for_a_route() {
    const HASH: &str = "QQNROL5V7PXTXB4C";
    const NAME: &str = "BIELDWFM-default/lb-ranges/tcp/http";
    let iptables = [
        "-t nat -I KUBE-SERVICES -d 10.96.0.15 -j RETURN",
        "-t nat -I KUBE-SERVICES -d 10.96.0.15 -j KUBE-SVC-%",
        "-t nat -I KUBE-SERVICES -p tcp --dport 81 -j KUBE-SVC-%",
        "-t nat -I KUBE-SERVICES ! -d 10.96.0.15 -p tcp --dport 81 -j KUBE-SVC-%",
        "-t nat -I KUBE-SERVICES -s 10.244.0.0/16 -d 10.96.0.99 -p tcp --dport 80 -j KUBE-SVC-%",
        "-t nat -I KUBE-SERVICES -d 10.96.0.0/24 -j KUBE-NODEPORTS",
        "-t nat -A KUBE-SERVICES -d 192.0.2.15 -p tcp --dport 80 -j KUBE-SVC-FWEJ5PXIIDWNU55J",
        "-t nat -I KUBE-NODEPORTS -d 127.0.0.0/8 -p tcp --dport 30082 -j RETURN",
        "-t nat -I KUBE-SVC-% -m statistic --mode random --probability 0.5 -j RETURN",
        "-t nat -I KUBE-SVC-% -m recent --name banned --rcheck --seconds 60 -j RETURN",
        "-t nat -I KUBE-EXT-% -d 192.168.60.10 -j RETURN",
        "-t nat -R KUBE-EXT-% 2 ! -d 192.168.60.10 -j KUBE-SVC-%",
        "-t nat -I KUBE-EXT-% -j MARK --or-mark 0x8000",
        "-t nat -I KUBE-FW-% -s 192.168.50.66 -j RETURN",
        "-t nat -I KUBE-FW-% -s 10.0.0.0/8 -j KUBE-EXT-FWEJ5PXIIDWNU55J",
        "-t nat -I KUBE-POSTROUTING -s 192.168.50.66 -j RETURN",
        "-t nat -I KUBE-POSTROUTING -j MASQUERADE",
        "-t nat -R PREROUTING 1 -i eth0 -j KUBE-SERVICES",
        "-t nat -F OUTPUT",
        "-I KUBE-FORWARD -s 192.168.50.66 -j DROP",
        "-I KUBE-SERVICES -d 10.244.0.3 -p tcp --dport 8080 -j DROP",
        "-I KUBE-PROXY-FIREWALL -d 10.244.0.0/24 -j REJECT",
        "-I KUBE-PROXY-FIREWALL -m conntrack ! --ctstate NEW -d 10.244.0.3 -j DROP",
    ]
    .map(|rule| format!("iptables {}", rule.replace('%', HASH)));
    let nftables = [
        "nat-output ip daddr 10.96.0.15 return",
        "nat-prerouting ip saddr 192.168.50.66 return",
        "nat-postrouting ip saddr 192.168.50.66 drop",
        "masquerading ip saddr 192.168.50.66 drop",
        "mark-for-masquerade ip saddr 192.168.50.66 drop",
        "filter-prerouting-pre-dnat ip daddr 10.96.0.15 drop",
        "filter-output-pre-dnat jump cluster-ips-check",
        "filter-input ip saddr 192.168.50.66 drop",
        "firewall-% ip saddr != 192.168.50.0/25 drop",
        "firewall-% ip saddr 192.168.50.66 drop",
        "external-% ip saddr != 10.0.0.0/8 drop",
        "external-% ip daddr 192.168.60.10 drop",
        "service-% tcp sport 1-1023 return",
        "services ip daddr 10.9.9.9 meta l4proto . th dport vmap @service-nodeports",
        "nodeport-endpoints-check ip saddr 10.9.9.9 meta l4proto . th dport vmap @no-endpoint-nodeports",
    ]
    .map(|rule| format!("nft 'insert rule ip kube-proxy {}'", rule.replace('%', NAME)));
    let policy = "nft 'chain ip kube-proxy filter-forward { policy drop; }'".to_owned();

    let node = Sandbox::new();
    let mut guessed = Vec::new();
    for change in iptables.into_iter().chain(nftables).chain([policy]) {
        node.sh("nft flush ruleset");
        node.load(if change.starts_with("nft") { Capture::Nftables } else { Capture::Iptables });
        node.sh(&change);
        let output = node.proxyshift("routes");
        if output.code != 3 || !output.stdout.contains("Not understood") {
            guessed.push(change);
        }
    }
    assert_eq!(guessed, [""; 0]);
}

/// What each client gets from each frontend. Every answer is held against the decoded route.
pub fn replies(lab: &Lab, routes: &Routes) -> BTreeMap<String, Reply> {
    // Every refusal must get through, however many are sent at once.
    lab.sh("sysctl -qw net.ipv4.icmp_ratemask=0 net.ipv6.icmp.ratemask=2");
    // The host and the outside client lie inside the source ranges, and the pods do not.
    let clients =
        [("pod", &lab.client, 0), ("backend", &lab.a, 0), ("host", lab.node(), 1), ("outside", &lab.ext, 2)];
    let mut questions = Vec::new();
    for (frontend, route) in routes.iter().filter(|(frontend, _)| !frontend.starts_with("10.96.0.1:")) {
        let (to, protocol) = frontend.split_once('/').unwrap();
        let addresses = [("IPv4", "192.168.50.10"), ("IPv4", "192.168.60.10"), ("IPv6", "[fd00:50::10]")];
        let mut all: Vec<_> = addresses.iter().map(|(family, address)| to.replace(family, address)).collect();
        all.retain(|to| !to.starts_with("IPv"));
        all.dedup();
        for (to, client) in
            all.iter().filter(|_| protocol != "sctp").flat_map(|to| clients.map(|client| (to, client)))
        {
            questions.push((to.clone(), protocol, route.split(" | ").nth(client.2).unwrap(), client));
        }
    }
    for to in ["10.96.0.11:81", "10.96.9.9:80", "192.0.2.15:81"] {
        questions.extend(clients.map(|client| (to.to_owned(), "tcp", "drop", client)));
    }
    let ask = |(to, protocol, handling, (name, host, _)): &(String, &str, &str, (&str, &Host, usize))| {
        let question = if *protocol == "udp" { udp(to) } else { tcp(to) };
        let reply = host.ask(question.timeout(Duration::from_millis(2500)));
        if let Reply::Answer { backend, source } = &reply {
            assert!(handling.trim_end_matches(" masq").contains(&backend[..1]), "{name} to {to}: {backend}");
            assert_source(name, backend, *source, handling);
        }
        (format!("{name} to {to}/{protocol}"), reply)
    };
    std::thread::scope(|scope| {
        let asked: Vec<_> = questions.iter().map(|question| scope.spawn(|| ask(question))).collect();
        asked.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn kinds(replies: &BTreeMap<String, Reply>) -> BTreeMap<String, String> {
    let kind = |reply: &Reply| if reply.answered() { "answered".to_owned() } else { reply.to_string() };
    replies.iter().map(|(question, reply)| (question.clone(), kind(reply))).collect()
}

/// The questions that now get another kind of reply, or whose backend now sees another source.
pub fn differences(before: &BTreeMap<String, Reply>, after: &BTreeMap<String, Reply>) -> Vec<String> {
    let sources = before.iter().filter_map(|(question, old)| {
        let new = &after[question];
        (old.backend() == new.backend() && old.source() != new.source())
            .then(|| format!("{question} {new:?}, not {old:?}"))
    });
    changes(&kinds(before), &kinds(after)).into_iter().chain(sources).collect()
}

/// Moves the node to mode `to`, and calls `look` while neither kube-proxy nor any rule of it is there.
pub fn behind_standby_alone<T>(lab: &Lab, to: &str, next: Proxy, look: impl FnOnce() -> T) -> T {
    let migration = lab.spawn_proxyshift(&format!("migrate --to {to} --waive nodeport-addresses"));
    eventually("the node to be armed", || !migration.is_running() || migration.stdout().contains("is armed"));
    assert!(migration.is_running(), "{}{}", migration.stdout(), migration.stderr());
    lab.stop_proxy();
    Backend::ALL.into_iter().for_each(|backend| drop(lab.backend(backend).sh("kube-proxy --cleanup")));
    lab.sh("conntrack -F");
    assert!(!lab.dump().contains("KUBE-SVC-") && !lab.sh("nft list tables").contains("kube-proxy"));
    let seen = look();
    lab.start_proxy(next);
    migration.wait().success();
    seen
}

/// Which of the node's addresses stands in for a client depends on the backend that was drawn.
fn assert_source(client: &str, backend: &str, source: IpAddr, handling: &str) {
    let source = source.to_string();
    let is_nodes =
        ["10.244.0.1", "192.168.50.10", "192.168.60.10", "fd00:50::10", "fe80::1"].contains(&&*source);
    let masquerades = handling.ends_with("masq") || client == "host" || (client, backend) == ("backend", "a");
    assert_eq!(is_nodes, masquerades, "{backend} saw {client} as {source}, but the route is {handling}");
}

#[test]
#[ignore = "needs root"]
fn the_standby_alone_answers_and_refuses_as_kube_proxy_did() {
    let lab = rich_lab();
    for (mode, other) in [("iptables", "nftables"), ("nftables", "iptables")] {
        lab.start_proxy(Proxy::mode(mode));
        let routes = decode(&lab, mode).routes;
        let before = replies(&lab, &routes);
        for (question, reply) in [
            ("outside to 192.0.2.15:80/tcp", "answered"),
            ("pod to 192.0.2.15:80/tcp", "no answer"),
            ("outside to [2001:db8::25]:80/tcp", "answered"),
            ("pod to [2001:db8::25]:80/tcp", "no answer"),
            ("outside to 192.0.2.18:80/tcp", "no answer"),
            ("host to 10.96.0.22:80/tcp", "refused"),
            ("backend to 10.96.0.10:53/udp", "answered"),
        ] {
            assert_eq!(kinds(&before)[question], reply, "{mode}: {question}");
        }

        let after = behind_standby_alone(&lab, other, Proxy::mode(other), || replies(&lab, &routes));
        // With no endpoints, iptables mode lets the host's own packets to an external address leave the node.
        let stricter: &[&str] = match mode {
            "iptables" => &["host to 192.0.2.22:80/tcp refused", "host to 198.51.100.22:80/tcp refused"],
            _ => &[],
        };
        assert_eq!(differences(&before, &after), stricter, "from {mode} mode");
    }
}

#[test]
#[ignore = "needs root"]
fn endpoints_that_change_under_the_reading_are_read_again() {
    const SERVICES: usize = 200;
    // As kube-proxy replaces an endpoint. The kernel gives the freed map's name to the next Service.
    let endpoint = |service: usize, port: usize| {
        let (chain, pod) = (format!("ABCDEFGH-default/s{service}/tcp/http"), format!("10.244.9.{service}"));
        let endpoint = format!("endpoint-{chain}__{pod}/{port}");
        format!(
            "add chain ip kube-proxy service-{chain}; flush chain ip kube-proxy service-{chain}; \
             add chain ip kube-proxy {endpoint}; add rule ip kube-proxy {endpoint} meta l4proto tcp dnat to {pod}:{port}; \
             add rule ip kube-proxy service-{chain} numgen random mod 1 vmap {{ 0 : goto {endpoint} }}\n"
        )
    };
    let node = Sandbox::new();
    node.load(Capture::Nftables);
    let services = (0..SERVICES).map(|n| {
        let entry = format!("10.96.9.{n} . tcp . 80 : goto service-ABCDEFGH-default/s{n}/tcp/http");
        endpoint(n, 1) + &format!("add element ip kube-proxy service-ips {{ {entry} }}\n")
    });
    node.run(&["nft", "-f", "-"], &services.collect::<String>()).success();
    node.write("changes", (2..3000).map(|port| endpoint(port * 37 % SERVICES, port)).collect::<String>());
    let pods = decode(&node, "nftables").map["pods"].clone();
    assert!(!pods.is_null());
    let changer = node.spawn("while read -r change; do nft \"$change\"; echo; done <changes");

    let mut overtaken = 0;
    while overtaken < 10 {
        let before = changer.stdout().len();
        let decoded = decode(&node, "nftables");
        overtaken += usize::from(changer.stdout().len() > before + 1);
        assert!(changer.is_running(), "{}", changer.stderr());
        assert_eq!(decoded.map["pods"], pods);
        let pairs = decoded.map["routes"].as_array().unwrap().iter();
        let ends = pairs.filter_map(|pair| {
            let service = pair[0]["address"]["ip"].as_str()?.strip_prefix("10.96.9.")?;
            let backend = pair[1]["from_pod"]["forward"]["backends"][0].as_str()?;
            backend.starts_with(&format!("10.244.9.{service}:")).then_some(())
        });
        assert_eq!(ends.count(), SERVICES);
    }
}
