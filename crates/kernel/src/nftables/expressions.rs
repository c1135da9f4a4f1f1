//! Turns an nf_tables rule, which is a program over registers, into tests and an action.

use ipnet::IpNet;
use proxyshift_model::Family;

use super::{
    objects,
    wire::{data, rule},
};
use crate::{
    netlink::{Attrs, address_from, c_text, name_from},
    ruleset::{Action, CtStates, Effect, Field, Interface, Lookup, Rule, TableFamily, Test},
    xtables::extensions,
};

pub(crate) fn rule(family: TableFamily, attributes: Attrs<'_>) -> Rule {
    let mut decoder = Decoder {
        family: family.ip(),
        registers: Vec::new(),
        connmark: Field::Unknown,
        rule: Rule::default(),
    };
    for (kind, value) in attributes.iter() {
        match kind {
            rule::HANDLE => decoder.rule.handle = value.try_into().map_or(0, u64::from_be_bytes),
            rule::USERDATA => decoder.rule.comment = comment(value).or(decoder.rule.comment.take()),
            rule::EXPRESSIONS => {
                for expression in Attrs(value).entries() {
                    let name = c_text(expression.bytes(1).unwrap_or_default());
                    if decoder.step(name, expression.nested(2)).is_none() {
                        decoder.rule.require(false, Test::Unknown(name_from(name)));
                    }
                }
            }
            _ => {}
        }
    }
    decoder.rule
}

/// User data is a run of type, length and value; type 0 is the comment.
fn comment(mut userdata: &[u8]) -> Option<String> {
    loop {
        let (&[kind, length], rest) = userdata.split_first_chunk()?;
        let (value, rest) = rest.split_at_checked(length.into())?;
        if kind == 0 {
            return Some(String::from_utf8_lossy(c_text(value)).into_owned());
        }
        userdata = rest;
    }
}

/// What a register holds.
#[derive(Clone)]
enum Content<'a> {
    Field(Field),
    /// As the connection has it, before or after its NAT.
    Tracked(Field),
    Family,
    InIndex,
    OutIndex,
    CtStatus,
    SourceType,
    DestinationType,
    Constant(&'a [u8]),
    Mapped(Lookup),
}

#[derive(Clone)]
struct Register<'a> {
    /// In 32-bit words, whichever of the two numberings named it.
    position: u32,
    content: Content<'a>,
    /// `content & mask ^ xor`
    bitwise: Option<(&'a [u8], &'a [u8])>,
}

struct Decoder<'a> {
    family: Option<Family>,
    registers: Vec<Register<'a>>,
    /// What this rule has put in the connection's mark.
    connmark: Field,
    rule: Rule,
}

const UNKNOWN: Content<'static> = Content::Field(Field::Unknown);

impl<'a> Decoder<'a> {
    /// `None` for an expression that is not modelled.
    fn step(&mut self, name: &[u8], args: Attrs<'a>) -> Option<()> {
        let value = |kind| args.nested(kind).bytes(data::VALUE);
        match name {
            b"payload" | b"meta" | b"ct" if args.be32(1).is_none() => self.write_to_packet(name, args),
            b"payload" => {
                self.store(args.be32(1)?, self.payload(args.be32(2)?, args.be32(3)?, args.be32(4)?))
            }
            b"meta" => self.store(args.be32(1)?, meta(args.be32(2)?)),
            b"ct" => {
                let content = match args.be32(2)? {
                    0 => Content::Field(Field::CtState),
                    2 => Content::CtStatus,
                    3 => Content::Field(self.connmark),
                    8 | 19 | 21 => Content::Tracked(Field::Source),
                    9 | 20 | 22 => Content::Tracked(Field::Destination),
                    12 => Content::Tracked(Field::DestinationPort),
                    _ => UNKNOWN,
                };
                self.store(args.be32(1)?, content);
            }
            b"fib" => {
                let content = match (args.be32(2)?, args.be32(3)?) {
                    (3, 1) => Content::SourceType,
                    (3, 2) => Content::DestinationType,
                    _ => UNKNOWN,
                };
                self.store(args.be32(1)?, content);
            }
            b"numgen" if args.be32(4).unwrap_or(0) == 0 => {
                self.store(args.be32(1)?, Content::Field(Field::Number { count: args.be32(2)?, first: 0 }));
            }
            b"immediate" => match args.nested(2).bytes(data::VERDICT) {
                Some(verdict) => self.rule.action = objects::verdict(Attrs(verdict)),
                None => self.store(args.be32(1)?, Content::Constant(value(2)?)),
            },
            b"bitwise" => {
                let source = self.take(args.be32(1)?).filter(|source| source.bitwise.is_none())?;
                let bitwise = Some((value(4)?, value(5)?));
                self.store(args.be32(2)?, source.content);
                self.registers.last_mut()?.bitwise = bitwise;
            }
            b"cmp" => {
                let register = self.take(args.be32(1)?)?;
                let (operator, value) = (args.be32(2)?, value(3)?);
                self.compare(&register, operator, value)
                    .or_else(|| self.note_subject(register, value, value))?;
            }
            b"range" => {
                let register = self.take(args.be32(1)?).filter(|register| register.bitwise.is_none())?;
                let (first, last) = (value(3)?, value(4)?);
                match be16(first)
                    .zip(be16(last))
                    .and_then(|(first, last)| port_test(&register.content, first, last))
                {
                    Some(test) => self.rule.require(args.be32(2)? != 0, test),
                    None => self.note_subject(register, first, last)?,
                }
            }
            b"lookup" => {
                if let [Register { content: Content::Tracked(field), .. }] = self.registers[..] {
                    let lookup = Lookup { set: args.name(1)?, key: vec![field] };
                    self.rule.require(false, Test::About(Box::new(Test::InSet(lookup))));
                }
                let lookup = Lookup { set: args.name(1)?, key: self.take_key(args.be32(2)?) };
                match args.be32(3) {
                    None => self.rule.require(args.be32(5).unwrap_or(0) & 1 != 0, Test::InSet(lookup)),
                    Some(0) => self.rule.action = Action::VerdictMap(lookup),
                    Some(register) => self.store(register, Content::Mapped(lookup)),
                }
            }
            b"dynset" => {
                self.take_key(args.be32(4)?);
                self.rule.effects.push(Effect::Remember(args.name(1)?));
                // With an expression, such as a limit, it is also a test.
                args.bytes(7).or(args.bytes(10)).is_none().then_some(())?;
            }
            b"nat" => self.rule.action = self.nat(args).unwrap_or_else(|| Action::Unknown("dnat".to_owned())),
            b"masq" => self.rule.action = Action::Masquerade,
            b"redir" => self.rule.action = Action::Redirect,
            b"reject" => self.rule.action = Action::Reject,
            b"queue" | b"tproxy" | b"fwd" | b"synproxy" => {
                self.rule.action = Action::Unknown(name_from(name))
            }
            b"counter" => self.rule.packets = args.be64(2),
            b"log" => self.rule.effects.push(Effect::Observe),
            b"objref" if args.be32(1) == Some(1) => self.rule.effects.push(Effect::Observe),
            b"notrack" => self.rule.effects.push(Effect::NoTrack),
            b"match" => extensions::add_match(
                &mut self.rule,
                self.family,
                args.bytes(1)?,
                args.be32(2)? as u8,
                args.bytes(3)?,
            ),
            b"target" => {
                let (name, revision) = (args.bytes(1)?, args.be32(2)? as u8);
                extensions::add_target(&mut self.rule, self.family, name, revision, args.bytes(3)?);
            }
            _ => {
                // It may have written to any register.
                self.registers.clear();
                return None;
            }
        }
        Some(())
    }

    /// For a comparison that is not modelled, and so always `None`. A range of addresses is known by its first.
    fn note_subject(&mut self, register: Register<'_>, first: &[u8], last: &[u8]) -> Option<()> {
        let (Content::Field(field) | Content::Tracked(field)) = register.content else { return None };
        let family = self.family.unwrap_or(if first.len() > 4 { Family::V6 } else { Family::V4 });
        let network = || network(family, first, register.bitwise.map(|(mask, _)| mask));
        let subject = match field {
            Field::Source => Test::Source(network()?),
            Field::Destination => Test::Destination(network()?),
            other => port_test(&Content::Field(other), be16(first)?, be16(last)?)?,
        };
        self.rule.require(false, Test::About(Box::new(subject)));
        None
    }

    fn store(&mut self, register: u32, content: Content<'a>) {
        self.take(register);
        self.registers.push(Register { position: position(register), content, bitwise: None });
    }

    fn take(&mut self, register: u32) -> Option<Register<'a>> {
        let index = self.registers.iter().position(|held| held.position == position(register))?;
        Some(self.registers.remove(index))
    }

    /// A concatenation is loaded into consecutive registers, just before its use.
    fn take_key(&mut self, first: u32) -> Vec<Field> {
        let mut parts: Vec<_> =
            self.registers.extract_if(.., |held| held.position >= position(first)).collect();
        parts.sort_by_key(|part| part.position);
        let field = |part: Register<'_>| match (part.content, part.bitwise) {
            (Content::Field(field), None) => field,
            _ => Field::Unknown,
        };
        parts.into_iter().map(field).collect()
    }

    fn payload(&self, base: u32, offset: u32, length: u32) -> Content<'a> {
        const NETWORK: u32 = 1;
        const TRANSPORT: u32 = 2;
        Content::Field(match (base, self.family, offset, length) {
            (NETWORK, Some(Family::V4), 12, ..=4) | (NETWORK, Some(Family::V6), 8, ..=16) => Field::Source,
            (NETWORK, Some(Family::V4), 16, ..=4) | (NETWORK, Some(Family::V6), 24, ..=16) => {
                Field::Destination
            }
            (NETWORK, Some(Family::V4), 9, 1) | (NETWORK, Some(Family::V6), 6, 1) => Field::Protocol,
            (TRANSPORT, _, 0, 2) => Field::SourcePort,
            (TRANSPORT, _, 2, 2) => Field::DestinationPort,
            _ => Field::Unknown,
        })
    }

    fn write_to_packet(&mut self, name: &[u8], args: Attrs<'a>) {
        let effect = match (name, args.be32(2)) {
            (b"meta", Some(3)) => args.be32(3).and_then(|register| self.take(register)).and_then(set_mark),
            (b"ct", Some(3)) => {
                self.connmark = match args.be32(4).map(|register| self.take_key(register)).as_deref() {
                    Some(&[number @ Field::Number { .. }]) => number,
                    _ => Field::Unknown,
                };
                Some(Effect::SetConnmark)
            }
            _ => None,
        };
        self.registers.clear();
        self.rule.effects.push(effect.unwrap_or_else(|| Effect::Unknown(format!("set {}", name_from(name)))));
    }

    fn compare(&mut self, register: &Register<'_>, operator: u32, value: &[u8]) -> Option<()> {
        if operator > 1 {
            let port = be16(value).filter(|_| register.bitwise.is_none())?;
            let (first, last) = match operator {
                2 => (0, port.checked_sub(1)?),
                3 => (0, port),
                4 => (port.checked_add(1)?, u16::MAX),
                _ => (port, u16::MAX),
            };
            self.rule.require(false, port_test(&register.content, first, last)?);
            return Some(());
        }
        let mut negated = operator == 1;
        let mask = match register.bitwise {
            Some((mask, xor)) => Some(xor.iter().all(|&byte| byte == 0).then_some(mask)?),
            None => None,
        };
        let test = match (&register.content, mask) {
            (Content::Field(Field::Source), _) => Test::Source(network(self.family?, value, mask)?),
            (Content::Field(Field::Destination), _) => Test::Destination(network(self.family?, value, mask)?),
            (Content::Field(Field::Mark), _) => {
                Test::Mark { value: ne32(value)?, mask: mask.map_or(Some(!0), ne32)? }
            }
            (Content::Field(Field::CtState), None) => Test::CtState(CtStates::from_plain(ne32(value)?)),
            (Content::Field(Field::CtState) | Content::CtStatus, Some(mask)) if ne32(value)? == 0 => {
                negated = !negated;
                Test::CtState(match (&register.content, ne32(mask)?) {
                    (Content::CtStatus, 0x10) => CtStates::SNAT,
                    (Content::CtStatus, 0x20) => CtStates::DNAT,
                    (Content::CtStatus, _) => return None,
                    (_, states) => CtStates::from_plain(states),
                })
            }
            (_, Some(_)) => return None,
            (Content::Field(Field::Protocol), _) => Test::Protocol(*value.first()?),
            (Content::Field(Field::InInterface), _) => Test::InInterface(interface(value)),
            (Content::Field(Field::OutInterface), _) => Test::OutInterface(interface(value)),
            (Content::InIndex, _) => Test::InInterface(Interface::Index(ne32(value)?)),
            (Content::OutIndex, _) => Test::OutInterface(Interface::Index(ne32(value)?)),
            (Content::SourceType, _) if ne32(value)? == u32::from(libc::RTN_LOCAL) => Test::SourceIsLocal,
            (Content::DestinationType, _) if ne32(value)? == u32::from(libc::RTN_LOCAL) => {
                Test::DestinationIsLocal
            }
            (Content::Family, _) => {
                let family = TableFamily::from_number(*value.first()?)?.ip()?;
                self.family = self.family.or((!negated).then_some(family));
                Test::Family(family)
            }
            (other, _) => port_test(other, be16(value)?, be16(value)?)?,
        };
        self.rule.require(negated, test);
        Some(())
    }

    fn nat(&mut self, args: Attrs<'a>) -> Option<Action> {
        if args.be32(1)? == 0 {
            return Some(Action::Snat);
        }
        let is_range = |first, last| args.be32(last).is_some_and(|last| Some(last) != args.be32(first));
        (!is_range(3, 4) && !is_range(5, 6)).then_some(())?;
        let port = args.be32(5).map(|register| self.take(register).map(|held| held.content));
        match (self.take(args.be32(3)?)?.content, port) {
            (Content::Constant(address), None) => {
                Some(Action::Dnat { address: address_from(address)?, port: None })
            }
            (Content::Constant(address), Some(Some(Content::Constant(port)))) => {
                Some(Action::Dnat { address: address_from(address)?, port: Some(be16(port)?) })
            }
            // The port follows the address in the map's value, so no register was stored for it.
            (Content::Mapped(lookup), Some(None)) => Some(Action::DnatMap(lookup)),
            _ => None,
        }
    }
}

/// Registers 1 to 4 have 128 bits each; 8 to 23 name the same memory in 32-bit words.
fn position(register: u32) -> u32 {
    if register <= 4 { register * 4 } else { register - 4 }
}

fn meta(key: u32) -> Content<'static> {
    match key {
        3 => Content::Field(Field::Mark),
        4 => Content::InIndex,
        5 => Content::OutIndex,
        6 => Content::Field(Field::InInterface),
        7 => Content::Field(Field::OutInterface),
        15 => Content::Family,
        16 => Content::Field(Field::Protocol),
        _ => UNKNOWN,
    }
}

fn set_mark(source: Register<'_>) -> Option<Effect> {
    match (source.content, source.bitwise) {
        (Content::Constant(mark), None) => Some(Effect::SetMark { keep: 0, flip: ne32(mark)? }),
        (Content::Field(Field::Mark), Some((keep, flip))) => {
            Some(Effect::SetMark { keep: ne32(keep)?, flip: ne32(flip)? })
        }
        _ => None,
    }
}

fn port_test(content: &Content<'_>, first: u16, last: u16) -> Option<Test> {
    match content {
        Content::Field(Field::SourcePort) => Some(Test::SourcePort(vec![first..=last])),
        Content::Field(Field::DestinationPort) => Some(Test::DestinationPort(vec![first..=last])),
        _ => None,
    }
}

/// A prefix of whole bytes is compared by loading only those.
fn network(family: Family, value: &[u8], mask: Option<&[u8]>) -> Option<IpNet> {
    let width = if family == Family::V4 { 4 } else { 16 };
    let widened = |bytes: &[u8]| {
        let mut whole = [0; 16];
        whole.get_mut(..bytes.len())?.copy_from_slice(bytes);
        address_from(&whole[..width])
    };
    IpNet::with_netmask(widened(value)?, widened(mask.or([0xff; 16].get(..value.len()))?)?).ok()
}

fn interface(value: &[u8]) -> Interface {
    if value.contains(&0) { Interface::Named(name_from(value)) } else { Interface::Prefix(name_from(value)) }
}

fn be16(bytes: &[u8]) -> Option<u16> {
    bytes.first_chunk().copied().map(u16::from_be_bytes)
}

fn ne32(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}
