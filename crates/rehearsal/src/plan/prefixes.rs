use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;

/// Finds the narrowest network that holds an address.
#[derive(Clone, Debug)]
pub struct Prefixes<T> {
    values: HashMap<IpNet, T>,
    lengths: BTreeSet<u8>,
}

impl<T> Prefixes<T> {
    /// Of two values for one network, the first counts.
    pub fn new(entries: impl IntoIterator<Item = (IpNet, T)>) -> Prefixes<T> {
        let mut values = HashMap::new();
        for (network, value) in entries {
            values.entry(network.trunc()).or_insert(value);
        }
        Prefixes { lengths: values.keys().map(IpNet::prefix_len).collect(), values }
    }

    pub fn find(&self, address: IpAddr) -> Option<(IpNet, &T)> {
        self.lengths.iter().rev().find_map(|&length| {
            let network = IpNet::new(address, length).ok()?.trunc();
            Some((network, self.values.get(&network)?))
        })
    }
}

/// The first few addresses that a machine in this network could have.
pub fn hosts(network: IpNet) -> impl Iterator<Item = IpAddr> {
    let is_subnet_router = move |address: &IpAddr| {
        address.is_ipv6() && network.prefix_len() < 127 && *address == network.network()
    };
    network
        .hosts()
        .filter(move |address| !is_subnet_router(address))
        .take(8)
        .filter(|&address| is_routable(address))
}

pub fn is_routable(address: IpAddr) -> bool {
    match address {
        _ if address.is_loopback() || address.is_multicast() || address.is_unspecified() => false,
        IpAddr::V4(address) => !address.is_link_local() && (1..240).contains(&address.octets()[0]),
        IpAddr::V6(address) => !address.is_unicast_link_local() && address.segments()[0] != 0,
    }
}
