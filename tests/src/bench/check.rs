//! `check` with its rehearsal, beside real kube-proxy.

use super::{
    cost::Cost,
    stage::{Rules, Stage},
};

pub(super) fn measure(stage: &Stage, runs: usize) {
    println!("| Services | From | To | Flows | CPU ms | Wall ms | MiB |\n|---|---|---|---|---|---|---|");
    // kube-proxy does not finish a large sync in iptables-nft.
    for rules in Rules::ALL.into_iter().filter(|&rules| !(stage.is_large() && rules == Rules::IptablesNft)) {
        let (node, to) = (stage.serve(rules), if rules == Rules::Nftables { "iptables" } else { "nftables" });
        let rehearsal = node.proxyshift(&format!("rehearse --to {to} -o json")).json();
        let flows = rehearsal["flows"].as_array().expect("flows").len();
        let check = format!("proxyshift --state-dir \"$STATE_DIR\" check --to {to}");
        let cost = Cost::median(runs, || Cost::of(&node, &check));
        println!("| {} | {} | {to} | {flows} | {} |", stage.services, rules.name(), cost.cells());
    }
}
