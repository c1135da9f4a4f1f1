use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use proxyshift_model::Family;
use serde::{Deserialize, Serialize};

/// When every match holds, the effects happen and then the action.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// The nf_tables handle. In x_tables, the position in the chain, from 1.
    pub handle: u64,
    pub matches: Vec<Match>,
    pub effects: Vec<Effect>,
    pub action: Action,
    pub comment: Option<String>,
    /// `None` for a rule without a counter.
    pub packets: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub negated: bool,
    pub test: Test,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    Family(Family),
    Source(IpNet),
    Destination(IpNet),
    Protocol(u8),
    SourcePort(Vec<RangeInclusive<u16>>),
    DestinationPort(Vec<RangeInclusive<u16>>),
    InInterface(Interface),
    OutInterface(Interface),
    Mark {
        value: u32,
        mask: u32,
    },
    /// The connection is in any of these states.
    CtState(CtStates),
    SourceIsLocal,
    DestinationIsLocal,
    /// In the ipset with this index. `sources` has bit N set where dimension N + 1 takes the source.
    IpSet {
        index: u16,
        dimensions: u8,
        sources: u8,
    },
    InSet(Lookup),
    /// A local socket would take the packet. Only written, never read.
    HasSocket,
    /// Only written, never read.
    TcpFlags {
        value: u8,
        mask: u8,
    },
    /// True at random.
    Chance,
    /// The source was remembered in this `recent` list in the last so many seconds.
    Recent {
        list: String,
        seconds: u32,
    },
    /// Something that is not modelled, by name.
    Unknown(String),
    /// What the unknown test beside it is about, such as the port that a connection had before its NAT.
    About(Box<Test>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interface {
    Named(String),
    Prefix(String),
    Index(u32),
}

/// Conntrack states, in the bits of the x_tables `conntrack` match.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CtStates(pub u16);

impl CtStates {
    pub const INVALID: CtStates = CtStates(1);
    pub const ESTABLISHED: CtStates = CtStates(1 << 1);
    pub const RELATED: CtStates = CtStates(1 << 2);
    pub const NEW: CtStates = CtStates(1 << 3);
    pub const SNAT: CtStates = CtStates(1 << 6);
    pub const DNAT: CtStates = CtStates(1 << 7);
    pub const UNTRACKED: CtStates = CtStates(1 << 8);

    pub const fn with(self, other: CtStates) -> CtStates {
        CtStates(self.0 | other.0)
    }

    pub fn intersects(self, other: CtStates) -> bool {
        self.0 & other.0 != 0
    }

    /// From the bits of nf_tables and the `state` match, where 64 is "untracked".
    pub(crate) fn from_plain(bits: u32) -> CtStates {
        CtStates((bits & 0xf) as u16 | if bits & 64 != 0 { CtStates::UNTRACKED.0 } else { 0 })
    }
}

/// An nf_tables set, and the packet fields that make its key.
#[derive(Clone, Debug, PartialEq)]
pub struct Lookup {
    pub set: String,
    pub key: Vec<Field>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    SourcePort,
    DestinationPort,
    InInterface,
    OutInterface,
    Mark,
    CtState,
    /// As the connection had them before its NAT. Only written, never read.
    OriginalDestination,
    OriginalPort,
    /// One of `count` numbers from `first` up, at random or in turn.
    Number {
        count: u32,
        first: u32,
    },
    /// The same, but always the same one for one source address. Only written, never read.
    SourceHash {
        count: u32,
        first: u32,
    },
    Unknown,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    /// `mark = mark & keep ^ flip`
    SetMark {
        keep: u32,
        flip: u32,
    },
    /// Adds the packet to a `recent` list or a dynamic set.
    Remember(String),
    /// Adds a key to a dynamic set, or starts its timeout again. Only written, never read.
    Note(Lookup),
    /// The same, and the element counts the packet.
    Count(Lookup),
    /// Changes a TCP port, the map's one key, to what the map gives. Only written, never read.
    SetPort(Lookup),
    Nfacct(String),
    ChangeIpSet(u16),
    NoTrack,
    SetConnmark,
    /// Has nf_tables report each rule that the packet meets. Only written, never read.
    Trace,
    /// Logs or counts.
    Observe,
    /// Changes something that is not modelled, by name.
    Unknown(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Action {
    #[default]
    Continue,
    Accept,
    Drop,
    Reject,
    Return,
    Jump(String),
    Goto(String),
    VerdictMap(Lookup),
    Dnat {
        address: IpAddr,
        port: Option<u16>,
    },
    /// To the address and port that a map gives.
    DnatMap(Lookup),
    /// To this node.
    Redirect,
    /// To the program that listens on this queue. Only written, never read.
    Queue(u16),
    Masquerade,
    Snat,
    /// Something that may end the packet's way and is not modelled, by name.
    Unknown(String),
}

impl Field {
    /// In bytes, before padding.
    pub fn width(self, family: Family) -> usize {
        match self {
            Field::Source | Field::Destination | Field::OriginalDestination if family == Family::V6 => 16,
            Field::InInterface | Field::OutInterface => 16,
            Field::Protocol => 1,
            Field::SourcePort | Field::DestinationPort | Field::OriginalPort => 2,
            _ => 4,
        }
    }
}

impl Action {
    pub fn chain(&self) -> Option<&str> {
        match self {
            Action::Jump(chain) | Action::Goto(chain) => Some(chain),
            _ => None,
        }
    }
}

impl Rule {
    pub fn doing(action: Action) -> Rule {
        Rule { action, ..Rule::default() }
    }

    pub fn when(mut self, test: Test) -> Rule {
        self.require(false, test);
        self
    }

    pub fn unless(mut self, test: Test) -> Rule {
        self.require(true, test);
        self
    }

    pub(crate) fn require(&mut self, negated: bool, test: Test) {
        // Most rules have one test, and a large node has 170,000 rules.
        self.matches.reserve_exact(1);
        self.matches.push(Match { negated, test });
    }

    /// The tests that must hold, leaving out those that must not.
    pub fn required(&self) -> impl Iterator<Item = &Test> {
        self.matches.iter().filter(|condition| !condition.negated).map(|condition| &condition.test)
    }

    /// The nf_tables sets that the rule uses.
    pub fn sets(&self) -> impl Iterator<Item = &str> {
        let tested = self.matches.iter().filter_map(|condition| match &condition.test {
            Test::InSet(lookup) => Some(&*lookup.set),
            _ => None,
        });
        tested.chain(match &self.action {
            Action::VerdictMap(lookup) | Action::DnatMap(lookup) => Some(&*lookup.set),
            _ => None,
        })
    }

    /// The indexes of the ipsets that the rule uses.
    pub fn ipsets(&self) -> impl Iterator<Item = u16> {
        let tested = self.matches.iter().filter_map(|condition| match condition.test {
            Test::IpSet { index, .. } => Some(index),
            _ => None,
        });
        tested.chain(self.effects.iter().filter_map(|effect| match effect {
            Effect::ChangeIpSet(index) => Some(*index),
            _ => None,
        }))
    }

    pub fn nfacct_counters(&self) -> impl Iterator<Item = &str> {
        self.effects.iter().filter_map(|effect| match effect {
            Effect::Nfacct(name) => Some(&**name),
            _ => None,
        })
    }

    /// Whether every part of the rule is modelled.
    pub fn is_understood(&self) -> bool {
        !self.matches.iter().any(|condition| matches!(condition.test, Test::Unknown(_)))
            && !self.effects.iter().any(|effect| matches!(effect, Effect::Unknown(_)))
            && !matches!(self.action, Action::Unknown(_))
    }
}
