//! The flows that changed in the rehearsal: whose finding each is, how grave, and in which words.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use proxyshift_model::{Finding, Mode, Severity, counted};
use proxyshift_rehearsal::{
    Cause, Change, Effect, Ending, Fates, Gap, GapKind, Origin, Phase, Rehearsal, Tried,
};

use super::proxy::configure;
use crate::{Facts, facts::grade, shell};

/// One part for each way in which flows of this finding changed.
pub(super) fn parts(facts: &Facts, id: &str) -> Vec<Finding> {
    let Some(rehearsal) = facts.rehearsal() else { return Vec::new() };
    let mut groups: BTreeMap<_, Vec<(Severity, &Tried, &Change)>> = BTreeMap::new();
    for tried in &rehearsal.flows {
        for change in &tried.changes {
            let (owner, status) = grade(facts, &tried.flow, change);
            if owner == id {
                groups.entry((change.cause, change.effect)).or_default().push((status, tried, change));
            }
        }
    }
    let part = |((cause, effect), mut changes): (_, Vec<(Severity, &Tried, &Change)>)| {
        // Each rule and each destination gets a line before any gets a second.
        let (mut rules, mut destinations) = (BTreeSet::new(), BTreeSet::new());
        changes.sort_by_cached_key(|&(status, tried, change)| {
            let is_new_rule = rules.insert((status, change.rule.as_ref().map(ToString::to_string)));
            Reverse((status, is_new_rule, destinations.insert((status, tried.flow.destination))))
        });
        let status = changes[0].0;
        let summary =
            format!("{} would {}: {}", counted(changes.len(), "flow"), verb(effect), reason(facts, cause));
        let finding = Finding::new(status, summary)
            .evidence(changes.into_iter().map(|(_, tried, change)| line(tried, change)));
        if status == Severity::Pass { finding } else { finding.fix(fix(facts, rehearsal, cause, effect)) }
    };
    groups.into_iter().map(part).collect()
}

/// A finding that only the rehearsal answers.
pub(super) fn rehearsed(facts: &Facts, if_unchanged: &str) -> Finding {
    match facts.rehearsed.as_ref().map(|rehearsed| &rehearsed.result) {
        _ if !facts.needs_rehearsal() => Finding::pass("there is no move to rehearse"),
        None => Finding::unknown("the move has not been rehearsed yet"),
        Some(Err(error)) => Finding::unknown(format!("the move could not be rehearsed: {error}")),
        Some(Ok(_)) => Finding::pass(if_unchanged),
    }
}

pub(super) fn rehearsal(facts: &Facts) -> Finding {
    let Some(rehearsal) = facts.rehearsal() else { return rehearsed(facts, "") };
    let line = |gap: &Gap| format!("not rehearsed: {}: {}", gap.what, gap.detail);
    let mut parts = Vec::new();
    if let Ending::Refused(words) = &rehearsal.ending {
        parts.push(
            Finding::block(format!("kube-proxy would not work in {} mode", facts.target)).evidence(words),
        );
    }
    for gap in &rehearsal.not_rehearsed {
        let advice = match gap.kind {
            GapKind::ServiceRange => Some("# Give it a KUBECONFIG that may list Nodes and ServiceCIDRs."),
            GapKind::Queue | GapKind::Routes => {
                Some("# Try those connections on one node, before and after its move.")
            }
            GapKind::KubeProxy if facts.proxy().is_some() => Some("# Move one node first."),
            _ => None,
        };
        let finding = advice.map_or(Finding::pass(""), |advice| {
            Finding::warn(format!("not rehearsed: {}", gap.what)).fix(advice)
        });
        parts.push(finding.evidence([line(gap)]));
    }
    let gaps: Vec<&str> = rehearsal.not_rehearsed.iter().map(|gap| &*gap.what).collect();
    Finding::combine(parts, &format!("{}; not rehearsed: {}", rehearsal.count(), gaps.join("; ")))
}

fn line(tried: &Tried, change: &Change) -> String {
    let when = if change.phase == Phase::After { "after" } else { "during" };
    let in_use = if tried.flow.origin == Origin::Tracked { ", in use" } else { "" };
    let rule = change.rule.as_ref().map(|rule| format!("; decided by {rule}")).unwrap_or_default();
    let words = |outcome: &Fates| {
        if change.effect == Effect::OtherLink { format!("{outcome:#}") } else { outcome.to_string() }
    };
    format!(
        "{}{in_use}; before: {}; {when}: {}{rule}",
        tried.flow,
        words(&tried.before),
        words(&change.outcome)
    )
}

fn verb(effect: Effect) -> &'static str {
    match effect {
        Effect::Closes => "close",
        Effect::Opens => "open",
        Effect::OtherBackends => "reach other endpoints",
        Effect::OtherSource => "arrive from another source",
        Effect::OtherLink => "leave by another link",
        Effect::OtherRefusal => "fail in another way",
    }
}

fn reason(facts: &Facts, cause: Cause) -> String {
    let mode = facts.target;
    match cause {
        Cause::ForwardFirewall => format!("the forwarding firewall treats {mode} mode's traffic differently"),
        Cause::InputFirewall => format!("the input firewall treats {mode} mode's traffic differently"),
        Cause::NatOrder => "another program's NAT rule and kube-proxy's would change places".into(),
        Cause::Masquerade => format!("{mode} mode has another masqueradeAll"),
        Cause::NodePortAddresses => format!("{mode} mode answers NodePorts on other addresses"),
        Cause::LoopbackNodePorts => "only iptables mode answers NodePorts on 127.0.0.1".into(),
        Cause::LocalFallback => {
            "under a Local policy with no endpoint here, only ipvs mode uses other nodes'".into()
        }
        Cause::HostAtLocal => "this release's nftables mode keeps the host from a Local load balancer".into(),
        Cause::ServiceRange => {
            "only nftables mode drops what goes to an unallocated address of the Service range".into()
        }
        Cause::Residue => "an earlier mode's rules decide them now".into(),
        Cause::Mode => "the modes are known to differ so".into(),
        Cause::Other => format!("{mode} mode or the standby treats them differently"),
    }
}

/// A fix that the twin has shown to work, or else what has to be decided.
fn fix(facts: &Facts, rehearsal: &Rehearsal, cause: Cause, effect: Effect) -> String {
    if let (Some(fix), Some(proxy)) = (rehearsal.fixes.get(&cause), facts.proxy()) {
        let command =
            |words: &Vec<String>| words.iter().map(|word| shell::word(word)).collect::<Vec<_>>().join(" ");
        let mut lines: Vec<String> = fix.commands.iter().map(command).collect();
        lines.extend(
            (!fix.commands.is_empty())
                .then(|| "# Add the same to whatever loads this node's rules at boot.".into()),
        );
        lines.extend(
            (!fix.settings.is_empty() && cause != Cause::Masquerade).then(|| configure(proxy, &fix.settings)),
        );
        lines.extend(
            (rehearsal.fixes.keys().next() != Some(&cause))
                .then(|| "# This was tried together with the other findings' fixes.".into()),
        );
        return lines.join("\n");
    }
    let with_ipvs = [Some(facts.target), facts.observation.running_mode()].contains(&Some(Mode::Ipvs));
    let decision = match (cause, effect) {
        (Cause::ForwardFirewall | Cause::InputFirewall, Effect::Opens) if !with_ipvs => {
            "Decide whether these may open. If not, deny them ahead of the accepts that kube-proxy puts first, as in the mangle table."
        }
        (Cause::ForwardFirewall | Cause::InputFirewall, Effect::Opens) => {
            "Decide whether these may open. If not, deny them in the other hook too: ipvs mode's traffic passes input, and the other modes' is forwarded."
        }
        (Cause::ForwardFirewall | Cause::InputFirewall, _) => {
            "Decide which of these the firewall should admit, and give it rules for them."
        }
        (Cause::NatOrder, _) => {
            "Decide which rule should win. To keep the other program's first, give its chain a priority below -105, or for source NAT below 95."
        }
        (Cause::NodePortAddresses, _) => {
            "Decide where NodePorts should answer, and list that in nodePortAddresses."
        }
        (Cause::LocalFallback, _) => {
            "Waive this if load balancers send only to nodes with an endpoint. Otherwise set externalTrafficPolicy: Cluster."
        }
        (Cause::ServiceRange, _) => {
            "Decide which to move out of the other: these addresses, or the Service range."
        }
        (Cause::Other, _) => "Decide whether these may change. If so, waive this finding.",
        _ => return String::new(),
    };
    format!("# {decision}")
}
