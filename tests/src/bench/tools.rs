//! One command against another, on rules that real kube-proxy programmed.

use super::{cost::Cost, milliseconds};
use crate::{Backend, Lab, Proxy, Service};

pub(super) fn heading() {
    println!(
        "| Services | Rules | Work | CPU ms | Wall ms | MiB | Beside | CPU ms | Wall ms | MiB | CPU ratio |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|");
}

pub(super) fn compare(services: usize, runs: usize) {
    for (rules, mode, backend, lister) in [
        ("iptables-nft", "iptables", Backend::Nft, "iptables-save"),
        ("iptables-legacy", "iptables", Backend::Legacy, "iptables-save"),
        ("nftables", "nftables", Backend::Nft, "nft list ruleset"),
    ] {
        let lab = Lab::new();
        let node = lab.backend(backend);
        lab.api.create(Service::fillers_for_benchmark(services));
        lab.start_proxy(Proxy::mode(mode).backend(backend));
        let row = |work: &str, ours: Cost, tool: &str, stock: Cost| {
            let cells = |cost: Cost| {
                format!("{} | {} | {}", milliseconds(cost.cpu), milliseconds(cost.wall), cost.peak_kib / 1024)
            };
            let ratio = ours.cpu.as_secs_f64() / stock.cpu.as_secs_f64();
            println!(
                "| {services} | {rules} | `{work}` | {} | `{tool}` | {} | {ratio:.2} |",
                cells(ours),
                cells(stock)
            );
        };
        let ours = |args: &str| Cost::of(&node, &format!("proxyshift --state-dir \"$STATE_DIR\" {args}"));

        row(
            "inspect",
            Cost::median(runs, || ours("inspect")),
            lister,
            Cost::median(runs, || Cost::of(&node, lister)),
        );

        row(
            "check",
            Cost::median(runs, || ours("check")),
            lister,
            Cost::median(runs, || Cost::of(&node, lister)),
        );

        // kube-proxy writes the rules anew for each run: their order decides what the stock tools cost.
        let removal = |remove: &dyn Fn() -> Cost| {
            Cost::median(runs, || {
                lab.start_proxy(Proxy::mode(mode).backend(backend));
                lab.stop_proxy();
                remove()
            })
        };
        let cleanup = removal(&|| ours(&format!("cleanup --mode {mode} --apply")));
        row(
            "cleanup --apply",
            cleanup,
            "kube-proxy --cleanup",
            removal(&|| Cost::of(&node, "kube-proxy --cleanup")),
        );
    }
}
