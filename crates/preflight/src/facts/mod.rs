//! Everything that the checks judge, read once. A source that cannot be read is a fact too.

mod features;
mod grade;
pub(crate) mod host;
mod rehearsed;
mod replacement;
pub(crate) mod traffic;

use std::{net::IpAddr, path::Path, sync::Arc};

pub(crate) use features::Trial;
pub(crate) use grade::{REHEARSAL, grade};
use proxyshift_dataplane::{Assessment, Plane};
use proxyshift_model::{KubeProxy, Mode, Observation};
use proxyshift_rehearsal::{Cause, Error, Rehearsal};
pub use rehearsed::{Rehearsed, Rehearsing};
pub(crate) use replacement::replacement;

use self::{
    host::{HostFacts, failover::FailoverAddress},
    traffic::{NodePorts, TrafficFacts},
};

pub struct Facts {
    pub target: Mode,
    pub(crate) observation: Observation,
    pub(crate) assessment: Assessment,
    pub(crate) trial: Result<Trial, proxyshift_kernel::Error>,
    pub(crate) host: HostFacts,
    pub(crate) traffic: TrafficFacts,
    pub(crate) rehearsed: Option<Arc<Rehearsed>>,
    /// The move undoes the last one.
    pub is_rollback: bool,
    /// kube-proxy is to be restarted in the mode that it has.
    pub is_restart: bool,
}

impl Facts {
    /// Leaves the node as it was.
    pub fn gather(host_root: &Path, target: Mode, observation: Observation, assessment: Assessment) -> Facts {
        let now: Vec<Mode> =
            assessment.serving().iter().map(|plane| plane.mode).chain(observation.running_mode()).collect();
        Facts {
            trial: Trial::run(target, &observation, &assessment),
            host: HostFacts::gather(host_root, target, &observation, &now),
            traffic: TrafficFacts::gather(host_root, &observation, &assessment),
            rehearsed: None,
            is_rollback: false,
            is_restart: false,
            target,
            observation,
            assessment,
        }
    }

    /// Rehearses the move, if there is one.
    pub fn rehearsing(self, how: &Rehearsing<'_>) -> Facts {
        let rehearsed = self.needs_rehearsal().then(|| Arc::new(self.rehearse(how)));
        self.with(rehearsed, how.host_root)
    }

    pub fn with(mut self, rehearsed: Option<Arc<Rehearsed>>, host_root: &Path) -> Facts {
        self.rehearsed = rehearsed;
        if let Some(proxy) = self.observation.proxy().filter(|proxy| proxy.mode != self.target) {
            let failover = self.host.failover_addresses.iter().flatten().map(|one| one.address);
            self.traffic.node_ports.foresee(proxy, self.target, self.rehearsed.as_deref(), failover);
            self.traffic.look_for_use(host_root);
        }
        self
    }

    /// The addresses on which NodePorts answer now, and in the rehearsal went on answering.
    pub fn kept_node_port_addresses(&self) -> Vec<IpAddr> {
        let NodePorts { addresses, dark, .. } = &self.traffic.node_ports;
        addresses.difference(dark).copied().filter(|address| !address.is_loopback()).collect()
    }

    /// Why there can be no standby, if the rehearsal has found that out.
    pub fn rule_not_understood(&self) -> Option<String> {
        let error = self.rehearsed.as_ref()?.result.as_ref().err()?;
        if let Error::NotUnderstood(rule) = error { Some(rule.clone()) } else { None }
    }

    pub fn into_assessment(self) -> Assessment {
        self.assessment
    }

    pub(crate) fn proxy(&self) -> Option<&KubeProxy> {
        self.observation.proxy()
    }

    pub(crate) fn rehearsal(&self) -> Option<&Rehearsal> {
        self.rehearsed.as_ref()?.result.as_ref().ok()
    }

    pub(crate) fn has_changes(&self, cause: Cause) -> bool {
        let mut changes =
            self.rehearsal().into_iter().flat_map(|all| &all.flows).flat_map(|tried| &tried.changes);
        changes.any(|change| change.cause == cause)
    }

    pub(crate) fn failover_addresses(&self) -> &[FailoverAddress] {
        self.host.failover_addresses.as_deref().unwrap_or_default()
    }

    pub(crate) fn serving(&self) -> Vec<Plane> {
        self.assessment.serving()
    }

    /// Whether reaching the target means leaving the mode that serves now.
    pub(crate) fn is_move(&self) -> bool {
        match self.observation.running_mode() {
            Some(running) => running != self.target,
            None => self.serving().iter().all(|plane| plane.mode != self.target),
        }
    }
}

#[cfg(test)]
impl Facts {
    /// A node with this kube-proxy and nothing else. Tests fill in what they are about.
    pub(crate) fn bare(target: Mode, observation: Observation) -> Facts {
        Facts {
            assessment: Assessment::of(Default::default(), &observation, &[]),
            trial: Ok(Trial::default()),
            host: HostFacts::default(),
            traffic: TrafficFacts::default(),
            rehearsed: None,
            is_rollback: false,
            is_restart: false,
            target,
            observation,
        }
    }
}
