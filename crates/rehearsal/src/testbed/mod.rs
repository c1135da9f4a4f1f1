//! A twin, and all that is done to it.

mod api;
mod objects;
mod packet;
mod proxy;
mod wire;

use std::{collections::BTreeSet, path::Path, time::Duration};

pub use objects::Objects;
pub use proxy::{Refusal, Start, run_command};
use proxyshift_dataplane::{Assessment, Object, Owned, Summary, catalogue};
use proxyshift_kernel::{
    Scope, Snapshot, ipvs, links,
    ruleset::{Action, Rule, TableId, Test},
    twin::{Image, Inside, Twin},
};
use proxyshift_kube_proxy::Listening;
use proxyshift_model::{Observation, Protocol};
use socket2::{Domain, Socket, Type};

use self::wire::Wire;
use crate::{Error, Fate, Fates, Flow, verdict::Trace};

/// A twin's connections take room in the kernel's one hash table, and ports in its own.
const FLOWS_BETWEEN_FLUSHES: usize = 256;

pub struct Testbed<'a> {
    pub twin: Twin,
    host_root: &'a Path,
    listeners: Vec<Socket>,
}

/// When to stop trying a flow: after so many connections a backend that bring no new fate.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Misses a backend once in 400 times.
    Glance,
    /// Once in ten billion. It also finds balancing that other programs do.
    Thorough,
}

/// Also the per-Service chains, of which a twin has few.
struct Everything;

impl Scope for Everything {
    fn wants_rules(&self, _: &TableId, _: &str) -> bool {
        true
    }

    fn wants_elements(&self, table: &TableId, set: &str) -> bool {
        Summary.wants_elements(table, set)
    }

    fn wants_members(&self, ipset: &str) -> bool {
        catalogue::ipset(ipset).is_some()
    }
}

impl<'a> Testbed<'a> {
    pub fn build(
        image: &Image,
        listeners: &BTreeSet<Listening>,
        host_root: &'a Path,
    ) -> Result<Testbed<'a>, Error> {
        let mut testbed = Testbed { twin: Twin::build(image)?, host_root, listeners: Vec::new() };
        testbed.listen(listeners)?;
        Ok(testbed)
    }

    /// In place of all that listened before.
    pub fn listen(&mut self, listeners: &BTreeSet<Listening>) -> Result<(), Error> {
        self.listeners.clear();
        let open = |Listening { protocol, address, .. }: &Listening| {
            let kind = if *protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
            let socket = Socket::new(Domain::for_address(*address), kind, None).ok()?;
            // Connections from the scene before may still hold the port.
            socket.set_reuse_address(*protocol == Protocol::Tcp).ok()?;
            // The node's default may have changed since its listener opened.
            let _ = socket.set_only_v6(false);
            // IPv4 sorts first, so a port that it has taken is left to it.
            let bind = || socket.bind(&(*address).into());
            bind().or_else(|_| socket.set_only_v6(true).and_then(|()| bind())).ok()?;
            (*protocol == Protocol::Udp || socket.listen(i32::MAX).is_ok()).then_some(socket)
        };
        self.listeners = self.twin.enter(|_| Ok::<_, Error>(listeners.iter().filter_map(open).collect()))?;
        Ok(())
    }

    /// Only for a thread that is inside.
    pub fn assess(&self, _: &Inside<'_>, observation: &Observation) -> Assessment {
        Assessment::of(Snapshot::read(self.host_root, &Everything), observation, &[])
    }

    /// Unhooks what `goes`. Chains and sets that nothing leads to decide nothing, and may stay.
    pub fn remove(
        &self,
        observation: &Observation,
        goes: impl Fn(&Owned) -> bool + Sync,
    ) -> Result<(), Error> {
        self.twin.enter(|twin| {
            let assessment = self.assess(twin, observation);
            let going: Vec<&Object> =
                assessment.owned.iter().filter(|owned| goes(owned)).map(|owned| &owned.object).collect();
            for table in assessment.snapshot.tables() {
                let jumps = going.iter().filter_map(|object| match object {
                    Object::Jump { table: id, chain, handle, .. } if *id == table.id => {
                        Some((&**chain, *handle))
                    }
                    _ => None,
                });
                twin.delete_rules(&table.id, &jumps.collect::<Vec<_>>())?;
            }
            for object in going {
                match object {
                    Object::Table { table } => twin.delete_table(table)?,
                    Object::VirtualServer { listener } => ipvs::Connection::open()?.delete([*listener])?,
                    Object::Link => assessment
                        .snapshot
                        .link(catalogue::IPVS_LINK)
                        .into_iter()
                        .try_for_each(links::delete)?,
                    _ => {}
                }
            }
            Ok(())
        })
    }

    /// Has kube-proxy's rules spread every client over all backends, so that one client can try them all.
    pub fn forget_affinity(&self, observation: &Observation) -> Result<(), Error> {
        let is_sticky = |rule: &&Rule| {
            let remembers = |test: &Test| match test {
                Test::InSet(lookup) => lookup.set.starts_with("affinity-"),
                other => matches!(other, Test::Recent { .. }),
            };
            rule.action != Action::Continue && rule.required().any(remembers)
        };
        self.twin.enter(|twin| {
            let assessment = self.assess(twin, observation);
            for table in assessment.snapshot.tables() {
                let chains =
                    table.chains.iter().filter(|(name, _)| catalogue::is_per_service(&table.id, name));
                let rules = chains.flat_map(|(name, chain)| {
                    chain.rules().iter().filter(is_sticky).map(|rule| (&**name, rule.handle))
                });
                twin.delete_rules(&table.id, &rules.collect::<Vec<_>>())?;
            }
            for (server, _) in assessment
                .virtual_servers()
                .filter(|(server, own)| *own && (server.flags != 0 || server.scheduler != "rr"))
            {
                let mut connection = ipvs::Connection::open()?;
                connection.delete([server.listener])?;
                connection.create([&ipvs::VirtualServer {
                    flags: 0,
                    scheduler: "rr".into(),
                    ..server.clone()
                }])?;
            }
            Ok(())
        })
    }

    pub fn outcomes<'f>(
        &self,
        flows: impl Iterator<Item = &'f Flow> + Send,
        effort: Effort,
    ) -> Result<Vec<Fates>, Error> {
        self.twin.enter(|twin| {
            let (mut wire, mut outcomes) = (Wire::open(twin)?, Vec::new());
            for flow in flows {
                if outcomes.len() % FLOWS_BETWEEN_FLUSHES == 0 {
                    twin.forget_connections()?;
                }
                outcomes.push(outcome(&mut wire, flow, effort));
            }
            Ok(outcomes)
        })
    }

    /// The rules that a connection meets on its way to each fate.
    pub fn trace(&self, wanted: &[(&Flow, &Fate)]) -> Result<Vec<Trace>, Error> {
        self.twin.enter(|twin| {
            let snapshot = Snapshot::read(self.host_root, &Everything);
            let (mut wire, mut tracer) = (Wire::open(twin)?, twin.tracer(&snapshot)?);
            twin.forget_connections()?;
            let trace = |&(flow, fate): &(&Flow, &Fate)| {
                wire.patience = Effort::Glance.patience();
                for _ in 0..Effort::Thorough.tries(flow) {
                    let (found, hits) = (wire.connect(flow), tracer.hits()?);
                    if found == *fate {
                        return Ok(Trace::new(&snapshot, hits));
                    }
                }
                Ok(Trace::default())
            };
            wanted.iter().map(trace).collect()
        })
    }
}

impl Effort {
    fn tries(self, flow: &Flow) -> usize {
        match (self, flow.backends) {
            (Effort::Glance, ..=1) => 0,
            (Effort::Glance, backends) => 6 * backends,
            (Effort::Thorough, backends) => 23 * backends.max(1),
        }
    }

    /// Spent only on the host's packets to itself that vanish, once a flow. Too little makes a false block.
    fn patience(self) -> Duration {
        Duration::from_millis(if self == Effort::Glance { 20 } else { 2000 })
    }
}

fn outcome(wire: &mut Wire<'_>, flow: &Flow, effort: Effort) -> Fates {
    let (mut outcome, mut quiet) = (Fates::default(), 0);
    wire.patience = effort.patience();
    loop {
        quiet = if outcome.0.insert(wire.connect(flow)) { 0 } else { quiet + 1 };
        // One backend alone may be another program's choice among several.
        let has_all = flow.backends > 1 && !outcome.fails() && outcome.0.len() >= flow.backends;
        if quiet >= effort.tries(flow) || (has_all && effort == Effort::Glance) {
            return outcome;
        }
    }
}
