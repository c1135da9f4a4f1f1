//! What is left of the standby when a neighbour flushes the ruleset. The kernel spares a table that a process
//! owns, and deletes it with that process, so the standby itself cannot be one.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use proxyshift_kernel::{
    Error,
    nftables::{Batch, Connection, SetSpec},
    ruleset::{Action, Base, ChainKind, CtStates, Hook, Rule, Test, Value},
};
use proxyshift_model::{Family, Frontend, NodePortAddresses, Route};

use crate::{
    Routes, hooks,
    keys::{DESTINATION, Kind, key},
};

pub(crate) const FENCE_TABLE: &str = "proxyshift-fence";
/// Behind IPVS and every filter, so that it meets only what nothing has served.
const LAST: i32 = 200;

/// Drops the handshakes that the node itself would refuse, so that their clients repeat them.
pub(crate) struct Fence {
    connection: Connection,
    addresses: BTreeMap<Family, NodePortAddresses>,
    frontends: BTreeSet<Frontend>,
}

fn addresses(routes: &Routes) -> BTreeMap<Family, NodePortAddresses> {
    routes.maps.iter().map(|(plane, map)| (plane.family, map.node_port_addresses.clone())).collect()
}

/// A translation that changes nothing leaves no trace on the connection, so the fence would drop it.
fn may_be_its_own_backend(frontend: &Frontend, route: &Route) -> bool {
    let is_same = |backend: &SocketAddr| {
        backend.port() == frontend.port && frontend.ip().is_none_or(|address| address == backend.ip())
    };
    route.backends().iter().any(is_same)
}

impl Fence {
    pub fn raise(routes: &Routes) -> Result<Fence, Error> {
        let (mut batch, addresses) = (Batch::default(), addresses(routes));
        for (&family, node_ports) in &addresses {
            let mut table = batch.own_table(family, FENCE_TABLE);
            for known in Kind::ALL.map(|kind| kind.lookup("frontends", DESTINATION, &[])) {
                table.set(&known.set, SetSpec { key: &known.key, ..SetSpec::default() });
            }
            let rules = hooks::for_frontends(&mut table, family, node_ports, |known| {
                Rule::doing(Action::Drop)
                    .when(Test::CtState(CtStates::NEW))
                    .unless(Test::CtState(CtStates::DNAT))
                    .when(Test::InSet(known))
            });
            table.chain("input", Some(Base::new(ChainKind::Filter, Hook::Input, LAST)), &rules)?;
            // With no NAT chain left, the kernel would stop translating the open connections.
            table.chain("keep-nat", Some(Base::new(ChainKind::Nat, Hook::Prerouting, LAST)), &[])?;
        }
        let mut fence = Fence { connection: Connection::open()?, addresses, frontends: BTreeSet::new() };
        fence.connection.commit(&mut batch.seal(), None)?;
        fence.follow(routes, routes.routes().map(|(frontend, _)| frontend)).map(|()| fence)
    }

    pub fn fits(&self, routes: &Routes) -> bool {
        self.addresses == addresses(routes)
    }

    pub fn follow<'a>(
        &mut self,
        routes: &Routes,
        changed: impl Iterator<Item = &'a Frontend>,
    ) -> Result<(), Error> {
        let (mut batch, mut edits) = (Batch::default(), BTreeMap::<_, Vec<_>>::new());
        for frontend in changed {
            let is_routed =
                routes.route(frontend).is_some_and(|route| !may_be_its_own_backend(frontend, route));
            if if is_routed { self.frontends.insert(*frontend) } else { self.frontends.remove(frontend) } {
                let place = (frontend.family(), Kind::of(frontend), is_routed);
                edits.entry(place).or_default().push(key(frontend).to(Value::None));
            }
        }
        for ((family, kind, is_routed), elements) in edits {
            let (mut table, set) = (batch.edit_table(family, FENCE_TABLE), kind.name("frontends"));
            if is_routed { table.elements(&set, elements) } else { table.remove_elements(&set, elements) }
        }
        if batch.is_empty() { Ok(()) } else { self.connection.commit(&mut batch.seal(), None) }
    }
}
