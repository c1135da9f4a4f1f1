//! Handovers on a node whose pods come and go, and whose real traffic is watched.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use super::{
    milliseconds,
    stage::{Rules, Stage},
};
use crate::{
    Deployment, Process, Proxy, RunningDeployment, Traffic, TrafficReport, eventually, eventually_within, tcp,
};

const DIRECTIONS: [(Rules, &str); 2] = [(Rules::IptablesNft, "nftables"), (Rules::Nftables, "iptables")];
const CHART_SECONDS: u64 = 44;

fn new_connections(to: &str, new_per_second: u32) -> Traffic {
    Traffic { new_per_second, busy: 0, idle: 0, ..Traffic::to(to) }
}

fn roll(stage: &Stage) -> RunningDeployment {
    let pods = stage.deploy(Deployment { replicas: 30, per_second: 10, ..Deployment::default() });
    pods.replace_up_to(usize::MAX);
    pods
}

/// The first sync's rules are out of date, and the next must have come.
fn serve(stage: &Stage, rules: Rules) {
    stage.serve(rules);
    thread::sleep(Duration::from_secs(5));
}

pub(super) fn rolling(stage: &Stage) {
    println!("| Services | To | By | New connections failed | Pods replaced |\n|---|---|---|---|---|");
    let (pods, mut curves) = (roll(stage), Vec::new());
    for (from, to) in DIRECTIONS {
        let restart = format!(
            "proxyshift-lab stop-proxy {}; sleep 30; {}",
            stage.dir().display(),
            stage.restart_command(Proxy::mode(to))
        );
        let stock = || {
            stage.env("PROXYSHIFT_MODE", to).sh(&restart);
            stage.wait_for_proxy();
        };
        let ours = || {
            eprintln!(
                "{}",
                stage.proxyshift(&format!("migrate --to {to} --exec '{restart}'")).success().stdout
            )
        };
        for (by, change) in [("stock", &stock as &dyn Fn()), ("proxyshift", &ours)] {
            serve(stage, from);
            let (before, start) = (pods.delays().len(), UNIX_EPOCH.elapsed().unwrap_or_default());
            let TrafficReport { new, new_failed, failures, .. } =
                stage.under_traffic(new_connections(Deployment::TCP, 50), change).1;
            let lost_by = |second| {
                failures.iter().filter(|(time, _)| *time <= start + Duration::from_secs(second)).count()
            };
            curves.push(Vec::from_iter((0..=CHART_SECONDS).step_by(2).map(lost_by)));
            println!(
                "| {} | {to} | {by} | {new_failed} of {new} | {} |",
                stage.services,
                pods.delays().len() - before
            );
            stage.abandon();
        }
    }
    stage.api.delete_service("rolling");
    println!("\n```mermaid\nxychart-beta\n    title \"To nftables mode: stock above, proxyshift below\"");
    println!("    x-axis Seconds 0 --> {CHART_SECONDS}\n    y-axis \"Connections lost so far\"");
    println!("    line {:?}\n    line {:?}\n```", curves[0], curves[1]);
}

/// Prints each change to a table as it comes, which a poll would be too slow for.
fn monitor_tables(stage: &Stage) -> Process {
    stage.spawn("nft monitor tables | while read -r line; do echo \"$(date +%s.%N) $line\"; done")
}

/// When the standby came and went, in Unix time, and whether it served from then on.
fn standby_changes(monitor: &Process) -> Vec<(f64, bool)> {
    let change = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        [time, verb, "table", "ip", "proxyshift", ..] => Some((time.parse().ok()?, verb != "delete")),
        _ => None,
    };
    monitor.stdout().lines().filter_map(change).collect()
}

pub(super) fn endurance(stage: &Stage) {
    const RATE: u32 = 400;
    let (pods, exec) = (roll(stage), stage.restart_command(Proxy::mode("iptables")));
    serve(stage, Rules::IptablesNft);
    // Else closed connections hold nearly all its ports, and the search for a free one starves kube-proxy.
    stage.client.sh("sysctl -w net.ipv4.tcp_tw_reuse=1");
    let (monitor, start, mut moves) = (monitor_tables(stage), Instant::now(), 0);
    let shuttle = || {
        while start.elapsed().as_secs() < u64::from(100_000 / RATE) {
            stage.proxyshift(&format!("migrate --to {} --exec '{exec}'", DIRECTIONS[moves % 2].1)).success();
            moves += 1;
        }
    };
    let TrafficReport { new, new_failed, failures, .. } =
        stage.under_traffic(new_connections(Deployment::TCP, RATE), shuttle).1;
    println!(
        "{} Services, {moves} handovers, {} pods replaced: {new_failed} of {new} connections failed",
        stage.services,
        pods.delays().len()
    );
    let changes = standby_changes(&monitor);
    let mut bursts = BTreeMap::<_, (usize, String)>::new();
    for (time, why) in &failures {
        let when = match changes.iter().rfind(|(since, _)| *since <= time.as_secs_f64()) {
            Some((since, true)) => {
                format!("{:.2} s after the standby was written", time.as_secs_f64() - since)
            }
            Some((since, false)) => format!("{:.2} s after the standby had gone", time.as_secs_f64() - since),
            None => "before the first standby".into(),
        };
        bursts.entry((time.as_secs(), why)).or_insert((0, when)).0 += 1;
    }
    for ((second, why), (count, when)) in bursts {
        println!("- {count} at Unix time {second}, {when}: {why}");
    }
    stage.abandon();
    stage.api.delete_service("rolling");
}

/// From sending the change to the API server to the new pod's first answer, with no kube-proxy running.
pub(super) fn follow(stage: &Stage) {
    let pods =
        stage.deploy(Deployment { replicas: 1, per_second: 10, is_timed: true, ..Deployment::default() });
    let node = stage.serve(Rules::Legacy);
    // Pod b asks its own pods, whose answers must come back through the node.
    node.sh("iptables -t nat -A POSTROUTING -s 10.244.0.4 -d 10.245.0.0/16 -j MASQUERADE");
    let row = |by: &str, count: usize| {
        let all = pods.delays().len() + count;
        pods.replace_up_to(all);
        eventually_within(Duration::from_secs(900), "the pods are replaced", || pods.delays().len() == all);
        let mut delays = pods.delays().split_off(all - count);
        delays.sort();
        let [median, p99] = [count / 2, count * 99 / 100].map(|index| milliseconds(delays[index]));
        println!("| {} | {by} | {count} | {median} | {p99} |", stage.services);
    };
    println!("| Services | By | Changes | Median ms | p99 ms |\n|---|---|---|---|---|");
    eventually_within(Duration::from_secs(120), "the Service answers", || {
        stage.client.ask(tcp(Deployment::TCP)).answered()
    });
    row("kube-proxy, iptables-legacy", 10);
    let armed = node.spawn_proxyshift("migrate");
    eventually_within(Duration::from_secs(120), "the node is armed", || {
        armed.stdout().contains("The node is armed")
    });
    stage.abandon();
    thread::sleep(Duration::from_secs(3));
    row("the standby", 300);
    armed.kill();
    stage.sh("rm \"$STATE_DIR\"/handover.journal");
    stage.api.delete_service("rolling");
}

pub(super) fn reaction(stage: &Stage, runs: usize) {
    let exec = stage.restart_command(Proxy::mode("iptables"));
    let has_standby = || stage.try_sh("nft list chain ip proxyshift prerouting").code == 0;
    for (from, to) in DIRECTIONS {
        let mut delays = Vec::from_iter((0..runs).map(|_| {
            stage.serve(from);
            let monitor = monitor_tables(stage);
            stage.proxyshift(&format!("migrate --to {to} --exec '{exec}'")).success();
            let metrics = stage.proxy_metrics().unwrap_or_default();
            let synced = metrics
                .lines()
                .filter(|line| line.starts_with("kubeproxy_sync_proxy_rules_last_timestamp_seconds"));
            let synced = synced.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).fold(0.0, f64::max);
            let gone =
                standby_changes(&monitor).into_iter().rfind(|(_, serves)| !serves).map(|(time, _)| time);
            stage.abandon();
            gone.expect("the standby was not seen to go") - synced
        }));
        delays.sort_by(f64::total_cmp);
        println!("{} Services, to {to}: from the sync to the standby's end, {delays:.2?} s", stage.services);
    }
    stage.serve(Rules::IptablesNft);
    let traffic = stage.client.traffic(new_connections("10.96.0.100:80", 20));
    let migration = stage.spawn_proxyshift(&format!("migrate --exec '{exec}'"));
    eventually("the new rules serve", || {
        assert!(migration.is_running(), "{}", migration.stdout());
        migration.stdout().contains("\nRemoving the standby")
    });
    stage.sh("nft 'add table ip fault { chain forward { type filter hook forward priority 0; ct state new drop; }; }'");
    let fault = Instant::now();
    eventually("the standby serves again", has_standby);
    let served = fault.elapsed();
    migration.wait().exits(1).says("10.96.0.100:80/tcp from a pod");
    println!(
        "A fault of real traffic: the standby serves again after {served:.1?}, and the old mode after {:.1?}",
        fault.elapsed()
    );
    drop(traffic);
    stage.abandon();
}
