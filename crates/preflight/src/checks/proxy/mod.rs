//! Findings about kube-proxy, its configuration and the traffic that it carries.

mod addresses;
mod carry_over;
mod conntrack;
mod drift;
mod gap;
mod known_bugs;
mod localhost;
mod running;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use crate::facts::replacement;
use proxyshift_model::{Finding, KubeProxy, Protocol, Setting, counted, printable};

use super::Check;
use crate::{Facts, shell};

pub(super) const CHECKS: &[Check] = &[
    ("kube-proxy", running::check),
    ("mode-drift", |facts| with_proxy(facts, drift::check)),
    ("known-bugs", |facts| with_proxy(facts, known_bugs::check)),
    ("config-carry-over", |facts| on_a_move(facts, carry_over::check)),
    ("localhost-nodeports", |facts| on_a_move(facts, localhost::check)),
    ("nodeport-addresses", |facts| on_a_move(facts, addresses::check)),
    ("conntrack", conntrack::check),
    ("switch-gap", |facts| on_a_move(facts, gap::check)),
];

fn with_proxy(facts: &Facts, check: fn(&Facts, &KubeProxy) -> Finding) -> Finding {
    match facts.proxy() {
        Some(proxy) => check(facts, proxy),
        None if replacement(facts).is_some() => Finding::pass("does not apply without kube-proxy"),
        None => Finding::unknown("needs a running kube-proxy"),
    }
}

fn on_a_move(facts: &Facts, check: fn(&Facts, &KubeProxy) -> Finding) -> Finding {
    if facts.observation.running_mode() == Some(facts.target) {
        return Finding::pass(format!("kube-proxy already runs in {} mode", facts.target));
    }
    with_proxy(facts, check)
}

fn counter(facts: &Facts, name: &str) -> Option<u64> {
    let counters = facts.assessment.snapshot.nfacct.items();
    counters.iter().find(|counter| counter.name == name).map(|counter| counter.packets)
}

/// A fix, in the form in which this kube-proxy is configured.
pub(super) fn configure(proxy: &KubeProxy, settings: &[Setting]) -> String {
    let stored = proxy.stored.as_ref();
    let file = stored.and_then(|stored| stored.file.as_ref());
    let place = file.map(|file| format!(" ({})", printable(&file.to_string_lossy()))).unwrap_or_default();
    let yaml = Setting::yaml(settings);
    if stored.is_none_or(|stored| stored.document.is_some()) {
        return format!("# Merge into kube-proxy's configuration{place}:\n{yaml}");
    }
    match settings.iter().map(|setting| Some(shell::word(&setting.flag()?))).collect::<Option<Vec<_>>>() {
        Some(flags) => format!("# Add to kube-proxy's flags{place}:\n{}", flags.join("\n")),
        None => format!(
            "# No flag does this. Move all of kube-proxy's flags to a --config file, and add:\n{yaml}"
        ),
    }
}

/// One line for each NodePort that would go dark on the `chosen` addresses, and has connections.
fn flow_lines(facts: &Facts, chosen: impl Fn(IpAddr, Protocol) -> bool) -> Vec<String> {
    let flows = facts.traffic.flows.iter().filter(|((to, protocol), _)| chosen(to.ip(), *protocol));
    flows
        .map(|((to, protocol), &count)| format!("{to}/{protocol}: {}", counted(count, "tracked connection")))
        .collect()
}

/// Without the rules, the addresses or conntrack, finding no use of a NodePort proves nothing.
fn unread_traffic(facts: &Facts) -> Option<Finding> {
    let mut problems = facts.assessment.snapshot.problems();
    problems.extend(facts.traffic.flows_problem.clone());
    problems.extend(
        facts.serving().is_empty().then(|| "the rules that kube-proxy maintains were not found".to_owned()),
    );
    (!problems.is_empty())
        .then(|| Finding::unknown("the use of NodePorts could not be read").evidence(problems))
}
