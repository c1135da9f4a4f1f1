//! What might cure a change. Each is only a guess until a twin has tried it.

use std::collections::BTreeSet;

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, Hook, Rule, TableId, Test},
};
use proxyshift_model::{Family, ProxyConfig, Setting};

use super::{Cause, Change, Effect, trace::Step};
use crate::{Flow, Target, plan::Services};

/// iptables takes no more in one rule.
const PORTS_A_RULE: usize = 15;

/// A program and its arguments, for no shell.
type Command = Vec<String>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fix {
    pub commands: Vec<Command>,
    pub settings: Vec<Setting>,
}

/// The narrowest first. `changes` all have this `cause`.
pub fn candidates(
    cause: Cause,
    changes: &[(&Flow, &Change)],
    (snapshot, services): (&Snapshot, &Services),
    (in_force, masquerading): (Option<&ProxyConfig>, Option<Setting>),
) -> Vec<Fix> {
    let closed = || changes.iter().filter(|(_, change)| change.effect == Effect::Closes);
    let firewalls: BTreeSet<(&TableId, &str)> = closed()
        .filter_map(|(_, change)| change.rule.as_ref())
        .map(|step| (&step.table, &*step.entry.0))
        .collect();
    let in_each = |commands: &dyn Fn(&TableId, &str) -> Option<Vec<Command>>| {
        let all: Option<Vec<_>> = firewalls.iter().map(|(table, chain)| commands(table, chain)).collect();
        all.map(|all| Fix { commands: all.concat(), ..Fix::default() })
    };
    let with = |settings: Vec<Setting>| Some(Fix { settings, ..Fix::default() });
    let found = match cause {
        Cause::ForwardFirewall => {
            let as_kube_forward = in_each(&|table, chain| {
                let mark = services.map(table.family.ip()?)?.masquerade_mark?;
                let rules = [
                    format!("-m mark --mark {mark:#x}/{mark:#x}"),
                    "-m conntrack --ctstate RELATED,ESTABLISHED".into(),
                ];
                rules.iter().map(|tests| accept(snapshot, table, chain, (tests, ""))).collect()
            });
            let translated = in_each(&|table, chain| {
                Some(vec![accept(snapshot, table, chain, ("-m conntrack --ctstate DNAT", "ct status dnat"))?])
            });
            vec![as_kube_forward, translated]
        }
        Cause::InputFirewall if closed().all(|(flow, _)| flow.target == Target::HealthCheck) => {
            vec![in_each(&|table, chain| {
                let ports = services.health_checks.iter().filter(|(family, _)| table.family.sees(*family));
                let ports: Vec<String> = ports.map(|(_, port)| port.to_string()).collect();
                let rule = |ports: &[String]| {
                    accept(
                        snapshot,
                        table,
                        chain,
                        (&format!("-p tcp -m multiport --dports {}", ports.join(",")), ""),
                    )
                };
                ports.chunks(PORTS_A_RULE).map(rule).collect()
            })]
        }
        Cause::NatOrder => {
            let ahead = |(flow, change): &(&Flow, &Change)| {
                ahead(Family::of(flow.destination.ip()), change.rule.as_ref()?)
            };
            let commands: Option<BTreeSet<_>> = changes.iter().map(ahead).collect();
            vec![commands.map(|commands| Fix { commands: commands.into_iter().collect(), ..Fix::default() })]
        }
        Cause::Masquerade => vec![with(masquerading.into_iter().collect())],
        Cause::NodePortAddresses if closed().next().is_some() => {
            let listed =
                in_force.map(|config| config.node_port_addresses.clone()).filter(|listed| !listed.is_empty());
            vec![with(vec![Setting::new(
                "nodePortAddresses",
                listed.unwrap_or_else(|| vec!["0.0.0.0/0".into(), "::/0".into()]),
            )])]
        }
        Cause::NodePortAddresses => vec![with(vec![Setting::new("nodePortAddresses", ["primary"])])],
        _ => Vec::new(),
    };
    found.into_iter().flatten().filter(|fix| *fix != Fix::default()).collect()
}

/// An accept with these tests, in the table's own language. `None` if they are not given in that.
fn accept(snapshot: &Snapshot, id: &TableId, chain: &str, (iptables, nft): (&str, &str)) -> Option<Command> {
    // nft parses its arguments again, so no quoting makes an odd name safe.
    let is_plain = |name: &str| {
        name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    let command = if id.is_iptables() && matches!(chain, "INPUT" | "FORWARD") {
        // Behind those rules of others that kube-proxy's own accepts stand behind, such as network policies.
        let rules = snapshot.table(id)?.rules(chain);
        let own = rules
            .iter()
            .position(|rule| rule.action.chain().is_some_and(|to| catalogue::ACCEPT_CHAINS.contains(&to)));
        let last_ahead =
            rules[..own.unwrap_or(0)].iter().rposition(|rule| catalogue::jump(id, chain, rule).is_none());
        let place = last_ahead.map_or(1, |index| index + 2);
        format!("{} -t {} -I {chain} {place} {iptables} -j ACCEPT", id.program(), id.name)
    } else if is_plain(&id.name) && is_plain(chain) && !nft.is_empty() {
        format!("nft insert rule {} {} {chain} {nft} accept", id.family, id.name)
    } else {
        return None;
    };
    Some(command.split(' ').map(str::to_owned).collect())
}

/// The same rule in a table of its own, at a priority that decides the matter for good.
fn ahead(family: Family, step: &Step) -> Option<Command> {
    let (rule, hook, ip) =
        (step.rule.as_ref()?, step.entry.1.hook, if family == Family::V4 { "ip" } else { "ip6" });
    // Without the rules that lead to it, a rule in a lower chain would take more than it does.
    (step.chain == step.entry.0
        && rule.effects.is_empty()
        && matches!(hook, Hook::Prerouting | Hook::Output))
    .then_some(())?;
    let action = match rule.action {
        // An accept binds only its own table. A translation to the same address binds them all.
        Action::Accept | Action::Return => format!("dnat to {ip} daddr"),
        Action::Dnat { .. } => rule.action.to_string(),
        _ => return None,
    };
    let tests = nft_tests(rule, ip)?;
    let chain = format!("add chain {ip} site {hook} {{ type nat hook {hook} priority -110; }}");
    Some(vec![
        "nft".into(),
        format!("add table {ip} site; {chain}; add rule {ip} site {hook} {tests} {action}"),
    ])
}

/// `None` unless all its tests can be written.
fn nft_tests(rule: &Rule, ip: &str) -> Option<String> {
    let mut words = Vec::new();
    for condition in &rule.matches {
        let not = if condition.negated { "!= " } else { "" };
        words.push(match &condition.test {
            Test::Source(network) => format!("{ip} saddr {not}{network}"),
            Test::Destination(network) => format!("{ip} daddr {not}{network}"),
            Test::Protocol(number) => format!("meta l4proto {not}{number}"),
            Test::DestinationPort(ranges) => {
                let ports = |(first, last)| {
                    if first == last { format!("{first}") } else { format!("{first}-{last}") }
                };
                let ranges: Vec<String> =
                    ranges.iter().map(|range| ports((range.start(), range.end()))).collect();
                format!("th dport {not}{{ {} }}", ranges.join(", "))
            }
            Test::Family(_) => continue,
            _ => return None,
        });
    }
    Some(words.join(" "))
}
