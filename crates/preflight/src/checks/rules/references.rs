//! Neighbours that use kube-proxy's chains or sets, which the move takes away.

use std::collections::BTreeMap;

use proxyshift_dataplane::{Neighbour, Object, catalogue};
use proxyshift_kernel::ruleset::{Rule, Table};
use proxyshift_model::{Finding, printable};

use crate::{Facts, checks::host, shell};

const MARKER: &str = "KUBE-MARK-MASQ";

pub(super) fn check(facts: &Facts) -> Finding {
    let snapshot = &facts.assessment.snapshot;
    let going = facts.assessment.owned.iter().filter(|owned| owned.mode != facts.target);
    let ipsets: BTreeMap<u16, &str> = going
        .filter_map(|owned| {
            if let Object::Ipset { name } = &owned.object {
                Some((snapshot.ipset(name)?.index, &**name))
            } else {
                None
            }
        })
        .collect();
    let mut parts = host::cni_references(facts);
    for table in snapshot.tables().filter(|table| !catalogue::is_nftables_table(&table.id)) {
        for (chain, rules) in
            table.chains.iter().filter(|(name, _)| catalogue::chain(&table.id, name).is_none())
        {
            for rule in rules.rules().iter().filter(|rule| catalogue::jump(&table.id, chain, rule).is_none())
            {
                let chains = table
                    .targets(rule)
                    .filter(|target| catalogue::chain_goes(&table.id, target, facts.target));
                let used = chains.chain(rule.ipsets().filter_map(|index| ipsets.get(&index).copied()));
                parts.extend(used.map(|used| reference(table, chain, rule, used)));
            }
        }
    }
    let mut finding = Finding::combine(parts, "nothing else uses kube-proxy's chains or sets");
    // A node can have a hostPort rule for each of its pods.
    finding.evidence = Finding::pass("").evidence(finding.evidence).evidence;
    finding
}

fn reference(table: &Table, chain: &str, rule: &Rule, used: &str) -> Finding {
    let neighbour = Neighbour::of_chain(&table.id, chain);
    let owner = neighbour.map_or(String::new(), |owner| format!("{owner}'s "));
    let evidence =
        [format!("{}, {owner}chain {}: `{rule}` uses {}", table.id, printable(chain), printable(used))];
    if used == MARKER {
        // The chain stays, and nftables mode masquerades on the same mark.
        return Finding::warn(format!(
            "other rules use {MARKER}, so it has to stay, and after a reboot it will not exist"
        ))
        .evidence(evidence)
        .fix("# Have their owner set kube-proxy's masqueradeBit itself. For the default, 14: -j MARK --set-xmark 0x4000/0x4000");
    }
    let finding = match used.contains("SERVICES")
        || used.contains("NODEPORTS")
        || catalogue::is_per_service(&table.id, used)
    {
        true => Finding::block(
            "other rules lead into kube-proxy's Service chains, which would go stale and keep catching traffic",
        ),
        false => Finding::warn(
            "other rules use kube-proxy's chains or sets, which will no longer be kept up to date",
        ),
    };
    let fix = match rule.action.chain() {
        _ if neighbour == Some(Neighbour::KUBE_OVN) => {
            "# Kube-OVN writes that rule for as long as the set exists. Drain and reboot the node after the move.".into()
        }
        Some(_) => delete_jumps(table, chain, used),
        None => format!("# Remove or replace that rule in {}.", table.id),
    };
    finding.evidence(evidence).fix(fix)
}

/// Deletes by content, since positions shift. Only iptables-restore reads back the quoting that `-S` prints.
fn delete_jumps(table: &Table, chain: &str, target: &str) -> String {
    const OWN_JUMP: &str =
        r#"^-A [A-Z]+ (-m conntrack --ctstate NEW )?-m comment --comment "kube(rnetes|-proxy) [^"]*" -j"#;
    let (tool, name) = (table.id.program(), shell::word(&table.id.name));
    let has_own = table.rules(chain).iter().any(|rule| catalogue::jump(&table.id, chain, rule).is_some());
    let spare_own = if has_own { format!(" | grep -vE '{OWN_JUMP}'") } else { String::new() };
    format!(
        "(echo '*'{name}; {tool} -t {name} -S {} | grep -- {}{spare_own} | sed -n 's/^-A/-D/p'; echo COMMIT) | {tool}-restore --noflush",
        shell::word(chain),
        shell::word(&format!("-[jg] {target}$")),
    )
}
