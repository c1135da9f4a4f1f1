//! The rehearsal shows where NodePorts go dark. This says whether anyone relies on those addresses.

use proxyshift_model::{Finding, KubeProxy, Severity, printable};
use proxyshift_rehearsal::Cause;

use super::{flow_lines, unread_traffic};
use crate::{Facts, checks::changes::rehearsed};

const FINE: &str = "NodePorts would answer on every outward address that they do now";

pub(super) fn check(facts: &Facts, _: &KubeProxy) -> Finding {
    let (dark, target) = (&facts.traffic.node_ports.dark, facts.target);
    let mut parts = Vec::from_iter(unread_traffic(facts).into_iter().chain([rehearsed(facts, FINE)]));
    let in_use = flow_lines(facts, |address, _| !address.is_loopback());
    if !in_use.is_empty() {
        parts.push(
            Finding::block(format!("NodePorts are in use where {target} mode would not answer"))
                .evidence(in_use),
        );
    }
    if let Err(problem) = &facts.host.failover_addresses {
        parts.push(Finding::unknown(problem));
    }
    for floating in facts.failover_addresses().iter().filter(|one| dark.contains(&one.address)) {
        let evidence = format!("{} names {}", printable(&floating.file.to_string_lossy()), floating.address);
        let summary =
            format!("{target} mode would not answer NodePorts on an address that comes with a failover");
        parts.push(Finding::block(summary).evidence([evidence]));
    }
    let mut finding = Finding::combine(parts, FINE);
    if let Some(rehearsed) = facts.rehearsed.as_ref().filter(|_| facts.has_changes(Cause::NodePortAddresses))
    {
        finding = finding
            .evidence(rehearsed.primary.iter().map(|(address, why)| format!("{address} is primary: {why}")));
    } else if finding.status == Severity::Block {
        finding = finding.fix("# Decide where NodePorts should answer, and list that in nodePortAddresses.");
    }
    finding
}
