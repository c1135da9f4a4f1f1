//! The rules that one connection met.

use std::fmt;

use proxyshift_dataplane::catalogue;
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, Base, ChainKind, Hook, Rule, TableId},
    twin::Hit,
};
use proxyshift_model::printable;

#[derive(Clone, Debug, Default)]
pub struct Trace(pub Vec<Step>);

#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub table: TableId,
    pub chain: String,
    /// `None` for the chain's policy.
    pub rule: Option<Rule>,
    /// The base chain by which the packet came here.
    pub entry: (String, Base),
    /// It is kube-proxy's, or the standby's.
    pub is_own: bool,
    pub stops: bool,
}

impl Trace {
    pub fn new(snapshot: &Snapshot, hits: Vec<Hit>) -> Trace {
        let rule_of = |hit: &Hit| {
            snapshot.table(&hit.table)?.rules(&hit.chain).iter().find(|rule| Some(rule.handle) == hit.handle)
        };
        let rules: Vec<Option<&Rule>> = hits.iter().map(rule_of).collect();
        let action = |index: usize| hits[index].verdict.as_ref().or(rules[index].map(|rule| &rule.action));
        let entry = |mut index: usize| {
            for _ in 0..hits.len() {
                let hit = &hits[index];
                if let Some(base) = snapshot.table(&hit.table)?.chains.get(&hit.chain)?.base {
                    return Some((hit.chain.clone(), base));
                }
                let leads_here = |&other: &usize| {
                    hits[other].table == hit.table
                        && action(other).and_then(Action::chain) == Some(&hit.chain)
                };
                // Counters tell no order.
                index = (0..index).rev().chain(index..hits.len()).find(leads_here)?;
            }
            None
        };
        let step = |(index, hit): (usize, &Hit)| {
            let (entry, rule) = (entry(index)?, rules[index]);
            Some(Step {
                table: hit.table.clone(),
                chain: hit.chain.clone(),
                rule: rule.map(|rule| Rule { packets: None, handle: 0, ..rule.clone() }),
                is_own: !catalogue::is_foreign(&hit.table, &hit.chain, rule),
                stops: action(index).map_or(entry.1.drops_by_default, |action| {
                    matches!(action, Action::Drop | Action::Reject)
                }),
                entry,
            })
        };
        Trace(hits.iter().enumerate().filter_map(step).collect())
    }

    pub fn stop(&self) -> Option<&Step> {
        self.0.iter().find(|step| step.stops)
    }

    /// The rules of NAT chains that choose the destination, or else those that choose the source.
    pub fn in_nat(&self, of_destination: bool) -> impl Iterator<Item = (&Step, &Rule)> {
        let is_wanted = move |Base { kind, hook, .. }: Base| {
            kind == ChainKind::Nat && matches!(hook, Hook::Prerouting | Hook::Output) == of_destination
        };
        self.0
            .iter()
            .filter(move |step| is_wanted(step.entry.1))
            .filter_map(|step| Some((step, step.rule.as_ref()?)))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, chain) = (&self.table, printable(&self.chain));
        match &self.rule {
            Some(rule) => write!(f, "`{rule}` in chain {chain} of {table}"),
            None => write!(f, "the DROP policy of {chain} in {table}"),
        }
    }
}
