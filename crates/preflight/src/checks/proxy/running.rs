use proxyshift_model::{Finding, KubeProxy, Mode, Observation, Release, Setting, SyncState};
use proxyshift_rehearsal::Ending;

use super::configure;
use crate::{Facts, facts::replacement};

const LOGS: &str =
    "# Its log says why:\nkubectl -n kube-system logs -l k8s-app=kube-proxy --prefix --tail=20";

pub(super) fn check(facts: &Facts) -> Finding {
    match &facts.observation {
        Observation::Unknown(reason) => Finding::unknown(format!("kube-proxy could not be asked: {reason}")),
        Observation::Absent => match replacement(facts) {
            Some(other) => Finding::pass(format!("{other} serves this node's Services")),
            None => Finding::block("no kube-proxy is running").fix(
                "# Start it, and check again:\nkubectl -n kube-system get pods -l k8s-app=kube-proxy -o wide",
            ),
        },
        Observation::Running(proxy) => {
            let release = proxy.release.map(|release| format!(" {release}")).unwrap_or_default();
            let fine = format!("kube-proxy{release} has synced in {} mode", proxy.mode);
            // Here too, so that a waiver of `rehearsal` for some flow does not hide it.
            let refuses =
                facts.rehearsal().filter(|rehearsal| matches!(rehearsal.ending, Ending::Refused(_)));
            let refuses = refuses.map(|_| {
                Finding::block(format!("it would not work in {} mode: see rehearsal", facts.target))
            });
            Finding::combine(
                [sync(facts, proxy), has_mode(proxy, facts.target), refuses].into_iter().flatten(),
                &fine,
            )
        }
    }
}

fn sync(facts: &Facts, proxy: &KubeProxy) -> Option<Finding> {
    let assessment = &facts.assessment;
    Some(match &proxy.sync {
        SyncState::Unknown { reason } => {
            Finding::unknown(format!("cannot tell whether kube-proxy has synced: {reason}"))
        }
        sync if sync.latest().is_none() => {
            Finding::block(format!("kube-proxy has not completed a sync in {} mode", proxy.mode)).fix(LOGS)
        }
        _ if assessment.programmed_modes().contains(&proxy.mode) => return None,
        _ if !assessment.problems.is_empty() => {
            Finding::unknown("kube-proxy's rules could not be read").evidence(&assessment.problems)
        }
        _ => Finding::block(format!(
            "kube-proxy has synced, but its {} rules are gone from the kernel",
            proxy.mode
        ))
        .fix("# Restart this node's kube-proxy, and find what flushes the ruleset."),
    })
}

fn has_mode(proxy: &KubeProxy, target: Mode) -> Option<Finding> {
    if target == Mode::Iptables || target == proxy.mode {
        return None;
    }
    let Some(release) = proxy.release else {
        return Some(Finding::unknown("kube-proxy's release is not known").evidence(&proxy.problems));
    };
    let since = |minor| release >= Release::new(1, minor, 0);
    let (gate, on_by_default) = match target {
        Mode::Nftables if !since(29) => {
            let lacking = Finding::block(format!("kube-proxy {release} has no nftables mode"));
            return Some(lacking.fix("# Upgrade to Kubernetes 1.33 or later first."));
        }
        Mode::Ipvs if since(43) => {
            return Some(
                Finding::block(format!("kube-proxy {release} has no ipvs mode"))
                    .fix("proxyshift check --to nftables"),
            );
        }
        Mode::Nftables if !since(33) => ("NFTablesProxyMode", since(31)),
        Mode::Ipvs if since(37) => ("KubeProxyIPVS", !since(40)),
        _ => return None,
    };
    let is_on =
        proxy.next_config().and_then(|next| next.feature_gates.get(gate).copied()).unwrap_or(on_by_default);
    (!is_on).then(|| {
        Finding::block(format!(
            "kube-proxy {release} refuses {target} mode while the feature gate {gate} is off"
        ))
        .fix(configure(proxy, &[Setting::new(format!("featureGates.{gate}"), true)]))
    })
}
