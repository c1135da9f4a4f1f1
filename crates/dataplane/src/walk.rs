//! Follows an imagined packet through anyone's rules.
//!
//! A test that cannot be decided is taken not to match, and what it would have led to is noted.

use std::{collections::BTreeSet, net::IpAddr, ops::RangeInclusive};

use proxyshift_kernel::{
    Snapshot,
    nftables::Key,
    ruleset::{Action, CtStates, Effect, Element, Field, Interface, Lookup, Rule, Table, Test, Value},
};
use proxyshift_model::{Family, Protocol};

/// Deeper than the kernel lets nf_tables go.
const DEEPEST: usize = 32;

/// `None` is "could be anything".
#[derive(Clone, Debug, PartialEq)]
pub struct Packet {
    pub family: Family,
    pub state: CtStates,
    pub source: Option<IpAddr>,
    pub destination: Option<IpAddr>,
    pub protocol: Option<Protocol>,
    pub port: Option<u16>,
    pub mark: Option<u32>,
    pub in_interface: Option<String>,
    pub out_interface: Option<String>,
    pub from_local: Option<bool>,
    pub to_local: Option<bool>,
}

impl Packet {
    pub fn new(family: Family, state: CtStates) -> Packet {
        Packet {
            family,
            state,
            source: None,
            destination: None,
            protocol: None,
            port: None,
            mark: None,
            in_interface: None,
            out_interface: None,
            from_local: None,
            to_local: None,
        }
    }
}

/// A rule that the packet met, and what it does to it.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    pub chain: &'a str,
    pub rule: &'a Rule,
    pub action: &'a Action,
}

/// What becomes of a packet in one base chain.
#[derive(Debug, Default)]
pub struct Fate<'a> {
    /// The rule that ends its way. Without one, the chain's policy does.
    pub end: Option<Step<'a>>,
    pub dropped: bool,
    /// The RETURN that takes it out of the base chain itself.
    pub returned: Option<Step<'a>>,
    /// Rules before that which would end its way if their undecided tests match.
    pub maybe: Vec<Step<'a>>,
    /// Rules that change, or may change, its marks or tracking.
    pub effects: Vec<Step<'a>>,
}

impl Fate<'_> {
    pub fn may_be_accepted(&self) -> bool {
        !self.dropped || self.maybe.iter().any(|step| !matches!(step.action, Action::Drop | Action::Reject))
    }
}

/// Walks from `base`, as if the rules that `skip` picks were not there.
pub fn walk<'a>(
    snapshot: &'a Snapshot,
    table: &'a Table,
    base: &'a str,
    packet: &Packet,
    skip: &dyn Fn(&str, &Rule) -> bool,
) -> Fate<'a> {
    let mut walker = Walker {
        snapshot,
        table,
        packet: packet.clone(),
        skip,
        fate: Fate::default(),
        explored: BTreeSet::new(),
    };
    let end = walker.chain(base, true, 0);
    let policy_drops =
        table.chains.get(base).and_then(|chain| chain.base).is_some_and(|base| base.drops_by_default);
    let dropped = end.map_or(policy_drops, |step| matches!(step.action, Action::Drop | Action::Reject));
    Fate { end, dropped, ..walker.fate }
}

struct Walker<'a, 'b> {
    snapshot: &'a Snapshot,
    table: &'a Table,
    packet: Packet,
    skip: &'b dyn Fn(&str, &Rule) -> bool,
    fate: Fate<'a>,
    /// Chains already searched for what may happen; once is enough.
    explored: BTreeSet<&'a str>,
}

impl<'a> Walker<'a, '_> {
    fn chain(&mut self, chain: &'a str, certain: bool, depth: usize) -> Option<Step<'a>> {
        if depth > DEEPEST || (!certain && !self.explored.insert(chain)) {
            return None;
        }
        let mut may_have_returned = None;
        for rule in self.table.rules(chain).iter().filter(|rule| !(self.skip)(chain, rule)) {
            let verdicts = rule
                .matches
                .iter()
                .map(|condition| self.holds(&condition.test).map(|holds| holds != condition.negated));
            let matches = all(verdicts);
            if matches == Some(false) {
                continue;
            }
            self.apply_effects(Step { chain, rule, action: &rule.action }, certain && matches.is_some());
            for (action, sure) in self.actions(rule) {
                let (step, sure) = (Step { chain, rule, action }, sure && matches.is_some());
                let end = match action {
                    Action::Continue | Action::VerdictMap(_) => continue,
                    Action::Return if !sure => {
                        may_have_returned.get_or_insert(step);
                        continue;
                    }
                    Action::Return => {
                        self.fate.returned = self.fate.returned.or((depth == 0).then_some(step));
                        return None;
                    }
                    Action::Jump(target) | Action::Goto(target) => {
                        self.chain(target, certain && sure, depth + 1)
                    }
                    _ => Some(step),
                };
                match end {
                    Some(end) if sure && !matches!(end.action, Action::Unknown(_)) => {
                        self.fate.maybe.extend(may_have_returned.filter(|_| certain));
                        return Some(end);
                    }
                    None if sure && matches!(action, Action::Goto(_)) => return None,
                    end => self.fate.maybe.extend(end),
                }
            }
        }
        None
    }

    fn apply_effects(&mut self, step: Step<'a>, certain: bool) {
        for effect in &step.rule.effects {
            if let Effect::SetMark { keep, flip } = effect {
                self.packet.mark = self.packet.mark.filter(|_| certain).map(|mark| mark & keep ^ flip);
            }
            if matches!(effect, Effect::SetMark { .. } | Effect::SetConnmark | Effect::NoTrack) {
                self.fate.effects.push(step);
            }
        }
    }

    /// What a rule may do, and whether that is sure. A verdict map offers several things.
    fn actions(&self, rule: &'a Rule) -> Vec<(&'a Action, bool)> {
        let Action::VerdictMap(lookup) = &rule.action else { return vec![(&rule.action, true)] };
        let Some(set) = self.table.sets.get(&lookup.set) else { return Vec::new() };
        let verdict = |element: &'a Element| {
            let last = element.key_end.as_ref().unwrap_or(&element.key);
            let fits = if set.intervals && element.key_end.is_none() {
                None
            } else {
                self.key_within(lookup, &element.key, last)
            };
            match &element.value {
                Value::Verdict(action) if fits != Some(false) => Some((action, fits.is_some())),
                _ => None,
            }
        };
        set.elements().iter().filter_map(verdict).collect()
    }

    fn holds(&self, test: &Test) -> Option<bool> {
        let packet = &self.packet;
        let in_ranges =
            |ranges: &[RangeInclusive<u16>], port| ranges.iter().any(|range| range.contains(&port));
        Some(match test {
            Test::Family(family) => *family == packet.family,
            Test::Source(network) => network.contains(&packet.source?),
            Test::Destination(network) if network.addr().is_multicast() => false,
            Test::Destination(network)
                if network.addr().is_loopback() && packet.from_local == Some(false) =>
            {
                false
            }
            Test::Destination(network) => network.contains(&packet.destination?),
            // Whatever it is, a Service's packet is not ICMP.
            Test::Protocol(number) => {
                Protocol::from_number(*number).map_or(Some(false), |known| Some(known == packet.protocol?))?
            }
            // Clients' ports are not among the well-known ones.
            Test::SourcePort(ranges) => ranges.iter().all(|range| *range.end() < 1024).then_some(false)?,
            Test::DestinationPort(ranges) => in_ranges(ranges, packet.port?),
            Test::InInterface(interface) => {
                self.crosses(interface, &packet.in_interface, packet.from_local)?
            }
            Test::OutInterface(interface) => {
                self.crosses(interface, &packet.out_interface, packet.to_local)?
            }
            Test::Mark { value, mask } => packet.mark? & mask == *value,
            Test::CtState(states) => states.intersects(packet.state),
            Test::SourceIsLocal => packet.from_local?,
            Test::DestinationIsLocal => packet.to_local?,
            Test::InSet(lookup) => {
                let ranges = self.table.sets.get(&lookup.set)?.ranges()?;
                !all(ranges
                    .iter()
                    .map(|(first, last)| self.key_within(lookup, first, last).map(|within| !within)))?
            }
            Test::IpSet { .. } | Test::HasSocket | Test::Chance | Test::Recent { .. } | Test::Unknown(_) => {
                return None;
            }
        })
    }

    /// Without the interface's name, this much is known: it is not loopback, nor Docker's own bridge.
    fn crosses(&self, interface: &Interface, name: &Option<String>, local: Option<bool>) -> Option<bool> {
        match name {
            Some(name) => Some(self.is_interface(interface, name)),
            None if *interface == Interface::Named("docker0".into()) => Some(false),
            None => (local == Some(false) && self.is_interface(interface, "lo")).then_some(false),
        }
    }

    fn is_interface(&self, interface: &Interface, name: &str) -> bool {
        match interface {
            Interface::Named(wanted) => name == wanted,
            Interface::Prefix(prefix) => name.starts_with(prefix),
            Interface::Index(index) => self.snapshot.link(name).is_some_and(|link| link.index == *index),
        }
    }

    /// Compares the packet's key with a range of a set, field by field.
    fn key_within(&self, lookup: &Lookup, first: &[u8], last: &[u8]) -> Option<bool> {
        let (mut offset, mut verdicts) = (0, Vec::new());
        for field in &lookup.key {
            (*field != Field::Unknown).then_some(())?;
            let (width, value) = (field.width(self.packet.family), self.field(*field));
            let (first, last) = (first.get(offset..offset + width)?, last.get(offset..offset + width)?);
            verdicts.push(value.map(|value| first <= &value[..] && &value[..] <= last));
            offset += width.next_multiple_of(4);
        }
        all(verdicts.into_iter())
    }

    /// A field's bytes in a key, if they are known.
    fn field(&self, field: Field) -> Option<Vec<u8>> {
        let packet = &self.packet;
        let name = |name: &Option<String>| Some(name.as_ref()?.bytes().chain([0; 16]).take(16).collect());
        match field {
            Field::Source => Some(Key::default().address(packet.source?).bytes()),
            Field::Destination => Some(Key::default().address(packet.destination?).bytes()),
            Field::Protocol => Some(vec![packet.protocol?.number()]),
            Field::DestinationPort => Some(packet.port?.to_be_bytes().to_vec()),
            Field::InInterface => name(&packet.in_interface),
            Field::OutInterface => name(&packet.out_interface),
            Field::Mark => Some(packet.mark?.to_ne_bytes().to_vec()),
            Field::CtState => Some(u32::from(packet.state.0 & 0xf).to_ne_bytes().to_vec()),
            Field::SourcePort | Field::Number { .. } | Field::SourceHash { .. } | Field::Unknown => None,
        }
    }
}

/// "And" over true, false and unknown.
fn all(verdicts: impl Iterator<Item = Option<bool>>) -> Option<bool> {
    let mut result = Some(true);
    for verdict in verdicts {
        match verdict {
            Some(false) => return Some(false),
            None => result = None,
            Some(true) => {}
        }
    }
    result
}
