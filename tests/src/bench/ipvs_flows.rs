//! The carry-over of 100,000 flows in IPVS, judged by what their client sees.

use std::{thread::sleep, time::Duration};

use super::{
    cost::Cost,
    flow_client::{FIRST_PORT, FLOWS, SOURCES, VIRTUAL_IP},
    ipvs_inspect::restore,
    tcp_flows::{CLIENTS, POD_PORT},
};
use crate::{Host, Lab, Pod, Proxy, Sandbox, Service, Traffic, eventually, eventually_within};

/// The flows are spread evenly over `servers` virtual servers, each with two real servers.
pub(super) fn carry(servers: u16) {
    let lab = node_with(servers, "udp", 5353);
    let ask = || lab.client.sh(&format!("proxyshift-lab ask-flows {servers}"));
    let in_ipvs = || {
        let count = lab.sh("grep -c ^UDP /proc/net/ip_vs_conn || true");
        count.trim().parse::<usize>().expect("a number")
    };
    let before = ask();
    assert_eq!((in_ipvs(), before.contains('-')), (FLOWS, false), "not every flow was opened");

    let watcher = lab.client.spawn(&format!("exec proxyshift-lab watch-flows {servers}"));
    eventually("the watched flows are open", || !watcher.stdout().is_empty());
    let traffic = lab.client.traffic(Traffic { new_per_second: 0, busy: 4, udp: None, ..Traffic::probe() });
    let cost = arm_and_disarm(&lab);
    let tcp = traffic.stop();
    let pause: f64 =
        watcher.kill().stdout.lines().last().and_then(|line| line.parse().ok()).expect("a pause");

    let same = before.bytes().zip(ask().bytes()).filter(|(before, after)| before == after).count();
    // A flow that was lost, or never moved, is IPVS's after that second question.
    let left = in_ipvs();
    let slowdown = slowdown(&lab);
    println!(
        "| Virtual servers | Same backend | Not carried | TCP broken | Longest TCP pause, s | Longest UDP pause, s | Slowdown | UDP pause ÷ slowdown, s |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    println!(
        "| {servers} | {same} of {FLOWS} | {left} | {} of {} | {:.2} | {pause:.2} | {slowdown:.1} | {:.2} |",
        tcp.broken,
        tcp.established,
        tcp.longest_pause_seconds,
        pause / slowdown
    );
    println!(
        "\nThe last column is an estimate: the slowdown is that of creating conntrack entries in the VM."
    );
    print!("Arming and disarming: {cost}. Its own report:\n{}", lab.sh("grep ^Carrying steps"));
}

/// A connection is kept if the byte that it sends afterwards is acknowledged: another pod would reset it.
pub(super) fn carry_tcp(servers: u16) {
    let lab = node_with(servers, "tcp", POD_PORT);
    let pods = [&lab.a, &lab.b].map(|pod| {
        pod.spawn(&format!("sysctl -qw net.core.somaxconn={FLOWS}; exec proxyshift-lab serve-tcp-flows"))
    });
    eventually("the pods listen", || pods.iter().all(|pod| !pod.stdout().is_empty()));
    let watcher = lab.client.spawn(&format!("exec proxyshift-lab watch-tcp-flows {servers}"));
    eventually("the watched connections are open", || !watcher.stdout().is_empty());
    let clients = Vec::from_iter((0..CLIENTS).map(|client| {
        lab.client.spawn(&format!("exec proxyshift-lab hold-tcp-flows {client} {servers} cue"))
    }));
    let await_all = |word: &str| {
        eventually_within(Duration::from_secs(900), word, || {
            clients.iter().for_each(|client| assert!(client.is_running(), "{}", client.stderr()));
            clients.iter().all(|client| client.stdout().contains(word))
        })
    };
    await_all("open");
    let earlier = watcher.stdout().lines().count();
    let cost = arm_and_disarm(&lab);
    let watched = watcher.kill().stdout;
    let seconds = |line: &str| line.parse::<f64>().expect("a watched connection broke");
    let pause = watched.lines().map(seconds).fold(0.0, f64::max);
    let before = watched.lines().take(earlier).map(seconds).fold(0.0, f64::max);

    lab.write("cue", "");
    await_all("sent");
    sleep(Duration::from_secs(10));
    let kept = lab.client.sh("ss -tnH state established | awk '$2 == 0' | wc -l");
    let left = lab.sh("grep -c ESTABLISHED /proc/net/ip_vs_conn || true");
    let slowdown = slowdown(&lab);
    println!(
        "| Virtual servers | Kept | Not carried | Longest round trip before, s | In all, s | Slowdown | ÷ slowdown, s |"
    );
    println!("|---|---|---|---|---|---|---|");
    println!(
        "| {servers} | {} of {FLOWS} | {} | {before:.2} | {pause:.2} | {slowdown:.1} | {:.2} |",
        kept.trim(),
        left.trim(),
        pause / slowdown
    );
    print!("Arming and disarming: {cost}. Its own report:\n{}", lab.sh("grep ^Carrying steps"));
}

/// With nobody to switch it, the node arms and disarms, which is exit code 1.
fn arm_and_disarm(lab: &Lab) -> Cost {
    let migrate = "proxyshift --state-dir \"$STATE_DIR\" migrate --timeout 1ms >steps 2>&1";
    Cost::of(lab, &format!("sh -c '{migrate}; grep -q ^Carrying steps || ! cat steps >&2'"))
}

fn slowdown(lab: &Lab) -> f64 {
    if lab.in_vm() { creating_entries(lab) / creating_entries(&Sandbox::new()) } else { 1.0 }
}

/// Real kube-proxy, and more ports on its Service, written as it would write them.
fn node_with(servers: u16, protocol: &str, pod_port: u16) -> Lab {
    let flag = &protocol[..1];
    let lab = Lab::with_ipvs();
    lab.api.create([Service::probe()]);
    lab.start_proxy(Proxy::mode("ipvs").config("ipvs: {syncPeriod: 1h}\nnodePortAddresses: [primary]"));
    let (mut lines, mut sets) = (String::new(), String::new());
    for port in FIRST_PORT..FIRST_PORT + servers {
        lines += &format!("-A -{flag} {VIRTUAL_IP}:{port} -s rr\n");
        for pod in [Pod::A, Pod::B] {
            lines += &format!("-a -{flag} {VIRTUAL_IP}:{port} -r {}:{pod_port} -m -w 1\n", pod.ipv4());
        }
        sets += &format!("add KUBE-CLUSTER-IP {VIRTUAL_IP},{protocol}:{port}\n");
    }
    restore(&lab, &lines, &sets);
    if lab.in_vm() {
        // These two are the whole kernel's.
        lab.sh("sysctl -w net.netfilter.nf_conntrack_buckets=262144 net.netfilter.nf_conntrack_max=262144");
    }
    lab.client.ip(&format!("addr add {}/32 dev eth0\n", SOURCES[1]));
    lab.sh(&format!(
        "ip route add {} dev pod-client; ipvsadm --set 0 0 900
         sysctl -w net.netfilter.nf_conntrack_udp_timeout=900 net.netfilter.nf_conntrack_udp_timeout_stream=900",
        SOURCES[1]
    ));
    lab
}

/// The CPU seconds that 5,000 translated entries take, without the program's start.
fn creating_entries(host: &Host) -> f64 {
    let [one, many] = [1, 5001].map(|count| {
        let entry = |port| {
            format!("-I -p udp -s 10.1.0.1 -d 10.2.0.1 --sport {port} --dport 53 -t 60 --dst-nat 10.3.0.1\n")
        };
        let file = host.write(&format!("entries-{count}"), (1..=count).map(entry).collect::<String>());
        Cost::median(3, || Cost::of(host, &format!("unshare --net conntrack --load-file {}", file.display())))
    });
    many.cpu.as_secs_f64() - one.cpu.as_secs_f64()
}
