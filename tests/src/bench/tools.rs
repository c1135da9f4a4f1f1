//! One command against another, on rules that real kube-proxy programmed.

use super::{
    cost::Cost,
    stage::{Rules, Stage},
};
use crate::{Host, eventually};

pub(super) fn compare(stage: &Stage, runs: usize) {
    println!(
        "| Services | Rules | Work | CPU ms | Wall ms | MiB | In the kernel | Beside | CPU ms | Wall ms | MiB | CPU ratio |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|---|---|");
    for rules in Rules::ALL {
        let row = |work: &str, ours: Cost, tool: &str, stock: Option<Cost>| {
            let kernel = ours.system.as_secs_f64() / ours.cpu.as_secs_f64() * 100.0;
            let beside = stock.map_or(" | over 120,000 | |".to_owned(), |stock| {
                format!("{} | {:.2}", stock.cells(), ours.cpu.as_secs_f64() / stock.cpu.as_secs_f64())
            });
            println!(
                "| {} | {} | `{work}` | {} | {kernel:.0}% | `{tool}` | {beside} |",
                stage.services,
                rules.name(),
                ours.cells()
            );
        };
        let ours = |node: &Host, args: &str| {
            Cost::of(node, &format!("proxyshift --state-dir \"$STATE_DIR\" {args}"))
        };

        let (node, lister) =
            (stage.load(rules), if rules == Rules::Nftables { "nft list ruleset" } else { "iptables-save" });
        let listing = Some(Cost::median(runs, || Cost::of(&node, lister)));
        row("inspect", Cost::median(runs, || ours(&node, "inspect")), lister, listing);

        // The rules are written anew for each run: their order decides what the stock tools cost.
        let (runs, mut is_loaded) = (if stage.is_large() { 1 } else { runs }, true);
        let mut removal = |remove: &dyn Fn() -> Cost| {
            Cost::median(runs, || {
                if !std::mem::take(&mut is_loaded) {
                    stage.load(rules);
                }
                stage.abandon();
                remove()
            })
        };
        let cleanup = removal(&|| ours(&node, &format!("cleanup --mode {} --apply", rules.mode())));
        let stock = removal(&|| Cost::of(&node, "sh -c 'timeout 120 kube-proxy --cleanup || [ $? = 124 ]'"));
        row(
            "cleanup --apply",
            cleanup,
            "kube-proxy --cleanup",
            Some(stock).filter(|cost| cost.wall.as_secs() < 120),
        );
    }
}

/// The longest that another program's write waits for nf_tables while a cleanup runs.
pub(super) fn stall(stage: &Stage) {
    const WRITER: &str = "while :; do
        start=$(date +%s%N); nft add table ip neighbour; echo $((($(date +%s%N) - start) / 1000000)); sleep 0.01
    done";
    println!("| Services | Rules | Longest write before, ms | During the cleanup, ms |\n|---|---|---|---|");
    for rules in [Rules::Nftables, Rules::IptablesNft] {
        let node = stage.load(rules);
        stage.abandon();
        let writer = node.spawn(WRITER);
        let times = || Vec::from_iter(writer.stdout().lines().filter_map(|line| line.parse::<u64>().ok()));
        eventually("some writes", || times().len() > 50);
        let before = times();
        node.proxyshift(&format!("cleanup --mode {} --apply", rules.mode())).success();
        let ended = times().len();
        eventually("the write that was under way", || times().len() > ended + 5);
        let [before, during] =
            [&before[..], &times()[before.len()..]].map(|all| *all.iter().max().unwrap_or(&0));
        println!("| {} | {} | {before} | {during} |", stage.services, rules.name());
        writer.kill();
    }
}
