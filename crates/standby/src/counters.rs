//! The witness's table. It counts what clients ask of each frontend before any filter, and the answers
//! after all of them, and decides nothing. A packet that is dropped leaves no conntrack entry to go by.

use ipnet::IpNet;
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{
    nftables::{Batch, Connection, KeyReader, SetSpec, TableWriter},
    ruleset::{Action, Base, ChainKind, Effect, Field, Hook, Interface, Rule, TableId, Test, Value},
};
use proxyshift_model::{Backend, Client, Counts, Family, Protocol};

use crate::{
    Error,
    keys::{DESTINATION, Kind, key},
};

pub(crate) const WITNESS_TABLE: &str = "proxyshift-witness";
const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

/// The table goes with this, also when the process is killed, so it needs no journal.
pub struct Counters {
    connection: Connection,
    families: Vec<Family>,
}

impl Counters {
    /// For the running kube-proxy's frontends. One that comes later has no past to be compared with.
    pub fn start(assessment: &Assessment, pod_ranges: &[IpNet]) -> Result<Counters, Error> {
        let (mut batch, mut counters) =
            (Batch::default(), Counters { connection: Connection::open()?, families: Vec::new() });
        for plane in assessment.serving() {
            let frontends = assessment.frontends(plane);
            if frontends.is_empty() || counters.families.contains(&plane.family) {
                continue;
            }
            let mut table = batch.own_table(plane.family, WITNESS_TABLE);
            for kind in Kind::ALL {
                let (known, counts) = (
                    kind.lookup("frontends", DESTINATION, &[]),
                    kind.lookup("counts", DESTINATION, &[tag(Client::Pod, false)]),
                );
                table.set(&known.set, SetSpec { key: &known.key, ..SetSpec::default() });
                table.set(&counts.set, SetSpec { key: &counts.key, dynamic: true, ..SetSpec::default() });
                table.elements(
                    &known.set,
                    frontends.iter().filter(|one| Kind::of(one) == kind).map(|one| key(one).to(Value::None)),
                );
            }
            let pods = Vec::from_iter(
                pod_ranges.iter().copied().filter(|range| Family::of(range.addr()) == plane.family),
            );
            [Hook::Prerouting, Hook::Output, Hook::Postrouting, Hook::Input]
                .into_iter()
                .try_for_each(|hook| count_at(&mut table, hook, &pods))?;
            counters.families.push(plane.family);
        }
        counters.connection.commit(&mut batch.seal(), None)?;
        Ok(counters)
    }

    pub fn read(&mut self) -> Result<Counts, Error> {
        let mut counts = Counts::new();
        for (&family, kind) in self.families.iter().flat_map(|family| Kind::ALL.map(|kind| (family, kind))) {
            for element in self
                .connection
                .elements(&TableId::new(Backend::Nft, family, WITNESS_TABLE), &kind.name("counts"))?
            {
                let mut key = KeyReader(&element.key);
                let Some((frontend, tag)) = kind.read(family, &mut key).zip(key.number()) else { continue };
                let count =
                    counts.entry((frontend, Client::ALL[tag as usize / 2 % Client::ALL.len()])).or_default();
                *if tag % 2 == 1 { &mut count.answered } else { &mut count.asked } = element.packets;
            }
        }
        Ok(counts)
    }
}

/// A constant, as part of a key.
fn tag(client: Client, is_answer: bool) -> Field {
    Field::Number { count: 1, first: 2 * client as u32 + u32::from(is_answer) }
}

fn count_at(
    table: &mut TableWriter<'_>,
    hook: Hook,
    pod_ranges: &[IpNet],
) -> Result<(), proxyshift_kernel::Error> {
    let (is_answer, is_hosts) =
        (matches!(hook, Hook::Postrouting | Hook::Input), matches!(hook, Hook::Output | Hook::Input));
    let loopback = Interface::Named("lo".into());
    let (end, flags, priority, is_local, is_looped, is_pod): (_, _, _, _, _, fn(IpNet) -> Test) =
        match is_answer {
            true => (
                (Field::Source, Field::SourcePort),
                SYN | ACK,
                Base::LAST,
                Test::SourceIsLocal,
                Test::OutInterface(loopback),
                Test::Destination,
            ),
            false => (
                DESTINATION,
                SYN,
                Base::FIRST,
                Test::DestinationIsLocal,
                Test::InInterface(loopback),
                Test::Source,
            ),
        };
    // Nearly every packet leaves by this rule.
    let is_tcp = Test::Protocol(Protocol::Tcp.number());
    let mut rules = vec![
        Rule::doing(Action::Return).when(is_tcp).unless(Test::TcpFlags { value: flags, mask: SYN | ACK }),
    ];
    rules.extend((!is_hosts).then(|| Rule::doing(Action::Return).when(is_looped)));
    for kind in Kind::ALL {
        let count = |client| Rule {
            effects: vec![Effect::Count(kind.lookup("counts", end, &[tag(client, is_answer)]))],
            ..Rule::doing(Action::Accept)
        };
        let pods =
            pod_ranges.iter().filter(|_| !is_hosts).map(|&range| count(Client::Pod).when(is_pod(range)));
        let name = kind.name(&format!("count-{hook}"));
        table.chain(
            &name,
            None,
            &Vec::from_iter(pods.chain([count(if is_hosts { Client::Host } else { Client::Outside })])),
        )?;
        let known = Rule::doing(Action::Goto(name)).when(Test::InSet(kind.lookup("frontends", end, &[])));
        rules.push(if kind == Kind::NodePort { known.when(is_local.clone()) } else { known });
    }
    table.chain(&hook.to_string(), Some(Base::new(ChainKind::Filter, hook, priority)), &rules)
}
