//! x_tables matches and targets. iptables-nft embeds the same structures in nf_tables rules.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use proxyshift_model::Family;

use crate::{
    netlink::{address_from, c_text, name_from},
    ruleset::{Action, CtStates, Effect, Rule, Test},
};

/// A C structure in this machine's byte order.
#[derive(Clone, Copy)]
pub(crate) struct Struct<'a>(pub &'a [u8]);

impl<'a> Struct<'a> {
    pub fn slice(self, offset: usize, length: usize) -> Option<&'a [u8]> {
        self.0.get(offset..offset.checked_add(length)?)
    }

    pub fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub fn u16(self, offset: usize) -> Option<u16> {
        self.slice(offset, 2)?.try_into().ok().map(u16::from_ne_bytes)
    }

    pub fn u32(self, offset: usize) -> Option<u32> {
        self.slice(offset, 4)?.try_into().ok().map(u32::from_ne_bytes)
    }

    pub fn u64(self, offset: usize) -> Option<u64> {
        self.slice(offset, 8)?.try_into().ok().map(u64::from_ne_bytes)
    }

    fn ports(self, offset: usize) -> Option<RangeInclusive<u16>> {
        Some(self.u16(offset)?..=self.u16(offset + 2)?)
    }
}

/// Adds a match to the rule, as unknown if it is not modelled.
pub(crate) fn add_match(rule: &mut Rule, family: Option<Family>, name: &[u8], revision: u8, data: &[u8]) {
    if known_match(rule, c_text(name), revision, Struct(data)).is_none() {
        rule.require(false, Test::Unknown(name_from(name)));
        let subjects = subjects(family, c_text(name), revision, Struct(data));
        subjects
            .into_iter()
            .flatten()
            .flatten()
            .for_each(|test| rule.require(false, Test::About(Box::new(test))));
    }
}

/// The source, the destination and the port that a match names, though it is not modelled.
fn subjects(
    family: Option<Family>,
    name: &[u8],
    revision: u8,
    data: Struct<'_>,
) -> Option<[Option<Test>; 3]> {
    let address = |offset| address_from(data.slice(offset, if family? == Family::V4 { 4 } else { 16 })?);
    Some(match (name, revision) {
        (b"iprange", 1) => {
            let (used, first) = (data.u8(64)?, |offset| address(offset).map(IpNet::from));
            [
                first(0).filter(|_| used & 1 != 0).map(Test::Source),
                first(32).filter(|_| used & 2 != 0).map(Test::Destination),
                None,
            ]
        }
        (b"conntrack", 1..=3) => {
            let used = data.u16(146)?;
            let network = |bit: u16, offset| {
                IpNet::with_netmask(address(offset)?, address(offset + 16)?)
                    .ok()
                    .filter(|_| used & 1 << bit != 0)
            };
            let first = if revision == 3 { data.u16(140)? } else { u16::from_be(data.u16(140)?) };
            let ports = first..=data.u16(156).filter(|_| revision == 3).unwrap_or(first);
            let ports = (used & 1 << 9 != 0).then(|| Test::DestinationPort(vec![ports]));
            [network(2, 0).map(Test::Source), network(3, 32).map(Test::Destination), ports]
        }
        _ => return None,
    })
}

fn known_match(rule: &mut Rule, name: &[u8], revision: u8, data: Struct<'_>) -> Option<()> {
    match (name, revision) {
        (b"comment", _) => rule.comment = Some(String::from_utf8_lossy(c_text(data.0)).into_owned()),
        (b"tcp", _) => {
            add_ports(rule, data.ports(0)?, data.ports(4)?, data.u8(11)?);
            // An option or a flag mask is a test on top of the ports.
            (data.u16(8)? == 0).then_some(())?;
        }
        (b"udp", _) => add_ports(rule, data.ports(0)?, data.ports(4)?, data.u8(8)?),
        (b"sctp", _) => {
            let used = data.u32(284)?;
            let range = |bit, offset| if used & bit == 0 { Some(0..=u16::MAX) } else { data.ports(offset) };
            add_ports(rule, range(1, 4)?, range(2, 0)?, data.u32(288)? as u8);
            (used & 4 == 0).then_some(())?;
        }
        (b"multiport", 1) => add_multiport(rule, data)?,
        (b"conntrack", 1..=3) => {
            const STATE_ALIAS: u16 = 1 << 13;
            let (used, inverted) = (data.u16(146)? & !STATE_ALIAS, data.u16(148)?);
            if used & 1 != 0 {
                let states = if revision == 1 { data.u8(150)?.into() } else { data.u16(150)? };
                rule.require(inverted & 1 != 0, Test::CtState(CtStates(states)));
            }
            (used == 1).then_some(())?;
        }
        (b"state", 0) => rule.require(false, Test::CtState(CtStates::from_plain(data.u32(0)?))),
        (b"mark", 1) => {
            rule.require(data.u8(8)? != 0, Test::Mark { value: data.u32(0)?, mask: data.u32(4)? })
        }
        (b"addrtype", 1) => {
            const LOCAL: u16 = 1 << 2;
            let (source, destination, flags) = (data.u16(0)?, data.u16(2)?, data.u32(4)?);
            ((source | destination) == LOCAL && flags & !3 == 0).then_some(())?;
            if source != 0 {
                rule.require(flags & 1 != 0, Test::SourceIsLocal);
            }
            if destination != 0 {
                rule.require(flags & 2 != 0, Test::DestinationIsLocal);
            }
        }
        (b"statistic", 0) => rule.require(false, Test::Chance),
        (b"recent", _) => {
            let (list, by_source) = (name_from(data.slice(10, 200)?), data.u8(210)? == 0);
            // Reaping old entries changes no verdict.
            const REAP: u8 = 1 << 5;
            match (data.u8(8)? & !REAP, data.u32(4)?, by_source) {
                (1, 0, true) => rule.require(data.u8(9)? != 0, Test::Recent { list, seconds: data.u32(0)? }),
                (2, _, true) => rule.effects.push(Effect::Remember(list)),
                _ => return None,
            }
        }
        (b"nfacct", _) => rule.effects.push(Effect::Nfacct(name_from(data.slice(0, 32)?))),
        (b"set", _) => {
            let (index, dimensions, flags) = (data.u16(0)?, data.u8(2)?, data.u8(3)?);
            rule.require(flags & 1 != 0, Test::IpSet { index, dimensions, sources: flags >> 1 & 0x3f });
            // Revision 0 has the index in the same place, and the rest elsewhere.
            (revision > 0).then_some(())?;
        }
        _ => return None,
    }
    Some(())
}

fn add_ports(rule: &mut Rule, source: RangeInclusive<u16>, destination: RangeInclusive<u16>, inverted: u8) {
    if source != (0..=u16::MAX) || inverted & 1 != 0 {
        rule.require(inverted & 1 != 0, Test::SourcePort(vec![source]));
    }
    if destination != (0..=u16::MAX) || inverted & 2 != 0 {
        rule.require(inverted & 2 != 0, Test::DestinationPort(vec![destination]));
    }
}

fn add_multiport(rule: &mut Rule, data: Struct<'_>) -> Option<()> {
    let (count, mut index, mut ranges) = (usize::from(data.u8(1)?.min(15)), 0, Vec::new());
    while index < count {
        let last = index + usize::from(data.u8(32 + index)? != 0);
        ranges.push(data.u16(2 + 2 * index)?..=data.u16(2 + 2 * last)?);
        index = last + 1;
    }
    let test = match data.u8(0)? {
        0 => Test::SourcePort(ranges),
        1 => Test::DestinationPort(ranges),
        _ => return None,
    };
    rule.require(data.u8(47)? != 0, test);
    Some(())
}

/// For a match that tests a rate: whether it holds while there is little traffic.
pub(crate) fn under_light_load(name: &[u8], revision: u8, data: &[u8]) -> Option<bool> {
    let data = Struct(data);
    match (name, revision) {
        (b"limit", _) => Some(true),
        (b"hashlimit", 1..=3) => Some(data.u32([16, 272, 272][usize::from(revision) - 1])? & 1 << 4 == 0),
        (b"connlimit", 1) => Some(data.u32(20)? & 1 != 0),
        (b"recent", _) if data.u32(4)? > 1 => Some(data.u8(9)? != 0),
        _ => None,
    }
}

/// Gives the rule its target, as unknown if it is not modelled.
pub(crate) fn add_target(rule: &mut Rule, family: Option<Family>, name: &[u8], revision: u8, data: &[u8]) {
    if known_target(rule, family, c_text(name), revision, Struct(data)).is_none() {
        rule.action = Action::Unknown(name_from(name));
    }
}

fn known_target(
    rule: &mut Rule,
    family: Option<Family>,
    name: &[u8],
    revision: u8,
    data: Struct<'_>,
) -> Option<()> {
    match (name, revision) {
        (b"DNAT", _) => rule.action = dnat(family?, revision, data)?,
        (b"MASQUERADE", _) => rule.action = Action::Masquerade,
        (b"SNAT", _) => rule.action = Action::Snat,
        (b"REDIRECT", _) => rule.action = Action::Redirect,
        (b"REJECT", _) => rule.action = Action::Reject,
        (b"MARK", 2) => rule.effects.push(Effect::SetMark { keep: !data.u32(4)?, flip: data.u32(0)? }),
        (b"CONNMARK", _) => rule.effects.push(Effect::SetConnmark),
        (b"NOTRACK", _) => rule.effects.push(Effect::NoTrack),
        (b"CT", _) if data.u16(0)? & 1 != 0 => rule.effects.push(Effect::NoTrack),
        (b"SET", _) => {
            let indexes = set_target_offsets(revision).iter().filter_map(|&offset| data.u16(offset));
            rule.effects.extend(indexes.filter(|&index| index != u16::MAX).map(Effect::ChangeIpSet));
        }
        (b"LOG" | b"NFLOG" | b"TRACE" | b"AUDIT", _) => rule.effects.push(Effect::Observe),
        (
            b"CT" | b"TCPMSS" | b"CHECKSUM" | b"DSCP" | b"TOS" | b"TTL" | b"HL" | b"CLASSIFY" | b"SECMARK",
            _,
        ) => {
            rule.effects.push(Effect::Unknown(name_from(name)));
        }
        _ => return None,
    }
    Some(())
}

/// Where the `SET` target keeps the indexes of the sets that it adds to, deletes from and maps by.
pub(crate) fn set_target_offsets(revision: u8) -> &'static [usize] {
    match revision {
        0 => &[0, 32],
        1 | 2 => &[0, 4],
        _ => &[0, 4, 8],
    }
}

/// Only one address and one port are modelled, not ranges.
fn dnat(family: Family, revision: u8, data: Struct<'_>) -> Option<Action> {
    let width = if family == Family::V4 { 4 } else { 16 };
    let (flags, first, last, ports) = if revision == 0 { (4, 8, 12, 16) } else { (0, 4, 20, 36) };
    let (flags, address) = (data.u32(flags)?, data.slice(first, width)?);
    let port = data.u16(ports)?;
    (flags & 1 != 0 && address == data.slice(last, width)? && port == data.u16(ports + 2)?).then_some(())?;
    let address: IpAddr = address_from(address)?;
    Some(Action::Dnat { address, port: (flags & 2 != 0).then_some(u16::from_be(port)) })
}
