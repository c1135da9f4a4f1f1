use proxyshift_model::{Finding, KubeProxy, Mode, Setting};

use super::configure;
use crate::Facts;

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (running, target) = (proxy.mode, facts.target);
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
            // Pinning the old mode would undo the move that is being prepared.
            let finish = format!(
                "# Move now, before a restart does it with an outage:\nproxyshift migrate --to {target}"
            );
            parts.push(Finding::warn(summary).fix(if running == target { pin() } else { finish }));
        }
        Some(configured) if configured.defaulted && running != Mode::Nftables => {
            let summary = "the mode is unset, so the upgrade to 1.40 will switch it to nftables";
            parts.push(match running == target {
                true => Finding::warn(summary).fix(pin()),
                false => Finding::pass("").evidence([summary]),
            });
        }
        Some(_) => {}
    }
    for other in facts.assessment.programmed_modes().into_iter().filter(|&mode| mode != running) {
        let summary = format!("rules of {other} mode are hooked beside those of {running} mode");
        parts.push(
            Finding::warn(summary).fix("# Without --apply it only previews.\nproxyshift cleanup --apply"),
        );
    }
    let deprecated = "ipvs mode is deprecated: off by default in 1.40, and removed in 1.43";
    if target == Mode::Ipvs {
        parts.push(Finding::warn(deprecated).fix("proxyshift check --to nftables"));
    } else if running == Mode::Ipvs {
        parts.push(Finding::pass("").evidence([deprecated]));
    }
    Finding::combine(parts, &format!("{running} mode is configured and running, and no other is programmed"))
}
