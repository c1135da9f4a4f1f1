//! Writes and removes the tables.

use std::{collections::BTreeMap, net::SocketAddr};

use proxyshift_dataplane::Plane;
use proxyshift_kernel::{
    Error,
    nftables::{Batch, Connection, Holds, Key, SetSpec, TableWriter},
    ruleset::{Action, Element, Field, TableId, Value},
};
use proxyshift_model::{Backend, Family, Frontend, ServiceMap};

use crate::{
    hooks,
    options::{Kind, Options},
    shape::Shape,
};

const TABLE: &str = "proxyshift";
/// kube-proxy's default, for rules that show no other.
const USUAL_MASQUERADE_MARK: u32 = 1 << 14;

fn key(frontend: &Frontend) -> Key {
    frontend
        .ip()
        .into_iter()
        .fold(Key::default(), Key::address)
        .protocol(frontend.protocol)
        .port(frontend.port)
}

fn endpoint(backend: SocketAddr) -> Value {
    Value::Data(Key::default().address(backend.ip()).port(backend.port()).bytes())
}

pub fn table_id(family: Family) -> TableId {
    TableId::new(Backend::Nft, family, TABLE)
}

/// Writes the standby and lets it serve, in one transaction. Packets see the old one or the new.
pub fn serve(maps: &[(Plane, ServiceMap)], options: &Options) -> Result<(), Error> {
    let (mut batch, mut connection) = (Batch::default(), Connection::open()?);
    for family in Family::ALL {
        match maps.iter().find(|(plane, _)| plane.family == family) {
            Some((plane, map)) => write(
                &mut batch.replace_table(family, TABLE, "standby for kube-proxy"),
                *plane,
                map,
                options,
            )?,
            None if connection.table(&table_id(family))?.is_some() => batch.discard_table(&table_id(family)),
            None => {}
        }
    }
    connection.commit(&mut batch.seal(), None)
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

fn write(
    table: &mut TableWriter<'_>,
    plane: Plane,
    map: &ServiceMap,
    options: &Options,
) -> Result<(), Error> {
    let mark = map.masquerade_mark.unwrap_or(USUAL_MASQUERADE_MARK);
    for kind in [Kind::Address, Kind::NodePort] {
        let routes = || map.routes.iter().filter(|(frontend, _)| Kind::of(frontend) == kind);
        let mut define = |role, last, spec: SetSpec<'_>| {
            table.set(&kind.name(role), SetSpec { key: &kind.fields(last), ..spec })
        };
        define("frontends", None, SetSpec { value: Holds::Verdicts, ..SetSpec::default() });
        define(
            "endpoints",
            Some(Field::Number { count: 1, first: 0 }),
            SetSpec { value: Holds::Endpoints, ..SetSpec::default() },
        );
        define("clients", Some(Field::Source), SetSpec { value: Holds::Endpoints, ..SetSpec::default() });
        if routes().any(|(_, route)| route.allowed_sources.is_some()) {
            define("allowed", Some(Field::Source), SetSpec { intervals: true, ..SetSpec::default() });
        }

        let (mut chains, mut frontends, mut endpoints) = (BTreeMap::new(), Vec::new(), Vec::new());
        for (frontend, route) in routes() {
            let (shape, backends) = Shape::of(route, options.masquerade_host);
            let next = kind.name(&format!("pick-{}", chains.len() + 1));
            let chain: &String = chains.entry(shape).or_insert(next);
            frontends.push(key(frontend).to(Value::Verdict(Action::Goto(chain.clone()))));
            endpoints.extend(
                backends
                    .into_iter()
                    .zip(0..)
                    .map(|(backend, index)| key(frontend).number(index).to(endpoint(backend))),
            );
        }
        for (shape, name) in &chains {
            table.chain(name, None, &shape.rules(kind, map.pods.as_ref(), mark))?;
        }
        table.elements(&kind.name("frontends"), frontends);
        table.elements(&kind.name("endpoints"), endpoints);
        table.elements(
            &kind.name("allowed"),
            routes().flat_map(|(frontend, route)| {
                route.allowed_sources.iter().flatten().map(|network| Element {
                    key_end: Some(key(frontend).address(network.broadcast()).bytes()),
                    ..key(frontend).address(network.network()).to(Value::None)
                })
            }),
        );
        let records = options.affinity.iter().filter(|record| {
            Kind::of(&record.frontend) == kind
                && map
                    .routes
                    .get(&record.frontend)
                    .is_some_and(|route| Shape::may_remember(route, record.backend))
        });
        table.elements(
            &kind.name("clients"),
            records.map(|record| key(&record.frontend).address(record.client).to(endpoint(record.backend))),
        );
    }
    hooks::write(table, plane, map, mark, options)
}
