//! What has to be set so that another mode behaves as the running one does.

use std::{collections::BTreeMap, time::Duration};

use serde_json::Value;

use super::{ModeSettings, ProxyConfig, flags};
use crate::{Mode, printable};

/// A value for one field of a KubeProxyConfiguration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setting {
    /// `field` or `section.field`.
    pub path: String,
    pub value: Value,
}

/// The difference between the settings in force and those that the target mode would read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Translation {
    /// Without these, packets are masqueraded or marked otherwise than now.
    pub essential: Vec<Setting>,
    /// Without these, syncs are paced otherwise than now.
    pub tuning: Vec<Setting>,
    /// In force now, and without a counterpart in the target mode.
    pub dropped: Vec<Setting>,
}

impl Setting {
    pub fn new(path: impl Into<String>, value: impl Into<Value>) -> Setting {
        Setting { path: path.into(), value: value.into() }
    }

    /// The flag with the same effect, if kube-proxy has one. It is not quoted for a shell.
    pub fn flag(&self) -> Option<String> {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if let Some(gate) = self.path.strip_prefix("featureGates.") {
            return Some(format!("--feature-gates={gate}={}", self.value));
        }
        let value = match &self.value {
            Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
            single => plain(single),
        };
        Some(format!("--{}={value}", flags::name_of(&self.path)?))
    }

    /// Lines to merge into a configuration file, each section once.
    pub fn yaml<'a>(settings: impl IntoIterator<Item = &'a Setting>) -> String {
        let mut sections = BTreeMap::<_, Vec<_>>::new();
        for Setting { path, value } in settings {
            let (section, field) = path.split_once('.').unwrap_or(("", path));
            sections.entry(section).or_default().push(format!("{field}: {}", printable(&value.to_string())));
        }
        let lines = sections.into_iter().map(|(section, fields)| match section {
            "" => fields.join("\n"),
            _ => format!("{section}:\n  {}", fields.join("\n  ")),
        });
        lines.collect::<Vec<_>>().join("\n")
    }
}

impl Translation {
    /// `next` is the configuration that kube-proxy will start with. A period that it already sets for
    /// the target mode is taken as meant.
    pub fn between(in_force: &ProxyConfig, from: Mode, next: &ProxyConfig, to: Mode) -> Translation {
        let (now, then, defaults) = (in_force.settings(from), next.settings(to), ProxyConfig::default());
        let mut translation = Translation::default();
        let section = if to == Mode::Ipvs { Mode::Iptables } else { to };
        if now.masquerade_all && !then.masquerade_all {
            translation.essential.push(Setting::new(format!("{section}.masqueradeAll"), true));
        }
        if now.masquerade_bit != then.masquerade_bit {
            translation.essential.push(Setting::new(format!("{section}.masqueradeBit"), now.masquerade_bit));
        }
        let mut carry = |name: &str, period: fn(&ModeSettings) -> Duration| {
            // Releases differ on ipvs mode's default least period: none, or the other modes'.
            let is_default = |set, mode| {
                [mode, Mode::Iptables].iter().any(|&mode| period(defaults.settings(mode)) == period(set))
            };
            if !is_default(now, from) && is_default(then, to) {
                translation.tuning.push(Setting::new(format!("{to}.{name}"), go_duration(period(now))));
            }
        };
        carry("syncPeriod", |settings| settings.sync_period);
        carry("minSyncPeriod", |settings| settings.min_sync_period);
        if from == Mode::Ipvs && to != Mode::Ipvs {
            translation.dropped = only_in_ipvs(in_force);
        }
        translation
    }

    pub fn settings(&self) -> impl Iterator<Item = &Setting> {
        self.essential.iter().chain(&self.tuning)
    }
}

fn only_in_ipvs(config: &ProxyConfig) -> Vec<Setting> {
    let scheduler = config.scheduler.as_deref().filter(|name| *name != "rr");
    let set = config.ipvs_timeouts;
    let timeouts =
        [("ipvs.tcpTimeout", set.tcp), ("ipvs.tcpFinTimeout", set.tcp_fin), ("ipvs.udpTimeout", set.udp)]
            .into_iter()
            .filter(|(_, timeout)| !timeout.is_zero())
            .map(|(path, timeout)| Setting::new(path, go_duration(timeout)));
    (scheduler.map(|name| Setting::new("ipvs.scheduler", name)).into_iter())
        .chain(config.strict_arp.then(|| Setting::new("ipvs.strictARP", true)))
        .chain(timeouts)
        .collect()
}

fn go_duration(duration: Duration) -> String {
    format!("{}s", duration.as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Flags;

    fn file(yaml: &str) -> ProxyConfig {
        ProxyConfig::from_file(format!("kind: KubeProxyConfiguration\n{yaml}").as_bytes()).unwrap()
    }

    #[test]
    fn the_translated_file_gives_the_target_the_same_settings() {
        let tuned = "masqueradeAll: true, masqueradeBit: 9, syncPeriod: 1m30s, minSyncPeriod: 250ms";
        for (from, to, yaml) in [
            (Mode::Iptables, Mode::Nftables, format!("iptables: {{{tuned}}}")),
            (Mode::Ipvs, Mode::Nftables, format!("iptables: {{{tuned}}}\nipvs: {{{tuned}}}")),
            (Mode::Nftables, Mode::Iptables, format!("nftables: {{{tuned}}}")),
            (Mode::Nftables, Mode::Ipvs, format!("nftables: {{{tuned}}}")),
        ] {
            let old = file(&yaml);
            let new = file(&Setting::yaml(Translation::between(&old, from, &old, to).settings()));
            assert_eq!(new.settings(to), old.settings(from), "{from} to {to}");
            assert_eq!(Translation::between(&old, from, &new, to), Translation::default());
        }
    }

    #[test]
    fn defaults_and_periods_set_on_purpose_need_nothing() {
        for yaml in ["", "iptables: {syncPeriod: 5s}\nnftables: {syncPeriod: 9s}\nipvs: {scheduler: rr}"] {
            for from in [Mode::Iptables, Mode::Ipvs] {
                let config = file(yaml);
                assert_eq!(
                    Translation::between(&config, from, &config, Mode::Nftables),
                    Translation::default()
                );
            }
        }
    }

    #[test]
    fn nftables_mode_borrows_flags_but_has_none_for_the_bit() {
        let flags =
            Flags::parse(&["--masquerade-all", "--iptables-masquerade-bit=9", "--ipvs-sync-period=5s"]);
        let config = ProxyConfig::from_flags(&flags).unwrap();
        let translation = Translation::between(&config, Mode::Ipvs, &config, Mode::Nftables);
        let flags: Vec<_> = translation.settings().map(Setting::flag).collect();
        assert_eq!(flags, [None, Some("--iptables-sync-period=5s".to_owned())]);
    }
}
