//! Saves nf_tables objects as the kernel's own messages, and creates them again from those.
//! No expression is interpreted on the way, so unknown ones come back too.

use std::collections::{BTreeSet, HashSet};

use super::{
    Batch, Connection,
    connection::request,
    expressions, objects,
    wire::{self, chain, command, object, rule, set, table},
};
use crate::{
    Archive, Error,
    archive::Record,
    netlink::{Attrs, Messages, NLM_F_APPEND, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, body, c_text},
    ruleset::{Table, TableId, Test},
};

/// With 16-bit attribute lengths, so many elements always fit in one message.
const ELEMENTS_PER_MESSAGE: usize = 64;

/// Where a saved rule goes in a chain that others share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Before(u64),
    Last,
}

/// What a replay must know about the kernel as it is now.
pub trait Replay {
    fn table(&self, id: &TableId) -> Option<&Table>;
    /// Where the rule that had this handle goes; `None` if it is there already.
    fn place(&self, table: &TableId, chain: &str, old_handle: u64) -> Option<Place>;
    /// Rules name an ipset by an index, which changes when the set is created again.
    fn ipset_index(&self, old_index: u16) -> Option<u16>;
}

impl Archive {
    /// Saves a table with everything in it.
    pub fn add_table(&mut self, connection: &mut Connection, table: &Table) -> Result<(), Error> {
        let id = &table.id;
        self.push(Record::Table, connection.socket.get("save a table", &request(command::GET_TABLE, 0, id))?);
        for object in connection.raw_objects(command::GET_OBJECT, id, [object::NAME, object::TYPE])? {
            self.push(Record::Object, &object);
        }
        self.add_contents(connection, table, &|_| true, true)
    }

    /// Saves chains with their rules.
    pub fn add_chains(
        &mut self,
        connection: &mut Connection,
        table: &Table,
        names: &[&str],
    ) -> Result<(), Error> {
        let names: BTreeSet<&str> = names.iter().copied().collect();
        self.add_contents(connection, table, &|name| names.contains(name), false)
    }

    /// Saves one rule of a chain that stays.
    pub fn add_rule(
        &mut self,
        connection: &mut Connection,
        table: &TableId,
        chain: &str,
        handle: u64,
    ) -> Result<(), Error> {
        self.push(Record::PlacedRule, connection.raw_rule(table, chain, handle)?);
        Ok(())
    }

    fn add_contents(
        &mut self,
        connection: &mut Connection,
        table: &Table,
        wanted: &dyn Fn(&str) -> bool,
        all_sets: bool,
    ) -> Result<(), Error> {
        let mut used_sets = BTreeSet::new();
        let known = table.chains.keys().filter(|name| wanted(name));
        for raw in connection.raw_known(command::GET_CHAIN, &table.id, chain::NAME, known)? {
            let Some(name) = body(&raw).name(chain::NAME).filter(|name| wanted(name)) else { continue };
            self.push(Record::Chain, &raw);
            for raw in
                connection.in_short_dumps(|short| short.collect_rules(&table.id, &name, <[u8]>::to_vec))?
            {
                if !all_sets && !table.sets.is_empty() {
                    used_sets
                        .extend(expressions::rule(table.id.family, body(&raw)).sets().map(str::to_owned));
                }
                self.push(Record::Rule, &raw);
            }
        }
        let known = table.sets.keys().filter(|name| all_sets || used_sets.contains(*name));
        for raw in connection.raw_known(command::GET_SET, &table.id, set::NAME, known)? {
            let Some((name, set)) = objects::set(body(&raw)) else { continue };
            if all_sets || (set.anonymous && used_sets.contains(&name)) {
                self.push(Record::Set, &raw);
                let read = |connection: &mut Connection| {
                    connection.collect_elements(&table.id, &name, <[u8]>::to_vec)
                };
                let entries =
                    if set.anonymous { connection.in_short_dumps(read)? } else { read(connection)? };
                self.push_elements(&table.id, &name, set.intervals, entries);
            }
        }
        Ok(())
    }

    pub(super) fn push_elements(
        &mut self,
        table: &TableId,
        name: &str,
        intervals: bool,
        mut entries: Vec<Vec<u8>>,
    ) {
        if intervals {
            // The kernel lists boundaries from the top, but wants each start before its end.
            entries.sort_by_cached_key(|entry| {
                let element = objects::element(Attrs(entry));
                (element.key, !element.ends_interval)
            });
        }
        for entries in
            entries.chunks(if intervals { 16 * ELEMENTS_PER_MESSAGE } else { ELEMENTS_PER_MESSAGE })
        {
            let mut message = request(command::NEW_ELEMENTS, 0, table);
            message.name(set::NAME, name).nest(set::ELEMENTS, |list| {
                entries
                    .iter()
                    .fold(list, |list, entry| list.nest(wire::LIST_ENTRY, |element| element.raw(entry)))
            });
            self.push(Record::Elements, message.message(0).map_or(&[], |(_, payload)| payload));
        }
    }

    /// Adds to `batch` whatever was saved and is missing now.
    pub fn replay_nftables(&self, batch: &mut Batch, now: &dyn Replay) -> Result<(), Error> {
        const CREATE: u16 = NLM_F_CREATE | NLM_F_EXCL;
        let order = [
            Record::Table,
            Record::Chain,
            Record::Object,
            Record::Set,
            Record::Elements,
            Record::Rule,
            Record::PlacedRule,
        ];
        let mut created_tables = BTreeSet::new();
        for record in order {
            for payload in self.records(record) {
                let id = objects::table_id(payload).ok_or(Error::Malformed("a saved nf_tables object"))?;
                let (saved, present) = (body(payload), now.table(&id));
                let name = |kind| saved.name(kind).unwrap_or_default();
                let has_chain = |kind| present.is_some_and(|table| table.chains.contains_key(&name(kind)));
                let has_set = || present.is_some_and(|table| table.sets.contains_key(&name(set::NAME)));
                match record {
                    Record::Table if present.is_none() => {
                        batch
                            .begin(command::NEW_TABLE, CREATE, &id)
                            .copy(saved, |kind| matches!(kind, table::FLAGS | table::USERDATA));
                        created_tables.insert(id);
                    }
                    Record::Chain if !has_chain(chain::NAME) => {
                        let keep = |kind| {
                            matches!(
                                kind,
                                chain::NAME | chain::HOOK | chain::POLICY | chain::TYPE | chain::USERDATA
                            )
                        };
                        batch.begin(command::NEW_CHAIN, CREATE, &id).copy(saved, keep);
                    }
                    Record::Object if created_tables.contains(&id) => {
                        // Name, type, data and user data.
                        batch
                            .begin(command::NEW_OBJECT, CREATE, &id)
                            .copy(saved, |kind| matches!(kind, 2..=4 | 8));
                    }
                    Record::Set if !has_set() => {
                        // All but the padding, the handle and the figures that only the kernel reports.
                        let (set_id, keep) =
                            (batch.fresh_id(), |kind| matches!(kind, 2..=9 | 11..=13 | 15 | 17 | 18));
                        batch.begin(command::NEW_SET, CREATE, &id).copy(saved, keep).be32(set::ID, set_id);
                    }
                    Record::Elements if !has_set() => {
                        batch
                            .begin(command::NEW_ELEMENTS, NLM_F_CREATE, &id)
                            .copy(saved, |kind| kind != wire::TABLE);
                    }
                    Record::Rule if present.is_none_or(|table| table.lacks_rules(&name(rule::CHAIN))) => {
                        add_rule(batch, &id, saved, Place::Last, now)?
                    }
                    Record::PlacedRule => {
                        if let Some(place) =
                            now.place(&id, &name(rule::CHAIN), saved.be64(rule::HANDLE).unwrap_or(0))
                        {
                            add_rule(batch, &id, saved, place, now)?;
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

impl Connection {
    /// Chains or sets. Another table's deletions can hide one from every dump, so the answer is not
    /// trusted if it lacks a `known` name.
    fn raw_known<'a>(
        &mut self,
        command: u8,
        table: &TableId,
        name: u16,
        mut known: impl Iterator<Item = &'a String>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let objects = self.raw_objects(command, table, [name])?;
        let listed: HashSet<String> = objects.iter().filter_map(|raw| body(raw).name(name)).collect();
        if !known.all(|name| listed.contains(name)) {
            self.distrust();
        }
        Ok(objects)
    }

    /// `identity` names the attributes that tell one object from another.
    pub(super) fn raw_objects<const N: usize>(
        &mut self,
        command: u8,
        table: &TableId,
        identity: [u16; N],
    ) -> Result<Vec<Vec<u8>>, Error> {
        // A dump of chains ignores the table that it is asked for.
        self.collect("save nf_tables objects", &request(command, NLM_F_DUMP, table), |payload, found| {
            if objects::table_id(payload).as_ref() == Some(table) {
                found.push(identity.map(|kind| body(payload).bytes(kind)), payload.to_vec());
            }
        })
    }
}

fn add_rule(
    batch: &mut Batch,
    table: &TableId,
    saved: Attrs<'_>,
    place: Place,
    now: &dyn Replay,
) -> Result<(), Error> {
    let decoded = expressions::rule(table.family, saved);
    if decoded.ipsets().any(|index| now.ipset_index(index).is_none()) {
        return Err(Error::Malformed("a saved rule: an ipset that it uses no longer exists"));
    }
    let message = match place {
        Place::Last => batch.begin(command::NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, table),
        Place::Before(handle) => {
            batch.begin(command::NEW_RULE, NLM_F_CREATE, table).be64(rule::POSITION, handle)
        }
    };
    message.copy(saved, |kind| matches!(kind, rule::CHAIN | rule::USERDATA)).nest(
        rule::EXPRESSIONS,
        |list| {
            saved.nested(rule::EXPRESSIONS).entries().fold(list, |list, expression| {
                list.nest(wire::LIST_ENTRY, |out| copy_expression(out, expression, now))
            })
        },
    );
    // x_tables extensions check the rule's protocol, which a dump does not repeat.
    if let Some(Test::Protocol(protocol)) = decoded.required().find(|test| matches!(test, Test::Protocol(_)))
    {
        message.nest(rule::COMPAT, |compat| compat.be32(1, (*protocol).into()).be32(2, 0));
    }
    Ok(())
}

fn copy_expression<'a>(out: &'a mut Messages, expression: Attrs<'_>, now: &dyn Replay) -> &'a mut Messages {
    const INFO: u16 = 3;
    let arguments = expression.nested(2);
    let offsets: &[usize] =
        match (expression.bytes(1).map(c_text), arguments.bytes(1).map(c_text), arguments.be32(2)) {
            (Some(b"match"), Some(b"set"), _) => &[0],
            (Some(b"target"), Some(b"SET"), Some(revision)) => {
                crate::xtables::extensions::set_target_offsets(revision as u8)
            }
            _ => return out.raw(expression.0),
        };
    let mut info = arguments.bytes(INFO).unwrap_or_default().to_vec();
    for &offset in offsets {
        if let Some(slot) = info.get_mut(offset..).and_then(<[u8]>::first_chunk_mut)
            && let Some(index) = now.ipset_index(u16::from_ne_bytes(*slot))
        {
            *slot = index.to_ne_bytes();
        }
    }
    out.copy(expression, |kind| kind == 1)
        .nest(2, |data| data.copy(arguments, |kind| kind != INFO).put(INFO, &info))
}
