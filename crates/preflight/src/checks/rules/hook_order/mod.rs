//! Other rules that see Service traffic, and whether they keep their turn.
//!
//! The first NAT chain to translate a packet ends the matter. Lower priorities run first, and
//! among equals, the chain that was hooked last.

mod fix;
mod samples;

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_dataplane::{
    Neighbour, Plane, catalogue,
    walk::{Packet, Step, walk},
};
use proxyshift_kernel::ruleset::{Action, Base, ChainKind, CtStates, Hook, Rule, Table};
use proxyshift_model::{Family, Finding, Frontend, Mode, printable};

use crate::Facts;

const KUBE_PROXY_PRIORITY: i32 = -100;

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

impl Meeting<'_> {
    fn exempts(&self) -> bool {
        matches!(self.step.action, Action::Accept | Action::Return)
    }
}

pub(super) fn check(facts: &Facts) -> Finding {
    let mut meetings = BTreeMap::new();
    for plane in facts.serving().into_iter().filter(|_| facts.is_move()) {
        let frontends = facts.assessment.frontends(plane);
        for table in facts.assessment.snapshot.tables().filter(|table| is_foreign(table, plane)) {
            let translates = |(_, base): &(&str, Base)| {
                base.kind == ChainKind::Nat && matches!(base.hook, Hook::Prerouting | Hook::Output)
            };
            let chains: Vec<_> = table.hooked().filter(translates).collect();
            if chains.is_empty() {
                continue;
            }
            let samples = samples::worth_trying(table, plane.family, &frontends);
            for meeting in chains.into_iter().flat_map(|chain| meet(facts, plane, table, chain, &samples)) {
                let rule = (&table.id, meeting.step.chain, meeting.step.rule.handle);
                // Of the frontends that meet one rule, a sure one tells most.
                if meetings.get(&rule).is_none_or(|known: &Meeting| meeting.sure && !known.sure) {
                    meetings.insert(rule, meeting);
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

fn is_own(table: &Table, chain: &str, rule: &Rule) -> bool {
    catalogue::chain(&table.id, chain).is_some() || catalogue::jump(&table.id, chain, rule).is_some()
}

fn meet<'a>(
    facts: &'a Facts,
    plane: Plane,
    table: &'a Table,
    (chain, base): (&'a str, Base),
    frontends: &[Frontend],
) -> Vec<Meeting<'a>> {
    // The handles of kube-proxy's jump and of what follows it, if it shares this chain.
    let from_own_jump: BTreeSet<u64> = (table.rules(chain).iter())
        .skip_while(|rule| table.id != plane.nat_table() || !is_own(table, chain, rule))
        .map(|rule| rule.handle)
        .collect();
    let shared = !from_own_jump.is_empty();
    let mut addresses = facts.assessment.node_addresses().into_iter();
    let node_address =
        addresses.find(|address| !address.is_loopback() && Family::of(*address) == plane.family);

    let mut meetings = Vec::new();
    for &frontend in frontends {
        let packet = Packet {
            destination: frontend.ip().or(node_address),
            protocol: Some(frontend.protocol),
            port: Some(frontend.port),
            mark: Some(0),
            from_local: Some(base.hook == Hook::Output),
            to_local: Some(frontend.ip().is_none()),
            ..Packet::new(plane.family, CtStates::NEW)
        };
        let met = |left_out: &BTreeSet<u64>| {
            let skip = |name: &str, rule: &Rule| {
                is_own(table, name, rule) || (name == chain && left_out.contains(&rule.handle))
            };
            let fate = walk(&facts.assessment.snapshot, table, chain, &packet, &skip);
            let unsure = fate.maybe.into_iter().chain(fate.effects).map(|step| (step, false));
            fate.end.or(fate.returned).map(|step| (step, true)).into_iter().chain(unsure)
        };
        let ahead: BTreeSet<_> =
            met(&from_own_jump).map(|(step, _)| (step.chain, step.rule.handle)).collect();
        for (step, sure) in met(&BTreeSet::new()) {
            let now = match shared {
                true if ahead.contains(&(step.chain, step.rule.handle)) => Turn::Before,
                true => Turn::After,
                false if plane.mode == Mode::Ipvs => Turn::Before,
                false => by_priority(base),
            };
            let meeting = Meeting { table, base, step, frontend, sure, now };
            // An ACCEPT or a RETURN exempts a packet only from what follows it in the same table.
            let keeps_from_kube_proxy = shared && now == Turn::Before && sure && plane.mode == Mode::Iptables;
            if !meeting.exempts() || keeps_from_kube_proxy {
                meetings.push(meeting);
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

fn judge(facts: &Facts, meeting: &Meeting<'_>) -> Option<Finding> {
    let Meeting { table, base, step, frontend, sure, now } = meeting;
    let translates = matches!(
        step.action,
        Action::Dnat { .. } | Action::DnatMap(_) | Action::Redirect(_) | Action::Unknown(_)
    );
    let after = match facts.target {
        Mode::Nftables if meeting.exempts() => Turn::After,
        Mode::Ipvs => Turn::Before,
        Mode::Nftables | Mode::Iptables => by_priority(*base),
    };
    if *now == after && after != Turn::Either {
        return None;
    }
    let rule = format!("{}, chain {}: `{}`", table.id, printable(step.chain), step.rule);
    let verb = if *sure { "matches" } else { "may match" };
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
    let finding = match (now, sure) {
        (Turn::Before, true) if translates || meeting.exempts() => {
            Finding::block("a rule that takes Service traffic ahead of kube-proxy will lose its turn")
        }
        _ if translates => Finding::warn("another NAT rule competes with kube-proxy's for Service traffic"),
        _ => Finding::warn("a rule that marks or filters Service traffic in a NAT chain depends on its turn"),
    };
    Some(finding.evidence([format!("{rule} {verb} {frontend}: {story}")]).fix(fix::fix(meeting)))
}
