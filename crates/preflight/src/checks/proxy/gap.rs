use proxyshift_model::{Backend, Finding, KubeProxy, Mode, counted};

use crate::Facts;

const MANY_SERVICES: usize = 1500;

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (target, services) = (facts.target, facts.traffic.services);
    if target != Mode::Nftables && proxy.mode != Mode::Nftables {
        return Finding::pass(format!(
            "a plain restart in {target} mode does not begin by deleting the old rules"
        ));
    }
    let backend = proxy.iptables_backend.unwrap_or(Backend::Nft);
    let gap = seconds(target, backend, services)
        .map_or("until its first sync".to_owned(), |gap| format!("for about {gap:.0} s"));
    let summary = format!(
        "a plain restart in {target} mode would fail new connections {gap}, at {}",
        counted(services, "Service address")
    );
    if services <= MANY_SERVICES {
        return Finding::pass(summary);
    }
    Finding::warn(summary).fix(format!(
        "# Drain the node first, or let a handover serve meanwhile:\nproxyshift migrate --to {target}"
    ))
}

/// Curves through the measurements in the manual's `switch-gap` section. ipvs mode has none.
fn seconds(target: Mode, backend: Backend, services: usize) -> Option<f64> {
    let (fixed, per_thousand, power) = match (target, backend) {
        (Mode::Nftables, Backend::Nft) => (0.8, 1.3, 2.2),
        (Mode::Nftables, Backend::Legacy) => (0.5, 0.5, 2.2),
        (Mode::Iptables, Backend::Nft) => (0.5, 2.55, 2.13),
        (Mode::Iptables, Backend::Legacy) => (0.0, 0.4, 1.0),
        (Mode::Ipvs, _) => return None,
    };
    Some(f64::max(1.0, fixed + per_thousand * (services as f64 / 1000.0).powf(power)))
}
