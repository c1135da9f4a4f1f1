//! The names that kube-proxy gives its objects in its three modes, in every release since 1.9. Those of the
//! former userspace mode are left out, as EdgeMesh still uses them.
//!
//! `KUBE-` alone proves nothing: the kubelet, kube-router, kube-vip and CRI-O use it too.

use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, CtStates, Rule, Table, TableId, Test},
};
use proxyshift_model::{Backend, Family, Mode};

use crate::Neighbour;

/// The filter chains by which iptables and ipvs modes let traffic past the node's firewall.
pub const ACCEPT_CHAINS: [&str; 3] = ["KUBE-FORWARD", "KUBE-NODEPORTS", "KUBE-NODE-PORT"];
pub const NFTABLES_TABLE: &str = "kube-proxy";
pub const IPVS_LINK: &str = "kube-ipvs0";
pub const NFACCT_INVALID_DROPS: &str = "ct_state_invalid_dropped_pkts";
pub const NFACCT_LOCALHOST_NODEPORTS: &str = "localhost_nps_accepted_pkts";

/// Which of the two modes that use iptables creates an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Maker {
    Only(Mode),
    Both,
}

const IPTABLES: Maker = Maker::Only(Mode::Iptables);
const IPVS: Maker = Maker::Only(Mode::Ipvs);

pub fn is_nftables_table(table: &TableId) -> bool {
    table.backend == Backend::Nft && table.family.ip().is_some() && table.name == NFTABLES_TABLE
}

/// The filter table's `KUBE-FIREWALL` is missing on purpose: the kubelet shares it, and it guards
/// 127.0.0.0/8 for as long as `route_localnet` is on.
pub fn chain(table: &TableId, name: &str) -> Option<Maker> {
    let name = name.strip_prefix("KUBE-").filter(|_| table.is_iptables())?;
    Some(match (&*table.name, name) {
        ("nat", "SERVICES" | "POSTROUTING" | "MARK-MASQ") | ("filter", "FORWARD" | "PROXY-FIREWALL") => {
            Maker::Both
        }
        ("nat" | "filter", "NODEPORTS") | ("filter", "SERVICES" | "EXTERNAL-SERVICES") => IPTABLES,
        ("nat" | "filter" | "mangle", "PROXY-CANARY") => IPTABLES,
        ("nat" | "filter", "NODE-PORT") | ("nat", "LOAD-BALANCER" | "FIREWALL" | "FIRE-WALL") => IPVS,
        ("filter", "SOURCE-RANGES-FIREWALL" | "IPVS-FILTER" | "IPVS-OUT-FILTER") => IPVS,
        ("nat", name) if is_hashed(name) => IPTABLES,
        _ => return None,
    })
}

/// Whether this is a chain of kube-proxy's that `target` mode does not have.
pub fn chain_goes(table: &TableId, name: &str, target: Mode) -> bool {
    match chain(table, name) {
        Some(Maker::Only(mode)) => mode != target,
        Some(Maker::Both) => target == Mode::Nftables,
        None => false,
    }
}

fn is_hashed(name: &str) -> bool {
    name.split_once('-').is_some_and(|(kind, hash)| {
        matches!(kind, "SVC" | "SVL" | "EXT" | "FW" | "SEP" | "XLB") && is_base32(hash, 16)
    })
}

fn is_base32(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'2'..=b'7'))
}

/// Whether a chain serves one Service or endpoint. Nearly all of a large ruleset is such chains.
pub fn is_per_service(table: &TableId, chain: &str) -> bool {
    if is_nftables_table(table) {
        chain.split('-').nth(1).is_some_and(|hash| is_base32(hash, 8))
    } else {
        table.name == "nat" && table.is_iptables() && chain.strip_prefix("KUBE-").is_some_and(is_hashed)
    }
}

/// Table, built-in chains, target, comment.
const JUMPS: [(&str, &[&str], &str, &str, Maker); 12] = [
    ("nat", &["PREROUTING", "OUTPUT"], "KUBE-SERVICES", "kubernetes service portals", Maker::Both),
    ("nat", &["POSTROUTING"], "KUBE-POSTROUTING", "kubernetes postrouting rules", Maker::Both),
    ("filter", &["FORWARD"], "KUBE-FORWARD", "kubernetes forwarding rules", Maker::Both),
    ("filter", &["FORWARD"], "KUBE-FORWARD", "kubernetes forward rules", Maker::Both),
    ("filter", &["INPUT", "FORWARD", "OUTPUT"], "KUBE-SERVICES", "kubernetes service portals", IPTABLES),
    (
        "filter",
        &["INPUT", "FORWARD"],
        "KUBE-EXTERNAL-SERVICES",
        "kubernetes externally-visible service portals",
        IPTABLES,
    ),
    ("filter", &["INPUT"], "KUBE-NODEPORTS", "kubernetes health check service ports", IPTABLES),
    (
        "filter",
        &["INPUT", "FORWARD", "OUTPUT"],
        "KUBE-PROXY-FIREWALL",
        "kubernetes load balancer firewall",
        IPTABLES,
    ),
    ("filter", &["INPUT", "FORWARD"], "KUBE-PROXY-FIREWALL", "kube-proxy firewall rules", IPVS),
    ("filter", &["INPUT"], "KUBE-NODE-PORT", "kubernetes health check rules", IPVS),
    ("filter", &["INPUT"], "KUBE-IPVS-FILTER", "kubernetes ipvs access filter", IPVS),
    ("filter", &["OUTPUT"], "KUBE-IPVS-OUT-FILTER", "kubernetes ipvs access filter", IPVS),
];

/// Recognises kube-proxy's own jump from a built-in chain. The same jump with a test or a comment
/// of someone else's is a neighbour's. Some tools drop comments, so one may be missing.
pub fn jump(table: &TableId, built_in: &str, rule: &Rule) -> Option<Maker> {
    let Action::Jump(target) = &rule.action else { return None };
    let only_new = rule.matches.iter().all(|test| !test.negated && test.test == Test::CtState(CtStates::NEW));
    if !table.is_iptables() || !only_new || !rule.effects.is_empty() {
        return None;
    }
    let mut known = JUMPS
        .iter()
        .filter(|(name, from, to, ..)| *name == table.name && from.contains(&built_in) && to == target);
    match rule.comment.as_deref() {
        Some(comment) => known.find(|(.., text, _)| *text == comment).map(|(.., maker)| *maker),
        None => known.next().and_then(|_| chain(table, target)),
    }
}

/// Whether a rule, or without one the chain itself, is neither kube-proxy's nor ours.
pub fn is_foreign(table: &TableId, name: &str, rule: Option<&Rule>) -> bool {
    !is_nftables_table(table)
        && Neighbour::of_table(table) != Some(Neighbour::PROXYSHIFT)
        && chain(table, name).is_none()
        && rule.is_none_or(|rule| jump(table, name, rule).is_none())
}

/// Each with its table and its chain.
pub fn foreign_rules(snapshot: &Snapshot) -> impl Iterator<Item = (&Table, &str, &Rule)> {
    let chains = snapshot
        .tables()
        .flat_map(|table| table.chains.iter().map(move |(name, chain)| (table, &**name, chain)));
    let chains = chains.filter(|(table, name, _)| is_foreign(&table.id, name, None));
    let rules =
        chains.flat_map(|(table, name, chain)| chain.rules().iter().map(move |rule| (table, name, rule)));
    rules.filter(|(table, name, rule)| jump(&table.id, name, rule).is_none())
}

const IPSETS: [&str; 20] = [
    "LOOP-BACK",
    "CLUSTER-IP",
    "EXTERNAL-IP",
    "EXTERNAL-IP-LOCAL",
    "LOAD-BALANCER",
    "LOAD-BALANCER-LOCAL",
    "LOAD-BALANCER-FW",
    "LOAD-BALANCER-MASQ",
    "LOAD-BALANCER-SOURCE-IP",
    "LOAD-BALANCER-SOURCE-CIDR",
    "NODE-PORT-TCP",
    "NODE-PORT-UDP",
    "NODE-PORT-SCTP",
    "NODE-PORT-SCTP-HASH",
    "NODE-PORT-LOCAL-TCP",
    "NODE-PORT-LOCAL-UDP",
    "NODE-PORT-LOCAL-SCTP",
    "NODE-PORT-LOCAL-SCTP-HASH",
    "HEALTH-CHECK-NODE-PORT",
    "IPVS-IPS",
];

/// The name of one of ipvs mode's sets. The kernel allows 31 characters.
pub fn ipset_name(family: Family, role: &str) -> String {
    let mut name = format!("KUBE-{}{role}", if family == Family::V6 { "6-" } else { "" });
    name.truncate(31);
    name
}

/// The family of one of ipvs mode's sets.
pub fn ipset(name: &str) -> Option<Family> {
    let family = if name.strip_prefix("KUBE-")?.starts_with("6-") { Family::V6 } else { Family::V4 };
    IPSETS.iter().any(|role| ipset_name(family, role) == name).then_some(family)
}

pub fn is_nfacct(name: &str) -> bool {
    matches!(name, NFACCT_INVALID_DROPS | NFACCT_LOCALHOST_NODEPORTS)
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::ruleset::{Interface, Match};

    use super::*;

    fn table(name: &str) -> TableId {
        TableId::new(Backend::Nft, Family::V4, name)
    }

    #[test]
    fn a_chain_is_known_by_its_table_and_its_whole_name() {
        for (in_table, name, expected) in [
            ("nat", "KUBE-SERVICES", Some(Maker::Both)),
            ("filter", "KUBE-SERVICES", Some(IPTABLES)),
            ("mangle", "KUBE-SERVICES", None),
            ("calico", "KUBE-SERVICES", None),
            ("nat", "KUBE-XLB-NPX46M4PTMTKRN6Y", Some(IPTABLES)),
            ("filter", "KUBE-SVC-NPX46M4PTMTKRN6Y", None),
            ("nat", "KUBE-SVC-NPX46M4PTMTKRN60", None),
            ("nat", "KUBE-SVC-MINE", None),
            ("nat", "KUBE-HP-NPX46M4PTMTKRN6Y", None),
            ("nat", "KUBE-FIREWALL", Some(IPVS)),
            ("filter", "KUBE-FIREWALL", None),
            ("nat", "KUBE-MARK-DROP", None),
            ("nat", "KUBE-KUBELET-CANARY", None),
            ("filter", "KUBE-ROUTER-FORWARD", None),
        ] {
            assert_eq!(chain(&table(in_table), name), expected, "{in_table} {name}");
        }
    }

    #[test]
    fn a_jump_with_someone_elses_test_or_comment_is_not_kube_proxys() {
        let rule = |comment: Option<&str>| Rule {
            action: Action::Jump("KUBE-SERVICES".into()),
            comment: comment.map(str::to_owned),
            ..Rule::default()
        };
        let own = rule(Some("kubernetes service portals"));
        assert_eq!(jump(&table("nat"), "PREROUTING", &own), Some(Maker::Both));
        assert_eq!(jump(&table("nat"), "PREROUTING", &rule(None)), Some(Maker::Both));
        assert_eq!(jump(&table("nat"), "PREROUTING", &rule(Some("site"))), None);
        assert_eq!(jump(&table("nat"), "POSTROUTING", &own), None);
        let test = Test::InInterface(Interface::Named("docker0".into()));
        let narrowed = Rule { matches: vec![Match { negated: false, test }], ..own };
        assert_eq!(jump(&table("nat"), "PREROUTING", &narrowed), None);
    }

    #[test]
    fn ipv6_set_names_are_cut_short() {
        assert_eq!(ipset("KUBE-6-LOAD-BALANCER-SOURCE-CID"), Some(Family::V6));
        assert_eq!(ipset("KUBE-LOAD-BALANCER-SOURCE-CIDR"), Some(Family::V4));
        assert_eq!(ipset("KUBE-SRC-ABCDEFGHIJKLMNOP"), None);
        assert_eq!(ipset("KUBE-CLUSTER-IP-BACKUP"), None);
    }
}
