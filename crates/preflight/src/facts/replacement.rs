use proxyshift_kernel::ruleset::Action;
use proxyshift_model::Observation;

use super::Facts;

/// What serves this node's Services in place of kube-proxy.
pub(crate) fn replacement(facts: &Facts) -> Option<String> {
    if facts.observation != Observation::Absent {
        return None;
    }
    let has = |link| facts.assessment.snapshot.link(link).is_some();
    // Cilium also runs beside kube-proxy, which leaves its rules behind while it restarts.
    let never_ran = facts.assessment.programmed.is_empty() && facts.assessment.problems.is_empty();
    let found = [
        (has("cilium_host") && facts.traffic.cilium_replaces.unwrap_or(never_ran), "Cilium"),
        (has("bpfin.cali"), "Calico's eBPF dataplane"),
        (has("kube-dummy-if"), "kube-router"),
        (has("ovn-k8s-mp0"), "OVN-Kubernetes"),
        ((has("antrea-gw0") || has("ovs-system")) && antrea_proxies_all(facts), "Antrea's proxyAll"),
    ];
    found.into_iter().find_map(|(present, name)| present.then(|| name.to_owned()))
}

/// Without proxyAll, Antrea serves only pods, and leads no NodePort from the host into its switch.
fn antrea_proxies_all(facts: &Facts) -> bool {
    facts.assessment.chains_in_use().any(|(table, chain)| match (&*table.id.name, chain) {
        ("nat", "ANTREA-PREROUTING" | "ANTREA-OUTPUT") => {
            table.rules(chain).iter().any(|rule| matches!(rule.action, Action::Dnat { .. }))
        }
        (table, chain) => table == "antrea" && chain.ends_with("-proxy-all"),
    })
}
