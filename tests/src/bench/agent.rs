//! What the daemon costs: idle, under churn, and for a scrape.

use std::{
    net::{Ipv4Addr, UdpSocket},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::stage::{Rules, Stage};
use crate::{Host, NODE_NAME, Pod, Process, eventually_within, provision};

const AGENT: &str = "http://127.0.0.1:19249/metrics";
const EXPORTER: &str = "http://127.0.0.1:9100/metrics";
const SCRAPE_INTERVAL: Duration = Duration::from_secs(15);
/// Seconds. For so long after its start the agent reads the node more often.
const UNTIL_IDLE: u64 = 120;
const FLOWS: u32 = 200_000;
const NEIGHBOUR: &str = "while sleep 1; do nft add table ip neighbour; nft delete table ip neighbour; done";
const SCANS: &str = "proxyshift_scans_total";

/// A measurement starts after a scan and ends after one, so that each scan's rest counts once.
struct Ending {
    earliest: Instant,
    scans: f64,
}

impl Ending {
    fn after(least: Duration) -> Ending {
        Ending { earliest: Instant::now() + least, scans: f64::MAX }
    }

    fn has_come(&mut self, scans: f64) -> bool {
        scans > std::mem::replace(&mut self.scans, scans) && Instant::now() > self.earliest
    }
}

pub(super) fn idle(stage: &Stage) {
    let node = stage.serve(Rules::Nftables);
    let exporter = provision::node_exporter().expect("cannot install node_exporter");
    let exporter = node.spawn(&format!("exec {} --web.listen-address 127.0.0.1:9100", exporter.display()));
    let watches = node_calls(stage, "apiserver_longrunning_requests", "WATCH");
    let agent = start(&node);
    let writes = || node_calls(stage, "apiserver_request_total", "PATCH");
    let both = [("proxyshift agent", &agent), ("node_exporter", &exporter)];
    let scrape_for = |seconds| {
        let mut ending = Ending::after(Duration::from_secs(seconds));
        while !ending.has_come(sum(&node.http_get(AGENT).expect("metrics").1, &[SCANS])) {
            assert!(node.http_get(EXPORTER).is_some());
            sleep(SCRAPE_INTERVAL);
        }
    };
    scrape_for(UNTIL_IDLE);
    let first_writes = writes();
    let (start, before) = (Instant::now(), both.map(|(_, process)| cpu(&node, process)));
    scrape_for(400);
    println!("| Services | Idle, scraped every 15 s | % of a core | MiB | Peak MiB |\n|---|---|---|---|---|");
    for ((name, process), before) in both.into_iter().zip(before) {
        let share = (cpu(&node, process) - before) / start.elapsed().as_secs_f64() * 100.0;
        let [now, peak] = ["VmRSS", "VmHWM"].map(|field| memory(&node, process, field));
        println!("| {} | {name} | {share:.3} | {now} | {peak} |", stage.services);
    }
    let watches = node_calls(stage, "apiserver_longrunning_requests", "WATCH") - watches;
    println!(
        "\nIn {} s the agent held {watches} watch and made {} write.",
        start.elapsed().as_secs(),
        writes() - first_writes
    );
}

/// A large kube-proxy batches its changes, so a neighbour also commits every second. In nftables mode one
/// of its syncs can last half a minute, so that is watched for longer.
pub(super) fn churn(stage: &Stage, rules: Rules) {
    let node = stage.serve(rules);
    let agent = start(&node);
    let neighbour = node.spawn(NEIGHBOUR);
    let (began, before, first_scan) = (Instant::now(), cpu(&node, &agent), scans(&node));
    let mut ending = Ending::after(Duration::from_secs(if rules == Rules::Nftables { 100 } else { 20 }));
    for (second, pod) in (1..).zip([Pod::A, Pod::B].into_iter().cycle()) {
        stage.api.set_endpoints("probe", &[pod]);
        sleep(Duration::from_secs(second).saturating_sub(began.elapsed()));
        assert!(second < 900, "no scan finishes");
        if ending.has_come(scans(&node)) {
            break;
        }
    }
    let share = (cpu(&node, &agent) - before) / began.elapsed().as_secs_f64() * 100.0;
    let (_, page) = node.http_get(AGENT).expect("metrics");
    assert!(page.contains("source_up{source=\"residue\"} 1"), "the scans were incomplete");
    println!(
        "{} Services in {} with a change every second: {share:.2}% of a core over {} s and {} scans; {} MiB afterwards, {} at the peak",
        stage.services,
        rules.name(),
        began.elapsed().as_secs(),
        scans(&node) - first_scan,
        memory(&node, &agent, "VmRSS"),
        memory(&node, &agent, "VmHWM"),
    );
    neighbour.kill();
    stage.api.set_endpoints("probe", &[Pod::A, Pod::B]);
}

/// The same change, a scrape every second, and a `check` every five minutes.
pub(super) fn hour(stage: &Stage) {
    let node = stage.serve(Rules::Nftables);
    let (agent, began) = (start(&node), Instant::now());
    let neighbour = node.spawn(NEIGHBOUR);
    println!("| Minute | Scans | MiB | Descriptors | Threads |\n|---|---|---|---|---|");
    for (second, pod) in (1..=3600).zip([Pod::A, Pod::B].into_iter().cycle()) {
        stage.api.set_endpoints("probe", &[pod]);
        sleep(Duration::from_secs(second).saturating_sub(began.elapsed()));
        let scans = scans(&node);
        if second % 300 == 150 {
            stage.api.annotate("proxyshift.dev/request", &format!("check:iptables@{second}"));
        } else if second % 300 == 0 {
            let [files, threads] =
                ["fd", "task"].map(|kind| node.sh(&format!("ls /proc/{}/{kind} | wc -l", agent.pid())));
            let size = memory(&node, &agent, "VmRSS");
            println!("| {} | {scans} | {size} | {} | {} |", second / 60, files.trim(), threads.trim());
        }
    }
    neighbour.kill();
    stage.api.set_endpoints("probe", &[Pod::A, Pod::B]);
}

pub(super) fn scrape(stage: &Stage) {
    const SCRAPES: u32 = 500;
    let node = stage.serve(Rules::Nftables);
    let agent = start(&node);
    node.sh("sysctl -w net.netfilter.nf_conntrack_udp_timeout=600; proxyshift-lab open-flows");
    let (entries, before) = (node.sh("conntrack -C"), cpu(&node, &agent));
    node.sh(&format!("curl --disable -fsS '{AGENT}?[1-{SCRAPES}]' >/dev/null"));
    let each = (cpu(&node, &agent) - before) / f64::from(SCRAPES) * 1e3;
    println!("A scrape with {} conntrack entries: {each:.2} ms of CPU", entries.trim());
    node.sh("conntrack -F");
}

/// Runs inside the node.
pub(crate) fn open_flows() -> Result<()> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    for n in 0..FLOWS {
        socket.send_to(b"", (Ipv4Addr::from_bits(0x7f01_0000 + n), 9))?;
    }
    Ok(())
}

/// Returns once it has scanned the node.
fn start(node: &Host) -> Process {
    let agent = node.spawn_proxyshift(&format!("agent --node-name {NODE_NAME}"));
    eventually_within(Duration::from_secs(120), "the first scan", || scans(node) > 0.0);
    sleep(Duration::from_secs(1));
    agent
}

fn scans(node: &Host) -> f64 {
    node.http_get(AGENT).map_or(0.0, |(_, page)| sum(&page, &[SCANS]))
}

fn node_calls(stage: &Stage, metric: &str, verb: &str) -> f64 {
    let page = stage.api.get("/metrics");
    sum(page.as_str().unwrap_or_default(), &[metric, "resource=\"nodes\"", &format!("verb=\"{verb}\"")])
}

fn sum(page: &str, words: &[&str]) -> f64 {
    let lines =
        page.lines().filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
    lines.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}

/// In seconds, with the children that have ended.
fn cpu(node: &Host, process: &Process) -> f64 {
    let ticks = node.sh(&format!("awk '{{print $14 + $15 + $16 + $17}}' /proc/{}/stat", process.pid()));
    ticks.trim().parse::<f64>().expect("a number") / 100.0
}

fn memory(node: &Host, process: &Process, field: &str) -> String {
    node.sh(&format!("awk '/^{field}/ {{printf \"%.0f\", $2 / 1024}}' /proc/{}/status", process.pid()))
}
