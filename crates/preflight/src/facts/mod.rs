//! Everything that the checks judge, read once. A source that cannot be read is a fact too.

mod features;
pub(crate) mod host;
pub(crate) mod traffic;

use std::path::Path;

pub(crate) use features::Trial;
use proxyshift_dataplane::{Assessment, Plane};
use proxyshift_model::{Family, KubeProxy, Mode, Observation};

use self::{host::HostFacts, traffic::TrafficFacts};

pub struct Facts {
    pub(crate) target: Mode,
    pub(crate) observation: Observation,
    pub(crate) assessment: Assessment,
    /// The error says why nothing could be tried.
    pub(crate) trial: Result<Trial, String>,
    pub(crate) host: HostFacts,
    pub(crate) traffic: TrafficFacts,
}

impl Facts {
    /// Leaves the node as it was.
    pub fn gather(host_root: &Path, target: Mode, observation: Observation, assessment: Assessment) -> Facts {
        let now: Vec<Mode> =
            serving(&assessment).iter().map(|plane| plane.mode).chain(observation.running_mode()).collect();
        Facts {
            trial: Trial::run(target, &observation, &assessment),
            host: HostFacts::gather(host_root, target, &observation, &now),
            traffic: TrafficFacts::gather(host_root, target, &observation, &assessment),
            target,
            observation,
            assessment,
        }
    }

    pub fn into_assessment(self) -> Assessment {
        self.assessment
    }

    pub(crate) fn proxy(&self) -> Option<&KubeProxy> {
        self.observation.proxy()
    }

    pub(crate) fn pod_networks(&self) -> &[ipnet::IpNet] {
        self.proxy().and_then(|proxy| proxy.config.as_ref()).map_or(&[], |config| &config.cluster_cidrs)
    }

    /// The rules that serve traffic now: the running kube-proxy's, or with none, all that are hooked.
    pub(crate) fn serving(&self) -> Vec<Plane> {
        serving(&self.assessment)
    }

    /// Whether reaching the target means leaving the mode that serves now.
    pub(crate) fn is_move(&self) -> bool {
        match self.observation.running_mode() {
            Some(running) => running != self.target,
            None => self.serving().iter().all(|plane| plane.mode != self.target),
        }
    }
}

pub(crate) fn serving(assessment: &Assessment) -> Vec<Plane> {
    match &assessment.live {
        Some(live) => Family::ALL
            .into_iter()
            .filter_map(|family| live.plane(family))
            .filter(|plane| assessment.programmed.contains(plane))
            .collect(),
        None => assessment.programmed.clone(),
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
            target,
            observation,
        }
    }
}
