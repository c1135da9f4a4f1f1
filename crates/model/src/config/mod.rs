//! kube-proxy's configuration, from its file, its flags or its `/configz` page.

mod fields;
mod flags;
#[cfg(test)]
mod tests;
mod translate;

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Mode, first_document, printable};
use fields::Fields;
pub use flags::Flags;
pub use translate::{Setting, Translation};

/// The kube-proxy settings that matter to a change of mode, with kube-proxy's defaults filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProxyConfig {
    /// `None` when unset: the release's default then applies.
    pub mode: Option<Mode>,
    pub iptables: ModeSettings,
    pub ipvs: ModeSettings,
    pub nftables: ModeSettings,
    pub localhost_node_ports: bool,
    /// `ipvs.scheduler`; unset means `rr`.
    pub scheduler: Option<String>,
    pub strict_arp: bool,
    pub ipvs_timeouts: IpvsTimeouts,
    /// `ipvs.excludeCIDRs`: ipvs mode deletes no virtual server here, but still makes its own.
    pub exclude_cidrs: Vec<IpNet>,
    /// CIDRs, or words such as `primary`. `/configz` shows `primary` as the CIDRs it stood for.
    pub node_port_addresses: Vec<String>,
    pub detect_local: DetectLocal,
    pub cluster_cidrs: Vec<IpNet>,
    pub tcp_be_liberal: bool,
    pub feature_gates: BTreeMap<String, bool>,
    pub bind_address: Option<String>,
    pub bind_address_hard_fail: bool,
    pub healthz_bind_address: Option<String>,
    pub metrics_bind_address: Option<String>,
    pub hostname_override: Option<String>,
    pub kubeconfig: Option<String>,
}

/// What one mode would use. ipvs mode takes its masquerade settings from the `iptables` section.
///
/// From 1.31 to 1.35 `/configz` keeps only the running mode's `masqueradeAll` and periods, so there
/// the other modes show defaults: ask the stored configuration about those.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModeSettings {
    pub masquerade_all: bool,
    pub masquerade_bit: u8,
    pub sync_period: Duration,
    pub min_sync_period: Duration,
}

/// Zero leaves the kernel's value alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IpvsTimeouts {
    pub tcp: Duration,
    pub tcp_fin: Duration,
    pub udp: Duration,
}

/// How kube-proxy tells the cluster's own traffic from the rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DetectLocal {
    #[default]
    ClusterCidr,
    NodeCidr,
    BridgeInterface(String),
    InterfaceNamePrefix(String),
    /// A way that a later release added.
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ConfigError {
    #[error("it is neither YAML nor JSON: {}", printable(.0))]
    Syntax(String),
    #[error("it is not a KubeProxyConfiguration")]
    WrongKind,
    #[error("{name}: {}", printable(.problem))]
    Field { name: String, problem: String },
}

impl Default for ProxyConfig {
    fn default() -> ProxyConfig {
        Fields::exact(&Value::Null).config().expect("with no field set, none can be wrong")
    }
}

impl ProxyConfig {
    /// Reads a v1alpha1 file as kube-proxy does: only its first document counts, keys are case-sensitive,
    /// unknown ones are ignored, and the last of a repeated key wins.
    pub fn from_file(bytes: &[u8]) -> Result<ProxyConfig, ConfigError> {
        Fields::exact(&ProxyConfig::document(bytes)?).config()
    }

    /// The document that [`ProxyConfig::from_file`] reads, with every field.
    pub fn document(bytes: &[u8]) -> Result<Value, ConfigError> {
        let document = first_document(bytes)
            .map_err(|error| ConfigError::Syntax(error.to_string()))?
            .unwrap_or_default();
        if document["kind"] != "KubeProxyConfiguration" {
            return Err(ConfigError::WrongKind);
        }
        Ok(document)
    }

    /// Reads the flags alone. With `--config`, kube-proxy ignores them: use [`ProxyConfig::from_file`].
    pub fn from_flags(flags: &Flags) -> Result<ProxyConfig, ConfigError> {
        Fields::exact(&flags.as_document()?).config()
    }

    /// Reads `/configz`: kube-proxy's internal type up to 1.35, v1alpha1 after that.
    pub fn from_configz(bytes: &[u8]) -> Result<ProxyConfig, ConfigError> {
        let page: Value =
            serde_json::from_slice(bytes).map_err(|error| ConfigError::Syntax(error.to_string()))?;
        let document = page.get("kubeproxy.config.k8s.io").filter(|document| document.is_object());
        Fields::any_case(document.ok_or(ConfigError::WrongKind)?).config_in_force()
    }

    /// Whether `mode` would answer NodePorts on this address of the node. Outside iptables mode,
    /// loopback never counts: what may stand in for it there serves only TCP.
    pub fn answers_node_ports(&self, mode: Mode, address: IpAddr, primary: &[IpAddr]) -> bool {
        if address.is_loopback() && !(mode == Mode::Iptables && self.localhost_node_ports) {
            return false;
        }
        let listed = &self.node_port_addresses;
        let has = |word: &str| listed.iter().any(|entry| entry == word);
        let ranges = listed.iter().filter_map(|entry| entry.parse::<IpNet>().ok());
        let ranges: Vec<IpNet> = ranges.filter(|range| range.addr().is_ipv4() == address.is_ipv4()).collect();
        let only_primary = has("primary") || (listed.is_empty() && mode == Mode::Nftables);
        has("all")
            || (has("localhost") && address.is_loopback())
            || ranges.iter().any(|range| range.contains(&address))
            || (only_primary && primary.contains(&address))
            // A list with no range of this family leaves the family unrestricted.
            || (!only_primary && !has("localhost") && ranges.is_empty())
    }

    pub fn settings(&self, mode: Mode) -> &ModeSettings {
        match mode {
            Mode::Iptables => &self.iptables,
            Mode::Ipvs => &self.ipvs,
            Mode::Nftables => &self.nftables,
        }
    }
}
