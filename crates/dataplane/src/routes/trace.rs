//! Follows one frontend's packets through kube-proxy's chains, for all three kinds of client at once.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxyshift_kernel::{
    Snapshot,
    nftables::{Key, KeyReader},
    ruleset::{Action, CtStates, Effect, Field, Interface, Lookup, Match, Rule, Table, Test, Value},
};
use proxyshift_model::{Client, Frontend, Handling, PodTraffic, printable};

use super::{Decoded, clients::Clients, dispatch::Entry, shapes};
use crate::ipvs_sets::IpvsSets;

/// What the rules did to one frontend's packets.
#[derive(Debug, Default)]
pub(super) struct Treatment {
    pub masqueraded: Clients,
    pub rejected: Clients,
    pub dropped: Clients,
    pub backends: Vec<(SocketAddr, Clients)>,
    pub allowed_sources: Option<BTreeSet<IpNet>>,
    pub affinity: Option<u32>,
}

impl Treatment {
    pub fn forwarding(&self, client: Client) -> Option<Handling> {
        let mut backends: Vec<_> =
            self.backends.iter().filter(|(_, to)| to.has(client)).map(|(backend, _)| *backend).collect();
        backends.sort_unstable();
        backends.dedup();
        (!backends.is_empty())
            .then(|| Handling::Forward { backends, masquerade: self.masqueraded.has(client) })
    }

    pub fn refusal(&self, client: Client) -> Option<Handling> {
        [(self.dropped, Handling::Drop), (self.rejected, Handling::Reject)]
            .into_iter()
            .find_map(|(clients, handling)| clients.has(client).then_some(handling))
    }
}

pub(super) struct Tracer<'a> {
    pub decoded: Decoded,
    snapshot: &'a Snapshot,
    ipsets: IpvsSets,
    address_sets: HashMap<&'a str, HashSet<IpAddr>>,
    shared_maps: HashMap<&'a str, HashMap<&'a [u8], &'a Value>>,
}

/// One frontend on its way.
struct Trip<'a> {
    table: &'a Table,
    frontend: Frontend,
    /// For a NodePort in ipvs mode, the address that it was found at.
    local_address: Option<IpAddr>,
    treatment: Treatment,
    /// The list that the endpoint's chain has just put the client in.
    remembered_in: Option<&'a str>,
    depth: usize,
}

/// Who goes on after a rule.
#[derive(Clone, Copy)]
struct Onward {
    /// To the next rule.
    next: Clients,
    /// Back to the calling chain.
    returned: Clients,
}

/// Whom a rule's tests let through.
struct Admitted {
    clients: Clients,
    /// Only some of their packets: the rest go on to the next rule.
    partly: bool,
}

impl<'a> Tracer<'a> {
    pub fn new(snapshot: &'a Snapshot, decoded: Decoded) -> Tracer<'a> {
        Tracer {
            decoded,
            snapshot,
            ipsets: IpvsSets::new(snapshot),
            address_sets: HashMap::new(),
            shared_maps: HashMap::new(),
        }
    }

    pub fn trace(
        &mut self,
        table: &'a Table,
        frontend: Frontend,
        local_address: Option<IpAddr>,
        clients: Clients,
        entries: impl Iterator<Item = Entry<'a>>,
    ) -> Treatment {
        let mut trip = Trip {
            table,
            frontend,
            local_address,
            treatment: Treatment::default(),
            remembered_in: None,
            depth: 0,
        };
        self.run(&mut trip, entries, clients);
        trip.treatment
    }

    /// Returns the clients that come back without a verdict.
    fn run(
        &mut self,
        trip: &mut Trip<'a>,
        entries: impl Iterator<Item = Entry<'a>>,
        mut clients: Clients,
    ) -> Clients {
        let mut returned = Clients::NONE;
        for entry in entries {
            if clients == Clients::NONE {
                break;
            }
            match self.step(trip, entry, clients) {
                Some(onward) => (clients, returned) = (onward.next, returned.with(onward.returned)),
                None => self.decoded.note_unknown(entry.chain, entry.rule),
            }
        }
        clients.with(returned)
    }

    fn enter(&mut self, trip: &mut Trip<'a>, chain: &'a str, clients: Clients) -> Clients {
        let Some(rules) =
            trip.table.chains.get(chain).and_then(|chain| chain.rules.as_ref()).filter(|_| trip.depth < 8)
        else {
            self.decoded
                .not_understood
                .insert(format!("chain {}, which could not be read", printable(chain)));
            return Clients::NONE;
        };
        trip.depth += 1;
        let back =
            self.run(trip, rules.iter().map(|rule| Entry { chain, rule, action: &rule.action }), clients);
        trip.depth -= 1;
        back
    }

    fn step(&mut self, trip: &mut Trip<'a>, entry: Entry<'a>, clients: Clients) -> Option<Onward> {
        let passed = Onward { next: clients, returned: Clients::NONE };
        // Those whom the source ranges turned away would get a route of their own.
        if trip.depth == 0 && trip.treatment.allowed_sources.is_some() {
            return None;
        }
        if is_hairpin(trip.table, entry) {
            return Some(passed);
        }
        if let Some(allowed) = source_ranges(trip.table, entry) {
            trip.treatment.allowed_sources.get_or_insert_default().extend(allowed);
            // From here on, the clients are those inside the ranges.
            entry.action.chain().map(|target| self.enter(trip, target, clients));
            return Some(passed);
        }
        // In ipvs mode these rules only mark. IPVS takes the packet whichever way they end.
        let is_ipvs = trip.local_address.is_some();
        if trip.depth > 0 && !is_ipvs && !shapes::belongs_in(trip.table, entry.chain, entry.rule) {
            return None;
        }
        let Admitted { clients: taken, partly } = self.admit(trip, entry, clients)?;
        if taken == Clients::NONE {
            return Some(passed);
        }
        for effect in &entry.rule.effects {
            match effect {
                Effect::SetMark { keep, flip }
                    if self.decoded.map.masquerade_mark == Some(*flip) && *keep == !flip =>
                {
                    trip.treatment.masqueraded = trip.treatment.masqueraded.with(taken);
                }
                Effect::Remember(list) => trip.remembered_in = Some(list),
                Effect::Nfacct(_) | Effect::Observe => {}
                Effect::SetConnmark if shapes::is_shared(entry.chain) => {}
                _ => return None,
            }
        }
        let onward = self.act(trip, entry.action, taken)?;
        let next = if partly { clients } else { clients.without(taken).with(onward.next) };
        Some(Onward { next, ..onward })
    }

    fn act(&mut self, trip: &mut Trip<'a>, action: &'a Action, clients: Clients) -> Option<Onward> {
        let mut onward = Onward { next: Clients::NONE, returned: Clients::NONE };
        match action {
            Action::Continue => onward.next = clients,
            Action::Return => onward.returned = clients,
            Action::Accept => {}
            Action::Drop => trip.treatment.dropped = trip.treatment.dropped.with(clients),
            Action::Reject => trip.treatment.rejected = trip.treatment.rejected.with(clients),
            Action::Jump(target) => onward.next = self.enter(trip, target, clients),
            Action::Goto(target) => onward.returned = self.enter(trip, target, clients),
            Action::Dnat { address, port } => {
                let backend = SocketAddr::new(*address, (*port)?);
                trip.treatment.backends.push((backend, clients));
                self.decoded.affinity_lists.extend(
                    trip.remembered_in.take().map(|list| ((trip.frontend, backend), list.to_owned())),
                );
            }
            Action::VerdictMap(lookup) | Action::DnatMap(lookup) => {
                for choice in self.random_choices(trip, lookup)? {
                    match choice {
                        Value::Verdict(Action::Goto(target)) => {
                            (self.enter(trip, target, clients) == Clients::NONE).then_some(())?
                        }
                        Value::Data(value) => {
                            let mut value = KeyReader(value);
                            let backend =
                                SocketAddr::new(value.address(trip.frontend.family())?, value.port()?);
                            trip.treatment.backends.push((backend, clients));
                        }
                        _ => return None,
                    }
                }
            }
            Action::Redirect | Action::Queue(_) | Action::Masquerade | Action::Snat | Action::Unknown(_) => {
                return None;
            }
        }
        Some(onward)
    }

    fn admit(&mut self, trip: &mut Trip<'a>, entry: Entry<'a>, clients: Clients) -> Option<Admitted> {
        let mut admitted = Admitted { clients, partly: false };
        // A packet that has reached a verdict map's element has passed the tests before the lookup.
        let is_element = !std::ptr::eq(entry.action, &entry.rule.action);
        for Match { negated, test } in entry.rule.matches.iter().filter(|_| !is_element) {
            let affinity = shapes::affinity(trip.table, test);
            // ipvs mode's one use of `physdev` only decides which rule ends the chain.
            let undecided =
                matches!((test, entry.action), (Test::Unknown(name), Action::Accept) if name == "physdev");
            if affinity.is_some() || undecided || *test == Test::Chance {
                (!shapes::only_marks(entry.rule)).then_some(())?;
                trip.treatment.affinity = affinity.or(trip.treatment.affinity);
                admitted.partly = true;
                continue;
            }
            let holds = self.holds_for(trip, test)?;
            admitted.clients =
                if *negated { admitted.clients.without(holds) } else { admitted.clients.and(holds) };
        }
        Some(admitted)
    }

    fn holds_for(&mut self, trip: &Trip<'a>, test: &'a Test) -> Option<Clients> {
        let Trip { frontend, table, .. } = *trip;
        let address = frontend.ip().or(trip.local_address);
        Some(match test {
            Test::Protocol(number) => Clients::when(*number == frontend.protocol.number()),
            Test::DestinationPort(ranges) => {
                Clients::when(ranges.iter().any(|range| range.contains(&frontend.port)))
            }
            Test::Destination(network) => {
                Clients::when(address.is_some_and(|address| network.contains(&address)))
            }
            Test::DestinationIsLocal => Clients::when(frontend.ip().is_none()),
            Test::CtState(CtStates::NEW) => Clients::ALL,
            Test::SourceIsLocal => Clients::HOST,
            Test::Source(network) if network.addr().is_loopback() => Clients::NONE,
            Test::Source(network) => self.pods_are(PodTraffic::Sources(vec![*network]))?,
            Test::InInterface(Interface::Named(name)) => {
                self.pods_are(PodTraffic::Interface(name.clone()))?
            }
            Test::InInterface(Interface::Prefix(name)) => {
                self.pods_are(PodTraffic::InterfacePrefix(name.clone()))?
            }
            Test::InInterface(Interface::Index(index)) => {
                let link = self.snapshot.links.items().iter().find(|link| link.index == *index)?;
                self.pods_are(PodTraffic::Interface(link.name.clone()))?
            }
            Test::InSet(lookup) if lookup.key == [Field::Source] => {
                self.pods_are(PodTraffic::Sources(table.sets.get(&lookup.set)?.networks()?))?
            }
            Test::InSet(lookup) if lookup.key == [Field::Destination] => {
                let set =
                    table.sets.get(&lookup.set).filter(|set| !set.intervals && set.elements.is_some())?;
                let addresses = || set.elements().iter().filter_map(|element| element.address()).collect();
                let members = self.address_sets.entry(&lookup.set).or_insert_with(addresses);
                Clients::when(address.is_some_and(|address| members.contains(&address)))
            }
            Test::IpSet { index, sources, .. } => {
                let member = self.ipsets.contains(self.snapshot.ipset_at(*index)?, address?, frontend)?;
                // Only the host sends from a Service's address.
                Clients::when(member).and(if sources & 1 == 0 { Clients::ALL } else { Clients::HOST })
            }
            _ => return None,
        })
    }

    /// kube-proxy has one test for pods. A second one is something else, and not understood.
    fn pods_are(&mut self, test: PodTraffic) -> Option<Clients> {
        (*self.decoded.map.pods.get_or_insert_with(|| test.clone()) == test).then_some(Clients::POD)
    }

    /// What a map gives for `numgen random mod N`, if it has each of the N choices.
    fn random_choices(&mut self, trip: &Trip<'a>, lookup: &'a Lookup) -> Option<Vec<&'a Value>> {
        let (frontend, elements) = (trip.frontend, trip.table.sets.get(&lookup.set)?.elements());
        let by_key = || elements.iter().map(|element| (&element.key[..], &element.value)).collect();
        let [ref fields @ .., Field::Number { count, first: 0 }] = lookup.key[..] else { return None };
        let (map, prefix): (&HashMap<_, _>, _) = match fields {
            [] if elements.len() == count as usize => (&by_key(), Key::default()),
            [Field::Destination, Field::Protocol, Field::DestinationPort] => (
                self.shared_maps.entry(&lookup.set).or_insert_with(by_key),
                Key::default().address(frontend.ip()?).protocol(frontend.protocol).port(frontend.port),
            ),
            _ => return None,
        };
        (0..count).map(|index| map.get(&prefix.clone().number(index).bytes()[..]).copied()).collect()
    }
}

/// An endpoint's chain marks the packets that the endpoint itself sent.
fn is_hairpin(table: &Table, entry: Entry<'_>) -> bool {
    let [Match { negated: false, test: Test::Source(source) }] = &entry.rule.matches[..] else {
        return false;
    };
    let leads_to_source =
        |rule: &Rule| matches!(rule.action, Action::Dnat { address, .. } if IpNet::from(address) == *source);
    shapes::only_marks(entry.rule) && table.rules(entry.chain).iter().any(leads_to_source)
}

/// iptables mode lets each allowed range on in a `KUBE-FW-` chain; nftables mode drops all others.
fn source_ranges(table: &Table, entry: Entry<'_>) -> Option<Vec<IpNet>> {
    let rules = table.rules(entry.chain);
    let lets_on = entry.chain.starts_with("KUBE-FW-")
        && entry.action.chain().is_some_and(|target| target.starts_with("KUBE-EXT-"))
        && rules.iter().all(|rule| rule.action == *entry.action || rule.action == Action::Continue);
    // With two such rules, a client would have to be in both.
    let drops = entry.chain.starts_with("firewall-") && *entry.action == Action::Drop && rules.len() == 1;
    shapes::changes_nothing(entry.rule).then_some(())?;
    match &entry.rule.matches[..] {
        [] if lets_on => {
            let everyone =
                if table.id.family.ip()? == proxyshift_model::Family::V4 { "0.0.0.0/0" } else { "::/0" };
            Some(vec![everyone.parse().ok()?])
        }
        [Match { negated, test }] if (lets_on && !negated) || (drops && *negated) => match test {
            Test::Source(network) => Some(vec![*network]),
            Test::InSet(lookup) if lookup.key == [Field::Source] => table.sets.get(&lookup.set)?.networks(),
            _ => None,
        },
        _ => None,
    }
}
