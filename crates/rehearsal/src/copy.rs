//! Reads the node, plans the flows, and copies as much as those need.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    path::Path,
};

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Object, Owned, Plane, WithRoutes, catalogue, routes};
use proxyshift_kernel::{
    Pruning, Snapshot, Source, conntrack,
    ipvs::Listener,
    memory,
    ruleset::TableId,
    twin::{Image, Network},
};
use proxyshift_kube_proxy::{Listening, listening};
use proxyshift_model::{Family, Form, Frontend, KubeProxy, Mode, Observation, Protocol, Setting};
use serde::{Deserialize, Serialize};

use crate::{
    AskedFlow, Error, Flow, Gap,
    error::failed_to,
    plan::{Ground, Named, Plan, Services, Topology, fill_gaps, tracked},
    testbed::Testbed,
    verdict::gaps,
};

/// A copy that was read while kube-proxy wrote may not add up.
const ATTEMPTS: usize = 4;
const HEALTHZ_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

/// What the kernel alone cannot tell of the node.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub host_root: &'a Path,
    pub observation: &'a Observation,
    /// Set if the node is not this machine, and its rules are in the calling thread's namespace.
    pub recorded: Option<&'a Recorded>,
    /// At most one address of each family.
    pub primary: &'a [IpAddr],
    /// The Node's own.
    pub pod_ranges: &'a [IpNet],
    /// `None` if they are not known.
    pub service_ranges: Option<&'a [IpNet]>,
    /// Addresses that the node gets at a failover, each with its link where that is known.
    pub failover: &'a [(IpAddr, Option<String>)],
}

/// What a node's kernel held.
#[derive(Serialize, Deserialize)]
pub struct Recorded {
    pub(crate) image: Image,
    pub(crate) listeners: BTreeSet<Listening>,
    pub(crate) connections: Vec<conntrack::Flow>,
}

/// The node as it is, in a twin.
pub struct Copy<'a> {
    pub node: Node<'a>,
    pub image: Image,
    pub listeners: BTreeSet<Listening>,
    pub before: Testbed<'a>,
    /// Of the twin, before anything was done to it.
    pub assessment: Assessment,
    /// Those in the twin, and all health checks.
    pub services: Services,
    /// How many frontends the node has.
    pub frontends: usize,
    pub gaps: Vec<Gap>,
    pub plan: Plan,
    /// The tracked flows that the node translated.
    pub translated: BTreeSet<Flow>,
    pub service_ranges: Vec<IpNet>,
}

struct Sampled {
    entries: BTreeMap<TableId, BTreeSet<String>>,
    servers_left_out: BTreeSet<Listener>,
}

impl Pruning for Sampled {
    fn is_optional(&self, table: &TableId, chain: &str) -> bool {
        catalogue::is_per_service(table, chain)
    }

    fn follows(&self, table: &TableId, from: &str, to: &str) -> bool {
        catalogue::is_per_service(table, from)
            || self.entries.get(table).is_some_and(|entries| entries.contains(to))
            || catalogue::is_foreign(table, from, None)
    }

    fn keeps_table(&self, table: &TableId) -> bool {
        !proxyshift_standby::is_owned(&table.name)
    }

    fn keeps_server(&self, listener: Listener) -> bool {
        !self.servers_left_out.contains(&listener)
    }
}

impl Node<'_> {
    /// The setting that would make `target` mode masquerade as the running one does, if it would not.
    pub(crate) fn masquerading_for(&self, target: Mode) -> Option<Setting> {
        let proxy = self.observation.proxy()?;
        let all = proxy.config.as_ref()?.settings(proxy.mode).masquerade_all;
        let section = if target == Mode::Ipvs { Mode::Iptables } else { target };
        (all != proxy.next_config()?.settings(target).masquerade_all)
            .then(|| Setting::new(format!("{section}.masqueradeAll"), all))
    }
}

impl<'a> Copy<'a> {
    /// Another twin like [`Copy::before`].
    pub fn testbed(&self) -> Result<Testbed<'a>, Error> {
        let testbed = Testbed::build(&self.image, &self.listeners, self.node.host_root)?;
        testbed.forget_affinity(self.node.observation).map(|()| testbed)
    }

    /// With `in_service`, a node that lacks links or routes is given what it would need to serve.
    pub fn make(node: Node<'a>, asked: &[AskedFlow], in_service: bool) -> Result<Copy<'a>, Error> {
        for _ in 1..ATTEMPTS {
            match Copy::attempt(node, asked, in_service) {
                Err(Error::Kernel(error)) if !error.is_denied() => {}
                Ok((_, false)) => {}
                result => return result.map(|(copy, _)| copy),
            }
        }
        Copy::attempt(node, asked, in_service).map(|(copy, _)| copy)
    }

    /// Also says whether its rules add up, or need not.
    fn attempt(node: Node<'a>, asked: &[AskedFlow], in_service: bool) -> Result<(Copy<'a>, bool), Error> {
        let mut assessment =
            Assessment::of(Snapshot::read(node.host_root, &WithRoutes), node.observation, &[]);
        if let Some(problem) = assessment.snapshot.problems().pop() {
            return Err(Error::Unread(problem));
        }
        let (proxy, planes) = (node.observation.proxy(), assessment.serving());
        let pid = proxy.and_then(|proxy| Some(proxy.process.as_ref()?.pid));
        let (mut listeners, mut network) = match node.recorded {
            Some(recorded) => (recorded.listeners.clone(), recorded.image.network.clone()),
            None => (listening(pid).map_err(failed_to("list the node's listeners"))?, Network::read()?),
        };
        let health_checks = health_checks(&assessment, proxy, &mut listeners, in_service);
        let all = Services::read(&mut assessment, &planes, health_checks)?;

        let configured = proxy.and_then(|proxy| proxy.config.as_ref()).map(|config| &config.cluster_cidrs);
        let pod_ranges: Vec<IpNet> = configured
            .into_iter()
            .flatten()
            .chain(node.pod_ranges)
            .copied()
            .chain(all.pod_ranges())
            .collect();
        let guarded = || all.maps.iter().flat_map(|(_, map)| &map.dropped_ranges).copied().collect();
        let service_ranges: Vec<IpNet> = node.service_ranges.map_or_else(guarded, <[_]>::to_vec);
        if in_service {
            fill_gaps(&mut network, &pod_ranges);
        }
        add_failover_addresses(&mut network, node.failover);

        let backends =
            all.routes().flat_map(|(_, route)| route.backends()).map(|backend| backend.ip()).collect();
        let balancers = assessment.virtual_servers().filter_map(|(server, own)| match server.listener {
            Listener::Address(protocol, address) if !own => Some((protocol, address)),
            _ => None,
        });
        let ground = Ground {
            topology: &Topology::new(&network, &pod_ranges, &backends),
            services: &all,
            named: &Named::read(&assessment.snapshot)?,
            listeners: &listeners,
            balancers: balancers.collect(),
            primary: node.primary,
            service_ranges: &service_ranges,
        };
        let asked = asked.iter().map(|flow| ground.asked(flow)).collect::<Result<Vec<_>, _>>()?;
        let tracked = tracked(&ground, node.recorded.map(|recorded| &recorded.connections[..]))?;
        let plan = ground.plan(asked.into_iter().chain(tracked.keys().cloned()));

        let sampled = Sampled::new(&assessment, &all, &plan.frontends);
        if let Some(link) = assessment.snapshot.link(catalogue::IPVS_LINK) {
            let wanted = BTreeSet::from_iter(plan.flows.iter().map(|flow| flow.destination.ip()));
            network.retain_addresses(link.index, |address| wanted.contains(&address));
        }
        let (frontends, health_checks) = (all.routes().count(), all.health_checks);
        drop((all.maps, std::mem::take(&mut assessment.owned)));
        let gaps = gaps(&assessment.snapshot, &network);
        // The image fetches each legacy table again, and a large one should not be in memory twice.
        if let Source::Present(tables) = &mut assessment.snapshot.legacy {
            tables.iter_mut().for_each(|table| table.chains.clear());
            memory::release_unused();
        }
        let image = Image::read(network, &assessment.snapshot, &sampled)?;
        drop(assessment);

        let before = Testbed::build(&image, &listeners, node.host_root)?;
        let (assessment, services) = before.twin.enter(|twin| {
            let mut assessment = before.assess(twin, node.observation);
            Services::read(&mut assessment, &planes, health_checks).map(|services| (assessment, services))
        })?;
        before.forget_affinity(node.observation)?;
        let is_whole = services.not_understood.is_none() || in_service;
        let translated =
            tracked.into_iter().filter_map(|(flow, translated)| translated.then_some(flow)).collect();
        Ok((
            Copy {
                node,
                image,
                listeners,
                before,
                assessment,
                services,
                frontends,
                gaps,
                plan,
                translated,
                service_ranges,
            },
            is_whole,
        ))
    }
}

impl Sampled {
    fn new(assessment: &Assessment, services: &Services, frontends: &BTreeSet<Frontend>) -> Sampled {
        let mut entries: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        for &plane in &assessment.programmed {
            let chains =
                routes::entry_chains(&assessment.snapshot, plane, &|frontend| frontends.contains(frontend));
            entries.entry(plane.nat_table()).or_default().extend(chains);
        }
        let is_left_out = |listener: &Listener| {
            let Listener::Address(protocol, address) = *listener else { return false };
            services.at(address, protocol, true).1.is_some_and(|frontend| !frontends.contains(&frontend))
        };
        let own = assessment.virtual_servers().filter(|(_, own)| *own).map(|(server, _)| server.listener);
        Sampled { entries, servers_left_out: own.filter(is_left_out).collect() }
    }
}

/// Those that kube-proxy listens on. For a node that is only taken to be `in_service`, also those that
/// its rules admit, and something is made to listen there.
fn health_checks(
    assessment: &Assessment,
    proxy: Option<&KubeProxy>,
    listeners: &mut BTreeSet<Listening>,
    in_service: bool,
) -> BTreeSet<(Family, u16)> {
    let config = proxy.and_then(|proxy| proxy.config.as_ref());
    let port = |address: Option<&String>, default| {
        address.and_then(|text| text.rsplit(':').next()?.parse().ok()).unwrap_or(default)
    };
    let own_ports = [
        port(config.and_then(|config| config.healthz_bind_address.as_ref()), HEALTHZ_PORT),
        port(config.and_then(|config| config.metrics_bind_address.as_ref()), METRICS_PORT),
    ];
    // A program that embeds kube-proxy has many other ports.
    let is_embedded =
        proxy.and_then(|proxy| proxy.process.as_ref()).is_some_and(|process| process.form == Form::Embedded);
    let is_health_check =
        |port| !own_ports.contains(&port) && (!is_embedded || (30000..=32767).contains(&port));
    let held = listeners
        .iter()
        .filter(|one| one.is_held && one.protocol == Protocol::Tcp && is_health_check(one.address.port()));
    let held: Vec<SocketAddr> = held.map(|one| one.address).collect();
    let plane = |owned: &Owned| match &owned.object {
        Object::Jump { table, .. } => {
            Some(Plane { mode: owned.mode, backend: table.backend, family: table.family.ip()? })
        }
        _ => None,
    };
    let planes = BTreeSet::from_iter(assessment.owned.iter().filter_map(plane));
    let admitted = |plane: Plane| {
        routes::health_check_ports(assessment, plane).into_iter().map(move |port| (plane.family, port))
    };
    let mut found: BTreeSet<(Family, u16)> = planes.into_iter().flat_map(admitted).collect();
    found.retain(|&(family, port)| {
        let is_held = held.iter().any(|address| address.port() == port);
        if in_service && !is_held {
            let any: IpAddr = if family == Family::V4 { [0_u8; 4].into() } else { [0_u8; 16].into() };
            listeners.insert(Listening {
                protocol: Protocol::Tcp,
                address: (any, port).into(),
                is_held: true,
            });
        }
        is_held || in_service
    });
    // A listener on every address has both families, whichever its Service has.
    let serving = assessment.serving().into_iter().find(|&plane| !assessment.frontends(plane).is_empty());
    for address in held {
        if !address.ip().is_unspecified() {
            found.insert((Family::of(address.ip()), address.port()));
        } else if Family::ALL.iter().all(|&family| !found.contains(&(family, address.port()))) {
            found.extend(serving.map(|plane| (plane.family, address.port())));
        }
    }
    found
}

fn add_failover_addresses(network: &mut Network, addresses: &[(IpAddr, Option<String>)]) {
    for (address, name) in addresses {
        let links = || network.interfaces.iter().map(|one| &one.link);
        let named = links().find(|link| Some(&link.name) == name.as_ref()).map(|link| link.index);
        let routes = network.routes.iter().filter(|route| route.destination.contains(address));
        let routed = routes.max_by_key(|route| route.destination.prefix_len()).map(|route| route.link);
        let is_here = links().any(|link| {
            link.name != catalogue::IPVS_LINK && link.addresses.iter().any(|own| own.addr() == *address)
        });
        if let Some(link) = named.or(routed).filter(|_| !is_here) {
            network.add_address(link, *address);
        }
    }
}
