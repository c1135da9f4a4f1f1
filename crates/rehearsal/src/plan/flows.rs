//! Clients times destinations, the most telling first.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_model::{Family, Frontend, Protocol, Route};

use super::{
    Ground,
    clients::Cast,
    prefixes::{hosts, is_routable},
    sample::sample,
    topology::{Role, far_away},
};
use crate::{AskedFlow, Client, ClientKind, Error, Flow, Origin, Target};

/// The flows' backends, added up. A twin tries each a few times.
const BUDGET: usize = 12_000;
/// A flow with more backends costs more than its share, as each try walks a longer chain.
const MANY_BACKENDS: usize = 100;
const BUDGET_FOR_LARGE: usize = 2500;
/// Of the named clients, so many call what is no Service.
const MOST_CALLING_OTHERS: usize = 24;
const MOST_HEALTH_CHECKS: usize = 32;
/// Of each sort: listeners, routed networks, and what other programs translate.
const MOST_DESTINATIONS: usize = 24;
const ANY_PORT: u16 = 8080;

#[derive(Default)]
pub struct Plan {
    pub flows: Vec<Flow>,
    /// Those that the flows need.
    pub frontends: BTreeSet<Frontend>,
    /// How many of each thing did not fit.
    pub left_out: BTreeMap<&'static str, usize>,
    seen: BTreeSet<(Client, Protocol, SocketAddr)>,
    spent: usize,
    spent_on_large: usize,
}

type Destination = (Protocol, SocketAddr);

impl Ground<'_> {
    pub fn flow(&self, client: &Client, protocol: Protocol, destination: SocketAddr, origin: Origin) -> Flow {
        let (target, frontend) =
            self.services.at(destination, protocol, self.topology.is_local(destination.ip()));
        let backends =
            frontend.and_then(|one| self.services.route(one)).map_or(1, |route| route.backends().len());
        let network = self.topology.way_to(destination.ip()).map(|(route, _)| route.destination);
        let network = network.filter(|network| {
            target == Target::Other && (1..network.max_prefix_len()).contains(&network.prefix_len())
        });
        // Few networks route ClusterIPs to a node.
        let is_unlikely =
            origin == Origin::Chosen && (client.kind, target) == (ClientKind::Outside, Target::ClusterIp);
        Flow { client: client.clone(), protocol, destination, target, origin, network, backends, is_unlikely }
    }

    pub fn asked(&self, asked: &AskedFlow) -> Result<Flow, Error> {
        let client = match (asked.source, &asked.link) {
            (None, _) => Client::HOST,
            (Some(source), None) => self.topology.client_at(source).ok_or(Error::NoRoute(source))?,
            (Some(source), Some(name)) => {
                let mut links = self.topology.network.interfaces.iter().map(|one| &one.link);
                links
                    .find(|link| link.name == *name && link.name != "lo")
                    .ok_or_else(|| Error::NoLink(name.clone()))?;
                let usual = self.topology.client_at(source).filter(|usual| usual.link == asked.link);
                usual.unwrap_or(Client {
                    kind: ClientKind::Outside,
                    link: asked.link.clone(),
                    address: Some(source),
                })
            }
        };
        Ok(self.flow(&client, asked.protocol, asked.destination, Origin::Asked))
    }

    /// `given` come first.
    pub fn plan(&self, given: impl IntoIterator<Item = Flow>) -> Plan {
        let (mut plan, sample) = (Plan::default(), sample(self));
        given.into_iter().for_each(|flow| plan.add(self, flow));
        let in_use = |family: &Family| {
            self.services.map(*family).is_some() || !self.topology.outward_addresses(*family).is_empty()
        };
        let casts: Vec<Cast> =
            Family::ALL.into_iter().filter(in_use).map(|family| self.cast(family, &sample)).collect();
        // Each round is for both families, so that neither uses up the budget.
        for cast in &casts {
            self.call_services(&mut plan, cast, &cast.usual, &sample.kinds);
            self.call_each_address(&mut plan, cast, &sample.kinds);
            self.call_health_checks(&mut plan, cast, &cast.usual);
        }
        for cast in &casts {
            self.call_others(&mut plan, cast, &cast.usual);
            for (client, is_likely) in self.topology.dependants(cast.family) {
                let flow =
                    self.flow(&client, Protocol::Tcp, (far_away(cast.family), 443).into(), Origin::Chosen);
                plan.add(self, Flow { is_unlikely: !is_likely, ..flow });
            }
        }
        casts.iter().for_each(|cast| self.call_services(&mut plan, cast, &cast.usual, &sample.singled_out));
        for cast in &casts {
            self.call_services(&mut plan, cast, &cast.named, &sample.kinds);
            self.call_health_checks(&mut plan, cast, &cast.named);
            self.call_services(&mut plan, cast, &cast.named, &sample.singled_out);
            self.call_others(&mut plan, cast, &cast.named[..cast.named.len().min(MOST_CALLING_OTHERS)]);
            plan.leave_out("source range", cast.left_out);
        }
        for cast in &casts {
            for &frontend in &sample.others {
                let is_internal = self.services.target(frontend) == Target::ClusterIp;
                let far =
                    cast.usual.iter().filter(|client| client.address == Some(far_away(cast.family))).take(1);
                let clients = if is_internal {
                    vec![&cast.insider]
                } else {
                    [&cast.outsider].into_iter().chain(far).collect()
                };
                clients.into_iter().for_each(|one| {
                    self.call_services(&mut plan, cast, std::slice::from_ref(one), &[frontend])
                });
            }
        }
        plan
    }

    fn call(&self, plan: &mut Plan, client: &Client, destinations: impl IntoIterator<Item = Destination>) {
        for (protocol, destination) in destinations {
            let flow = self.flow(client, protocol, destination, Origin::Chosen);
            let is_real = client.kind != ClientKind::RemotePod || flow.target == Target::Other;
            // Nobody outside asks a node for a ClusterIP that leads outside again, as the API server's does.
            let is_senseless = flow.is_unlikely && !self.leads_to_pods(protocol, destination);
            if is_real && !is_senseless && client.address != Some(destination.ip()) {
                plan.add(self, flow);
            }
        }
    }

    fn leads_to_pods(&self, protocol: Protocol, destination: SocketAddr) -> bool {
        let backends =
            self.services.route(Frontend::at(destination, protocol)).map(Route::backends).unwrap_or_default();
        let mut clients = backends.iter().filter_map(|backend| self.topology.client_at(backend.ip()));
        clients.any(|one| matches!(one.kind, ClientKind::Pod | ClientKind::RemotePod))
    }

    /// The node's first address, and that of the client's own link.
    fn addresses_for(&self, cast: &Cast, client: &Client) -> BTreeSet<IpAddr> {
        let link =
            self.topology.network.interfaces.iter().find(|one| Some(&one.link.name) == client.link.as_ref());
        let is_near = |address: &&IpAddr| {
            link.is_some_and(|one| one.link.addresses.iter().any(|own| own.addr() == **address))
        };
        cast.outward.first().into_iter().chain(cast.outward.iter().find(is_near)).copied().collect()
    }

    fn call_services(&self, plan: &mut Plan, cast: &Cast, clients: &[Client], frontends: &[Frontend]) {
        for client in clients {
            let node = self.addresses_for(cast, client);
            for frontend in frontends.iter().filter(|frontend| frontend.family() == cast.family) {
                let addresses = frontend.ip().map_or_else(|| node.clone(), |address| [address].into());
                self.call(
                    plan,
                    client,
                    addresses.into_iter().map(|address| (frontend.protocol, (address, frontend.port).into())),
                );
            }
        }
    }

    fn call_each_address(&self, plan: &mut Plan, cast: &Cast, frontends: &[Frontend]) {
        let node_ports = frontends.iter().filter(|one| one.family() == cast.family && one.ip().is_none());
        let ports =
            node_ports.map(|one| (one.protocol, one.port)).chain(self.health_checks(cast.family).take(1));
        for (protocol, port) in ports {
            self.call(
                plan,
                &cast.outsider,
                cast.outward.iter().map(|&address| (protocol, (address, port).into())),
            );
        }
    }

    fn health_checks(&self, family: Family) -> impl Iterator<Item = (Protocol, u16)> {
        let own = self.services.health_checks.iter().filter(move |(of, _)| *of == family);
        let mut ports: Vec<u16> = own.map(|&(_, port)| port).collect();
        let mut sorts = BTreeSet::new();
        let named = |port: u16| {
            Vec::from_iter(
                self.named.ports.iter().filter(move |(first, last)| (*first..=*last).contains(&port)),
            )
        };
        ports.sort_by_cached_key(|&port| !sorts.insert(named(port)));
        ports.into_iter().take(MOST_HEALTH_CHECKS).map(|port| (Protocol::Tcp, port))
    }

    fn call_health_checks(&self, plan: &mut Plan, cast: &Cast, clients: &[Client]) {
        for client in clients {
            for address in self.addresses_for(cast, client) {
                self.call(
                    plan,
                    client,
                    self.health_checks(cast.family)
                        .map(|(protocol, port)| (protocol, (address, port).into())),
                );
            }
        }
    }

    /// What is no Service, and must not notice the move.
    fn call_others(&self, plan: &mut Plan, cast: &Cast, clients: &[Client]) {
        let (family, node) = (cast.family, cast.outward.first().copied());
        let at = |address: Option<IpAddr>, protocol, port| {
            let address = address.filter(|address| !address.is_unspecified()).or(node)?;
            (Family::of(address) == family && is_routable(address))
                .then(|| (protocol, SocketAddr::new(address, port)))
        };
        let mut listeners: Vec<_> = self
            .listeners
            .iter()
            .filter(|one| self.services.health_checks.iter().all(|(_, port)| *port != one.address.port()))
            .collect();
        listeners.sort_by_key(|one| !one.is_held);
        let listeners = listeners
            .into_iter()
            .filter_map(|one| at(Some(one.address.ip()), one.protocol, one.address.port()));
        let translated =
            self.named.translated.iter().filter_map(|&(address, protocol, port)| at(address, protocol, port));
        let balancers =
            self.balancers.iter().filter_map(|(protocol, to)| at(Some(to.ip()), *protocol, to.port()));
        let pods = cast.usual.iter().filter(|client| client.kind == ClientKind::Pod);
        let for_all: Vec<Destination> = (listeners.take(MOST_DESTINATIONS))
            .chain(translated.take(MOST_DESTINATIONS))
            .chain(balancers.take(MOST_DESTINATIONS))
            .chain(pods.filter_map(|pod| at(pod.address, Protocol::Tcp, ANY_PORT)))
            .collect();
        let far = [(Protocol::Tcp, 443), (Protocol::Udp, 53)]
            .map(|(protocol, port)| (protocol, (far_away(family), port).into()));
        let networks =
            self.networks(family).into_iter().map(|address| (Protocol::Tcp, (address, ANY_PORT).into()));
        let outbound: Vec<Destination> = far.into_iter().chain(networks).collect();
        for client in clients {
            self.call(plan, client, for_all.iter().copied());
            if matches!(client.kind, ClientKind::Pod | ClientKind::Host) {
                self.call(plan, client, outbound.iter().copied());
            }
        }
    }

    /// A machine in each network that the node routes to, those in the Service range first.
    fn networks(&self, family: Family) -> Vec<IpAddr> {
        // A route that covers ClusterIPs is there for their sake.
        let is_for_services = |network: IpNet| {
            self.services.cluster_ips.range(network.network()..=network.broadcast()).next().is_some()
        };
        let machine = |network: IpNet| {
            let leads_there = |&address: &IpAddr| {
                let way = self.topology.way_to(address);
                let is_worth_it =
                    |role| matches!(role, Role::Uplink | Role::Tunnel) || self.is_in_service_range(address);
                way.is_some_and(|(route, role)| route.destination == network && is_worth_it(role))
            };
            let covers_a_range = self.service_ranges.iter().any(|range| network.contains(range));
            hosts(network).find(leads_there).filter(|_| !covers_a_range && !is_for_services(network))
        };
        let networks = self.topology.network.routes.iter().map(|route| route.destination);
        let networks =
            networks.filter(|network| Family::of(network.addr()) == family && network.prefix_len() > 0);
        let mut machines: Vec<IpAddr> = networks.filter_map(machine).collect();
        machines.sort_by_key(|&address| !self.is_in_service_range(address));
        machines.truncate(MOST_DESTINATIONS);
        machines
    }
}

impl Plan {
    fn leave_out(&mut self, what: &'static str, count: usize) {
        if count > 0 {
            *self.left_out.entry(what).or_default() += count;
        }
    }

    fn add(&mut self, ground: &Ground<'_>, flow: Flow) {
        if !self.seen.insert((flow.client.clone(), flow.protocol, flow.destination)) {
            return;
        }
        let cost = flow.backends.max(1);
        let large = if cost > MANY_BACKENDS { cost } else { 0 };
        // What the node happens to carry must leave room for one flow of each kind.
        let budget = if flow.origin == Origin::Tracked { BUDGET / 2 } else { BUDGET };
        if flow.origin != Origin::Asked
            && (self.spent + cost > budget || self.spent_on_large + large > BUDGET_FOR_LARGE)
        {
            return self.leave_out("flow", 1);
        }
        (self.spent, self.spent_on_large) = (self.spent + cost, self.spent_on_large + large);
        let is_local = ground.topology.is_local(flow.destination.ip());
        self.frontends.extend(ground.services.at(flow.destination, flow.protocol, is_local).1);
        self.flows.push(flow);
    }
}
