//! The stock switch beside a handover, under the same traffic.

use std::time::Duration;

use super::{cost::Cost, milliseconds};
use crate::{Backend, Lab, Output, Proxy, Service, Traffic, TrafficReport};

pub(super) fn heading() {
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

pub(super) fn compare(services: usize) {
    let lab = Lab::new();
    lab.api.create(Service::fillers_for_benchmark(services - 1).into_iter().chain([Service::probe()]));
    lab.start_proxy(Proxy::mode("iptables"));
    let directions = [("iptables to nftables", "nftables"), ("nftables to iptables", "iptables")];
    for (switch, to) in directions {
        row(services, switch, "stock", &lab.switch_the_stock_way(Proxy::mode(to), Traffic::probe()));
    }
    let ours = |switch, to: &str, proxy, code| {
        let (output, report): (Output, _) = lab.hand_over(&format!("--to {to}"), proxy, Traffic::probe());
        output.exits(code);
        row(services, switch, "proxyshift", &report);
    };
    for (switch, to) in directions {
        ours(switch, to, Proxy::mode(to), 0);
    }
    ours("nftables mode wipes the rules and dies", "nftables", Proxy::mode("nftables").breaking("nft"), 1);
}

/// Where the kernel has no IPVS this runs in an emulated machine, whose times mean little.
pub(super) fn compare_ipvs() {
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
pub(super) fn standby(services: usize, runs: usize) {
    let lab = Lab::new();
    lab.api.create(Service::fillers_for_benchmark(services));
    lab.start_proxy(Proxy::mode("iptables").backend(Backend::Legacy));
    let command = "sh -c 'proxyshift --state-dir \"$STATE_DIR\" migrate --timeout 1ms >steps; grep -q \"^serve .* frontends\" steps'";
    let cost = Cost::median(runs, || Cost::of(&lab, command));
    let (cpu, wall, memory) = (milliseconds(cost.cpu), milliseconds(cost.wall), cost.peak_kib / 1024);
    println!(
        "{services} Services checked, decoded, served and disarmed: {cpu} ms of CPU, {wall} ms, {memory} MiB"
    );
}
