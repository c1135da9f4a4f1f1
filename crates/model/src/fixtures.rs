//! The pods and Services that one node's probes talk to.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Family;

/// proxyshift asks kube-proxy's health checks at this address, so that the check can tell it from a client.
pub const OWN_LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(127, 0, 19, 250));
pub const FIXTURES_NAMESPACE: &str = "proxyshift-verify";
/// The echo servers' port, and that of every Service.
pub const ECHO_PORT: u16 = 19250;
/// `timeoutSeconds` of the Service whose affinity is seen to expire.
pub const BRIEF_AFFINITY: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EchoPod {
    A,
    B,
    /// On another node.
    Far,
    /// In another node's own network, so that it is no pod to kube-proxy. Only a client.
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EchoService {
    /// A NodePort, to every backend.
    All,
    /// To pod a alone.
    Single,
    /// A load balancer that admits only pod a.
    Ranged,
    ExternalIp,
    /// Both traffic policies are Local.
    Local,
    /// The same, with its one endpoint elsewhere.
    Elsewhere,
    Empty,
    Sticky,
    Brief,
    Headless,
    Zoned,
    /// Its endpoint is replaced.
    Moving,
}

/// This is stored in the cluster, where a later release reads it: add fields with a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fixtures {
    pub schema: u32,
    /// The cluster removes them then, whatever has become of their maker.
    pub expires: Timestamp,
    /// The Node's own addresses.
    pub node_ips: Vec<IpAddr>,
    pub zone: Option<String>,
    /// Where the pods that are not on this node run.
    pub other_node: Option<String>,
    pub pods: BTreeMap<EchoPod, Vec<IpAddr>>,
    pub services: BTreeMap<EchoService, ServiceAddresses>,
    /// Why each pod or Service that is missing could not be made, by its name.
    pub missing: BTreeMap<String, String>,
    /// The headless Service's name, where the cluster has a DNS Service.
    pub dns_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ServiceAddresses {
    pub cluster_ips: Vec<IpAddr>,
    /// Load-balancer or external IPs.
    pub outer_ips: Vec<IpAddr>,
    pub node_port: Option<u16>,
    pub health_port: Option<u16>,
}

impl EchoPod {
    pub const ALL: [EchoPod; 4] = [EchoPod::A, EchoPod::B, EchoPod::Far, EchoPod::Outside];

    pub fn name(self) -> &'static str {
        match self {
            EchoPod::A => "a",
            EchoPod::B => "b",
            EchoPod::Far => "far",
            EchoPod::Outside => "outside",
        }
    }
}

impl EchoService {
    pub const ALL: [EchoService; 12] = {
        use EchoService::*;
        [All, Single, Ranged, ExternalIp, Local, Elsewhere, Empty, Sticky, Brief, Headless, Zoned, Moving]
    };

    pub fn name(self) -> String {
        if self == EchoService::ExternalIp {
            "external-ip".to_owned()
        } else {
            format!("{self:?}").to_lowercase()
        }
    }

    /// Its endpoints, of those pods that exist.
    pub fn backends(self) -> &'static [EchoPod] {
        use EchoPod::{A, B, Far};
        match self {
            EchoService::All | EchoService::Sticky | EchoService::Brief => &[A, B, Far],
            EchoService::Headless | EchoService::Zoned => &[A, B],
            EchoService::Single | EchoService::Ranged | EchoService::ExternalIp | EchoService::Moving => &[A],
            EchoService::Local => &[A, Far],
            EchoService::Elsewhere => &[Far],
            EchoService::Empty => &[],
        }
    }
}

impl Fixtures {
    /// Several nodes' host-network pods can share a node, so theirs comes from a NodePort, which is unique.
    pub fn port_of(&self, pod: EchoPod) -> u16 {
        match (pod, self.services.get(&EchoService::All).and_then(|all| all.node_port)) {
            (EchoPod::Outside, Some(node_port)) => 20_000 + node_port % 10_000,
            _ => ECHO_PORT,
        }
    }

    /// Those in which both pods and Services have addresses.
    pub fn families(&self) -> Vec<Family> {
        let has = |addresses: Option<&Vec<IpAddr>>, family| {
            addresses.into_iter().flatten().any(|address| Family::of(*address) == family)
        };
        let cluster_ips = self.services.get(&EchoService::All).map(|service| &service.cluster_ips);
        Family::ALL
            .into_iter()
            .filter(|&family| has(self.pods.get(&EchoPod::A), family) && has(cluster_ips, family))
            .collect()
    }
}
