//! The ProxyRollout resource. Its spec stays undecoded here, so that a wrong one gets a status.

use k8s_openapi::{ClusterResourceScope, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use proxyshift_rollout::{Reason, RolloutStatus, Spec};
use serde::Deserialize;
use serde_json::Value;

pub const ROLLOUTS: &str = "/apis/proxyshift.dev/v1alpha1/proxyrollouts";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ProxyRollout {
    pub metadata: ObjectMeta,
    pub spec: Value,
    status: Value,
}

impl ProxyRollout {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn status(&self) -> RolloutStatus {
        RolloutStatus::deserialize(&self.status).unwrap_or_default()
    }

    pub fn is_complete(&self) -> bool {
        let status = self.status();
        status.phase == Reason::Complete && Some(status.observed_generation) == self.metadata.generation
    }

    /// Until its target or its `retry` changes.
    pub fn is_superseded(&self) -> bool {
        let run = self.status().run;
        run.superseded && Spec::read(&self.spec).is_ok_and(|(goal, spec)| run.is_for(&goal, &spec))
    }

    /// The oldest that is not complete. If all are, the newest looks after the nodes that join.
    pub fn active<'a>(all: impl IntoIterator<Item = &'a ProxyRollout>) -> Option<&'a ProxyRollout> {
        let mut all = Vec::from_iter(
            all.into_iter().filter(|one| one.metadata.deletion_timestamp.is_none() && !one.is_superseded()),
        );
        all.sort_by_key(|one| (one.metadata.creation_timestamp.clone(), one.name()));
        all.iter().find(|one| !one.is_complete()).or(all.last()).copied()
    }
}

impl k8s_openapi::Resource for ProxyRollout {
    const API_VERSION: &'static str = "proxyshift.dev/v1alpha1";
    const GROUP: &'static str = "proxyshift.dev";
    const KIND: &'static str = "ProxyRollout";
    const VERSION: &'static str = "v1alpha1";
    const URL_PATH_SEGMENT: &'static str = "proxyrollouts";
    type Scope = ClusterResourceScope;
}

impl k8s_openapi::Metadata for ProxyRollout {
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
