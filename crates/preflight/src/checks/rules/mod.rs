//! Findings about the rules in the kernel: kube-proxy's, and those of its neighbours.

mod features;
mod foreign_ipvs;
mod leftovers;
mod references;

use proxyshift_model::Finding;

use super::{Check, changes::rehearsed};
use crate::Facts;

pub(super) const CHECKS: &[Check] = &[
    ("kernel-features", features::check),
    ("forward-policy", |facts| rehearsed(facts, "the firewall would forward what it does now")),
    ("input-policy", |facts| rehearsed(facts, "the firewall would let in what it does now")),
    ("hook-order", |facts| rehearsed(facts, "other programs' NAT rules would decide what they do now")),
    ("foreign-references", |facts| reading_rules(facts, references::check)),
    ("iptables-backend-split", |facts| reading_rules(facts, leftovers::backend_split)),
    ("foreign-ipvs", foreign_ipvs::check),
    ("residue", |facts| reading_rules(facts, leftovers::residue)),
];

/// What could not be read may hold the very rule that a check looks for.
fn reading_rules(facts: &Facts, check: fn(&Facts) -> Finding) -> Finding {
    let (found, problems) = (check(facts), facts.assessment.snapshot.problems());
    if problems.is_empty() {
        return found;
    }
    Finding::combine(
        [found, Finding::unknown("the kernel's rules could not all be read").evidence(problems)],
        "",
    )
}
