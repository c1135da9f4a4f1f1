//! Notes where the standby has sent each client of a sticky frontend. It places them by a hash, which would
//! move them once the backends change, and conntrack forgets them within minutes.

use std::time::Duration;

use proxyshift_kernel::{
    Error,
    nftables::{Connection, KeyReader, SetSpec, TableWriter},
    ruleset::{Base, ChainKind, CtStates, Effect, Element, Field, Hook, Rule, Test},
};

use crate::{
    Record, Routes,
    keys::{End, Kind, table_id},
};

const BEFORE_NAT: End = (Field::OriginalDestination, Field::OriginalPort);
const AFTER_DESTINATION_NAT: i32 = -99;
/// The most that a Service may ask for.
const LONGEST_AFFINITY: Duration = Duration::from_secs(86_400);

pub(crate) fn write(table: &mut TableWriter<'_>, kind: Kind) -> Result<(), Error> {
    let sticky = kind.lookup("sticky", BEFORE_NAT, &[]);
    let placed = kind.lookup("placed", BEFORE_NAT, &[Field::Source, Field::Destination]);
    table.set(&sticky.set, SetSpec { key: &sticky.key, ..SetSpec::default() });
    table.set(
        &placed.set,
        SetSpec { key: &placed.key, dynamic: true, timeout: Some(LONGEST_AFFINITY), ..SetSpec::default() },
    );
    let tests = [Test::CtState(CtStates::NEW), Test::CtState(CtStates::DNAT), Test::InSet(sticky)];
    let note =
        [tests.into_iter().fold(Rule { effects: vec![Effect::Note(placed)], ..Rule::default() }, Rule::when)];
    [Hook::Prerouting, Hook::Output].into_iter().try_for_each(|hook| {
        let base = Base::new(ChainKind::Filter, hook, AFTER_DESTINATION_NAT);
        table.chain(&kind.name(&format!("placed-{hook}")), Some(base), &note)
    })
}

/// Those whose affinity has not run out, the latest last.
pub(crate) fn read(routes: &Routes) -> Result<Vec<Record>, Error> {
    let mut found = Vec::new();
    if routes.routes().any(|(_, route)| route.affinity.is_some()) {
        let mut connection = Connection::open()?;
        for (family, kind) in
            routes.families().into_iter().flat_map(|family| Kind::ALL.map(|kind| (family, kind)))
        {
            let record = |element: Element| {
                let mut key = KeyReader(&element.key);
                let (frontend, client, address) =
                    (kind.read(family, &mut key)?, key.address(family)?, key.address(family)?);
                let (route, age) =
                    (routes.route(&frontend)?, LONGEST_AFFINITY.saturating_sub(element.expires?));
                let backend = route.backends().into_iter().find(|backend| backend.ip() == address)?;
                (age.as_secs() < route.affinity?.into())
                    .then_some((age, Record { frontend, client, backend }))
            };
            found.extend(
                connection.elements(&table_id(family), &kind.name("placed"))?.into_iter().filter_map(record),
            );
        }
    }
    found.sort_by_key(|(age, _)| std::cmp::Reverse(*age));
    Ok(found.into_iter().map(|(_, record)| record).collect())
}
