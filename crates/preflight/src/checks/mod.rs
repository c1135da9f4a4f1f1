//! One pure function for each finding.

mod host;
mod proxy;
mod rules;

use std::collections::BTreeSet;

use proxyshift_model::{Finding, Preflight};

use crate::Facts;

type Check = (&'static str, fn(&Facts) -> Finding);

fn all() -> impl Iterator<Item = &'static Check> {
    proxy::CHECKS.iter().chain(host::CHECKS).chain(rules::CHECKS)
}

pub fn ids() -> impl Iterator<Item = &'static str> {
    all().map(|(id, _)| *id)
}

pub fn judge(facts: &Facts, waived: BTreeSet<String>) -> Preflight {
    let findings = all().map(|(id, check)| Finding { id: (*id).to_owned(), ..check(facts) }).collect();
    Preflight::new(facts.target, findings, waived, proxy::replacement(facts).is_none())
}
