//! Handovers with real kube-proxy, under traffic from a pod, the host and outside.

use std::time::{Duration, Instant};

use proxyshift_lab::{
    Backend, Host, Lab, Pod, Proxy, RunningTraffic, Service, Traffic, TrafficReport, eventually, tcp,
};
use serde_json::{Value, json};

use crate::scenes::{is_kube_proxys, rules};

/// A pod, a process on the host, an outside client of a NodePort, a backend that calls its own
/// Service, and a pod over IPv6. Each has busy, idle, streaming and half-closed connections.
pub struct Clients {
    running: Vec<(&'static str, RunningTraffic)>,
    /// The pod, and its count at the start. The emulated node is slow enough to cause repeats by itself.
    repeated_syns: Option<(Host, u64)>,
}

/// The kernel answers a SYN at once however busy the machine is, so each repeat is a gap in the rules.
fn repeated_syns(host: &Host) -> u64 {
    let line = host.sh("nstat -asz TcpExtTCPSynRetrans | tail -1");
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

pub fn services() -> [Service; 3] {
    let sticky = json!({ "sessionAffinity": "ClientIP" });
    [
        Service::probe().dual_stack(),
        Service::new("edge", "10.96.0.13", &[Pod::A, Pod::B]).node_port(30080),
        Service::new("sticky", "10.96.0.21", &[Pod::A, Pod::B, Pod::Remote]).spec(sticky),
    ]
}

impl Clients {
    pub fn start(lab: &Lab) -> Clients {
        // A long deadline spares a busy machine. Shorter gaps show as repeated SYNs.
        let (new_per_second, each) = if lab.in_vm() { (2, 2) } else { (20, 4) };
        let shape = |to: Traffic| Traffic {
            new_per_second,
            deadline: Duration::from_secs(10),
            busy: each,
            idle: each,
            streamed: 1,
            half_closed: 1,
            ..to
        };
        let repeated_syns = (!lab.in_vm()).then(|| (lab.client.clone(), repeated_syns(&lab.client)));
        let running = [
            ("pod", &lab.client, Traffic::probe()),
            ("host", lab.node(), Traffic::probe()),
            ("outside", &lab.ext, Traffic::to("192.168.50.10:30080")),
            ("hairpin", &lab.a, Traffic::to("10.96.0.100:80")),
            ("IPv6", &lab.client, Traffic::to("[fd00:96::100]:80")),
            ("IPv6 host", lab.node(), Traffic::to("[fd00:96::100]:80")),
        ]
        .into_iter()
        .map(|(name, host, traffic)| (name, host.traffic(shape(traffic))))
        .collect();
        Clients { running, repeated_syns }
    }

    #[track_caller]
    pub fn lost_nothing(mut self) {
        let syns = self.repeated_syns.take();
        self.lost_nothing_but_time();
        if let Some((pod, before)) = syns {
            assert_eq!(repeated_syns(&pod), before, "a handshake had to wait");
        }
    }

    /// For a standby that is flushed. A handshake may wait.
    #[track_caller]
    pub fn lost_nothing_but_time(self) {
        let reports: Vec<_> =
            self.running.into_iter().map(|(name, traffic)| (name, traffic.stop())).collect();
        let is_whole = |report: &TrafficReport| {
            report.new > 0
                && report.established > 0
                && report.new_failed + report.broken + report.udp_lost == 0
                && report.udp_backends == usize::from(report.udp_sent > 0)
        };
        assert!(reports.iter().all(|(_, report)| is_whole(report)), "{reports:#?}");
    }
}

/// Nothing of ours is left, no residue, and kube-proxy serves in `mode`.
#[track_caller]
pub fn assert_settled(node: &Host, mode: &str) {
    let report = node.proxyshift("inspect -o json").success().json();
    assert_eq!(
        (&report["mode"]["running"], &report["mode"]["programmed"]),
        (&json!(mode), &json!([mode])),
        "{report:#}"
    );
    assert_eq!(
        (&report["residue"]["total"], &report["interrupted"]),
        (&json!(0), &Value::Null),
        "{report:#}"
    );
    assert!(!node.sh("nft list tables").contains("proxyshift"));
    assert_eq!(node.sh("for family in -4 -6; do ip $family route show table local proto 177; done"), "");
}

fn sticky_backends(lab: &Lab) -> Vec<String> {
    let ask = |host: &Host| {
        host.ask(tcp("10.96.0.21:80").timeout(Duration::from_secs(10))).backend().unwrap().to_owned()
    };
    [&lab.client, &lab.a, &lab.b, &lab.ext].map(ask).into()
}

#[test]
#[ignore = "needs root"]
fn iptables_to_nftables_and_back_loses_nothing() {
    for backend in Backend::ALL {
        let lab = Lab::new();
        lab.api.create(services().into_iter().chain(Service::fillers(100)));
        // Without that setting nothing else keeps conntrack on while no kube-proxy has rules.
        let proxy =
            || Proxy::mode("iptables").backend(backend).config("iptables: {localhostNodePorts: false}");
        lab.start_proxy(proxy());
        let (exec, sticky) = (lab.restart_command(proxy()), sticky_backends(&lab));
        let clients = Clients::start(&lab);

        let before = rules(&lab);
        lab.proxyshift("migrate --to nftables --dry-run").success().says("remove the standby");
        rules(&lab).assert_same(&before);

        let output = lab.proxyshift(&format!("migrate --to nftables --exec '{exec}'")).success();
        println!("{}", output.stdout);
        output.says("108 of 108 frontends identical");
        assert_settled(&lab, "nftables");
        assert!(!rules(&lab).without(" kube-proxy").lines().iter().any(|line| is_kube_proxys(line)));
        assert_eq!(sticky_backends(&lab), sticky);
        lab.proxyshift("migrate --to nftables").success().says("already");

        let report = lab.proxyshift(&format!("rollback --exec '{exec}' -o json")).success().json();
        assert_eq!((&report["phase"], &report["to"]), (&json!("Succeeded"), &json!("iptables")));
        assert_settled(&lab, "iptables");
        assert_eq!(sticky_backends(&lab), sticky);
        clients.lost_nothing();
    }
}

#[test]
#[ignore = "needs root"]
fn ipvs_to_nftables_and_back_loses_nothing_and_keeps_a_neighbours_virtual_server() {
    let lab = Lab::with_ipvs();
    lab.api.create(services());
    lab.sh("ip address add 192.168.50.200/32 dev eth0
            printf '%s\\n' '-A -t 192.168.50.200:6443 -s rr' '-a -t 192.168.50.200:6443 -r 10.244.0.4:8080 -m' | ipvsadm --restore");
    let proxy = || {
        Proxy::mode("ipvs").config(
            "ipvs: {excludeCIDRs: [192.168.50.200/32], syncPeriod: 10m}\nnodePortAddresses: [primary]",
        )
    };
    lab.start_proxy(proxy());
    let (exec, sticky) = (lab.restart_command(proxy()), sticky_backends(&lab));
    // The first check loads modules, which in the VM takes longer than a handshake may wait.
    lab.proxyshift("migrate --dry-run").exits(1).says("foreign-ipvs");
    let clients = Clients::start(&lab);
    // These handshakes stay half open through the whole handover: pod b hears no SYN-ACK.
    lab.b.sh("nft 'add table ip late; add chain ip late input { type filter hook input priority 0; }; add rule ip late input tcp sport 80 tcp dport 20000-20999 drop'");

    let report = std::thread::scope(|scope| {
        let ask = |port| lab.b.ask(tcp("10.96.0.100:80").source_port(port).timeout(Duration::from_secs(200)));
        let mut ports = 20000..;
        let mut open = || Vec::from_iter(ports.by_ref().take(4).map(|port| scope.spawn(move || ask(port))));
        let (mut half_open, mut opened) = (open(), Instant::now());
        eventually("the half-open connections", || {
            lab.sh("grep -c SYN_RECV /proc/net/ip_vs_conn || true").trim().parse::<u32>().unwrap() >= 4
        });
        let migration = lab
            .spawn_proxyshift(&format!("migrate --to nftables --waive foreign-ipvs --exec '{exec}' -o json"));
        eventually("the flows to be carried", || {
            // A client gives up after two minutes, which an emulated rehearsal can outlast.
            if opened.elapsed() > Duration::from_secs(20)
                && !migration.stderr().contains("Checking and rehearsing  ")
            {
                (half_open, opened) = (open(), Instant::now());
            }
            !migration.is_running() || migration.stderr().contains("Carrying connections over  ")
        });
        lab.b.sh("nft delete table ip late");
        let output = migration.wait().success();
        println!("{}", output.stderr);
        assert!(half_open.into_iter().all(|asked| asked.join().unwrap().answered()));
        output.json()
    });
    assert!(report["flows_carried"].as_u64().unwrap() >= 36 && report["flows_lost"] == 0, "{report:#}");
    assert!(report["foreign_ipvs_gone_seconds"].is_number() && report["draining"] == 2, "{report:#}");
    assert_eq!(lab.ext.ask(tcp("192.168.50.200:6443").timeout(Duration::from_secs(10))).backend(), Some("b"));
    assert_eq!(sticky_backends(&lab), sticky);
    // While the address is still local, it must not open the host's own ports.
    assert!(lab.ext.http_get("http://192.168.50.10:10256/healthz").is_some());
    assert!(lab.ext.http_get("http://10.96.0.100:10256/healthz").is_none());

    println!(
        "{}",
        lab.proxyshift(&format!("rollback --exec '{exec}'")).success().says("may change endpoint").stdout
    );
    assert_settled(&lab, "ipvs");
    clients.lost_nothing();

    let clients = Clients::start(&lab);
    let output = lab.proxyshift(&format!("migrate --to iptables --exec '{exec}' -o json")).success();
    println!("{}", output.stderr);
    clients.lost_nothing();
    eventually("the host's addresses to drain", || {
        lab.proxyshift("cleanup --apply").code == 0 && !lab.sh("nft list tables").contains("proxyshift")
    });
    assert_settled(&lab, "iptables");
}
