//! Reads the ruleset as deep as a scope asks.

use std::collections::BTreeSet;

use super::{
    Connection,
    listing::Listing,
    objects,
    wire::{self, command},
};
use crate::{
    Error, Scope,
    netlink::{Attrs, Messages, NLM_F_DUMP, body, c_text, name_bytes},
    ruleset::{Rule, Table, TableFamily},
};

pub(crate) fn read_all(connection: &mut Connection, scope: &dyn Scope) -> Result<Vec<Table>, Error> {
    let mut tables =
        connection.collect("list nf_tables tables", &everything(command::GET_TABLE), |payload, found| {
            if let Some(table) = objects::table(payload) {
                found.push((table.id.clone(), body(payload).bytes(wire::table::HANDLE)), table);
            }
        })?;

    let chains = list(connection, command::GET_CHAIN, &tables, objects::chain)?;
    let sets = list(connection, command::GET_SET, &tables, |_, attributes| objects::set(attributes))?;
    for ((table, chains), sets) in tables.iter_mut().zip(chains).zip(sets) {
        table.chains = chains.into_iter().collect();
        table.sets = sets.into_iter().collect();
        let wanted: Vec<String> =
            table.chains.keys().filter(|name| scope.wants_rules(&table.id, name)).cloned().collect();
        for chain in wanted {
            let rules = connection.rules(&table.id, &chain)?;
            load_chain(connection, table, &chain, rules, scope)?;
        }
        // A verdict map that no rule uses still holds on to its chains.
        for (name, set) in
            table.sets.iter_mut().filter(|(_, set)| set.verdicts && !set.anonymous && set.elements.is_none())
        {
            set.elements = Some(connection.elements(&table.id, name)?);
        }
    }
    Ok(tables)
}

/// Reads the rules of `roots` and of all that they lead to, where they are not there yet. A chain that
/// has changed too much since the table was listed stays unread.
pub(crate) fn load_reachable(
    connection: &mut Connection,
    table: &mut Table,
    roots: Vec<String>,
    scope: &dyn Scope,
) -> Result<(), Error> {
    let (mut queue, mut seen) = (roots, BTreeSet::new());
    let mut generation = connection.generation()?;
    while let Some(chain) = queue.pop() {
        if seen.contains(&chain) {
            continue;
        }
        if table.chains.get(&chain).is_some_and(|known| known.rules.is_none()) {
            connection.in_short_dumps(|connection| {
                load_if_steady(connection, table, &chain, scope, &mut generation)
            })?;
        }
        queue.extend(table.rules(&chain).iter().flat_map(|rule| table.targets(rule)).map(str::to_owned));
        seen.insert(chain);
    }
    Ok(())
}

/// `generation` is the latest that was seen. A commit between a rule and its set may have swapped the set.
fn load_if_steady(
    connection: &mut Connection,
    table: &mut Table,
    chain: &str,
    scope: &dyn Scope,
    generation: &mut u32,
) -> Result<(), Error> {
    let rules = connection.rules(&table.id, chain)?;
    if reuses_a_name(table, &rules) {
        return Ok(());
    }
    let has_sets = rules.iter().flat_map(Rule::sets).next().is_some();
    load_chain(connection, table, chain, rules, scope)?;
    if has_sets && std::mem::replace(generation, connection.generation()?) != *generation {
        let handles = |rules: &[Rule]| Vec::from_iter(rules.iter().map(|rule| rule.handle));
        if handles(&connection.rules(&table.id, chain)?) != handles(table.rules(chain)) {
            table.chains.entry(chain.to_owned()).and_modify(|chain| chain.rules = None);
        }
    }
    Ok(())
}

/// An anonymous set belongs to one rule. If its name comes twice, the kernel has given it to another
/// set since, and the elements that were read under it are another chain's.
fn reuses_a_name(table: &Table, rules: &[Rule]) -> bool {
    let mut sets = rules.iter().flat_map(Rule::sets).filter_map(|name| table.sets.get(name));
    sets.any(|set| set.anonymous && set.elements.is_some())
}

fn load_chain(
    connection: &mut Connection,
    table: &mut Table,
    chain: &str,
    mut rules: Vec<Rule>,
    scope: &dyn Scope,
) -> Result<(), Error> {
    // Most chains have two rules, and a large node has 60,000 chains.
    rules.shrink_to_fit();
    for name in rules.iter().flat_map(Rule::sets) {
        // A neighbour's named set can hold a whole country's addresses.
        if let Some(set) = table.sets.get_mut(name)
            && set.elements.is_none()
            && (set.anonymous || set.verdicts || scope.wants_elements(&table.id, name))
        {
            set.elements = Some(connection.elements(&table.id, name)?);
        }
    }
    if let Some(chain) = table.chains.get_mut(chain) {
        chain.rules = Some(rules);
    }
    Ok(())
}

/// Dumps one kind of object from every table, and sorts them by table.
fn list<T>(
    connection: &mut Connection,
    command: u8,
    tables: &[Table],
    decode: impl Fn(TableFamily, Attrs<'_>) -> Option<(String, T)>,
) -> Result<Vec<Vec<(String, T)>>, Error> {
    let each = |payload: &[u8], found: &mut Listing<_>| {
        let name = body(payload).bytes(wire::TABLE).map(c_text);
        let is_owner = |table: &Table| {
            payload.first() == Some(&table.id.family.number()) && name == Some(&name_bytes(&table.id.name))
        };
        if let Some(index) = tables.iter().position(is_owner)
            && let Some(object) = decode(tables[index].id.family, body(payload))
        {
            found.push((index, object.0.clone()), (index, object));
        }
    };
    let mut by_table: Vec<Vec<_>> = tables.iter().map(|_| Vec::new()).collect();
    for (index, object) in connection.collect("list nf_tables chains and sets", &everything(command), each)? {
        by_table[index].push(object);
    }
    Ok(by_table)
}

fn everything(command: u8) -> Messages {
    let mut request = Messages::default();
    request.netfilter(wire::SUBSYSTEM, command, NLM_F_DUMP, 0);
    request
}
