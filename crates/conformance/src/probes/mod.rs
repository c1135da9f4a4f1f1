//! Each probe sends real traffic, and says what it saw.

mod change;
mod outer;
mod policy;
mod reach;
mod scene;
mod sticky;

pub(crate) use scene::Scene;

use crate::Depth::{self, Full, Quick};

pub(crate) enum Stop {
    Fail(String),
    Skip(String),
}

/// What was seen, if it passed.
pub(crate) type Outcome = Result<String, Stop>;

pub(crate) struct Probe {
    pub id: &'static str,
    pub depth: Depth,
    pub run: fn(&Scene<'_>) -> Outcome,
}

const fn probe(id: &'static str, depth: Depth, run: fn(&Scene<'_>) -> Outcome) -> Probe {
    Probe { id, depth, run }
}

/// The quick probes that need no pod on another node.
const WITHIN_NODE: [&str; 5] = ["same-node", "hairpin", "load-balancer", "source-ranges", "external-ip"];

impl Probe {
    /// In a handover a failure turns the node back, so it must not be the other node's.
    pub fn run_in_handover(&self, scene: &Scene<'_>) -> Outcome {
        match (self.run)(scene) {
            Err(Stop::Fail(_)) if !WITHIN_NODE.contains(&self.id) && scene.has_lost_other_node() => {
                Err(Stop::Skip("the fixtures' pods on another node do not answer".to_owned()))
            }
            outcome => outcome,
        }
    }
}

pub(crate) const ALL: &[Probe] = &[
    probe("cluster-ip-tcp", Quick, reach::tcp_from_pod),
    probe("cluster-ip-udp", Quick, reach::udp_from_pod),
    probe("cluster-ip-host", Quick, reach::from_host),
    probe("same-node", Quick, reach::same_node),
    probe("hairpin", Quick, reach::hairpin),
    probe("node-port", Quick, outer::node_port),
    probe("node-port-outside", Quick, outer::node_port_from_outside),
    probe("masquerade", Quick, outer::masquerade),
    probe("load-balancer", Quick, outer::load_balancer),
    probe("source-ranges", Quick, outer::source_ranges),
    probe("external-ip", Quick, outer::external_ip),
    probe("external-local", Quick, policy::external_local),
    probe("health-check", Full, policy::health_check),
    probe("internal-local", Quick, policy::internal_local),
    probe("no-endpoints", Full, policy::no_endpoints),
    probe("no-local-endpoints", Full, policy::no_local_endpoints),
    probe("headless-dns", Full, reach::headless),
    probe("affinity", Quick, sticky::holds),
    probe("affinity-expiry", Full, sticky::expires),
    probe("prefer-same-zone", Full, change::same_zone),
    probe("endpoint-change", Full, change::replaced_endpoint),
];
