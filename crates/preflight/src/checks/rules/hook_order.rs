//! Other rules that see Service traffic, and whether they keep their turn.
//!
//! The first NAT chain to translate a packet ends the matter. Lower priorities run first, and
//! among equals, the chain that was hooked last.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_dataplane::{
    Neighbour, Plane, catalogue,
    walk::{Packet, Step, walk},
};
use proxyshift_kernel::ruleset::{Action, Base, ChainKind, CtStates, Hook, Rule, Table, Test};
use proxyshift_model::{Finding, Frontend, Mode, printable};

use crate::Facts;

const KUBE_PROXY_PRIORITY: i32 = -100;
/// Each foreign chain is walked for at most so many frontends, those that its rules name first.
const MOST_FRONTENDS: usize = 64;

/// Whether a foreign rule runs before kube-proxy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    Before,
    After,
    /// Whichever was loaded last.
    Either,
}

/// A neighbour's rule that a Service's first packet meets.
struct Meeting<'a> {
    table: &'a Table,
    base: Base,
    step: Step<'a>,
    frontend: Frontend,
    sure: bool,
    now: Turn,
}

pub(super) fn check(facts: &Facts) -> Finding {
    let mut meetings = BTreeMap::new();
    for plane in facts.serving() {
        let frontends = facts.assessment.frontends(plane);
        for table in facts.assessment.snapshot.tables().filter(|table| is_foreign(table, plane)) {
            for (chain, base) in table.hooked().filter(|(_, base)| {
                base.kind == ChainKind::Nat && matches!(base.hook, Hook::Prerouting | Hook::Output)
            }) {
                for meeting in meet(facts, plane, table, (chain, base), &frontends) {
                    meetings
                        .entry((&table.id, meeting.step.chain, meeting.step.rule.handle))
                        .or_insert(meeting);
                }
            }
        }
    }
    Finding::combine(
        meetings.values().filter_map(|meeting| judge(facts, meeting)),
        "no other rule competes with kube-proxy's for Service traffic",
    )
}

fn is_foreign(table: &Table, plane: Plane) -> bool {
    table.id.family.sees(plane.family)
        && !catalogue::is_nftables_table(&table.id)
        && Neighbour::of_table(&table.id) != Some(Neighbour::PROXYSHIFT)
}

fn meet<'a>(
    facts: &'a Facts,
    plane: Plane,
    table: &'a Table,
    (chain, base): (&'a str, Base),
    frontends: &BTreeSet<Frontend>,
) -> Vec<Meeting<'a>> {
    let is_own = |chain: &str, rule: &Rule| {
        catalogue::chain(&table.id, chain).is_some() || catalogue::jump(&table.id, chain, rule).is_some()
    };
    let own_jump = table
        .rules(chain)
        .iter()
        .position(|rule| is_own(chain, rule))
        .filter(|_| table.id == plane.nat_table());
    let from_own_jump = |in_chain: &str, rule: &Rule| {
        let position = || table.rules(chain).iter().position(|other| other.handle == rule.handle);
        is_own(in_chain, rule) || (in_chain == chain && own_jump.is_some() && position() > own_jump)
    };
    let node_address = facts
        .assessment
        .node_addresses()
        .into_iter()
        .find(|address| !address.is_loopback() && proxyshift_model::Family::of(*address) == plane.family);

    let mut meetings = Vec::new();
    for frontend in worth_trying(table, &is_own, frontends) {
        let packet = Packet {
            destination: frontend.ip().or(node_address),
            protocol: Some(frontend.protocol),
            port: Some(frontend.port),
            mark: Some(0),
            from_local: Some(base.hook == Hook::Output),
            to_local: Some(frontend.ip().is_none()),
            ..Packet::new(plane.family, CtStates::NEW)
        };
        let met = |skip: &dyn Fn(&str, &Rule) -> bool| {
            let fate = walk(&facts.assessment.snapshot, table, chain, &packet, skip);
            let unsure = fate.maybe.into_iter().chain(fate.effects).map(|step| (step, false));
            fate.end.map(|step| (step, true)).into_iter().chain(unsure).collect::<Vec<_>>()
        };
        let ahead = met(&from_own_jump);
        for (step, sure) in met(&is_own) {
            let now = match own_jump {
                _ if plane.mode == Mode::Ipvs && own_jump.is_none() => Turn::Before,
                Some(_) if ahead.iter().any(|(early, _)| std::ptr::eq(early.rule, step.rule)) => Turn::Before,
                Some(_) => Turn::After,
                None => by_priority(base),
            };
            // An ACCEPT exempts a packet only from what follows it in the same table.
            let exempts = *step.action == Action::Accept
                && own_jump.is_some()
                && now == Turn::Before
                && sure
                && plane.mode == Mode::Iptables;
            if exempts || !matches!(step.action, Action::Accept | Action::Return) {
                meetings.push(Meeting { table, base, step, frontend, sure, now });
            }
        }
    }
    meetings
}

fn by_priority(base: Base) -> Turn {
    match base.priority.cmp(&KUBE_PROXY_PRIORITY) {
        std::cmp::Ordering::Less => Turn::Before,
        std::cmp::Ordering::Equal => Turn::Either,
        std::cmp::Ordering::Greater => Turn::After,
    }
}

/// One frontend for each address or port that a foreign rule names, and one of each kind besides.
fn worth_trying(
    table: &Table,
    is_own: &dyn Fn(&str, &Rule) -> bool,
    frontends: &BTreeSet<Frontend>,
) -> Vec<Frontend> {
    let foreign = table
        .chains
        .iter()
        .flat_map(|(name, chain)| chain.rules().iter().filter(move |rule| !is_own(name, rule)));
    let fits = |rule: &Rule, frontend: &Frontend| {
        rule.required().all(|test| match test {
            Test::Destination(network) => {
                frontend.ip().is_none_or(|address| network.contains(&address))
                    && (frontend.ip().is_some()
                        || rule.required().any(|test| matches!(test, Test::DestinationPort(_))))
            }
            Test::DestinationPort(ranges) => ranges.iter().any(|range| range.contains(&frontend.port)),
            Test::Protocol(number) => *number == frontend.protocol.number(),
            _ => true,
        })
    };
    let named = foreign.take(4096).filter_map(|rule| frontends.iter().find(|frontend| fits(rule, frontend)));
    let named: BTreeSet<Frontend> = named.chain(frontends.last()).copied().collect();
    named.into_iter().take(MOST_FRONTENDS).collect()
}

fn judge(facts: &Facts, meeting: &Meeting<'_>) -> Option<Finding> {
    let Meeting { table, base, step, frontend, sure, now } = meeting;
    let translates = matches!(
        step.action,
        Action::Dnat { .. } | Action::DnatMap(_) | Action::Redirect(_) | Action::Unknown(_)
    );
    let after = match facts.target {
        Mode::Nftables if *step.action == Action::Accept => Turn::After,
        Mode::Ipvs => Turn::Before,
        Mode::Nftables | Mode::Iptables => by_priority(*base),
    };
    if !facts.is_move() || (*now == after && after != Turn::Either) {
        return None;
    }
    let rule = format!("{}, chain {}: `{}`", table.id, printable(step.chain), step.rule);
    let (verb, certain) = if *sure { ("matches", true) } else { ("may match", false) };
    let story = match (now, after) {
        (Turn::Before, Turn::Either) => {
            "it runs before kube-proxy now; after the switch kube-proxy runs first, until this table is loaded again"
        }
        (Turn::Before, _) => "it runs before kube-proxy now, and has no say after the switch",
        (Turn::After, Turn::Before) => "kube-proxy runs first now, and this rule will after the switch",
        (Turn::After, _) => {
            "kube-proxy runs first now and after the switch, until this table is loaded again"
        }
        (Turn::Either, _) => {
            "whichever was loaded last runs first, so every restart of kube-proxy and every reload decides anew"
        }
    };
    let finding = match (now, certain) {
        (Turn::Before, true) if translates || *step.action == Action::Accept => {
            Finding::block("a rule that takes Service traffic ahead of kube-proxy will lose its turn")
        }
        _ if translates => Finding::warn("another NAT rule competes with kube-proxy's for Service traffic"),
        _ => Finding::warn("a rule that marks or filters Service traffic in a NAT chain depends on its turn"),
    };
    Some(
        finding
            .evidence([format!("{rule} {verb} {frontend}: {story}")])
            .fix(fix(meeting).unwrap_or_default()),
    )
}

/// The same rule in a table of its own, at a priority that decides the matter for good.
fn fix(Meeting { table, step, frontend, now, .. }: &Meeting<'_>) -> Option<String> {
    let ip = if frontend.family() == proxyshift_model::Family::V4 { "ip" } else { "ip6" };
    if *now == Turn::After {
        return Some(format!(
            "# Remove the rule from {}, or give its chain a priority above -100.",
            table.id
        ));
    }
    let Some(rule) = as_nft(step.rule, ip) else {
        return Some(format!("# Move the rule from {} to a NAT chain with a priority below -105.", table.id));
    };
    let hooks = ["prerouting", "output"].into_iter().filter(|hook| {
        table.hooked().any(|(chain, base)| {
            base.hook.to_string() == *hook && table.reachable([chain]).contains(step.chain)
        })
    });
    let chains = hooks.map(|hook| format!("nft 'add table {ip} site; add chain {ip} site {hook} {{ type nat hook {hook} priority -110; }}; add rule {ip} site {hook} {rule}'\n"));
    Some(format!("{}# Then delete the old rule, and load the new table at boot.", chains.collect::<String>()))
}

/// Only a DNAT that names its own destination is whole without the rules that lead to it.
fn as_nft(rule: &Rule, ip: &str) -> Option<String> {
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
    (matches!(rule.action, Action::Dnat { .. }) && rule.effects.is_empty())
        .then(|| format!("{} {}", words.join(" "), rule.action))
}
