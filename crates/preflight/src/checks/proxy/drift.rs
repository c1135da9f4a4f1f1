use proxyshift_model::{Finding, KubeProxy, Mode, Setting};

use super::configure;
use crate::Facts;

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let running = proxy.mode;
    let pin = || configure(proxy, &[Setting::new("mode", running.as_str())]);
    let mut parts = Vec::new();
    match &proxy.configured {
        None => parts.push(
            Finding::unknown("kube-proxy's configured mode could not be read").evidence(&proxy.problems),
        ),
        Some(configured) if configured.mode != running => {
            let next = configured.mode;
            let summary =
                format!("kube-proxy runs in {running} mode, but any restart would switch it to {next}");
            parts.push(Finding::warn(summary).fix(pin()));
        }
        Some(configured) if configured.defaulted && running != Mode::Nftables => {
            parts.push(
                Finding::warn("the mode is unset, so the upgrade to 1.40 will switch it to nftables")
                    .fix(pin()),
            );
        }
        Some(_) => {}
    }
    for other in facts.assessment.programmed_modes().into_iter().filter(|&mode| mode != running) {
        let summary = format!("rules of {other} mode are hooked beside those of {running} mode");
        parts.push(Finding::warn(summary).fix("proxyshift cleanup"));
    }
    if running == Mode::Ipvs || facts.target == Mode::Ipvs {
        parts.push(Finding::warn("ipvs mode is deprecated: off by default in 1.40, and removed in 1.43"));
    }
    Finding::combine(parts, &format!("{running} mode is configured and running, and no other is programmed"))
}
