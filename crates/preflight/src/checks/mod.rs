//! One pure function for each finding.

mod changes;
mod host;
mod proxy;
mod rules;

use std::collections::BTreeSet;

use crate::facts::{REHEARSAL, replacement};
use proxyshift_model::{Finding, Preflight};
use proxyshift_rehearsal::Rehearsal;

use crate::Facts;

type Check = (&'static str, fn(&Facts) -> Finding);

fn all() -> impl Iterator<Item = &'static Check> {
    const LAST: &Check = &(REHEARSAL, changes::rehearsal);
    proxy::CHECKS.iter().chain(host::CHECKS).chain(rules::CHECKS).chain([LAST])
}

pub fn ids() -> impl Iterator<Item = &'static str> {
    all().map(|(id, _)| *id)
}

pub fn judge(facts: &Facts, waived: BTreeSet<String>) -> Preflight {
    let finding = |(id, check): &Check| {
        let (own, changed) = (check(facts), changes::parts(facts, id));
        let if_all_pass = own.summary.clone();
        let all = if changed.is_empty() {
            own
        } else {
            Finding::combine([own].into_iter().chain(changed), &if_all_pass)
        };
        Finding { id: (*id).to_owned(), ..all }
    };
    let report =
        Preflight::new(facts.target, all().map(finding).collect(), waived, replacement(facts).is_none());
    Preflight { rehearsed: facts.rehearsal().map(Rehearsal::count), ..report }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{explanations, finding_ids};

    use super::*;

    #[test]
    fn the_manual_says_of_every_finding_what_it_means_and_what_to_do() {
        assert_eq!(BTreeSet::from_iter(ids()), finding_ids().collect());
        for (id, text) in explanations() {
            for part in ["What it means:", "\nWhy it matters:", "\nWhat to do:"] {
                assert!(text.contains(part), "{id} lacks {part}");
            }
        }
    }
}
