use serde_json::{Map, Value};

use super::{ConfigError, fields::wrong};

/// A Go program's long flags, in order: `--name=value`, `--name value` or a bare `--name`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Flags(Vec<(String, Option<String>)>);

#[derive(Clone, Copy)]
enum Kind {
    Text,
    Number,
    Switch,
    List,
    Gates,
}

/// Each flag, and the v1alpha1 fields that have the same effect. nftables mode has no flags of its own.
const FIELDS: &[(&str, Kind, &[&str])] = &[
    ("bind-address", Kind::Text, &["bindAddress"]),
    ("bind-address-hard-fail", Kind::Switch, &["bindAddressHardFail"]),
    ("cluster-cidr", Kind::Text, &["clusterCIDR"]),
    ("conntrack-tcp-be-liberal", Kind::Switch, &["conntrack.tcpBeLiberal"]),
    ("detect-local-mode", Kind::Text, &["detectLocalMode"]),
    ("feature-gates", Kind::Gates, &["featureGates"]),
    ("healthz-bind-address", Kind::Text, &["healthzBindAddress"]),
    ("hostname-override", Kind::Text, &["hostnameOverride"]),
    ("iptables-localhost-nodeports", Kind::Switch, &["iptables.localhostNodePorts"]),
    ("iptables-masquerade-bit", Kind::Number, &["iptables.masqueradeBit"]),
    ("iptables-min-sync-period", Kind::Text, &["iptables.minSyncPeriod", "nftables.minSyncPeriod"]),
    ("iptables-sync-period", Kind::Text, &["iptables.syncPeriod", "nftables.syncPeriod"]),
    ("ipvs-exclude-cidrs", Kind::List, &["ipvs.excludeCIDRs"]),
    ("ipvs-min-sync-period", Kind::Text, &["ipvs.minSyncPeriod"]),
    ("ipvs-scheduler", Kind::Text, &["ipvs.scheduler"]),
    ("ipvs-strict-arp", Kind::Switch, &["ipvs.strictARP"]),
    ("ipvs-sync-period", Kind::Text, &["ipvs.syncPeriod"]),
    ("ipvs-tcp-timeout", Kind::Text, &["ipvs.tcpTimeout"]),
    ("ipvs-tcpfin-timeout", Kind::Text, &["ipvs.tcpFinTimeout"]),
    ("ipvs-udp-timeout", Kind::Text, &["ipvs.udpTimeout"]),
    ("kubeconfig", Kind::Text, &["clientConnection.kubeconfig"]),
    ("masquerade-all", Kind::Switch, &["iptables.masqueradeAll", "nftables.masqueradeAll"]),
    ("metrics-bind-address", Kind::Text, &["metricsBindAddress"]),
    ("nodeport-addresses", Kind::List, &["nodePortAddresses"]),
    ("pod-bridge-interface", Kind::Text, &["detectLocal.bridgeInterface"]),
    ("pod-interface-name-prefix", Kind::Text, &["detectLocal.interfaceNamePrefix"]),
    ("proxy-mode", Kind::Text, &["mode"]),
];

impl Flags {
    /// kube-proxy takes no positional argument, so a word after a bare flag can only be its value.
    pub fn parse<S: AsRef<str>>(arguments: &[S]) -> Flags {
        let mut words = arguments.iter().map(AsRef::as_ref).take_while(|word| *word != "--").peekable();
        let mut flags = Vec::new();
        while let Some(word) = words.next() {
            let Some(flag) = word.strip_prefix("--") else { continue };
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value)),
                None => (flag, words.next_if(|next| !next.starts_with('-'))),
            };
            flags.push((name.replace('_', "-"), value.map(str::to_owned)));
        }
        Flags(flags)
    }

    /// What k3s and RKE2 make of their `kube-proxy-arg` items. They always pass a mode. `NAME+=` adds a value
    /// last, and `NAME-=` first.
    pub fn of_k3s<S: AsRef<str>>(items: &[S]) -> Flags {
        let mut flags = vec![("proxy-mode".to_owned(), Some("iptables".to_owned()))];
        for item in items.iter().map(|item| item.as_ref().trim().trim_start_matches('-')) {
            let (name, value) = item.split_once('=').unwrap_or((item, "true"));
            let place = if name.ends_with('-') { 0 } else { flags.len() };
            flags
                .insert(place, (name.trim_end_matches(['+', '-']).replace('_', "-"), Some(value.to_owned())));
        }
        Flags(flags)
    }

    /// As a command line again, without the flags that are `left_out`.
    pub fn arguments(&self, left_out: &[&str]) -> impl Iterator<Item = String> {
        let kept = self.0.iter().filter(|(name, _)| !left_out.contains(&name.as_str()));
        kept.map(|(name, value)| {
            value.as_ref().map_or(format!("--{name}"), |value| format!("--{name}={value}"))
        })
    }

    /// Every value given to `name`. A bare flag counts as `true`.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let named = self.0.iter().filter(move |(flag, _)| flag == name);
        named.map(|(_, value)| value.as_deref().unwrap_or("true"))
    }

    /// The last value of `name`, unless it is empty.
    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).last().filter(|value| !value.is_empty())
    }

    pub fn switch(&self, name: &str) -> Option<bool> {
        self.value(name).and_then(go_bool)
    }

    pub(super) fn as_document(&self) -> Result<Value, ConfigError> {
        let mut document = Value::Null;
        for &(name, kind, paths) in FIELDS {
            let Some(last) = self.value(name) else { continue };
            let items = self.values(name).flat_map(|list| list.split(',')).filter(|item| !item.is_empty());
            let value = match kind {
                Kind::Text => Some(last.into()),
                Kind::Number => last.parse::<i64>().ok().map(Value::from),
                Kind::Switch => go_bool(last).map(Value::from),
                Kind::List => Some(items.collect()),
                Kind::Gates => items.map(gate).collect::<Option<Map<_, _>>>().map(Value::Object),
            };
            let value =
                value.ok_or_else(|| wrong(&format!("--{name}"), format!("cannot read \"{last}\"")))?;
            for path in paths {
                *path.split('.').fold(&mut document, |section, key| &mut section[key]) = value.clone();
            }
        }
        Ok(document)
    }
}

/// The flag that sets a field.
pub(super) fn name_of(path: &str) -> Option<&'static str> {
    FIELDS.iter().find(|(_, _, paths)| paths.contains(&path)).map(|(name, ..)| *name)
}

fn gate(pair: &str) -> Option<(String, Value)> {
    let (name, state) = pair.split_once('=')?;
    Some((name.trim().to_owned(), go_bool(state.trim())?.into()))
}

fn go_bool(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}
