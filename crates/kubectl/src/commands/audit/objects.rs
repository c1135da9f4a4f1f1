//! The parts that the slim types of every list share.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    /// Values may hold secrets, so they are never kept.
    pub annotations: BTreeMap<String, IgnoredAny>,
}

impl Metadata {
    /// `namespace/name`
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Value,
}

impl Pod {
    /// Whether it is the API's copy of a static pod.
    pub fn is_mirror(&self) -> bool {
        self.metadata.annotations.contains_key("kubernetes.io/config.mirror")
    }

    pub fn node(&self) -> &str {
        self.spec["nodeName"].as_str().unwrap_or_default()
    }
}

#[cfg(test)]
pub fn parsed<T: serde::de::DeserializeOwned>(yaml: &str) -> T {
    serde_json::from_value(serde_saphyr::from_str(yaml).unwrap()).unwrap()
}
