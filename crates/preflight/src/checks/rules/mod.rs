//! Findings about the rules in the kernel: kube-proxy's, and those of its neighbours.

mod features;
mod foreign_ipvs;
mod hook_order;
mod ipvs_path;
mod leftovers;
mod policy;
mod references;

use proxyshift_model::Finding;

use super::Check;
use crate::Facts;

pub(super) const CHECKS: &[Check] = &[
    ("kernel-features", features::check),
    ("forward-policy", |facts| reading_rules(facts, policy::forward)),
    ("input-policy", |facts| reading_rules(facts, policy::input)),
    ("hook-order", |facts| reading_rules(facts, hook_order::check)),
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
