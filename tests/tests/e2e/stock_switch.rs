//! What real kube-proxy leaves behind when it changes mode, and the agent removing that on an annotation.

use std::time::Duration;

use proxyshift_lab::{
    Backend, Dump, Lab, NODE_NAME, Pod, Port, Process, Proxy, Reply, Service, Traffic, eventually, tcp, udp,
};
use serde_json::{Value, json};

use crate::{
    agent_support,
    agent_support::MANIFEST,
    scenes::{self, is_kube_proxys},
};

const KEEPALIVED: &str = "192.168.50.200:6443";

const NEIGHBOURS: &str = "*nat
:KUBE-KUBELET-CANARY - [0:0]
:cali-PREROUTING - [0:0]
-I PREROUTING -m comment --comment cali:6gwbT8clXdHdC1b1 -j cali-PREROUTING
-A POSTROUTING -o eth9 -j MASQUERADE
COMMIT
*filter
:KUBE-ROUTER-FORWARD - [0:0]
-A FORWARD -j KUBE-ROUTER-FORWARD
-A KUBE-ROUTER-FORWARD -i eth9 -m conntrack --ctstate INVALID -j DROP
COMMIT
";

/// Without what the live kube-proxy may change at any sync: nftables mode removes the emptied chains of
/// a deleted Service in its own time, and iptables mode lists the Services in a new order.
fn rules(lab: &Lab) -> Dump {
    let dump = scenes::rules(lab).filter(|line| !line.contains("-default/deleted/") || line.contains(": "));
    match lab.http_get("http://127.0.0.1:10249/proxyMode") {
        Some((_, mode)) if mode == "iptables" => dump.unordered("nat -A KUBE-SERVICES"),
        _ => dump,
    }
}

/// A node after a switch, where the Service `deleted` has since been deleted, with the agent running.
struct Story {
    lab: Lab,
    /// Tells which lines of a dump are residue, without asking proxyshift.
    is_residue: fn(&str) -> bool,
    with_residue: Dump,
    _agent: Process,
}

impl Story {
    fn switch(lab: Lab, old: Proxy, new: Proxy, is_residue: fn(&str) -> bool) -> Self {
        let service = |name, address| {
            Service::new(name, address, &[Pod::A]).ports(&[Port::TCP, Port::UDP]).dual_stack()
        };
        lab.api.create([service("live", "10.96.0.100"), service("deleted", "10.96.0.50").node_port(30050)]);
        lab.start_proxy(old);
        for backend in Backend::ALL {
            lab.backend(backend).run(&["iptables-restore", "--noflush"], NEIGHBOURS).success();
        }
        lab.start_proxy(new);
        lab.api.delete_service("deleted");
        lab.api.apply(MANIFEST);
        let with_residue = eventually("the live rules have dropped the deleted Service", || {
            let dump = rules(&lab);
            let live = dump.filter(|line| !is_residue(line));
            (!live.contains("10.96.0.50") && !live.contains("fd00:96::50")).then_some(dump)
        });
        let pod = lab.env("KUBECONFIG", lab.api.kubeconfig_for("proxyshift", "proxyshift"));
        let agent = agent_support::start(&pod, &format!("--node-name {NODE_NAME}"));
        Self { lab, is_residue, with_residue, _agent: agent }
    }

    fn without_residue(&self) -> Dump {
        self.with_residue.filter(|line| !(self.is_residue)(line))
    }

    fn inspect(&self) -> Value {
        self.lab.proxyshift("inspect -o json").success().json()
    }

    #[track_caller]
    fn request(&self, request: &str, phase: &str) -> Value {
        let status = self.lab.api.ask_agent(request);
        assert_eq!(status["phase"], phase, "{status}");
        status
    }

    /// The UDP question always belongs to the same flow, which conntrack pins to its first endpoint.
    fn ask_deleted(&self, timeout: Duration) -> [Reply; 4] {
        let Lab { client, ext, .. } = &self.lab;
        [
            (client, tcp("10.96.0.50:80")),
            (client, tcp("[fd00:96::50]:80")),
            (ext, tcp("192.168.50.10:30050")),
            (client, udp("10.96.0.50:53").source_port(4050)),
        ]
        .map(|(host, question)| host.ask(question.timeout(timeout)))
    }

    #[track_caller]
    fn assert_deleted_answers(&self) {
        let replies = self.ask_deleted(Duration::from_secs(10));
        assert!(replies.iter().all(|reply| reply.backend() == Some("a")), "{replies:?}");
    }

    #[track_caller]
    fn assert_live_answers(&self) {
        for host in [&self.lab.client, self.lab.node(), &self.lab.ext] {
            for question in [tcp("10.96.0.100:80"), udp("10.96.0.100:53"), tcp("[fd00:96::100]:80")] {
                let reply = host.ask(question.timeout(Duration::from_secs(10)));
                assert!(reply.answered(), "{question:?}: {reply:?}");
            }
        }
    }

    fn clean_up(&self, old: &str, new: &str) {
        let lab = &self.lab;
        let report = self.inspect();
        let mut programmed = [old, new];
        programmed.sort();
        let mode = &report["mode"];
        assert_eq!([&mode["configured"], &mode["running"]], [new, new], "{report}");
        assert_eq!(mode["programmed"], json!(programmed), "{report}");
        assert!(report["residue"]["catching"].as_u64().unwrap() > 0, "{report}");
        eventually("the Node shows residue", || agent_support::residue(lab) == "True");
        self.assert_deleted_answers();

        // Generous, since a busy machine is no fault. An untranslated connection never recovers anyway.
        let deadline = Duration::from_secs(10);
        let traffic = lab.client.traffic(Traffic { new_per_second: 10, deadline, ..Traffic::probe() });
        self.request("cleanup@1", "Succeeded");
        let traffic = traffic.stop();
        assert_eq!((traffic.new_failed, traffic.broken, traffic.udp_lost), (0, 0, 0), "{traffic:?}");

        let replies = self.ask_deleted(Duration::from_millis(500));
        assert!(!replies.iter().any(Reply::answered), "{replies:?}");
        self.assert_live_answers();
        // Neighbours' rules and the live ones are all in here.
        rules(lab).assert_same(&self.without_residue());
        let report = self.inspect();
        assert_eq!(report["mode"]["programmed"], json!([new]), "{report}");
        assert_eq!(report["residue"]["total"], 0, "{report}");
        eventually("the Node shows no residue", || agent_support::residue(lab) == "False");

        let backups = || std::fs::read_dir(lab.state_dir().join("backups")).unwrap().count();
        assert_eq!(backups(), 1);
        self.request("cleanup@2", "Succeeded");
        assert_eq!(backups(), 1);
        rules(lab).assert_same(&self.without_residue());
    }

    fn restore(&self) {
        self.request("restore@1", "Succeeded");
        rules(&self.lab).assert_same(&self.with_residue);
        self.assert_live_answers();
        // The last question may have left an untranslated entry for the UDP flow.
        self.lab.try_sh("exec conntrack -D -p udp --sport 4050");
        self.assert_deleted_answers();
    }
}

fn iptables_residue(line: &str) -> bool {
    is_kube_proxys(line) && !line.starts_with("nft ")
}

fn iptables_to_nftables(old: Backend, new: Backend) {
    let (old, new) = (Proxy::mode("iptables").backend(old), Proxy::mode("nftables").backend(new));
    let story = Story::switch(Lab::new(), old, new, iptables_residue);
    story.clean_up("iptables", "nftables");
    story.restore();
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn iptables_legacy_residue_goes_and_comes_back() {
    iptables_to_nftables(Backend::Legacy, Backend::Nft);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn iptables_nft_residue_goes_and_comes_back() {
    iptables_to_nftables(Backend::Nft, Backend::Legacy);
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn a_stale_nftables_table_goes_releases_its_flows_and_may_not_come_back() {
    let lab = Lab::new();
    // With iptables' NAT chains hooked first, as on a node that began in that mode, the table wins.
    lab.start_proxy(Proxy::mode("iptables"));
    let is_residue =
        |line: &str| line.starts_with("nft ip kube-proxy") || line.starts_with("nft ip6 kube-proxy");
    let mut story =
        Story::switch(lab, Proxy::mode("nftables"), Proxy::mode("iptables").breaking("nft"), is_residue);

    story.lab.api.set_endpoints("live", &[Pod::B]);
    story.with_residue = eventually("the live rules lead to b", || {
        let dump = rules(&story.lab);
        (dump.contains("10.244.0.4:5353") && dump.contains("[fd00:244::4]:5353")).then_some(dump)
    });
    let flow = udp("10.96.0.100:53").source_port(4100);
    assert_eq!(story.lab.client.ask(flow).backend(), Some("a"));

    story.clean_up("nftables", "iptables");
    assert_eq!(story.lab.client.ask(flow).backend(), Some("b"));

    story.request("restore@1", "Blocked");
    story.lab.proxyshift("restore").exits(1);
    rules(&story.lab).assert_same(&story.without_residue());
}

/// Only the old kube-proxy is told to spare keepalived's server, so proxyshift has to go by evidence.
fn leave_ipvs(new: Proxy, is_residue: fn(&str) -> bool) -> Story {
    let lab = Lab::with_ipvs();
    lab.sh(&format!(
        "ip address add 192.168.50.200/32 dev eth0
         printf '%s\\n' '-A -t {KEEPALIVED} -s rr' '-a -t {KEEPALIVED} -r 10.244.0.4:8080 -m' | ipvsadm --restore"
    ));
    Story::switch(
        lab,
        Proxy::mode("ipvs").config("ipvs: {excludeCIDRs: [192.168.50.200/32]}"),
        new,
        is_residue,
    )
}

fn is_kube_proxys_virtual_server(line: &str) -> bool {
    line.starts_with("ipvs ") && !line.contains(KEEPALIVED)
}

#[track_caller]
fn assert_keepalived_answers(story: &Story) {
    assert_eq!(story.lab.ext.ask(tcp(KEEPALIVED).timeout(Duration::from_secs(10))).backend(), Some("b"));
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn ipvs_residue_beside_nftables_mode_goes_and_keepalived_stays() {
    // Without modprobe, kube-proxy skips its own flush of IPVS.
    let is_residue = |line: &str| iptables_residue(line) || is_kube_proxys_virtual_server(line);
    let story = leave_ipvs(Proxy::mode("nftables").breaking("modprobe"), is_residue);
    story.clean_up("ipvs", "nftables");
    assert_keepalived_answers(&story);
    story.restore();
    assert_keepalived_answers(&story);

    // With it, kube-proxy takes keepalived's server too, and leaves its own IPv6 sets.
    story.lab.start_proxy(Proxy::mode("nftables"));
    let flushed = rules(&story.lab);
    assert!(!flushed.contains(KEEPALIVED) && flushed.contains("ipset create KUBE-6-"), "{flushed}");
    story.request("cleanup@3", "Succeeded");
    rules(&story.lab).assert_same(&flushed.filter(|line| !is_residue(line)));
    story.assert_live_answers();
}

#[test]
#[ignore = "needs root: cargo lab test"]
fn ipvs_residue_beside_iptables_mode_goes_and_keepalived_stays() {
    // iptables mode cleans nothing, and takes over the chains whose names the two modes share.
    let story = leave_ipvs(Proxy::mode("iptables"), |line| {
        let only_ipvs = ["KUBE-IPVS-", "KUBE-NODE-PORT", "KUBE-LOAD-BALANCER", "KUBE-SOURCE-RANGES-FIREWALL"];
        is_kube_proxys_virtual_server(line)
            || ["ipset ", "link "].iter().any(|tool| line.starts_with(tool))
            // iptables mode has its own jump there, for new connections only.
            || line.ends_with("-j KUBE-PROXY-FIREWALL") && !line.contains("--ctstate NEW")
            || only_ipvs.iter().any(|name| line.contains(name))
    });
    story.clean_up("ipvs", "iptables");
    assert_keepalived_answers(&story);
    story.restore();
    assert_keepalived_answers(&story);
}
