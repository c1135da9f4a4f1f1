use std::time::Duration;

use ipnet::IpNet;
use jiff::SignedDuration;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{ConfigError, DetectLocal, IpvsTimeouts, ModeSettings, ProxyConfig};
use crate::Mode;

type Result<T> = std::result::Result<T, ConfigError>;

/// A configuration document, read by dotted path so that every error names its field.
pub(super) struct Fields<'a> {
    document: &'a Value,
    any_case: bool,
}

impl Fields<'_> {
    pub fn exact(document: &Value) -> Fields<'_> {
        Fields { document, any_case: false }
    }

    /// The internal type spells most of v1alpha1's names alike, but for their case.
    pub fn any_case(document: &Value) -> Fields<'_> {
        Fields { document, any_case: true }
    }

    pub fn config(&self) -> Result<ProxyConfig> {
        let cluster_cidr = self.text("clusterCIDR")?.unwrap_or_default();
        Ok(ProxyConfig {
            mode: self.mode()?,
            iptables: self.settings("iptables", "iptables", Duration::from_secs(1))?,
            ipvs: self.settings("ipvs", "iptables", Duration::ZERO)?,
            nftables: self.settings("nftables", "nftables", Duration::from_secs(1))?,
            localhost_node_ports: self.get("iptables.localhostNodePorts")?.unwrap_or(true),
            scheduler: self.text("ipvs.scheduler")?,
            strict_arp: self.or_default("ipvs.strictARP")?,
            ipvs_timeouts: IpvsTimeouts {
                tcp: self.duration("ipvs.tcpTimeout")?.unwrap_or_default(),
                tcp_fin: self.duration("ipvs.tcpFinTimeout")?.unwrap_or_default(),
                udp: self.duration("ipvs.udpTimeout")?.unwrap_or_default(),
            },
            exclude_cidrs: self.cidr_list("ipvs.excludeCIDRs")?,
            node_port_addresses: self.or_default("nodePortAddresses")?,
            detect_local: self.detect_local()?,
            cluster_cidrs: cidrs("clusterCIDR", cluster_cidr.split(','))?,
            tcp_be_liberal: self.or_default("conntrack.tcpBeLiberal")?,
            feature_gates: self.or_default("featureGates")?,
            bind_address: self.text("bindAddress")?,
            bind_address_hard_fail: self.or_default("bindAddressHardFail")?,
            healthz_bind_address: self.text("healthzBindAddress")?,
            metrics_bind_address: self.text("metricsBindAddress")?,
            hostname_override: self.text("hostnameOverride")?,
            kubeconfig: self.text("clientConnection.kubeconfig")?,
        })
    }

    /// Also reads the fields that the internal type moved in 1.31.
    pub fn config_in_force(&self) -> Result<ProxyConfig> {
        let mut config = self.config()?;
        config.tcp_be_liberal |= self.or_default::<bool>("Linux.Conntrack.TCPBeLiberal")?;
        config.cluster_cidrs.extend(self.cidr_list("DetectLocal.ClusterCIDRs")?);
        let running = match config.mode {
            Some(Mode::Iptables) | None => &mut config.iptables,
            Some(Mode::Ipvs) => &mut config.ipvs,
            Some(Mode::Nftables) => &mut config.nftables,
        };
        running.masquerade_all |= self.or_default::<bool>("Linux.MasqueradeAll")?;
        running.sync_period = self.duration("SyncPeriod")?.unwrap_or(running.sync_period);
        running.min_sync_period = self.duration("MinSyncPeriod")?.unwrap_or(running.min_sync_period);
        Ok(config)
    }

    fn mode(&self) -> Result<Option<Mode>> {
        let Some(text) = self.text("mode")? else { return Ok(None) };
        match text.parse::<Mode>() {
            Ok(mode) if mode.as_str() == text => Ok(Some(mode)),
            Ok(mode) => Err(wrong("mode", format!("kube-proxy refuses \"{text}\": write \"{mode}\""))),
            Err(error) => Err(wrong("mode", error)),
        }
    }

    fn settings(&self, section: &str, masquerade: &str, least_period: Duration) -> Result<ModeSettings> {
        let period = |name| Ok(self.duration(&format!("{section}.{name}"))?.filter(|set| !set.is_zero()));
        let bit = format!("{masquerade}.masqueradeBit");
        Ok(ModeSettings {
            masquerade_all: self.or_default(&format!("{masquerade}.masqueradeAll"))?,
            masquerade_bit: match self.get(&bit)?.unwrap_or(14) {
                valid @ 0..32 => valid,
                other => return Err(wrong(&bit, format!("{other} is not a bit from 0 to 31"))),
            },
            sync_period: period("syncPeriod")?.unwrap_or(Duration::from_secs(30)),
            min_sync_period: period("minSyncPeriod")?.unwrap_or(least_period),
        })
    }

    fn detect_local(&self) -> Result<DetectLocal> {
        Ok(match self.text("detectLocalMode")?.as_deref() {
            None | Some("ClusterCIDR") => DetectLocal::ClusterCidr,
            Some("NodeCIDR") => DetectLocal::NodeCidr,
            Some("BridgeInterface") => {
                DetectLocal::BridgeInterface(self.or_default("detectLocal.bridgeInterface")?)
            }
            Some("InterfaceNamePrefix") => {
                DetectLocal::InterfaceNamePrefix(self.or_default("detectLocal.interfaceNamePrefix")?)
            }
            Some(other) => DetectLocal::Other(other.to_owned()),
        })
    }

    fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>> {
        let mut value = self.document;
        for key in path.split('.') {
            let matches = |name: &str| name == key || self.any_case && name.eq_ignore_ascii_case(key);
            value = match value {
                Value::Null => value,
                Value::Object(map) => {
                    map.iter().find(|(name, _)| matches(name)).map_or(&Value::Null, |(_, inner)| inner)
                }
                _ => return Err(wrong(path, "its section is not a map")),
            };
        }
        serde::Deserialize::deserialize(value).map_err(|error| wrong(path, error))
    }

    fn or_default<T: DeserializeOwned + Default>(&self, path: &str) -> Result<T> {
        Ok(self.get(path)?.unwrap_or_default())
    }

    fn text(&self, path: &str) -> Result<Option<String>> {
        Ok(self.get::<String>(path)?.filter(|text| !text.is_empty()))
    }

    fn duration(&self, path: &str) -> Result<Option<Duration>> {
        let parse = |text: String| match text.as_str() {
            "0" => Ok(Duration::ZERO),
            _ => (text.parse::<SignedDuration>().ok())
                .and_then(|signed| Duration::try_from(signed).ok())
                .ok_or_else(|| wrong(path, format!("\"{text}\" is not a duration such as 30s"))),
        };
        self.text(path)?.map(parse).transpose()
    }

    fn cidr_list(&self, path: &str) -> Result<Vec<IpNet>> {
        cidrs(path, self.or_default::<Vec<String>>(path)?.iter().map(String::as_str))
    }
}

fn cidrs<'a>(path: &str, texts: impl Iterator<Item = &'a str>) -> Result<Vec<IpNet>> {
    texts
        .map(str::trim)
        .filter(|text| !text.is_empty())
        .map(|text| text.parse().map_err(|_| wrong(path, format!("\"{text}\" is not a CIDR"))))
        .collect()
}

pub(super) fn wrong(name: &str, problem: impl ToString) -> ConfigError {
    ConfigError::Field { name: name.to_owned(), problem: problem.to_string().chars().take(200).collect() }
}
