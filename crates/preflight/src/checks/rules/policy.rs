//! Traffic that passes a firewall only by kube-proxy's ACCEPT rules.

use std::collections::BTreeSet;

use proxyshift_dataplane::{Reliance, catalogue};
use proxyshift_kernel::ruleset::{Table, TableId};
use proxyshift_model::{Finding, Mode};

use super::ipvs_path;
use crate::Facts;

const PERSIST: &str = "# Add the same to whatever loads this firewall at boot.";

pub(super) fn forward(facts: &Facts) -> Finding {
    let fix = |insert: &str, _: &[Reliance]| {
        format!(
            "{insert} -m conntrack --ctstate DNAT,RELATED,ESTABLISHED -m comment --comment \"Service traffic\" -j ACCEPT"
        )
    };
    with_others(judge(facts, "FORWARD", "forwarded Service traffic", fix), ipvs_path::leaving(facts))
}

pub(super) fn input(facts: &Facts) -> Finding {
    let fix = |insert: &str, found: &[Reliance]| {
        let ports: BTreeSet<u16> = found.iter().filter_map(|reliance| reliance.packet.port).collect();
        // The usual range covers the Services yet to come.
        let range = format!(
            "{}:{}",
            ports.first().map_or(30000, |&port| port.min(30000)),
            ports.last().map_or(32767, |&port| port.max(32767))
        );
        format!("{insert} -p tcp --dport {range} -m comment --comment \"health-check NodePorts\" -j ACCEPT")
    };
    with_others(judge(facts, "INPUT", "load balancers' health checks", fix), ipvs_path::entering(facts))
}

fn with_others(finding: Finding, others: Vec<Finding>) -> Finding {
    let if_all_pass = finding.summary.clone();
    let mut finding = Finding::combine([finding].into_iter().chain(others), &if_all_pass);
    finding.fix.iter_mut().for_each(|fix| *fix += &format!("\n{PERSIST}"));
    finding
}

/// Where kube-proxy's accept stands, so that network policies ahead of it keep their say.
/// Its jumps are not counted: the place must exist after they are gone, too.
fn insert_in_place(table: &Table, Reliance { built_in, accept_chain, .. }: &Reliance) -> String {
    let ahead = table.rules(built_in).iter().take_while(|rule| rule.action.chain() != Some(accept_chain));
    let others = ahead.filter(|rule| catalogue::jump(&table.id, built_in, rule).is_none()).count();
    format!("{} -I {built_in} {}", table.id.program(), others + 1)
}

fn judge(facts: &Facts, built_in: &str, traffic: &str, fix: fn(&str, &[Reliance]) -> String) -> Finding {
    if facts.target != Mode::Nftables {
        return Finding::pass(format!("{} mode accepts {traffic} itself", facts.target));
    }
    let snapshot = &facts.assessment.snapshot;
    let pod_networks = facts.pod_networks();
    // A family without Services has no such traffic, whatever its policy.
    let in_use = |table: &&Table| {
        let planes = facts.assessment.programmed.iter();
        planes
            .filter(|plane| Some(plane.family) == table.id.family.ip())
            .any(|&plane| !facts.assessment.frontends(plane).is_empty())
    };
    let parts = snapshot.tables().filter(in_use).filter_map(|table| {
        let mut found = Reliance::possible(snapshot, table, pod_networks);
        found.retain(|reliance| reliance.built_in == built_in);
        let finding =
            match found.iter().find(|reliance| reliance.sure && reliance.maybe_accepted_by.is_empty()) {
                Some(_) => Finding::block(format!(
                    "only kube-proxy's ACCEPT rules let {traffic} through, and nftables mode has none"
                )),
                None if found.is_empty() => return None,
                None => Finding::warn(format!(
                    "{traffic} may depend on kube-proxy's ACCEPT rules, and nftables mode has none"
                )),
            };
        Some(
            finding
                .evidence(evidence(&table.id, &found))
                .fix(fix(&insert_in_place(table, &found[0]), &found)),
        )
    });
    Finding::combine(parts, &format!("nothing drops {traffic} once kube-proxy's ACCEPT rules are gone"))
}

fn evidence(table: &TableId, found: &[Reliance]) -> Vec<String> {
    let dropped = found.iter().map(|reliance| {
        let what = reliance.packet.port.map_or("it".to_owned(), |port| format!("port {port}"));
        let takes = if reliance.sure { "takes" } else { "may take" };
        format!("{table}: without {}, {} {takes} {what}", reliance.accept_chain, reliance.dropped_by)
    });
    let maybe = found
        .iter()
        .flat_map(|reliance| &reliance.maybe_accepted_by)
        .map(|rule| format!("{table}: {rule} may accept it"));
    BTreeSet::from_iter(dropped).into_iter().chain(BTreeSet::from_iter(maybe)).collect()
}
