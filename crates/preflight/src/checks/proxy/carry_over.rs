use proxyshift_model::{Finding, KubeProxy, Mode, Setting, Translation, printable};
use proxyshift_rehearsal::Cause;

use super::configure;
use crate::Facts;

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (from, to) = (proxy.mode, facts.target);
    let unread =
        || Finding::unknown("kube-proxy's configuration could not be read").evidence(&proxy.problems);
    let (Some(in_force), Some(next)) = (&proxy.config, proxy.next_config()) else { return unread() };
    let translation = Translation::between(in_force, from, next, to);
    let settings: Vec<Setting> = translation.settings().cloned().collect();
    let is_shown = !facts.has_changes(Cause::Masquerade)
        || facts.rehearsal().is_some_and(|rehearsal| rehearsal.fixes.contains_key(&Cause::Masquerade));
    let configure = |proxy, settings: &[Setting]| match is_shown {
        true => configure(proxy, settings),
        false => format!("# Decide whether {to} mode should have masqueradeAll."),
    };
    let mut parts = Vec::new();
    if !settings.is_empty() && proxy.stored.is_none() {
        // /configz does not show what the other modes' sections hold.
        parts.push(unread().fix(configure(proxy, &settings)));
    } else if !settings.is_empty() {
        let summary = format!("{to} mode would lose {}", names(&settings));
        let lost =
            if translation.essential.is_empty() { Finding::warn(summary) } else { Finding::block(summary) };
        let evidence =
            settings.iter().map(|Setting { path, value }| format!("{value} is in force, and {path} differs"));
        parts.push(lost.evidence(evidence).fix(configure(proxy, &settings)));
    }
    if next.settings(to).masquerade_all && !in_force.settings(from).masquerade_all {
        parts.push(
            Finding::warn(format!(
                "{to} mode has masqueradeAll set, so pods would no longer see their clients' addresses"
            ))
            .fix(configure(
                proxy,
                &[Setting::new(
                    format!("{}.masqueradeAll", if to == Mode::Ipvs { Mode::Iptables } else { to }),
                    false,
                )],
            )),
        );
    }
    let dropped = translation.dropped.iter().map(|Setting { path, value }| {
        printable(&format!("{to} mode has nothing like {path}: {value}")).into_owned()
    });
    parts.push(Finding::pass("").evidence(dropped));
    if from == Mode::Ipvs && matches!(in_force.scheduler.as_deref(), Some("sh" | "mh")) {
        parts.push(
            Finding::warn(
                "clients that the scheduler's hash keeps on one endpoint would be spread at random",
            )
            .fix(
                "# For each Service that relies on it:\n\
             # kubectl patch service NAME -p '{\"spec\":{\"sessionAffinity\":\"ClientIP\"}}'",
            ),
        );
    }
    Finding::combine(parts, &format!("{to} mode would keep the settings in force"))
}

fn names(settings: &[Setting]) -> String {
    settings.iter().filter_map(|setting| setting.path.rsplit('.').next()).collect::<Vec<_>>().join(", ")
}
