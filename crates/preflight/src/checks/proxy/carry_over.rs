use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ipvs::{Listener, VirtualServer};
use proxyshift_model::{Finding, KubeProxy, Mode, Setting, Translation, counted, printable};

use super::configure;
use crate::Facts;

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (from, to) = (proxy.mode, facts.target);
    let unread =
        || Finding::unknown("kube-proxy's configuration could not be read").evidence(&proxy.problems);
    let (Some(in_force), Some(next)) = (&proxy.config, proxy.next_config()) else { return unread() };
    let translation = Translation::between(in_force, from, next, to);
    let settings: Vec<Setting> = translation.settings().cloned().collect();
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
            Finding::warn("clients that the scheduler's hash keeps on one backend would be spread at random")
                .fix(
                    "# For each Service that relies on it:\n\
             # kubectl patch service NAME -p '{\"spec\":{\"sessionAffinity\":\"ClientIP\"}}'",
                ),
        );
    }
    parts.extend(local_fallback(facts));
    Finding::combine(parts, &format!("{to} mode would keep the settings in force"))
}

fn names(settings: &[Setting]) -> String {
    settings.iter().filter_map(|setting| setting.path.rsplit('.').next()).collect::<Vec<_>>().join(", ")
}

/// Under a Local policy with no endpoint on the node, ipvs mode uses the others, and the other modes drop.
fn local_fallback(facts: &Facts) -> Option<Finding> {
    let local = match facts.traffic.local_endpoints.as_ref()? {
        Ok(local) => local,
        Err(problem) => {
            return Some(Finding::unknown(format!("the node's own endpoints could not be read: {problem}")));
        }
    };
    let falls_back = |server: &&VirtualServer| {
        let mut serving = server.real_servers.iter().filter(|real| real.weight > 0).peekable();
        serving.peek().is_some()
            && serving.all(|real| !local.contains(&real.address.ip()))
            && has_local_policy(facts, server)
    };
    let own = facts.assessment.virtual_servers().filter_map(|(server, own)| own.then_some(server));
    let found: Vec<String> = own.filter(falls_back).map(|server| server.listener.to_string()).collect();
    let servers = counted(found.len(), "virtual server");
    (!found.is_empty()).then(|| {
        Finding::warn(format!(
            "outside traffic to {servers} with a Local policy and no endpoint here would be dropped"
        ))
        .evidence(found)
        .fix("# Send it only to nodes with an endpoint, or set externalTrafficPolicy: Cluster.")
    })
}

fn has_local_policy(facts: &Facts, server: &VirtualServer) -> bool {
    let Listener::Address(protocol, address) = server.listener else { return false };
    let node_ports = format!("NODE-PORT-LOCAL-{}", protocol.to_string().to_uppercase());
    let sets = ["LOAD-BALANCER-LOCAL", "EXTERNAL-IP-LOCAL", &node_ports]
        .map(|role| facts.assessment.snapshot.ipset(&catalogue::ipset_name(server.listener.family(), role)));
    sets.into_iter().flatten().flat_map(|set| set.members()).any(|member| {
        member.port == Some(address.port())
            && member.protocol.is_none_or(|number| number == protocol.number())
            && member
                .address
                .map_or(facts.traffic.node_ports.addresses.contains(&address.ip()), |ip| ip == address.ip())
    })
}
