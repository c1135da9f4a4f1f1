//! Other programs that keep objects in the same kernel, by the names they use.
//!
//! A name labels reports, guides the checks, and tells uplinks and network policies from the rest. It
//! never makes an object kube-proxy's.

use std::fmt;

use proxyshift_kernel::ruleset::TableId;
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour(&'static str);

/// Each is a list of names, in which a final `*` stands for any ending.
struct Names {
    owner: Neighbour,
    chains: &'static str,
    tables: &'static str,
    ipsets: &'static str,
    links: &'static str,
}

const fn names(owner: Neighbour, [chains, tables, ipsets, links]: [&'static str; 4]) -> Names {
    Names { owner, chains, tables, ipsets, links }
}

const KNOWN: [Names; 27] = [
    names(
        Neighbour::KUBELET,
        ["KUBE-FIREWALL KUBE-IPTABLES-HINT KUBE-KUBELET-CANARY KUBE-MARK-DROP", "", "", ""],
    ),
    names(
        Neighbour::CALICO,
        [
            "cali-*",
            "calico calico-arp",
            "cali40* cali60* cali4t* cali6t*",
            "vxlan.calico vxlan-v6.calico bpfin.cali bpfout.cali wireguard.cali wg-v6.cali",
        ],
    ),
    names(Neighbour::CILIUM, ["CILIUM_* OLD_CILIUM_*", "", "cilium_*", "cilium_*"]),
    names(Neighbour::FLANNEL, ["FLANNEL-*", "flannel-ipv4 flannel-ipv6", "", "flannel.* flannel-* flannel0"]),
    names(
        Neighbour::KUBE_ROUTER,
        [
            "KUBE-ROUTER-* KUBE-NWPLCY-* KUBE-POD-FW-*",
            "kube-router-*",
            "KUBE-SRC-* KUBE-DST-* kube-router-* inet6:KUBE-* inet6:kube-router-*",
            "kube-bridge kube-dummy-if kube-tunnel-*",
        ],
    ),
    names(Neighbour::AWS_VPC_CNI, ["AWS-SNAT-CHAIN-* AWS-CONNMARK-CHAIN-*", "aws-cni", "", ""]),
    names(Neighbour("Azure NPM"), ["AZURE-NPM*", "", "azure-npm-*", ""]),
    names(Neighbour("ip-masq-agent"), ["IP-MASQ IP-MASQ-AGENT", "", "", ""]),
    names(
        Neighbour("Antrea"),
        ["ANTREA-*", "antrea", "ANTREA-* CLUSTER-NODE-IP* LOCAL-FLEXIBLE-IPAM-POD-IP*", "antrea-*"],
    ),
    names(Neighbour("OVN-Kubernetes"), ["OVN-KUBE-*", "ovn-kubernetes", "", "ovn-k8s-mp*"]),
    names(Neighbour::KUBE_OVN, ["OVN-*", "", "ovn40* ovn60*", "ovn0"]),
    names(Neighbour("Weave Net"), ["WEAVE WEAVE-*", "", "weave-*", "weave vethwe*"]),
    names(Neighbour("Azure CNI"), ["SWIFT SWIFT-* AZURECNI*", "", "", ""]),
    names(Neighbour("lvscare"), ["VIRTUAL-*", "", "VIRTUAL-IP", ""]),
    names(Neighbour("kube-vip"), ["KUBE-VIP-*", "kube_vip_*", "", ""]),
    names(Neighbour("k0s"), ["", "", "", "dummyvip0"]),
    names(Neighbour::NODE_LOCAL_DNS, ["", "", "", "nodelocaldns"]),
    names(Neighbour("portmap"), ["CNI-HOSTPORT-* CNI-DN-* CNI-SN-*", "cni_hostport", "", ""]),
    names(Neighbour("CNI plugins"), ["CNI-*", "cni_plugins_*", "", ""]),
    names(Neighbour("CRI-O"), ["KUBE-HOSTPORTS KUBE-HP-* CRIO-*", "crio-hostports", "", ""]),
    names(Neighbour("Istio"), ["ISTIO_*", "istio-*", "istio-*", ""]),
    names(Neighbour("Docker"), ["DOCKER DOCKER-*", "docker-bridges", "docker-*", "docker0 docker_gwbridge"]),
    names(
        Neighbour::FIREWALLD,
        ["INPUT_* FORWARD_* OUTPUT_* PREROUTING_* POSTROUTING_*", "firewalld firewalld_*", "", ""],
    ),
    names(Neighbour::UFW, ["ufw-* ufw6-*", "", "", ""]),
    names(Neighbour("Tailscale"), ["ts-input ts-forward ts-postrouting", "", "", "tailscale0"]),
    names(Neighbour("Talos"), ["", "talos", "", "kubespan siderolink"]),
    names(Neighbour::PROXYSHIFT, ["", "proxyshift proxyshift-*", "", ""]),
];

impl Neighbour {
    pub const KUBELET: Neighbour = Neighbour("kubelet");
    pub const CALICO: Neighbour = Neighbour("Calico");
    pub const CILIUM: Neighbour = Neighbour("Cilium");
    pub const FLANNEL: Neighbour = Neighbour("Flannel");
    pub const KUBE_ROUTER: Neighbour = Neighbour("kube-router");
    pub const KUBE_OVN: Neighbour = Neighbour("Kube-OVN");
    pub const AWS_VPC_CNI: Neighbour = Neighbour("AWS VPC CNI");
    pub const NODE_LOCAL_DNS: Neighbour = Neighbour("NodeLocal DNSCache");
    pub const FIREWALLD: Neighbour = Neighbour("firewalld");
    pub const PROXYSHIFT: Neighbour = Neighbour("proxyshift");
    pub const UFW: Neighbour = Neighbour("ufw");

    /// In a table that iptables shares out, a chain's own name tells; elsewhere its table's does.
    pub fn of_chain(table: &TableId, chain: &str) -> Option<Neighbour> {
        if table.is_iptables() { find(chain, |names| names.chains) } else { Neighbour::of_table(table) }
    }

    pub fn of_table(table: &TableId) -> Option<Neighbour> {
        find(&table.name, |names| names.tables)
    }

    pub fn of_ipset(name: &str) -> Option<Neighbour> {
        find(name, |names| names.ipsets)
    }

    pub fn of_link(name: &str) -> Option<Neighbour> {
        find(name, |names| names.links)
    }

    /// For those whose rules stand in built-in chains and lead to no chain of their own.
    pub fn of_comment(comment: &str) -> Option<Neighbour> {
        [
            ("NodeLocal DNS Cache:", Neighbour::NODE_LOCAL_DNS),
            ("cali:", Neighbour::CALICO),
            ("cilium", Neighbour::CILIUM),
        ]
        .into_iter()
        .find_map(|(prefix, owner)| comment.starts_with(prefix).then_some(owner))
    }
}

fn find(name: &str, list: fn(&Names) -> &'static str) -> Option<Neighbour> {
    let fits =
        |pattern: &str| pattern.strip_suffix('*').map_or(pattern == name, |prefix| name.starts_with(prefix));
    KNOWN.iter().find(|names| list(names).split_whitespace().any(fits)).map(|names| names.owner)
}

impl fmt::Display for Neighbour {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.0)
    }
}

impl Serialize for Neighbour {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.0)
    }
}
