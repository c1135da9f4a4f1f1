//! Turns a rule into nf_tables expressions. Only what our own tables need can be written.

use ipnet::IpNet;
use proxyshift_model::Family;

use super::wire::{self, data, verdict as code};
use crate::{
    Error,
    netlink::{Messages, name_bytes, octets},
    ruleset::{Action, CtStates, Effect, Field, Interface, Lookup, Match, Rule, Test},
};

/// The first of the 32-bit registers.
const FIRST: u32 = 8;
const VERDICT_REGISTER: u32 = 0;
/// Any constant will do. A fixed one keeps a client's backend when the table is written again.
const HASH_SEED: u32 = 0x7073_6866;
const TRANSPORT: u32 = 2;
const FULLY_RANDOM_PORTS: u32 = 0x10;

pub(super) fn rule(list: &mut Messages, family: Family, rule: &Rule) -> Result<(), Error> {
    let mut encoder = Encoder { list, family };
    (rule.matches.iter().try_for_each(|condition| encoder.condition(condition)))
        .and_then(|()| rule.effects.iter().try_for_each(|effect| encoder.effect(effect)))
        .and_then(|()| encoder.action(&rule.action))
        .ok_or(Error::Malformed("how to write one of our own rules"))
}

pub(super) fn verdict<'a>(out: &'a mut Messages, action: &Action) -> &'a mut Messages {
    let number = match action {
        Action::Accept => code::ACCEPT,
        Action::Drop => code::DROP,
        Action::Return => code::RETURN,
        Action::Jump(_) => code::JUMP,
        Action::Goto(_) => code::GOTO,
        _ => code::CONTINUE,
    };
    out.nest(data::VERDICT, |out| {
        action
            .chain()
            .into_iter()
            .fold(out.be32(code::CODE, number as u32), |out, chain| out.name(code::CHAIN, chain))
    })
}

struct Encoder<'a> {
    list: &'a mut Messages,
    family: Family,
}

impl Encoder<'_> {
    fn expression(&mut self, name: &str, arguments: impl FnOnce(&mut Messages) -> &mut Messages) {
        self.list.nest(wire::LIST_ENTRY, |expression| expression.name(1, name).nest(2, arguments));
    }

    fn condition(&mut self, Match { negated, test }: &Match) -> Option<()> {
        let local = u32::from(libc::RTN_LOCAL).to_ne_bytes();
        match test {
            Test::Source(network) => self.network(Field::Source, network, *negated)?,
            Test::Destination(network) => self.network(Field::Destination, network, *negated)?,
            Test::Protocol(number) => {
                self.load(Field::Protocol, FIRST)?;
                self.compare(*negated, &[*number]);
            }
            Test::InInterface(interface) => self.interface(Field::InInterface, interface, *negated)?,
            Test::OutInterface(interface) => self.interface(Field::OutInterface, interface, *negated)?,
            Test::DestinationPort(ports) => {
                let [only] = &ports[..] else { return None };
                (only.start() == only.end()).then_some(())?;
                self.load(Field::DestinationPort, FIRST)?;
                self.compare(*negated, &only.start().to_be_bytes());
            }
            Test::Mark { value, mask } => {
                self.load(Field::Mark, FIRST)?;
                self.bitwise(&mask.to_ne_bytes(), &[0; 4]);
                self.compare(*negated, &value.to_ne_bytes());
            }
            Test::CtState(states) => {
                let (key, bits) =
                    if *states == CtStates::DNAT { (2, 0x20) } else { (0, u32::from(states.0)) };
                self.expression("ct", |out| out.be32(1, FIRST).be32(2, key));
                self.bitwise(&bits.to_ne_bytes(), &[0; 4]);
                self.compare(!negated, &[0; 4]);
            }
            Test::SourceIsLocal | Test::DestinationIsLocal => {
                let end = if *test == Test::SourceIsLocal { 1 } else { 2 };
                self.expression("fib", |out| out.be32(1, FIRST).be32(2, 3).be32(3, end));
                self.compare(*negated, &local);
            }
            // Without a socket the rule ends at the load, so this test cannot be negated.
            Test::HasSocket if !negated => {
                self.expression("socket", |out| out.be32(1, 0).be32(2, FIRST));
                self.compare(false, &[0]);
            }
            Test::TcpFlags { value, mask } => {
                self.expression("payload", |out| {
                    out.be32(1, FIRST).be32(2, TRANSPORT).be32(3, 13).be32(4, 1)
                });
                self.bitwise(&[*mask], &[0]);
                self.compare(*negated, &[*value]);
            }
            Test::InSet(lookup) => self.look_up(lookup, |out| out.be32(5, u32::from(*negated)))?,
            _ => return None,
        }
        Some(())
    }

    fn effect(&mut self, effect: &Effect) -> Option<()> {
        match effect {
            Effect::SetMark { keep, flip } => {
                self.load(Field::Mark, FIRST)?;
                self.bitwise(&keep.to_ne_bytes(), &flip.to_ne_bytes());
                self.expression("meta", |out| out.be32(2, 3).be32(3, FIRST));
            }
            Effect::Trace => {
                const NFTRACE: u32 = 12;
                self.expression("immediate", |out| {
                    out.be32(1, FIRST).nest(2, |out| out.put(data::VALUE, &[1]))
                });
                self.expression("meta", |out| out.be32(2, NFTRACE).be32(3, FIRST));
            }
            Effect::Note(lookup) | Effect::Count(lookup) => {
                const UPDATE: u32 = 1;
                self.load_key(lookup)?;
                self.expression("dynset", |out| {
                    let out = out.name(1, &lookup.set).be32(3, UPDATE).be32(4, FIRST);
                    if matches!(effect, Effect::Count(_)) {
                        out.nest(7, |out| out.name(1, "counter"))
                    } else {
                        out
                    }
                });
            }
            Effect::SetPort(lookup) => {
                const TCP_CHECKSUM: u32 = 16;
                let offset = if lookup.key == [Field::SourcePort] { 0 } else { 2 };
                self.look_up(lookup, |out| out.be32(3, FIRST))?;
                self.expression("payload", |out| {
                    out.be32(5, FIRST)
                        .be32(2, TRANSPORT)
                        .be32(3, offset)
                        .be32(4, 2)
                        .be32(6, 1)
                        .be32(7, TCP_CHECKSUM)
                });
            }
            _ => return None,
        }
        Some(())
    }

    fn action(&mut self, action: &Action) -> Option<()> {
        let (is_v4, address_words) = (self.family == Family::V4, Field::Source.width(self.family) as u32 / 4);
        match action {
            Action::Continue => {}
            Action::Accept | Action::Drop | Action::Return | Action::Jump(_) | Action::Goto(_) => {
                self.expression("immediate", |out| {
                    out.be32(1, VERDICT_REGISTER).nest(2, |out| verdict(out, action))
                });
            }
            Action::VerdictMap(lookup) => self.look_up(lookup, |out| out.be32(3, VERDICT_REGISTER))?,
            Action::DnatMap(lookup) => {
                self.look_up(lookup, |out| out.be32(3, FIRST))?;
                let family = crate::netlink::address_family(self.family).into();
                self.expression("nat", |out| {
                    out.be32(1, 1).be32(2, family).be32(3, FIRST).be32(5, FIRST + address_words)
                });
            }
            Action::Queue(number) => self.expression("queue", |out| out.put(1, &number.to_be_bytes())),
            Action::Masquerade => self.expression("masq", |out| out.be32(1, FULLY_RANDOM_PORTS)),
            // "Port unreachable", in each family's numbering.
            Action::Reject => {
                self.expression("reject", |out| out.be32(1, 0).put(2, &[if is_v4 { 3 } else { 4 }]))
            }
            _ => return None,
        }
        Some(())
    }

    fn load(&mut self, field: Field, register: u32) -> Option<()> {
        let (width, is_v4) = (field.width(self.family) as u32, self.family == Family::V4);
        let mut payload = |base, offset| {
            self.expression("payload", |out| {
                out.be32(1, register).be32(2, base).be32(3, offset).be32(4, width)
            })
        };
        match field {
            Field::Source => payload(1, if is_v4 { 12 } else { 8 }),
            Field::Destination => payload(1, if is_v4 { 16 } else { 24 }),
            Field::SourcePort => payload(TRANSPORT, 0),
            Field::DestinationPort => payload(TRANSPORT, 2),
            Field::Protocol => self.expression("meta", |out| out.be32(1, register).be32(2, 16)),
            Field::Mark => self.expression("meta", |out| out.be32(1, register).be32(2, 3)),
            Field::InInterface => self.expression("meta", |out| out.be32(1, register).be32(2, 6)),
            Field::OutInterface => self.expression("meta", |out| out.be32(1, register).be32(2, 7)),
            Field::OriginalDestination | Field::OriginalPort => {
                let address = if is_v4 { 20 } else { 22 };
                let key = if field == Field::OriginalPort { 12 } else { address };
                self.expression("ct", |out| out.be32(1, register).be32(2, key).put(3, &[0]));
            }
            Field::Number { count, first } => {
                self.expression("numgen", |out| {
                    out.be32(1, register).be32(2, count).be32(3, 1).be32(4, first)
                });
            }
            Field::SourceHash { count, first } => {
                self.load(Field::Source, register)?;
                let length = Field::Source.width(self.family) as u32;
                self.expression("hash", |out| {
                    out.be32(1, register)
                        .be32(2, register)
                        .be32(3, length)
                        .be32(4, count)
                        .be32(5, HASH_SEED)
                        .be32(6, first)
                });
            }
            _ => return None,
        }
        Some(())
    }

    fn look_up(
        &mut self,
        lookup: &Lookup,
        finish: impl FnOnce(&mut Messages) -> &mut Messages,
    ) -> Option<()> {
        self.load_key(lookup)?;
        self.expression("lookup", |out| finish(out.name(1, &lookup.set).be32(2, FIRST)));
        Some(())
    }

    fn load_key(&mut self, lookup: &Lookup) -> Option<()> {
        let mut register = FIRST;
        for &field in &lookup.key {
            self.load(field, register)?;
            register += field.width(self.family).div_ceil(4) as u32;
        }
        Some(())
    }

    fn interface(&mut self, field: Field, interface: &Interface, negated: bool) -> Option<()> {
        let bytes: Vec<u8> = match interface {
            Interface::Named(name) => name_bytes(name).iter().copied().chain([0; 16]).take(16).collect(),
            Interface::Prefix(prefix) => name_bytes(prefix).to_vec(),
            Interface::Index(_) => return None,
        };
        self.load(field, FIRST)?;
        self.compare(negated, &bytes);
        Some(())
    }

    fn network(&mut self, field: Field, network: &IpNet, negated: bool) -> Option<()> {
        (Family::of(network.addr()) == self.family).then_some(())?;
        self.load(field, FIRST)?;
        let mask = octets(network.netmask());
        self.bitwise(&mask, &vec![0; mask.len()]);
        self.compare(negated, &octets(network.network()));
        Some(())
    }

    fn bitwise(&mut self, mask: &[u8], xor: &[u8]) {
        self.expression("bitwise", |out| {
            out.be32(1, FIRST).be32(2, FIRST).be32(3, mask.len() as u32);
            out.nest(4, |out| out.put(data::VALUE, mask)).nest(5, |out| out.put(data::VALUE, xor))
        });
    }

    fn compare(&mut self, negated: bool, value: &[u8]) {
        self.expression("cmp", |out| {
            out.be32(1, FIRST).be32(2, negated.into()).nest(3, |out| out.put(data::VALUE, value))
        });
    }
}
