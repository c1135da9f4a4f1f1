//! What kube-proxy reads of the cluster, apart from Services.

use std::net::IpAddr;

use ipnet::IpNet;
use proxyshift_model::ClusterNetwork;
use serde_json::Value;

use crate::{Error, Rest, items};

impl Rest {
    /// `None` if there is no such Node.
    pub async fn network(&self, node: &str) -> Result<Option<ClusterNetwork>, Error> {
        let by_name = format!("metadata.name={node}");
        let nodes: Vec<Value> = self.list_where("read this Node", "/api/v1/nodes", "", &by_name).await?;
        let Some(node) = nodes.first() else { return Ok(None) };
        let mut ranges = None;
        // Where neither is served, kube-proxy knows no Service range either.
        for version in ["v1", "v1beta1"] {
            if ranges.is_none() {
                let path = format!("/apis/networking.k8s.io/{version}/servicecidrs");
                ranges = self.get("list ServiceCIDRs", &path).await?;
            }
        }
        let ranges = ranges.unwrap_or_default();
        let addresses = |kind: &'static str| {
            let of_kind = items(&node["status"]["addresses"]).filter(move |entry| entry["type"] == kind);
            of_kind.filter_map(|entry| entry["address"].as_str()?.parse::<IpAddr>().ok())
        };
        Ok(Some(ClusterNetwork {
            node_addresses: addresses("InternalIP").chain(addresses("ExternalIP")).collect(),
            pod_ranges: networks(&node["spec"]["podCIDRs"]).collect(),
            service_ranges: items(&ranges["items"])
                .flat_map(|range| networks(&range["spec"]["cidrs"]))
                .collect(),
        }))
    }
}

fn networks(list: &Value) -> impl Iterator<Item = IpNet> {
    items(list).filter_map(|text| text.as_str()?.parse().ok())
}
