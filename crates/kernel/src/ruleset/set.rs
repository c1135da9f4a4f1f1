use std::{net::IpAddr, time::Duration};

use ipnet::{IpNet, IpSubnets, Ipv4Subnets, Ipv6Subnets};

use super::Action;
use crate::netlink::address_from;

/// An nf_tables set or map.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Set {
    /// Written inside one rule, and gone with it.
    pub anonymous: bool,
    pub intervals: bool,
    pub verdicts: bool,
    pub timeout: Option<Duration>,
    /// What `nft` noted for itself about the set.
    pub userdata: Vec<u8>,
    /// `None` when they were not read.
    pub elements: Option<Vec<Element>>,
}

/// Each field of a concatenated key or value is padded to four bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Element {
    pub key: Vec<u8>,
    /// The last key of a concatenated range.
    pub key_end: Option<Vec<u8>>,
    /// This element is the first key past a range.
    pub ends_interval: bool,
    pub value: Value,
    pub expires: Option<Duration>,
    /// By its counter, if it has one.
    pub packets: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Value {
    #[default]
    None,
    Data(Vec<u8>),
    Verdict(Action),
}

impl Element {
    /// The key, if it is one address.
    pub fn address(&self) -> Option<IpAddr> {
        address_from(&self.key)
    }
}

impl Set {
    /// The elements that were read.
    pub fn elements(&self) -> &[Element] {
        self.elements.as_deref().unwrap_or_default()
    }

    /// The chains that a verdict map leads to.
    pub fn chains(&self) -> impl Iterator<Item = &str> {
        self.elements().iter().filter_map(|element| match &element.value {
            Value::Verdict(action) => action.chain(),
            _ => None,
        })
    }

    /// The elements as inclusive ranges of keys. `None` if they were not read.
    pub fn ranges(&self) -> Option<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut elements: Vec<&Element> = self.elements.as_ref()?.iter().collect();
        elements.sort_by_key(|element| (&element.key, !element.ends_interval));
        let starts = elements.iter().enumerate().filter(|(_, element)| !element.ends_interval);
        let ranges = starts.map(|(index, start)| {
            let last = match (&start.key_end, elements.get(index + 1)) {
                (Some(last), _) => last.clone(),
                _ if !self.intervals => start.key.clone(),
                (_, Some(next)) => predecessor(&next.key),
                (_, None) => vec![0xff; start.key.len()],
            };
            (start.key.clone(), last)
        });
        Some(ranges.collect())
    }

    /// The networks in a set of addresses. `None` if it holds something else, or was not read.
    pub fn networks(&self) -> Option<Vec<IpNet>> {
        let mut networks = Vec::new();
        for (first, last) in self.ranges()? {
            networks.extend(match (address_from(&first)?, address_from(&last)?) {
                (IpAddr::V4(first), IpAddr::V4(last)) => IpSubnets::from(Ipv4Subnets::new(first, last, 0)),
                (IpAddr::V6(first), IpAddr::V6(last)) => IpSubnets::from(Ipv6Subnets::new(first, last, 0)),
                _ => return None,
            });
        }
        Some(networks)
    }
}

fn predecessor(key: &[u8]) -> Vec<u8> {
    let mut key = key.to_vec();
    for byte in key.iter_mut().rev() {
        *byte = byte.wrapping_sub(1);
        if *byte != 0xff {
            break;
        }
    }
    key
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_boundaries_become_networks() {
        let element =
            |key: [u8; 4], ends_interval| Element { key: key.to_vec(), ends_interval, ..Element::default() };
        let elements = vec![
            element([224, 0, 0, 0], false),
            element([10, 0, 3, 0], true),
            element([10, 0, 0, 0], false),
            element([0, 0, 0, 0], true),
        ];
        let set = Set { intervals: true, elements: Some(elements), ..Set::default() };
        let networks: Vec<String> = set.networks().unwrap().iter().map(IpNet::to_string).collect();
        assert_eq!(networks, ["10.0.0.0/23", "10.0.2.0/24", "224.0.0.0/3"]);
        assert_eq!(Set::default().networks(), None);
    }
}
