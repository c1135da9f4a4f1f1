//! Rules as people read them in reports: close to `nft`'s words, with outside text escaped.

use std::{
    fmt::{self, Display, Formatter},
    ops::RangeInclusive,
};

use proxyshift_model::{Backend, Protocol, printable};

use super::{Action, CtStates, Effect, Hook, Interface, Match, Rule, TableFamily, TableId, Test};

impl Display for TableFamily {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Display for Hook {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl TableId {
    /// The program that shows this table, such as `ip6tables-legacy`.
    pub fn program(&self) -> &'static str {
        match (self.backend, self.family, self.is_iptables()) {
            (Backend::Legacy, TableFamily::Ip6, _) => "ip6tables-legacy",
            (Backend::Legacy, ..) => "iptables-legacy",
            (Backend::Nft, TableFamily::Ip6, true) => "ip6tables-nft",
            (Backend::Nft, _, true) => "iptables-nft",
            (Backend::Nft, _, false) => "nft",
        }
    }
}

impl Display for TableId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.program() {
            "nft" => write!(f, "nft {} {}", self.family, printable(&self.name)),
            program => write!(f, "{program} {}", printable(&self.name)),
        }
    }
}

impl Display for Rule {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut words: Vec<String> = self.matches.iter().map(Match::to_string).collect();
        words.extend(self.effects.iter().map(Effect::to_string));
        if self.action != Action::Continue || words.is_empty() {
            words.push(self.action.to_string());
        }
        words.extend(self.comment.iter().map(|comment| format!("comment \"{comment}\"")));
        f.write_str(&printable(&words.join(" ")))
    }
}

impl Display for Match {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (subject, value) = match &self.test {
            Test::Family(family) => ("family", family.to_string()),
            Test::Source(network) => ("saddr", network.to_string()),
            Test::Destination(network) => ("daddr", network.to_string()),
            Test::Protocol(number) => (
                "protocol",
                Protocol::from_number(*number).map_or(number.to_string(), |known| known.to_string()),
            ),
            Test::SourcePort(ranges) => ("sport", ports(ranges)),
            Test::DestinationPort(ranges) => ("dport", ports(ranges)),
            Test::InInterface(interface) => ("iif", interface.to_string()),
            Test::OutInterface(interface) => ("oif", interface.to_string()),
            Test::Mark { value, mask } => ("mark", format!("{value:#x}/{mask:#x}")),
            Test::CtState(states) => ("ct state", states.to_string()),
            Test::SourceIsLocal => ("saddr", "local".to_owned()),
            Test::DestinationIsLocal => ("daddr", "local".to_owned()),
            Test::IpSet { .. } => ("in", "ipset".to_owned()),
            Test::InSet(lookup) => ("in", format!("@{}", lookup.set)),
            Test::HasSocket => ("has", "socket".to_owned()),
            Test::TcpFlags { value, mask } => ("tcp flags", format!("{value:#x}/{mask:#x}")),
            Test::Chance => ("at", "random".to_owned()),
            Test::Recent { list, .. } => ("recent", list.clone()),
            Test::Unknown(name) => ("match", format!("<{name}>")),
            Test::About(test) => ("about", Match { negated: false, test: (**test).clone() }.to_string()),
        };
        write!(f, "{subject} {}{value}", if self.negated { "!= " } else { "" })
    }
}

fn ports(ranges: &[RangeInclusive<u16>]) -> String {
    let range = |range: &RangeInclusive<u16>| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    };
    ranges.iter().map(range).collect::<Vec<_>>().join(",")
}

impl Display for Interface {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Interface::Named(name) => f.write_str(&printable(name)),
            Interface::Prefix(prefix) => write!(f, "{}*", printable(prefix)),
            Interface::Index(index) => write!(f, "#{index}"),
        }
    }
}

impl Display for CtStates {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let names = [
            (CtStates::INVALID, "invalid"),
            (CtStates::ESTABLISHED, "established"),
            (CtStates::RELATED, "related"),
            (CtStates::NEW, "new"),
            (CtStates::SNAT, "snat"),
            (CtStates::DNAT, "dnat"),
            (CtStates::UNTRACKED, "untracked"),
        ];
        let present = names.into_iter().filter(|(state, _)| self.intersects(*state)).map(|(_, name)| name);
        f.write_str(&present.collect::<Vec<_>>().join(","))
    }
}

impl Display for Effect {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Effect::SetMark { keep, flip } => write!(f, "set mark {flip:#x}/{:#x}", !keep),
            Effect::Remember(list) => write!(f, "remember {list}"),
            Effect::Note(lookup) | Effect::Count(lookup) => write!(f, "update @{}", lookup.set),
            Effect::SetPort(lookup) => write!(f, "set port to @{}", lookup.set),
            Effect::Nfacct(name) => write!(f, "nfacct {name}"),
            Effect::ChangeIpSet(_) => f.write_str("change ipset"),
            Effect::NoTrack => f.write_str("notrack"),
            Effect::SetConnmark => f.write_str("connmark"),
            Effect::Trace => f.write_str("trace"),
            Effect::Observe => f.write_str("log"),
            Effect::Unknown(name) => write!(f, "<{name}>"),
        }
    }
}

impl Display for Action {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Action::Jump(chain) => write!(f, "jump {chain}"),
            Action::Goto(chain) => write!(f, "goto {chain}"),
            Action::VerdictMap(lookup) => write!(f, "vmap @{}", lookup.set),
            Action::Dnat { address, port: None } => write!(f, "dnat to {address}"),
            Action::Dnat { address, port: Some(port) } => {
                write!(f, "dnat to {}", std::net::SocketAddr::new(*address, *port))
            }
            Action::DnatMap(lookup) => write!(f, "dnat to @{}", lookup.set),
            Action::Unknown(name) => write!(f, "<{name}>"),
            plain => f.write_str(&format!("{plain:?}").to_lowercase()),
        }
    }
}
