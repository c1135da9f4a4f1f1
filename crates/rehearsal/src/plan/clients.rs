//! Chooses the clients that stand for all.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
use proxyshift_model::Family;

use super::{
    Ground,
    prefixes::{Prefixes, hosts},
    sample::Sample,
    topology::Role,
};
use crate::{Client, ClientKind};

const MOST_NAMED_CLIENTS: usize = 64;
const MOST_NAMED_PODS: usize = 6;
const MOST_ADDRESSES: usize = 32;

/// One family's clients, and the node's addresses that they use.
pub struct Cast {
    pub family: Family,
    /// The first outside client, and the first pod. The host stands in for either.
    pub outsider: Client,
    /// How many more sorts of source the rules name.
    pub left_out: usize,
    pub insider: Client,
    pub usual: Vec<Client>,
    pub named: Vec<Client>,
    pub outward: Vec<IpAddr>,
}

impl Ground<'_> {
    pub(super) fn cast(&self, family: Family, sample: &Sample) -> Cast {
        let topology = self.topology;
        let routes = sample
            .kinds
            .iter()
            .filter(|one| one.family() == family)
            .filter_map(|&one| self.services.route(one));
        let backends =
            BTreeSet::from_iter(routes.clone().flat_map(|route| route.backends()).map(|one| one.ip()));
        let calling_themselves = backends.iter().filter_map(|&address| topology.client_at(address));
        let pods = topology
            .pods(Role::Pods, family)
            .chain(topology.pods(Role::Tunnel, family))
            .chain(calling_themselves);
        let mut sorts = BTreeSet::new();
        let (pods, other_pods): (Vec<_>, Vec<_>) =
            pods.filter(|pod| matches!(pod.kind, ClientKind::Pod | ClientKind::RemotePod)).partition(|pod| {
                let stem: String = pod.link.iter().flat_map(|name| name.chars()).take(3).collect();
                sorts.insert((
                    pod.kind,
                    stem,
                    pod.kind == ClientKind::Pod && pod.address.is_some_and(|one| backends.contains(&one)),
                ))
            });
        let usual = [topology.outside_clients(family), pods, vec![Client::HOST]].concat();
        let lead = |kind| usual.iter().find(|client| client.kind == kind).cloned();
        let [outsider, insider] =
            [ClientKind::Outside, ClientKind::Pod].map(|kind| lead(kind).unwrap_or(Client::HOST));

        let allowed = routes.flat_map(|route| route.allowed_sources.iter().flatten().take(4));
        let mut by_rank = Vec::from_iter(&self.named.sources);
        by_rank.sort_by_key(|(_, rank)| **rank);
        let (first, more) = by_rank.split_at(by_rank.partition_point(|(_, rank)| **rank == 0));
        let [first, more] =
            [first, more].map(|part| Vec::from_iter(part.iter().map(|(network, _)| **network)));
        let sources =
            [&first[..], &Vec::from_iter(allowed.copied()), &topology.network.routed_sources, &more].concat();
        let narrowest = Prefixes::new(sources.iter().map(|&network| (network, ())));
        let narrowest = |address| narrowest.find(address).map(|(network, _)| network);
        let mut covered = BTreeSet::from_iter(usual.iter().filter_map(|client| narrowest(client.address?)));
        let services = BTreeSet::from_iter(self.services.routes().filter_map(|(frontend, _)| frontend.ip()));
        let within = |network: &IpNet| {
            let can_call = |&address: &IpAddr| {
                !services.contains(&address)
                    && topology.way_to(address).is_some_and(|(_, role)| role != Role::Guests)
            };
            let address = hosts(*network)
                .filter(can_call)
                .find(|&address| narrowest(address) == Some(network.trunc()))?;
            topology.client_at(address).filter(|_| covered.insert(network.trunc()))
        };
        let of_family = sources.iter().filter(|network| Family::of(network.addr()) == family);
        let mut named: Vec<Client> = of_family.filter_map(within).take(MOST_NAMED_CLIENTS).collect();
        let is_full = named.len() == MOST_NAMED_CLIENTS;
        let is_left_out = |network: &&IpNet| {
            is_full && Family::of(network.addr()) == family && !covered.contains(&network.trunc())
        };
        let left_out = first.iter().filter(is_left_out).count();
        let is_named = |pod: &Client| pod.link.as_ref().is_some_and(|link| self.named.links.contains(link));
        named.extend(other_pods.into_iter().filter(is_named).take(MOST_NAMED_PODS));

        let mut outward = topology.outward_addresses(family);
        outward.sort_by_key(|address| !self.primary.contains(address));
        outward.truncate(MOST_ADDRESSES);
        Cast { family, outsider, left_out, insider, usual, named, outward }
    }
}
