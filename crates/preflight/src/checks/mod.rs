//! One pure function for each finding.

mod changes;
mod host;
mod proxy;
mod rules;

use std::collections::BTreeSet;

use crate::facts::{REHEARSAL, replacement};
use proxyshift_model::{Finding, Preflight};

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
    Preflight::new(facts.target, all().map(finding).collect(), waived, replacement(facts).is_none())
}
