//! States of a node that several topics start from.

use std::{
    fs::{self, File},
    thread,
    time::Duration,
};

use nix::sched::{CloneFlags, setns};
use proxyshift_lab::{Capture, Dump, Host, Port, Sandbox, Service, tcp};
use serde_json::Value;

/// Other programs' objects, many of them named or placed to look like kube-proxy's.
pub const NEIGHBOURS: &str = r#"
for tool in iptables ip6tables; do
    $tool -t mangle -N KUBE-IPTABLES-HINT
    $tool -t nat -N KUBE-KUBELET-CANARY
    $tool -t nat -N KUBE-MARK-DROP
    $tool -t nat -N KUBE-HP-ABCDEFGHIJKLMNOP
    $tool -t nat -N KUBE-SVC-MINE
    $tool -N KUBE-ROUTER-FORWARD
    $tool -A KUBE-ROUTER-FORWARD -m limit --limit 5/s -j LOG
    $tool -I FORWARD 2 -j KUBE-ROUTER-FORWARD
    $tool -t nat -N cali-PREROUTING
    $tool -t nat -I PREROUTING -m comment --comment cali:6gwbT8clXdHdC1b1 -j cali-PREROUTING
    $tool -t nat -A PREROUTING -i eth9 -p tcp -m multiport --dports 1:5,80 -j REDIRECT --to-ports 81
    $tool -t nat -A POSTROUTING -o eth9 -j MASQUERADE
done
ipset create KUBE-SRC-ABCDEFGHIJKLMNOP hash:ip
ipset add KUBE-SRC-ABCDEFGHIJKLMNOP 10.1.1.1
iptables -A KUBE-ROUTER-FORWARD -m set --match-set KUBE-SRC-ABCDEFGHIJKLMNOP src -j RETURN
nfacct add site_packets
nft -f - <<'END'
table inet kube-proxy { chain other-family { meta l4proto tcp counter; }; }
table inet firewalld { chain input { type filter hook input priority 10; ct state vmap { invalid : drop }; }; }
END
"#;

/// Everything but iptables-nft's second appearance, which only repeats it.
pub fn rules(host: &Host) -> Dump {
    let repeats =
        ["filter", "nat", "mangle"].map(|table| [format!("nft ip {table}"), format!("nft ip6 {table}")]);
    host.dump().filter(|line| !repeats.as_flattened().iter().any(|prefix| line.starts_with(prefix)))
}

/// Whether a line of a dump is about an object that kube-proxy alone makes.
pub fn is_kube_proxys(line: &str) -> bool {
    let others = [
        "KUBE-FIREWALL",
        "KUBE-IPTABLES-HINT",
        "KUBE-KUBELET",
        "KUBE-MARK-DROP",
        "KUBE-HP-",
        "KUBE-SVC-MINE",
        "KUBE-ROUTER",
        "KUBE-SRC-",
    ];
    let own = ["KUBE-", "nft ip kube-proxy", "nft ip6 kube-proxy", "_pkts", "kube-ipvs0"];
    own.iter().any(|text| line.contains(text)) && !others.iter().any(|text| line.contains(text))
}

pub fn answers(from: &Host, to: &str, seconds: u64) -> bool {
    from.ask(tcp(to).timeout(Duration::from_secs(seconds))).answered()
}

/// While it has no endpoint, nftables mode fails every IPv4 sync: with `default/` and a colon, its port's name
/// has 129 characters.
pub fn overlong_service() -> Service {
    Service::new(&"l".repeat(63), "10.96.0.31", &[])
        .ports(&[Port { name: "p".repeat(57).leak(), ..Port::TCP }])
}

/// One finding of `proxyshift check ARGS`.
pub fn finding(host: &Host, args: &str, id: &str) -> Value {
    finding_in(&check(host, args), id)
}

/// The same, asserting its status.
#[track_caller]
pub fn expect_finding(host: &Host, args: &str, id: &str, status: &str) -> Value {
    expect(&check(host, args), id, status)
}

/// The same, in a report that is at hand.
#[track_caller]
pub fn expect(report: &Value, id: &str, status: &str) -> Value {
    let found = finding_in(report, id);
    assert_eq!(found["status"], status, "{found:#}");
    found
}

fn check(host: &Host, args: &str) -> Value {
    host.proxyshift(&format!("check -o json {args}")).json()
}

pub fn finding_in(report: &Value, id: &str) -> Value {
    let found = report["findings"].as_array().unwrap().iter().find(|finding| finding["id"] == id);
    found.unwrap_or_else(|| panic!("no finding {id} in {report:#}")).clone()
}

/// An ipvs node as the capture knew it, with the addresses that its NodePorts are on.
pub fn captured_in_ipvs_mode() -> Sandbox {
    let node = Sandbox::with_ipvs();
    node.sh("ip link add up0 type dummy; for a in 192.168.50.10 192.168.60.10 192.168.70.2 10.244.0.1 fd00:50::10 fd00:244::1; do ip addr add $a dev up0; done");
    node.load(Capture::Ipvs);
    node
}

/// Runs `work` in the sandbox's own network, where its sockets then stay.
pub fn inside<T: Send>(node: &Host, work: impl FnOnce() -> T + Send) -> T {
    let name = node.sh("readlink /proc/self/ns/net");
    let links = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path().join("ns/net"));
    let mut ours = links.filter(|link| fs::read_link(link).is_ok_and(|found| found == *name.trim()));
    let network = ours.find_map(|link| File::open(link).ok()).unwrap();
    let enter = || {
        setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(enter).join().unwrap())
}
