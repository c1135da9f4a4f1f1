//! The same rule in a table of its own, at a priority that decides the matter for good.

use proxyshift_kernel::ruleset::{Action, Rule, Test};
use proxyshift_model::Family;

use super::{Meeting, Turn};

pub(super) fn fix(meeting: &Meeting<'_>) -> String {
    let Meeting { table, base, step, frontend, now, .. } = meeting;
    if *now == Turn::After {
        return format!("# Remove the rule from {}, or give its chain a priority above -100.", table.id);
    }
    let ip = if frontend.family() == Family::V4 { "ip" } else { "ip6" };
    // An accept binds only its own table. A translation to the same address binds them all.
    let exemption = meeting.exempts().then(|| format!("dnat to {ip} daddr"));
    let dnat = matches!(step.action, Action::Dnat { .. }).then(|| step.action.to_string());
    // Without the rules that lead to it, a rule in a lower chain would take more than it does.
    let is_whole = table.hooked().any(|(chain, _)| chain == step.chain) && step.rule.effects.is_empty();
    match (nft_tests(step.rule, ip).filter(|_| is_whole), exemption.as_ref().or(dnat.as_ref())) {
        (Some(tests), Some(action)) => {
            let hook = base.hook;
            format!(
                "nft 'add table {ip} site; add chain {ip} site {hook} {{ type nat hook {hook} priority -110; }}; add rule {ip} site {hook} {tests} {action}'\n\
                 # Then delete the old rule, and load the new table at boot."
            )
        }
        _ => format!(
            "# Move the rule, and those that lead to it, from {} to a NAT chain with a priority below -105{}.",
            table.id,
            exemption.map_or(String::new(), |action| format!(", ending in `{action}`"))
        ),
    }
}

/// `None` unless the rule names its own destination, and all its tests can be written.
fn nft_tests(rule: &Rule, ip: &str) -> Option<String> {
    rule.required().any(|test| matches!(test, Test::Destination(_))).then_some(())?;
    let mut words = Vec::new();
    for condition in &rule.matches {
        let not = if condition.negated { "!= " } else { "" };
        words.push(match &condition.test {
            Test::Source(network) => format!("{ip} saddr {not}{network}"),
            Test::Destination(network) => format!("{ip} daddr {not}{network}"),
            Test::Protocol(number) => format!("meta l4proto {not}{number}"),
            Test::DestinationPort(ranges) => {
                let ranges: Vec<String> = ranges
                    .iter()
                    .map(|range| {
                        if range.start() == range.end() {
                            range.start().to_string()
                        } else {
                            format!("{}-{}", range.start(), range.end())
                        }
                    })
                    .collect();
                format!("th dport {not}{{ {} }}", ranges.join(", "))
            }
            Test::Family(_) => continue,
            _ => return None,
        });
    }
    Some(words.join(" "))
}
