//! Services that nftables mode would treat otherwise, and those with `externalIPs`.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_cluster::{Error, Rest};
use proxyshift_model::{LONGEST_PORT_NAME, Mode, ProxyConfig, counted};
use proxyshift_rollout::Node;
use serde::Deserialize;

use super::{
    check::{Conclusion, State},
    endpoints,
    objects::Metadata,
    pools::Pool,
    proxy::Source,
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: String,
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    #[serde(rename = "externalIPs")]
    external_ips: Vec<String>,
    external_traffic_policy: String,
    internal_traffic_policy: String,
    health_check_node_port: u16,
    session_affinity: String,
    ports: Vec<Port>,
    /// One of its ports is too long, as `namespace/name:port`, for an nftables comment.
    #[serde(skip)]
    has_long_name: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Port {
    name: String,
}

#[derive(Default)]
pub struct Services {
    /// Those that kube-proxy serves, by `namespace/name`.
    proxied: Vec<(String, Spec)>,
    with_external_ips: Vec<String>,
}

/// What Services would move away from.
#[derive(Debug, Default)]
pub struct Cases {
    running: Vec<(Mode, ProxyConfig)>,
    /// Some kube-proxy's settings are unknown, so defaults stand in.
    is_guess: bool,
}

struct Change {
    id: &'static str,
    what: &'static str,
    /// The last argument: every node has a ready endpoint.
    applies: fn(Mode, &ProxyConfig, &Spec, bool) -> bool,
}

const CHANGES: [Change; 8] = [
    Change {
        id: "long-name",
        what: "Before 1.37, every sync fails while a port named in over 128 characters has no endpoint to use",
        applies: |_, _, spec, _| spec.has_long_name,
    },
    Change {
        id: "source-hashing",
        what: "Clients lose the endpoint that the IPVS scheduler's hash kept for them; set sessionAffinity",
        applies: |mode, config, spec, _| {
            mode == Mode::Ipvs && hashes(config) && spec.session_affinity != "ClientIP"
        },
    },
    Change {
        id: "external-local",
        what: "externalTrafficPolicy Local: a node without an endpoint drops outside traffic, which ipvs passes on",
        applies: |mode, _, spec, everywhere| {
            mode == Mode::Ipvs && spec.external_traffic_policy == "Local" && !everywhere
        },
    },
    Change {
        id: "internal-local",
        what: "internalTrafficPolicy Local: on a node without an endpoint, clients time out, which ipvs refuses",
        applies: |mode, _, spec, everywhere| {
            mode == Mode::Ipvs && spec.internal_traffic_policy == "Local" && !everywhere
        },
    },
    // A load balancer's NodePorts are left out: it sends to the primary address.
    Change {
        id: "node-port-addresses",
        what: "NodePorts answer only on a node's primary address, unless nodePortAddresses is set",
        applies: |_, config, spec, _| spec.r#type == "NodePort" && config.node_port_addresses.is_empty(),
    },
    Change {
        id: "localhost-node-ports",
        what: "NodePorts no longer answer on 127.0.0.1",
        applies: |mode, config, spec, _| {
            mode == Mode::Iptables && spec.r#type == "NodePort" && has_loopback(config)
        },
    },
    Change {
        id: "health-check-addresses",
        what: "Health-check NodePorts answer only on a node's primary address, unless nodePortAddresses is set",
        applies: |_, config, spec, _| {
            spec.health_check_node_port != 0 && config.node_port_addresses.is_empty()
        },
    },
    Change {
        id: "scheduler",
        what: "Endpoints are chosen at random, not by the configured IPVS scheduler",
        applies: |mode, config, _, _| {
            let is_even = matches!(config.scheduler.as_deref(), None | Some("rr" | "wrr"));
            mode == Mode::Ipvs && !is_even && !hashes(config)
        },
    },
];

fn hashes(config: &ProxyConfig) -> bool {
    matches!(config.scheduler.as_deref(), Some("sh" | "mh"))
}

fn has_loopback(config: &ProxyConfig) -> bool {
    let ranges = &config.node_port_addresses;
    let covers = |range: &String| range == "0.0.0.0/0" || range.starts_with("127.");
    config.localhost_node_ports && (ranges.is_empty() || ranges.iter().any(covers))
}

/// Where the declared mode is unknown, the agents' modes stand in if every node has one, or else both old ones.
pub fn cases(sources: Option<&[Source]>, pools: Option<&[Pool]>, is_replaced: bool) -> Cases {
    let known = |source: &Source| source.mode.zip(source.config.clone());
    let is_guess = sources.is_none_or(|all| {
        all.iter().any(|source| known(source).is_none()) || (all.is_empty() && !is_replaced)
    });
    // A split's stock DaemonSet may have no node left.
    let in_use = sources.into_iter().flatten().filter(|source| source.nodes != Some(0));
    let mut running = Vec::from_iter(in_use.filter_map(known));
    if is_guess {
        let seen =
            BTreeSet::from_iter(pools.into_iter().flatten().flat_map(|pool| pool.modes.keys().copied()));
        let all_seen =
            pools.into_iter().flatten().all(|pool| pool.modes.values().sum::<usize>() == pool.nodes);
        let modes = if all_seen && !seen.is_empty() { seen } else { [Mode::Iptables, Mode::Ipvs].into() };
        running.extend(modes.into_iter().map(|mode| (mode, ProxyConfig::default())));
    }
    running.retain(|(mode, _)| *mode != Mode::Nftables);
    Cases { running, is_guess }
}

impl Services {
    pub async fn list(api: &Rest) -> Result<Services, Error> {
        let mut services = Services::default();
        api.each("list Services", "/api/v1/services", "", |object| services.take(object)).await?;
        Ok(services)
    }

    fn take(&mut self, Object { metadata, mut spec }: Object) {
        let longest_port = std::mem::take(&mut spec.ports).iter().map(|port| port.name.len()).max();
        spec.has_long_name = metadata.path().len() + 1 + longest_port.unwrap_or(0) > LONGEST_PORT_NAME;
        self.with_external_ips.extend((!spec.external_ips.is_empty()).then(|| metadata.path()));
        let is_anothers = metadata.labels.contains_key("service.kubernetes.io/service-proxy-name");
        if !is_anothers && spec.cluster_ip != "None" && spec.r#type != "ExternalName" {
            self.proxied.push((metadata.path(), spec));
        }
    }

    pub fn external_ips(&self) -> Conclusion {
        match self.with_external_ips.len() {
            0 => Conclusion::new(State::Ok, "no Service has any"),
            count => Conclusion::new(State::Attention, format!("set on {}", counted(count, "Service")))
                .group(
                    "external-ips",
                    "Deprecated since 1.36, and planned to be off in 1.40",
                    self.with_external_ips.clone(),
                )
                .advice("Use a LoadBalancer Service or a Gateway."),
        }
    }

    pub async fn changes(
        &self,
        api: &Rest,
        cases: &Cases,
        nodes: Option<&BTreeMap<String, Node>>,
    ) -> Result<Conclusion, Error> {
        let from_ipvs = cases.running.iter().any(|(mode, _)| *mode == Mode::Ipvs);
        let is_local =
            |spec: &Spec| spec.external_traffic_policy == "Local" || spec.internal_traffic_policy == "Local";
        let local = self.proxied.iter().filter(|(_, spec)| from_ipvs && is_local(spec));
        let ready = endpoints::ready(api, &local.map(|(name, _)| &**name).collect()).await?;
        Ok(self.judge(cases, |name| {
            ready.get(name).zip(nodes).is_some_and(|(on, nodes)| nodes.keys().all(|node| on.contains(node)))
        }))
    }

    fn judge(&self, cases: &Cases, is_everywhere: impl Fn(&str) -> bool) -> Conclusion {
        if cases.running.is_empty() {
            return Conclusion::new(State::Ok, "no kube-proxy in an old mode serves them");
        }
        let (mut answer, mut changed) = (Conclusion::new(State::Attention, ""), BTreeSet::new());
        for Change { id, what, applies } in CHANGES {
            let hit = self.proxied.iter().filter(|(name, spec)| {
                cases.running.iter().any(|(mode, config)| applies(*mode, config, spec, is_everywhere(name)))
            });
            let names = Vec::from_iter(hit.map(|(name, _)| name));
            changed.extend(names.iter().copied());
            answer = answer.group(id, what, names.into_iter().cloned());
        }
        let (count, all) = (changed.len(), self.proxied.len());
        answer.summary = match cases.is_guess {
            true => format!("{count} of {all} may behave otherwise; kube-proxy's settings are unknown"),
            false => format!("{count} of {all} would behave otherwise in nftables mode"),
        };
        match (count, cases.is_guess) {
            (0, true) => Conclusion { status: State::Unknown, ..answer },
            (0, false) => Conclusion { status: State::Ok, ..answer },
            _ => answer.advice("An agent's check tells which NodePort addresses are really in use."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::objects::parsed, *};

    #[test]
    fn a_service_changes_only_by_what_its_mode_and_settings_do() {
        const LOCAL: &str =
            "spec: {type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 30001}";
        const NODE_PORT: &str = "spec: {type: NodePort}";
        let named = |port: usize| {
            let (name, port) = ("n".repeat(60), "p".repeat(port));
            format!(
                "{{metadata: {{namespace: {name}, name: {name}}}, spec: {{ports: [{{}}, {{name: {port}}}]}}}}"
            )
        };
        let (fits, too_long) = (named(6), named(7));
        for (config, service, everywhere, expected) in [
            ("mode: ipvs", &*fits, false, ""),
            ("mode: ipvs", &*too_long, false, "long-name"),
            ("mode: iptables", "spec: {}", false, ""),
            ("mode: ipvs", "spec: {type: LoadBalancer}", false, ""),
            ("mode: iptables", NODE_PORT, false, "node-port-addresses localhost-node-ports"),
            ("mode: ipvs", NODE_PORT, false, "node-port-addresses"),
            ("mode: iptables, nodePortAddresses: [primary]", NODE_PORT, false, ""),
            ("mode: iptables, nodePortAddresses: [0.0.0.0/0]", NODE_PORT, false, "localhost-node-ports"),
            (
                "mode: iptables, iptables: {localhostNodePorts: false}",
                NODE_PORT,
                false,
                "node-port-addresses",
            ),
            ("mode: iptables", LOCAL, false, "health-check-addresses"),
            ("mode: ipvs, nodePortAddresses: [primary]", LOCAL, false, "external-local"),
            ("mode: ipvs, nodePortAddresses: [primary]", LOCAL, true, ""),
            ("mode: ipvs", "spec: {internalTrafficPolicy: Local}", false, "internal-local"),
            ("mode: ipvs, ipvs: {scheduler: lc}", "spec: {}", false, "scheduler"),
            ("mode: iptables, ipvs: {scheduler: lc}", "spec: {}", false, ""),
            ("mode: ipvs, ipvs: {scheduler: sh}", "spec: {}", false, "source-hashing"),
            ("mode: ipvs, ipvs: {scheduler: sh}", "spec: {sessionAffinity: ClientIP}", false, ""),
            ("mode: ipvs, ipvs: {scheduler: sh}", "spec: {clusterIP: None}", false, ""),
            ("mode: ipvs, ipvs: {scheduler: sh}", "spec: {type: ExternalName}", false, ""),
            (
                "mode: ipvs, ipvs: {scheduler: sh}",
                "metadata: {labels: {service.kubernetes.io/service-proxy-name: x}}",
                false,
                "",
            ),
        ] {
            let parsed_config =
                ProxyConfig::from_file(format!("{{kind: KubeProxyConfiguration, {config}}}").as_bytes())
                    .unwrap();
            let cases =
                Cases { running: vec![(parsed_config.mode.unwrap(), parsed_config)], is_guess: false };
            let mut services = Services::default();
            services.take(parsed(service));
            let answer = services.judge(&cases, |_| everywhere);
            let ids = Vec::from_iter(answer.groups.iter().map(|group| group.id)).join(" ");
            assert_eq!(
                (&*ids, answer.status == State::Ok),
                (expected, expected.is_empty()),
                "{config}; {service}"
            );
        }
    }

    #[test]
    fn an_unknown_mode_is_never_fine() {
        let status = |sources, is_replaced| {
            Services::default().judge(&cases(sources, None, is_replaced), |_| false).status
        };
        assert_eq!([status(None, true), status(Some(&[]), false)], [State::Unknown; 2]);
        assert_eq!(status(Some(&[]), true), State::Ok);
    }
}
