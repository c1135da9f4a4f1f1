//! ```text
//! client 10.244.0.2 -+          eth0 192.168.50.10 -- .50.1   ext: etcd, the API server, a gateway
//! a      10.244.0.3 -+- node                                  that forwards nothing, and the pod
//! b      10.244.0.4 -+          eth1 192.168.60.10 -- .60.1   `remote`, 10.244.1.2
//! ```

use crate::{Host, Sandbox, world::protocol::Place};

pub const NODE_NAME: &str = "node1";
pub const NODE_IP: &str = "192.168.50.10";

/// The node's link, the namespace at its other end, and its name there.
pub(crate) const LINKS: [(&str, &str, &str); 5] = [
    ("eth0", "ext", "eth0"),
    ("eth1", "ext", "eth1"),
    ("pod-client", "client", "eth0"),
    ("pod-a", "a", "eth0"),
    ("pod-b", "b", "eth0"),
];

/// A pod of the lab. All but the client run an echo server, which answers with [`Pod::name`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pod {
    Client,
    A,
    B,
    /// On another node, as far as kube-proxy knows.
    Remote,
}

impl Pod {
    pub fn name(self) -> &'static str {
        self.facts()[0]
    }

    pub fn ipv4(self) -> &'static str {
        self.facts()[1]
    }

    pub fn ipv6(self) -> &'static str {
        self.facts()[2]
    }

    fn facts(self) -> [&'static str; 3] {
        match self {
            Pod::Client => ["client", "10.244.0.2", "fd00:244::2"],
            Pod::A => ["a", "10.244.0.3", "fd00:244::3"],
            Pod::B => ["b", "10.244.0.4", "fd00:244::4"],
            Pod::Remote => ["remote", "10.244.1.2", "fd00:244:1::2"],
        }
    }
}

pub(crate) fn host(node: &Host, name: &str) -> Host {
    node.at(Place::Namespace(name.into()))
}

/// Duplicate address detection would hold up IPv6 for two seconds.
const NO_DAD: &str = "net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.all.accept_dad=0";
const LOCAL_PODS: [Pod; 3] = [Pod::Client, Pod::A, Pod::B];

/// Makes the other hosts and connects them to the node.
pub(crate) fn build(node: &Sandbox) {
    let outer = node.at(Place::Here);
    for name in ["ext", "client", "a", "b"] {
        outer.ip(&format!("netns add {name}\n"));
        host(node, name)
            .sh(&format!("sysctl -qw {NO_DAD} net.ipv4.ip_forward=0 net.ipv4.conf.all.rp_filter=0"));
    }
    prepare_node(node);
    let links = (1..).zip(LINKS).map(|(number, (here, peer, there))| match node.in_vm() {
        true => format!("link set tap{number} netns {peer} name {there}\n"),
        false => format!("link add {here} type veth peer name {there} netns {peer}\n"),
    });
    outer.ip(&links.collect::<String>());

    host(node, "ext").ip(&format!(
        "link set lo up
         link set eth0 up
         link set eth1 up
         addr add 192.168.50.1/24 dev eth0
         addr add fd00:50::1/64 dev eth0 nodad
         addr add 192.168.60.1/24 dev eth1
         addr add {}/32 dev lo
         addr add {}/128 dev lo nodad
         route add default via {NODE_IP}
         route add default via fd00:50::10\n",
        Pod::Remote.ipv4(),
        Pod::Remote.ipv6(),
    ));
    for [name, ipv4, ipv6] in LOCAL_PODS.map(Pod::facts) {
        host(node, name).ip(&format!(
            "link set lo up
             link set eth0 up
             addr add {ipv4}/32 dev eth0
             addr add {ipv6}/128 dev eth0 nodad
             route add default via 10.244.0.1 dev eth0 onlink
             route add default via fe80::1 dev eth0\n"
        ));
    }
    connect_node(node);
}

pub(crate) fn prepare_node(node: &Sandbox) {
    // Without the rate limit, every rejected packet gets its refusal.
    node.sh(&format!(
        "exec sysctl -qw {NO_DAD} net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 \
         net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0"
    ));
}

/// The node's own side of the links.
pub(crate) fn connect_node(node: &Sandbox) {
    let mut in_node = String::new();
    for (number, (here, ..)) in (1..).zip(LINKS) {
        if node.in_vm() {
            in_node += &format!("link set eth{number} name {here}\n");
        }
        in_node += &format!("link set {here} up\n");
    }
    in_node += &format!(
        "addr add {NODE_IP}/24 dev eth0
         addr add fd00:50::10/64 dev eth0 nodad
         addr add 192.168.60.10/24 dev eth1
         route add default via 192.168.50.1
         route add default via fd00:50::1\n"
    );
    for [name, ipv4, ipv6] in LOCAL_PODS.map(Pod::facts) {
        in_node += &format!(
            "addr add 10.244.0.1/32 dev pod-{name}
             addr add fe80::1/64 dev pod-{name} nodad
             route add {ipv4} dev pod-{name}
             route add {ipv6} dev pod-{name}\n"
        );
    }
    node.ip(&in_node);
}
