//! ClientIP affinity: which backend each client keeps, read from one mode and written to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use proxyshift_dataplane::{Plane, routes::Decoded};
use proxyshift_kernel::{
    ipvs_templates,
    nftables::{Batch, Connection, Key},
    ruleset::Value,
    xtables::recent,
};
use proxyshift_model::{Frontend, Handling, Mode, PodTraffic, ServiceMap};

use crate::{Error, Record};

/// A list that cannot be read, as when its endpoint has just gone, has no clients to carry.
pub fn read(plane: Plane, decoded: &Decoded) -> Vec<Record> {
    if decoded.map.routes.values().all(|route| route.affinity.is_none()) {
        return Vec::new();
    }
    if plane.mode == Mode::Ipvs {
        let templates = ipvs_templates::templates().unwrap_or_default().into_iter();
        let records = templates.filter_map(|template| {
            let node_port = Frontend::node_port(plane.family, template.protocol, template.listener.port());
            let on_node = decoded.map.node_port_addresses.include(template.listener.ip());
            let frontend = [Frontend::at(template.listener, template.protocol)]
                .into_iter()
                .chain(on_node.then_some(node_port))
                .find(|known| decoded.map.routes.contains_key(known))?;
            Some(Record { frontend, client: template.client, backend: template.real_server })
        });
        return records.collect();
    }
    // A client can stand in several lists. The one that saw it last is right.
    let mut connection = Connection::open().ok();
    let mut seen: Vec<(u64, Record)> = Vec::new();
    for ((frontend, backend), list) in &decoded.affinity_lists {
        let clients = match (plane.mode, &mut connection) {
            (Mode::Nftables, Some(connection)) => {
                let elements = connection.elements(&plane.nat_table(), list).unwrap_or_default();
                elements
                    .iter()
                    .filter_map(|element| Some((element.address()?, element.expires?.as_millis() as u64)))
                    .collect()
            }
            _ => recent::read(list).unwrap_or_default(),
        };
        seen.extend(
            clients
                .into_iter()
                .map(|(client, when)| (when, Record { frontend: *frontend, client, backend: *backend })),
        );
    }
    seen.sort_by_key(|(when, _)| *when);
    merge(seen.into_iter().map(|(_, record)| record))
}

/// One record for each client of each frontend: the last.
pub fn merge(records: impl IntoIterator<Item = Record>) -> Vec<Record> {
    let latest: BTreeMap<_, _> =
        records.into_iter().map(|record| ((record.frontend, record.client), record)).collect();
    latest.into_values().collect()
}

/// One frontend's part of merged records.
pub(crate) fn of<'a>(records: &'a [Record], frontend: &Frontend) -> &'a [Record] {
    let rest = &records[records.partition_point(|record| record.frontend < *frontend)..];
    &rest[..rest.partition_point(|record| record.frontend == *frontend)]
}

/// A record may stem from the Service's ClusterIP, and must not lead an outside client past a Local policy.
pub(crate) fn may_stay(record: &Record, map: &ServiceMap, node_addresses: &BTreeSet<IpAddr>) -> bool {
    let Some(route) = map.routes.get(&record.frontend).filter(|route| route.affinity.is_some()) else {
        return false;
    };
    let is_pod = matches!(&map.pods, Some(PodTraffic::Sources(all)) if all.iter().any(|range| range.contains(&record.client)));
    let handling = match &route.from_outside {
        _ if node_addresses.contains(&record.client) => &route.from_host,
        outside @ Handling::Forward { .. } if !is_pod => outside,
        _ => &route.from_pod,
    };
    handling.backends().contains(&record.backend)
}

/// Says how many clients keep their backend. IPVS takes no templates from outside.
pub fn write(plane: Plane, decoded: &Decoded, records: &[Record]) -> Result<usize, Error> {
    let mut lists: BTreeMap<&str, BTreeSet<IpAddr>> = BTreeMap::new();
    for Record { frontend, client, backend } in records {
        if let Some(list) = decoded.affinity_lists.get(&(*frontend, *backend)) {
            lists.entry(list).or_default().insert(*client);
        }
    }
    let written = lists.values().map(BTreeSet::len).sum();
    if plane.mode == Mode::Nftables && written > 0 {
        let mut batch = Batch::default();
        let mut table = batch.edit_table(plane.family, &plane.nat_table().name);
        for (set, clients) in lists {
            table.elements(
                set,
                clients.into_iter().map(|client| Key::default().address(client).to(Value::None)),
            );
        }
        Connection::open()?.commit(&mut batch.seal(), None)?;
    } else {
        lists.iter().try_for_each(|(list, clients)| {
            clients.iter().try_for_each(|client| recent::add(list, *client))
        })?;
    }
    Ok(written)
}
