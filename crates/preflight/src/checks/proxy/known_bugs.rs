use std::collections::BTreeSet;

use proxyshift_model::{
    DetectLocal, Finding, KubeProxy, LONGEST_PORT_NAME, Mode, Protocol, ProxyConfig, Release, Severity,
    printable,
};

use crate::{
    Facts,
    checks::host::{newer_sets, reads_newer_sets},
    facts::traffic::localhost_proxy_is_on,
};

struct Bug {
    /// `None` for every mode.
    mode: Option<Mode>,
    /// The first minor release of Kubernetes 1 that has it.
    since: u32,
    /// The first minor and patch release with the fix, on each branch that got it. Later branches have it.
    fixed: &'static [(u32, u32)],
    bites: fn(&Facts, &ProxyConfig) -> bool,
    status: Severity,
    effect: &'static str,
    /// Advice other than to upgrade.
    otherwise: Option<&'static str>,
    /// An issue or pull request of kubernetes/kubernetes.
    source: u32,
}

const BUGS: &[Bug] = &[
    Bug {
        mode: Some(Mode::Nftables),
        since: 29,
        fixed: &[(33, 6), (34, 2)],
        bites: |_, config| matches!(config.detect_local, DetectLocal::InterfaceNamePrefix(_)),
        status: Severity::Block,
        effect: "fails every sync with detectLocalMode: InterfaceNamePrefix",
        otherwise: None,
        source: 134024,
    },
    Bug {
        mode: Some(Mode::Nftables),
        since: 29,
        // Only the image's newer nft cures it. The earlier patches changed just how sets are listed.
        fixed: &[(37, 0)],
        bites: |facts, _| !newer_sets(facts).is_empty() && !reads_newer_sets(facts),
        status: Severity::Warn,
        effect: "has an nft that reads other programs' sets, and crashes on one written by nft 1.1.2 or later",
        otherwise: None,
        source: 136786,
    },
    Bug {
        mode: Some(Mode::Nftables),
        since: 29,
        fixed: &[(33, 6), (34, 0)],
        bites: |facts, _| !facts.traffic.node_ports.health_checks.is_empty(),
        status: Severity::Warn,
        effect: "drops the host's and hostNetwork pods' traffic to a load balancer with externalTrafficPolicy: Local and no endpoint on the node",
        otherwise: None,
        source: 131765,
    },
    Bug {
        mode: Some(Mode::Nftables),
        since: 31,
        fixed: &[(33, 0)],
        bites: |facts, _| facts.traffic.kernel.is_some_and(|kernel| kernel < Release::new(5, 13, 0)),
        status: Severity::Warn,
        effect: "may have its kernel check inverted: it then starts on this old kernel, and refuses to after an upgrade",
        otherwise: None,
        source: 130401,
    },
    Bug {
        mode: Some(Mode::Nftables),
        since: 37,
        fixed: &[],
        bites: |facts, config| localhost_proxy_is_on(config, facts.proxy().and_then(|proxy| proxy.release)),
        status: Severity::Warn,
        effect: "may go on rejecting loopback NodePorts if it ran in nftables mode before they were turned on",
        otherwise: Some("Turn them on before the move, and try one afterwards."),
        source: 142183,
    },
    Bug {
        mode: Some(Mode::Nftables),
        since: 29,
        fixed: &[],
        bites: |facts, _| facts.traffic.services >= 5000,
        status: Severity::Warn,
        effect: "can take over ten minutes for a full sync of this many Services, if they have many endpoints",
        otherwise: Some("Move one node first, and watch kubeproxy_sync_proxy_rules_duration_seconds."),
        source: 135639,
    },
    Bug {
        mode: None,
        since: 32,
        fixed: &[(32, 3)],
        bites: |facts, _| {
            facts.assessment.snapshot.conntrack.get().is_some_and(|table| table.entries >= 100_000)
        },
        status: Severity::Warn,
        effect: "can take gigabytes of memory to clear stale UDP flows from a conntrack table this large",
        otherwise: None,
        source: 129982,
    },
    Bug {
        mode: None,
        since: 0,
        fixed: &[(32, 0)],
        bites: |facts, _| facts.traffic.node_ports.ports.iter().any(|port| port.protocol == Protocol::Udp),
        status: Severity::Warn,
        effect: "never retries clearing a stale UDP flow, so a sender with a fixed port can stay on a deleted pod",
        otherwise: None,
        source: 125467,
    },
];

/// Stands apart, since its status and evidence depend on the Services.
const LONG_NAMES: Bug = Bug {
    mode: Some(Mode::Nftables),
    since: 29,
    fixed: &[(37, 0)],
    bites: |_, _| true,
    status: Severity::Warn,
    effect: "fails every sync while a Service port with a name over 128 characters has no endpoint to use",
    otherwise: Some("Or shorten these Services or their ports' names."),
    source: 139515,
};

impl Bug {
    fn applies(&self, facts: &Facts, release: Release, config: &ProxyConfig) -> bool {
        self.mode.is_none_or(|mode| mode == facts.target)
            && self.is_in(release)
            && (self.bites)(facts, config)
    }

    fn is_in(&self, release: Release) -> bool {
        let on_branch = |&(minor, patch): &(u32, u32)| release.minor == minor && release.patch >= patch;
        let past_all = self.fixed.last().is_some_and(|&(minor, _)| release.minor > minor);
        release.minor >= self.since && !past_all && !self.fixed.iter().any(on_branch)
    }

    fn finding(&self, release: Release) -> Finding {
        let upgrade = self.fixed.iter().find(|(minor, _)| *minor >= release.minor);
        let upgrade = upgrade.map(|(minor, patch)| format!("Upgrade kube-proxy to 1.{minor}.{patch} first."));
        let advice = upgrade.as_deref().into_iter().chain(self.otherwise).map(|line| format!("# {line}"));
        Finding::new(self.status, format!("kube-proxy {release} {}", self.effect))
            .evidence([format!("https://github.com/kubernetes/kubernetes/issues/{}", self.source)])
            .fix(advice.collect::<Vec<_>>().join("\n"))
    }
}

pub(super) fn check(facts: &Facts, proxy: &KubeProxy) -> Finding {
    let (Some(release), Some(config)) = (proxy.release, proxy.next_config()) else {
        return Finding::unknown("kube-proxy's release or configuration is not known")
            .evidence(&proxy.problems);
    };
    let present =
        BUGS.iter().filter(|bug| bug.applies(facts, release, config)).map(|bug| bug.finding(release));
    let long_names = LONG_NAMES.applies(facts, release, config).then(|| long_names(facts, release));
    Finding::combine(
        present.chain(long_names.flatten()),
        &format!("no known bug of {release} in {} mode touches this node", facts.target),
    )
}

/// iptables mode begins its comments with `namespace/name:port`. ipvs mode writes no names.
fn long_names(facts: &Facts, release: Release) -> Option<Finding> {
    let tables = facts.serving().into_iter().flat_map(|plane| [plane.nat_table(), plane.filter_table()]);
    let long: Vec<(&str, &str)> = (tables.filter_map(|id| facts.assessment.snapshot.table(&id)))
        .flat_map(|table| ["KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES"].map(|chain| table.rules(chain)))
        .flatten()
        .filter_map(|rule| rule.comment.as_deref()?.split_once(' '))
        .filter(|(name, _)| name.len() > LONGEST_PORT_NAME)
        .collect();
    let fails_now = long.iter().any(|(_, remark)| remark.starts_with("has no "));
    let status = if fails_now { Severity::Block } else { LONG_NAMES.status };
    let names = BTreeSet::from_iter(long.iter().map(|(name, _)| printable(name)));
    (!names.is_empty()).then(|| Bug { status, ..LONG_NAMES }.finding(release).evidence(names))
}
