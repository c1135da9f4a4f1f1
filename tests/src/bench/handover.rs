//! The stock switch beside a handover, under the same traffic.

use std::time::Duration;

use super::{
    cost::Cost,
    stage::{Rules, Stage},
};
use crate::{Lab, Proxy, Service, Traffic, TrafficReport};

fn heading() {
    println!(
        "| Services | Switch | By | New connections failed | Open ones broken | Longest pause, s | UDP lost |"
    );
    println!("|---|---|---|---|---|---|---|");
}

fn row(services: usize, switch: &str, by: &str, report: &TrafficReport) {
    let TrafficReport { new, new_failed, established, broken, longest_pause_seconds, udp_lost, .. } = report;
    println!(
        "| {services} | {switch} | {by} | {new_failed} of {new} | {broken} of {established} | {longest_pause_seconds:.2} | {udp_lost} |"
    );
}

pub(super) fn compare(stage: &Stage) {
    heading();
    let mut directions =
        vec![("iptables to nftables", Rules::IptablesNft, Proxy::mode("nftables"), "nftables")];
    if !stage.is_large() {
        directions.push(("nftables to iptables", Rules::Nftables, Proxy::mode("iptables"), "iptables"));
    }
    let mut costs = Vec::new();
    for (switch, from, proxy, to) in directions {
        stage.serve(from);
        row(stage.services, switch, "stock", &stage.switch_the_stock_way(proxy.clone(), Traffic::probe()));
        stage.abandon();
        stage.serve(from);
        let command = format!(
            "proxyshift --state-dir \"$STATE_DIR\" migrate --to {to} --exec '{}'",
            stage.restart_command(proxy)
        );
        let (cost, report) = stage.under_traffic(Traffic::probe(), || Cost::of(stage, &command));
        row(stage.services, switch, "proxyshift", &report);
        costs.push(format!("Our own work, {switch}: {cost}; {:.1} s of wall time", own_seconds(stage)));
        stage.abandon();
    }
    if !stage.is_large() {
        stage.serve(Rules::IptablesNft);
        let (output, report) =
            stage.hand_over("--to nftables", Proxy::mode("nftables").breaking("nft"), Traffic::probe());
        output.exits(1);
        row(stage.services, "nftables mode wipes the rules and dies", "proxyshift", &report);
    }
    println!("\n{}", costs.join("\n"));
}

/// Of the last move, without kube-proxy's own start and without watching it afterwards.
fn own_seconds(stage: &Stage) -> f64 {
    let history = stage.proxyshift("history -o json").json();
    let steps =
        history["history"].as_array().and_then(|all| all.last()?["steps"].as_array()).expect("a move");
    let own = steps
        .iter()
        .filter(|one| !["switch", "sync", "watch", "soak"].iter().any(|step| one["step"] == *step));
    own.filter_map(|one| one["seconds"].as_f64()).sum()
}

/// Where the kernel has no IPVS this runs in an emulated machine, whose times mean little.
pub(super) fn compare_ipvs() {
    heading();
    let lab = Lab::with_ipvs();
    lab.api.create([Service::probe()]);
    let traffic = || Traffic {
        new_per_second: 5,
        busy: 16,
        idle: 16,
        deadline: Duration::from_secs(3),
        ..Traffic::probe()
    };
    let switch = if lab.in_vm() { "ipvs to nftables, emulated" } else { "ipvs to nftables" };
    lab.start_proxy(Proxy::mode("ipvs"));
    row(1, switch, "stock", &lab.switch_the_stock_way(Proxy::mode("nftables"), traffic()));
    lab.start_proxy(Proxy::mode("ipvs"));
    let (output, report) = lab.hand_over("--to nftables -o json", Proxy::mode("nftables"), traffic());
    row(1, switch, "proxyshift", &report);
    println!("\nPackets were held for {} s.", output.success().json()["longest_hold_seconds"]);
}

/// Arms a node and disarms it at once. iptables-legacy is the one mode that loads large clusters quickly.
pub(super) fn standby(stage: &Stage, runs: usize) {
    let node = stage.serve(Rules::Legacy);
    let command = "sh -c 'proxyshift --state-dir \"$STATE_DIR\" migrate --timeout 1ms >steps; grep -q \"^Starting the standby .* frontends\" steps'";
    let cost = Cost::median(runs, || Cost::of(&node, command));
    println!("{} Services checked, decoded, served and disarmed: {cost}", stage.services);
}
