//! Writes, changes and removes the tables.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
};

use proxyshift_kernel::{
    Error,
    nftables::{Batch, Connection, Holds, Key, SetSpec, TableWriter},
    ruleset::{Action, Element, Field, TableId, Value},
};
use proxyshift_model::{Backend, Family, Frontend, Route, ServiceMap};

use crate::{
    Options, Record, Routes, affinity, hooks,
    keys::{DESTINATION, Kind, TABLE, key, table_id},
    placements,
    shape::Shape,
};

/// The sets in which a frontend has elements.
const ROLES: [&str; 5] = ["frontends", "endpoints", "allowed", "sticky", "clients"];

type Elements = [Vec<Element>; ROLES.len()];

/// The standby in the kernel, with what it takes to change one frontend there.
pub struct Tables {
    /// It stays open, because closing one waits until the kernel has freed what it deleted.
    connection: Connection,
    options: Options,
    chains: BTreeMap<(Family, Kind, Shape), String>,
    clients: BTreeMap<Frontend, Vec<Element>>,
    closed: BTreeMap<Family, BTreeSet<IpAddr>>,
}

/// Of one set.
#[derive(Default)]
struct Edit {
    removed: Vec<Element>,
    added: Vec<Element>,
    /// Endpoints that a packet on its way may still draw.
    surplus: Vec<Element>,
}

impl Tables {
    /// Writes the standby and lets it serve, in one transaction. Packets see the old one or the new.
    pub fn write(routes: &Routes, options: Options) -> Result<Tables, Error> {
        let (mut batch, connection) = (Batch::default(), Connection::open()?);
        let mut tables = Tables {
            connection,
            options,
            chains: BTreeMap::new(),
            clients: BTreeMap::new(),
            closed: BTreeMap::new(),
        };
        for family in Family::ALL {
            let Some((plane, map)) = routes.maps.iter().find(|(plane, _)| plane.family == family) else {
                tables.connection.table(&table_id(family))?.inspect(|table| batch.discard_table(&table.id));
                continue;
            };
            let mut table = batch.replace_table(family, TABLE, "standby for kube-proxy");
            for kind in Kind::ALL {
                define(&mut table, kind, "frontends", &[], Holds::Verdicts);
                define(
                    &mut table,
                    kind,
                    "endpoints",
                    &[Field::Number { count: 1, first: 0 }],
                    Holds::Endpoints,
                );
            }
            let precedence = routes.precedence.iter().find(|known| known.family == family);
            hooks::write(&mut table, *plane, map, precedence, &tables.options)?;
            tables.closed.extend(hooks::closes_addresses(*plane, map).then(|| (family, BTreeSet::new())));
            let all = map.routes.keys().map(|frontend| (frontend, None));
            tables.edit(&mut table, family, map, &routes.affinity, all)?;
        }
        tables.connection.commit(&mut batch.seal(), None).map(|()| tables)
    }

    /// Writes what `routes` now has for the frontends that were routed as in `before`.
    pub(crate) fn change(
        &mut self,
        routes: &Routes,
        before: &BTreeMap<Frontend, Option<Route>>,
    ) -> Result<(), Error> {
        let (mut batch, mut later) = (Batch::default(), Batch::default());
        for (family, map) in routes.maps.iter().map(|(plane, map)| (plane.family, map)) {
            let own = before.iter().filter(|(frontend, _)| frontend.family() == family);
            let own = own.map(|(frontend, route)| (frontend, route.as_ref()));
            for (set, surplus) in
                self.edit(&mut batch.edit_table(family, TABLE), family, map, &routes.affinity, own)?
            {
                later.edit_table(family, TABLE).remove_elements(&set, surplus);
            }
        }
        let mut batches = [batch, later].into_iter().filter(|batch| !batch.is_empty());
        batches.try_for_each(|batch| self.connection.commit(&mut batch.seal(), None))
    }

    /// False once something has flushed one.
    pub(crate) fn exist(&mut self, routes: &Routes) -> Result<bool, Error> {
        let mut families = routes.families().into_iter();
        families.try_fold(true, |all, family| Ok(all && self.connection.table(&table_id(family))?.is_some()))
    }

    /// Gives each set's surplus.
    fn edit<'a>(
        &mut self,
        table: &mut TableWriter<'_>,
        family: Family,
        map: &ServiceMap,
        records: &[Record],
        before: impl Iterator<Item = (&'a Frontend, Option<&'a Route>)>,
    ) -> Result<Vec<(String, Vec<Element>)>, Error> {
        let (mut edits, mut backends) = (BTreeMap::<_, Edit>::new(), BTreeSet::new());
        for (frontend, old) in before {
            let new = map.routes.get(frontend);
            let mut then = self.elements(table, map, frontend, old, &[])?;
            let now = self.elements(table, map, frontend, new, affinity::of(records, frontend))?;
            let ([.., old_clients], [.., clients]) = (&mut then, &now);
            *old_clients = self.clients.remove(frontend).unwrap_or_default();
            self.clients.extend((!clients.is_empty()).then(|| (*frontend, clients.clone())));
            for (role, (then, now)) in ROLES.into_iter().zip(then.into_iter().zip(now)) {
                edits.entry((Kind::of(frontend), role)).or_default().replace(then, now, role == "endpoints");
            }
            backends.extend(new.into_iter().flat_map(Route::backends).map(|backend| backend.ip()));
        }
        hooks::add_hairpins(table, backends);
        if let Some(closed) = self.closed.get_mut(&family).filter(|closed| **closed != map.closed_addresses) {
            hooks::close_addresses(table, closed, &map.closed_addresses);
            closed.clone_from(&map.closed_addresses);
        }
        let write = |((kind, role), edit): ((Kind, &str), Edit)| {
            table.remove_elements(&kind.name(role), edit.removed);
            table.elements(&kind.name(role), edit.added);
            (kind.name(role), edit.surplus)
        };
        Ok(edits.into_iter().map(write).collect())
    }

    fn elements(
        &mut self,
        table: &mut TableWriter<'_>,
        map: &ServiceMap,
        frontend: &Frontend,
        route: Option<&Route>,
        records: &[Record],
    ) -> Result<Elements, Error> {
        let Some(route) = route else { return Ok(Elements::default()) };
        let (shape, backends) = Shape::of(route, self.options.masquerade_host);
        let chain = self.chain(table, map, frontend, shape)?;
        let ranges = route.allowed_sources.iter().flatten().map(|network| Element {
            key_end: Some(key(frontend).address(network.broadcast()).bytes()),
            ..key(frontend).address(network.network()).to(Value::None)
        });
        let staying =
            records.iter().filter(|record| affinity::may_stay(record, map, &self.options.node_addresses));
        Ok([
            vec![key(frontend).to(Value::Verdict(Action::Goto(chain)))],
            backends
                .into_iter()
                .zip(0..)
                .map(|(backend, index)| key(frontend).number(index).to(endpoint(backend)))
                .collect(),
            ranges.collect(),
            Vec::from_iter(shape.sticky.then(|| key(frontend).to(Value::None))),
            staying.map(|record| key(frontend).address(record.client).to(endpoint(record.backend))).collect(),
        ])
    }

    /// Writes it if it is the first of its shape. Sets that need more of the kernel come with their first use.
    fn chain(
        &mut self,
        table: &mut TableWriter<'_>,
        map: &ServiceMap,
        frontend: &Frontend,
        shape: Shape,
    ) -> Result<String, Error> {
        let (family, kind) = (frontend.family(), Kind::of(frontend));
        if let Some(name) = self.chains.get(&(family, kind, shape)) {
            return Ok(name.clone());
        }
        let mut others =
            self.chains.keys().filter(|other| (other.0, other.1) == (family, kind)).map(|other| other.2);
        if shape.restricted && !others.clone().any(|other| other.restricted) {
            let allowed = kind.lookup("allowed", DESTINATION, &[Field::Source]);
            table.set(&allowed.set, SetSpec { key: &allowed.key, intervals: true, ..SetSpec::default() });
        }
        let name = kind.name(&format!("pick-{}", others.clone().count() + 1));
        if shape.sticky && !others.any(|other| other.sticky) {
            define(table, kind, "clients", &[Field::Source], Holds::Endpoints);
            placements::write(table, kind)?;
        }
        table.chain(&name, None, &shape.rules(kind, map.pods.as_ref(), hooks::masquerade_mark(map)))?;
        self.chains.insert((family, kind, shape), name.clone());
        Ok(name)
    }
}

impl Edit {
    fn replace(&mut self, then: Vec<Element>, now: Vec<Element>, keeps_surplus: bool) {
        let mut then: HashMap<_, _> =
            then.into_iter().map(|element| (element.key.clone(), element)).collect();
        for element in now {
            let old = then.remove(&element.key);
            if old.as_ref() != Some(&element) {
                self.removed.extend(old);
                self.added.push(element);
            }
        }
        if keeps_surplus { &mut self.surplus } else { &mut self.removed }.extend(then.into_values());
    }
}

fn define(table: &mut TableWriter<'_>, kind: Kind, role: &str, more: &[Field], value: Holds) {
    let lookup = kind.lookup(role, DESTINATION, more);
    table.set(&lookup.set, SetSpec { key: &lookup.key, value, ..SetSpec::default() });
}

fn endpoint(backend: SocketAddr) -> Value {
    Value::Data(Key::default().address(backend.ip()).port(backend.port()).bytes())
}

/// Those in which the kernel has a standby.
pub fn families() -> Result<Vec<Family>, Error> {
    let (mut connection, mut families) = (Connection::open()?, Vec::new());
    for family in Family::ALL {
        families.extend(connection.table(&table_id(family))?.map(|_| family));
    }
    Ok(families)
}

pub fn remove() -> Result<(), Error> {
    remove_tables(&mut Connection::open()?, TABLE)
}

/// Removes our tables of this name, in whichever families they exist.
pub fn remove_tables(connection: &mut Connection, name: &str) -> Result<(), Error> {
    let mut batch = Batch::default();
    for table in Family::ALL.map(|family| TableId::new(Backend::Nft, family, name)) {
        if connection.table(&table)?.is_some() {
            batch.discard_table(&table);
        }
    }
    if batch.is_empty() { Ok(()) } else { connection.commit(&mut batch.seal(), None) }
}
