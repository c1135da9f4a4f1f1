//! Services and EndpointSlices, with only the fields that decide a route.

use std::collections::BTreeMap;

use k8s_openapi::{
    NamespaceResourceScope,
    api::{core, discovery},
};
use kube::api::ObjectMeta;
use proxyshift_model::Protocol;
use serde::{Deserialize, Deserializer};

pub(crate) const OTHER_PROXY_LABEL: &str = "service.kubernetes.io/service-proxy-name";
pub(crate) const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";
pub(crate) const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// Leaves out the annotations and managed fields, which are most of an object.
fn slim<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        namespace: Option<String>,
        name: Option<String>,
        resource_version: Option<String>,
        labels: Option<BTreeMap<String, String>>,
    }
    let Metadata { namespace, name, resource_version, mut labels } = Metadata::deserialize(deserializer)?;
    labels.iter_mut().for_each(|all| all.retain(|key, _| key == SERVICE_LABEL));
    Ok(ObjectMeta { namespace, name, resource_version, labels, ..ObjectMeta::default() })
}

macro_rules! stands_for {
    ($slim:ty, $whole:ty) => {
        impl k8s_openapi::Resource for $slim {
            const API_VERSION: &str = <$whole>::API_VERSION;
            const GROUP: &str = <$whole>::GROUP;
            const KIND: &str = <$whole>::KIND;
            const VERSION: &str = <$whole>::VERSION;
            const URL_PATH_SEGMENT: &str = <$whole>::URL_PATH_SEGMENT;
            type Scope = NamespaceResourceScope;
        }

        impl k8s_openapi::Metadata for $slim {
            type Ty = ObjectMeta;

            fn metadata(&self) -> &ObjectMeta {
                &self.metadata
            }

            fn metadata_mut(&mut self) -> &mut ObjectMeta {
                &mut self.metadata
            }
        }
    };
}

stands_for!(Service, core::v1::Service);
stands_for!(EndpointSlice, discovery::v1::EndpointSlice);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Service {
    #[serde(deserialize_with = "slim")]
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub r#type: String,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub ports: Vec<Port>,
    pub internal_traffic_policy: String,
    pub external_traffic_policy: String,
    pub health_check_node_port: Option<u16>,
    pub load_balancer_source_ranges: Vec<String>,
    pub session_affinity: String,
    pub session_affinity_config: AffinityConfig,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct AffinityConfig {
    #[serde(rename = "clientIP")]
    pub client_ip: ClientIp,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClientIp {
    pub timeout_seconds: Option<u32>,
}

/// Of a Service, or of an EndpointSlice.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Port {
    pub name: String,
    protocol: Option<String>,
    /// An EndpointSlice's is not validated.
    port: Option<i64>,
    pub node_port: Option<u16>,
}

impl Port {
    pub fn number(&self) -> Option<u16> {
        self.port?.try_into().ok()
    }

    pub fn protocol(&self) -> Option<Protocol> {
        let name = self.protocol.as_deref().unwrap_or("TCP");
        Protocol::ALL.into_iter().find(|protocol| protocol.to_string().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    pub load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct LoadBalancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Ingress {
    pub ip: String,
    pub ip_mode: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct EndpointSlice {
    #[serde(deserialize_with = "slim")]
    pub metadata: ObjectMeta,
    pub address_type: String,
    pub ports: Option<Vec<Port>>,
    pub endpoints: Option<Vec<Endpoint>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Endpoint {
    pub addresses: Vec<String>,
    pub conditions: Conditions,
    pub node_name: Option<String>,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Hints {
    pub for_nodes: Vec<Named>,
    pub for_zones: Vec<Named>,
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Conditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}
