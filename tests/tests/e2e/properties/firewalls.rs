//! Random firewalls and neighbours, a real move, and real packets: the rehearsal foretells each change,
//! and blocks only for one.

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Mutex,
    thread,
    time::Duration,
};

use fastrand::Rng;
use proxyshift_lab::{Backend, Host, Lab, Pod, Port, Proxy, Reply, Service, tcp, udp};
use serde_json::{Value, json};

use super::{one_in, pick};

const BANNED: &str = "192.168.50.66";
/// The address that the rehearsal gives its client far away.
const FAR: &str = "44.55.66.77";
const HEALTH: &str = "192.168.50.10:32000";

const SOURCES: [&str; 5] = ["10.244.0.0/16", "10.244.0.0/24", "192.168.50.0/24", BANNED, "192.168.60.0/24"];
const DESTINATIONS: [&str; 5] =
    ["10.244.0.0/16", "10.244.0.3", "10.244.1.0/24", "192.168.50.0/24", "10.96.0.11"];
const PORTS: [u16; 6] = [80, 8080, 30080, 30081, 30083, 32000];

/// By the client's address, or `host`, and the destination with its protocol. The value is the
/// backend and the source that it saw, or nothing.
type Traffic = BTreeMap<(String, String), String>;

#[test]
#[ignore = "needs root: cargo lab test"]
fn every_change_is_foretold_and_every_block_has_one() {
    let (seeds, failed) = (Mutex::new(proxyshift_lab::seeds_of(3, 200)), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next();
    let work = || {
        let lab = node_with_every_kind_of_service();
        while let Some(seed) = next() {
            if catch_unwind(AssertUnwindSafe(|| try_one(&lab, &mut Rng::with_seed(seed)))).is_err() {
                failed.lock().unwrap().push(seed);
            }
        }
    };
    // A move mostly waits, so a long run makes several at once.
    thread::scope(|scope| {
        (0..if proxyshift_lab::is_long() { 3 } else { 1 }).for_each(|_| _ = scope.spawn(work))
    });
    assert_eq!(failed.into_inner().unwrap(), [0; 0], "LAB_SEED repeats one of these");
}

fn node_with_every_kind_of_service() -> Lab {
    let lab = Lab::new();
    lab.ext.sh(&format!("ip address add {BANNED}/24 dev eth0; ip address add {FAR}/32 dev lo"));
    // The second LAN's client comes in by its own link, wherever it goes.
    lab.ext.sh("ip rule add from 192.168.60.1 table 60; ip route add default via 192.168.60.10 table 60");
    lab.ext.serve_echo("machine", &["192.168.50.1"]).detach();
    let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 32000});
    lab.api.create([
        Service::new("near", "10.96.0.11", &[Pod::A]).dual_stack().node_port(30080),
        Service::new("remote", "10.96.0.12", &[Pod::Remote]).node_port(30081),
        Service::new("machine", "10.96.0.13", &[]).endpoint("192.168.50.1").node_port(30082),
        Service::new("edge", "10.96.0.14", &[Pod::B]).load_balancer(30083, &["192.0.2.14"]).spec(local),
        Service::new("dns", "10.96.0.15", &[Pod::B]).ports(&[Port::UDP]).node_port(30053),
    ]);
    lab
}

fn try_one(lab: &Lab, rng: &mut Rng) {
    let (backend, (from, to)) = (
        pick(rng, &Backend::ALL),
        if one_in(rng, 4) { ("nftables", "iptables") } else { ("iptables", "nftables") },
    );
    let proxy = |mode| Proxy::mode(mode).backend(backend).config("nodePortAddresses: [0.0.0.0/0, '::/0']");
    lab.stop_proxy();
    lab.sh("nft flush ruleset; rm -rf \"$STATE_DIR\"
            for tool in iptables-legacy ip6tables-legacy; do
                for table in filter nat mangle; do $tool -t $table -F; $tool -t $table -X; done
                $tool -P FORWARD ACCEPT; $tool -P INPUT ACCEPT
            done");
    lab.start_proxy(proxy(from));
    let script = neighbours(rng).join("\n");
    println!("{backend:?}, from {from}:\n{script}");
    lab.backend(backend).sh(&script);

    let before = traffic(lab);
    // The rehearsal must find these flows by itself.
    lab.sh("conntrack -F");
    let rehearsal = lab.proxyshift(&format!("rehearse --to {to} -o json")).json();
    let migrate = |waived: &str| {
        lab.proxyshift(&format!(
            "migrate --to {to} --soak 0 -o json {waived} --exec '{}'",
            lab.restart_command(proxy(to))
        ))
        .json()
    };
    let mut report = migrate("");
    let (is_blocked, findings) = (report["phase"] == "Blocked", report["preflight"]["findings"].to_string());
    if is_blocked {
        report = migrate("--waive forward-policy,input-policy,hook-order,rehearsal");
    }
    assert_eq!(report["phase"], "Succeeded", "{report:#}");
    let after = traffic(lab);

    let changed: Vec<_> = before.keys().filter(|flow| before[*flow] != after[*flow]).collect();
    let (mut foretold, mut is_grave) = (Vec::new(), false);
    for flow in rehearsal["flows"].as_array().unwrap() {
        let key = (
            flow["client"]["address"].as_str().unwrap_or("host").to_owned(),
            format!("{}/{}", flow["destination"].as_str().unwrap(), flow["protocol"].as_str().unwrap()),
        );
        if let (Some(was), Some(is)) = (before.get(&key), after.get(&key)) {
            assert_eq!(
                [answer(&flow["before"]), answer(&flow["after"])],
                [was.clone(), is.clone()],
                "{flow}"
            );
        }
        if flow["changed"] == true {
            foretold.push(stands_for(&key.1));
        }
    }
    for (client, destination) in &changed {
        let is_outside =
            !client.starts_with("10.244.") && !client.starts_with("fd00:244") && client != "host";
        // Outside clients try only some ClusterIPs, and one that closes to them only warns.
        if !(is_outside && (destination.starts_with("10.96.") || destination.starts_with("[fd00:96"))) {
            assert!(
                foretold.contains(&stands_for(destination)),
                "{client} to {destination} changed unforetold"
            );
            is_grave = true;
        }
    }
    println!("blocked: {is_blocked}, {} of {} flows changed", changed.len(), before.len());
    assert!(is_blocked || !is_grave, "{changed:?} changed, and nothing blocked: {findings}");
    // What only the standby would change is gone by now.
    assert!(
        !is_blocked || !changed.is_empty() || findings.contains("during: "),
        "a block, and no change: {findings}"
    );
}

/// Where no rule tells two frontends of one kind apart, all clients try only one of them.
fn stands_for(destination: &str) -> String {
    let alike = [(":30082", ":30081"), ("10.96.0.13", "10.96.0.12"), ("10.96.0.14", "10.96.0.11")];
    alike.iter().fold(destination.to_owned(), |text, (one, other)| text.replace(one, other))
}

/// As [`traffic`] would put it.
fn answer(outcome: &Value) -> String {
    let fate = &outcome[0];
    let name = match fate["backend"].as_str() {
        Some(HEALTH) => return "healthy".into(),
        Some("10.244.0.3:8080" | "[fd00:244::3]:8080") => "a",
        Some("10.244.0.4:8080" | "10.244.0.4:5353") => "b",
        Some("10.244.1.2:8080") => "remote",
        Some("192.168.50.1:8080") => "machine",
        _ => return String::new(),
    };
    format!("{name} {}", fate["source"].as_str().unwrap())
}

fn traffic(lab: &Lab) -> Traffic {
    let services = ["10.96.0.11:80", "10.96.0.12:80", "10.96.0.13:80", "10.96.0.14:80", "192.0.2.14:80"];
    let on_node = [30080, 30081, 30082, 30083, 80, 32000].map(|port| format!("192.168.50.10:{port}"));
    let by_tcp = services
        .into_iter()
        .chain(on_node.iter().map(String::as_str))
        .chain(["10.244.0.3:8080", "192.168.50.1:8080"]);
    let ipv4: Vec<String> = by_tcp
        .map(|to| format!("{to}/tcp"))
        .chain(["10.96.0.15:53/udp".into(), "192.168.50.10:30053/udp".into()])
        .collect();
    let ipv6 = vec!["[fd00:96::11]:80/tcp".to_owned(), "[fd00:50::10]:30080/tcp".into()];
    let outside = ["192.168.50.1", "192.168.60.1", BANNED, FAR].map(|address| (&lab.ext, address, &ipv4));
    let others = [
        (&lab.client, "10.244.0.2", &ipv4),
        (lab.node(), "host", &ipv4),
        (&lab.ext, "fd00:50::1", &ipv6),
        (&lab.client, "fd00:244::2", &ipv6),
    ];
    let flows = outside
        .into_iter()
        .chain(others)
        .flat_map(|(host, client, all)| all.iter().map(move |to| (host, client, to)));
    // The outside reaches its own address without the node.
    let flows = flows.filter(|(_, client, to)| {
        !to.starts_with("192.168.50.1:") || ["host", "10.244.0.2"].contains(client)
    });
    lab.sh("conntrack -F");
    thread::scope(|scope| {
        let asking: Vec<_> = flows
            .map(|(host, client, to)| {
                scope.spawn(move || ((client.to_owned(), to.clone()), ask(host, client, to)))
            })
            .collect();
        asking.into_iter().map(|one| one.join().unwrap()).collect()
    })
}

fn ask(host: &Host, client: &str, to: &str) -> String {
    let (to, protocol) = to.split_once('/').unwrap();
    let question = if protocol == "udp" { udp(to) } else { tcp(to) }.timeout(Duration::from_secs(2));
    let question = if client == "host" { question } else { question.from(client) };
    match host.ask(if to == HEALTH { question.by_http() } else { question }) {
        Reply::Answer { .. } if to == HEALTH => "healthy".into(),
        Reply::Answer { backend, source } => format!("{backend} {source}"),
        _ => String::new(),
    }
}

/// Commands. None keeps the node from its API server or from itself.
fn neighbours(rng: &mut Rng) -> Vec<String> {
    let mut script = Vec::new();
    for (chain, chances) in [("FORWARD", 2), ("INPUT", 3)] {
        if !one_in(rng, chances) {
            continue;
        }
        let (tool, own) = (
            pick(rng, &["iptables", "iptables", "iptables", "iptables-legacy", "iptables-nft"]),
            format!("site-{chain}"),
        );
        script.push(format!("{tool} -N {own}; {tool} {} {chain} -j {own}", pick(rng, &["-A", "-A", "-I"])));
        script
            .push(format!("{tool} -I INPUT -i lo -j ACCEPT; {tool} -I INPUT -p tcp --sport 6443 -j ACCEPT"));
        if !one_in(rng, 4) {
            script.push(format!("{tool} -A {own} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"));
        }
        for _ in 0..rng.usize(..5) {
            let verdict = pick(rng, &["ACCEPT", "ACCEPT", "DROP", "REJECT", "RETURN"]);
            script.push(format!("{tool} -A {own} {} -j {verdict}", tests(rng, chain == "FORWARD")));
        }
        script.extend(pick(
            rng,
            &[None, Some(format!("{tool} -P {chain} DROP")), Some(format!("{tool} -A {chain} -j REJECT"))],
        ));
    }
    if one_in(rng, 8) {
        script.push("ip6tables -P FORWARD DROP; ip6tables -A FORWARD -s fd00:244::/32 -j ACCEPT".into());
    }
    if one_in(rng, 4) {
        let rule = pick(
            rng,
            &[
                "ct status dnat accept",
                "ip saddr 10.244.0.0/16 accept",
                "meta mark & 0x4000 != 0 accept",
                "tcp dport 8080 accept",
            ],
        );
        let (priority, policy) = (pick(rng, &[-10, 0, 10]), pick(rng, &["accept", "drop"]));
        script.push(format!(
            "nft 'table inet site {{ chain c {{ type filter hook forward priority {priority}; policy {policy}; ct state established accept; ip saddr {BANNED} drop; {rule}; }}; }}'"
        ));
    }
    for _ in 0..rng.usize(..3) {
        let (place, source) = (pick(rng, &["-A", "-I"]), pick(rng, &SOURCES));
        let to = pick(
            rng,
            &[
                "-d 10.96.0.12 -p tcp --dport 80",
                "-m addrtype --dst-type LOCAL -p tcp --dport 30080",
                "-m addrtype --dst-type LOCAL -p tcp --dport 80",
            ],
        );
        script.push(match rng.u8(..6) {
            0 => format!("iptables -t nat {place} PREROUTING {to} -j DNAT --to 10.244.0.4:8080"),
            1 => format!("iptables -t nat {place} {} {to} -j {}", pick(rng, &["PREROUTING", "OUTPUT"]), pick(rng, &["ACCEPT", "RETURN"])),
            2 => format!("iptables -t nat {place} POSTROUTING -s 10.244.0.0/16 ! -d 10.244.0.0/16 -j MASQUERADE"),
            3 => format!("iptables -t nat {place} POSTROUTING -s {source} -d 10.244.0.0/16 -j SNAT --to 192.168.60.10"),
            4 => format!("iptables -t mangle -A PREROUTING -s {source} -j MARK --set-xmark 0x4000/0x4000"),
            _ => format!(
                "nft 'table ip n{} {{ chain c {{ type nat hook prerouting priority {}; ip daddr 10.96.0.13 tcp dport 80 dnat to 10.244.0.4:8080; }}; }}'",
                rng.u16(..),
                pick(rng, &[-110, -100, -90])
            ),
        });
    }
    script
}

fn tests(rng: &mut Rng, is_forwarded: bool) -> String {
    let mut all = vec![
        format!("-s {}", pick(rng, &SOURCES)),
        format!("-d {}", pick(rng, &DESTINATIONS)),
        pick(rng, &[format!("-p tcp --dport {}", pick(&mut rng.clone(), &PORTS)), "-p udp".into()]),
        format!("-i {}", pick(rng, &["eth0", "pod-+"])),
        format!("-m conntrack --ctstate {}", pick(rng, &["DNAT", "NEW"])),
    ];
    all.extend(is_forwarded.then(|| format!("-o {}", pick(rng, &["eth0", "pod-+"]))));
    rng.shuffle(&mut all);
    all[..rng.usize(1..3)].join(" ")
}
