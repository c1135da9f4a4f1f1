//! Where Services have ready endpoints.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_cluster::{Error, Rest};
use serde::Deserialize;

use super::objects::Metadata;

/// By `namespace/name`, the nodes; an endpoint on none counts as one on node "". A Service without a
/// ready endpoint is absent.
pub type Ready = BTreeMap<String, BTreeSet<String>>;

#[derive(Default, Deserialize)]
#[serde(default)]
struct EndpointSlice {
    metadata: Metadata,
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    conditions: Conditions,
    node_name: String,
}

#[derive(Default, Deserialize)]
struct Conditions {
    /// Unset means ready.
    ready: Option<bool>,
}

pub async fn ready(api: &Rest, services: &BTreeSet<&str>) -> Result<Ready, Error> {
    let mut ready = Ready::new();
    let take = |EndpointSlice { metadata, endpoints }| {
        let Some(name) = metadata.labels.get("kubernetes.io/service-name") else { return };
        let service = format!("{}/{name}", metadata.namespace);
        for endpoint in endpoints.into_iter().flatten() {
            if endpoint.conditions.ready != Some(false) && services.contains(&*service) {
                ready.entry(service.clone()).or_default().insert(endpoint.node_name);
            }
        }
    };
    if !services.is_empty() {
        api.each("list EndpointSlices", "/apis/discovery.k8s.io/v1/endpointslices", "", take).await?;
    }
    Ok(ready)
}
