//! Reads a table for a twin: pruned, with its rate limits unspent, and with the twin's link indexes.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Connection, Place, Replay,
    connection::request,
    expressions, objects,
    wire::{self, chain, command, object, rule, set},
};
use crate::{
    Archive, Error, Pruning,
    archive::Record,
    netlink::{Attrs, Messages, body, c_text},
    ruleset::{Table, TableId, Value},
    xtables::extensions,
};

const LIMIT_OBJECT: u32 = 4;
const CONNLIMIT_OBJECT: u32 = 5;

/// A replay into a namespace that has no table yet, and the same ipsets.
pub(crate) struct Afresh;

impl Replay for Afresh {
    fn table(&self, _: &TableId) -> Option<&Table> {
        None
    }

    fn place(&self, _: &TableId, _: &str, _: u64) -> Option<Place> {
        Some(Place::Last)
    }

    fn ipset_index(&self, old_index: u16) -> Option<u16> {
        Some(old_index)
    }
}

struct Copier<'a> {
    connection: Connection,
    id: &'a TableId,
    pruning: &'a dyn Pruning,
    renumbered: &'a BTreeMap<u32, u32>,
    archive: Archive,
    /// The chains that are yet to be read.
    queue: Vec<String>,
    sets: BTreeSet<String>,
    /// Whether each named limit holds while there is little traffic.
    limits: BTreeMap<String, bool>,
}

pub(crate) fn copy(
    table: &Table,
    pruning: &dyn Pruning,
    renumbered: &BTreeMap<u32, u32>,
) -> Result<Archive, Error> {
    let id = &table.id;
    let (mut connection, mut archive) = (Connection::open()?, Archive::default());
    // Without its flag of ownership, which would tie it to our socket.
    let mut message = request(command::NEW_TABLE, 0, id);
    archive.push(Record::Table, payload(message.be32(wire::table::FLAGS, table.dormant.into())));
    let mut limits = BTreeMap::new();
    for object in connection.raw_objects(command::GET_OBJECT, id, [object::NAME, object::TYPE])? {
        const DATA: u16 = 4;
        let kind: &[u8] = match body(&object).be32(object::TYPE) {
            Some(LIMIT_OBJECT) => b"limit",
            Some(CONNLIMIT_OBJECT) => b"connlimit",
            _ => b"",
        };
        limits.extend(
            body(&object).name(object::NAME).zip(holds_under_light_load(kind, body(&object).nested(DATA))),
        );
        archive.push(Record::Object, &object);
    }
    let mut queue: Vec<String> =
        table.chains.keys().filter(|name| !pruning.is_optional(id, name)).cloned().collect();
    queue.reverse();
    let mut copier =
        Copier { connection, id, pruning, renumbered, archive, queue, sets: BTreeSet::new(), limits };
    let mut seen = BTreeSet::new();
    while let Some(name) = copier.queue.pop() {
        if seen.insert(name.clone()) {
            copier.chain(&name)?;
        }
    }
    Ok(copier.archive)
}

impl Copier<'_> {
    fn chain(&mut self, name: &str) -> Result<(), Error> {
        let mut question = request(command::GET_CHAIN, 0, self.id);
        match self.connection.socket.get("copy a chain", question.name(chain::NAME, name)) {
            // It has just gone. Should a rule that was read before lead to it, it is there and empty.
            Err(error) if error.is_not_found() => self.archive.push(Record::Chain, payload(&question)),
            answer => self.archive.push(Record::Chain, answer?),
        }
        for raw in self.connection.collect_rules(self.id, name, <[u8]>::to_vec)? {
            let decoded = expressions::rule(self.id.family, body(&raw));
            if decoded.action.chain().is_none_or(|target| self.follows(name, target)) {
                self.rule(name, body(&raw))?;
            }
        }
        Ok(())
    }

    fn follows(&mut self, from: &str, to: &str) -> bool {
        let follows = !self.pruning.is_optional(self.id, to) || self.pruning.follows(self.id, from, to);
        self.queue.extend(follows.then(|| to.to_owned()));
        follows
    }

    fn rule(&mut self, chain: &str, saved: Attrs<'_>) -> Result<(), Error> {
        let all = || saved.nested(rule::EXPRESSIONS).entries();
        let limits = self.limits.clone();
        let under_light_load = |expression: Attrs<'_>| match (name_of(expression), expression.nested(2)) {
            (b"objref", named) if matches!(named.be32(1), Some(LIMIT_OBJECT | CONNLIMIT_OBJECT)) => {
                limits.get(&named.name(2)?).copied()
            }
            (name, arguments) => holds_under_light_load(name, arguments),
        };
        if all().any(|expression| under_light_load(expression) == Some(false)) {
            return Ok(());
        }
        // A flowtable only speeds up what the rules have decided.
        let kept = all().filter(|one| under_light_load(*one).is_none() && name_of(*one) != b"flow_offload");
        let (mut list, mut after_link) = (Vec::new(), false);
        for expression in kept {
            let arguments = expression.nested(2);
            let set = match name_of(expression) {
                b"lookup" | b"dynset" => arguments.name(1),
                b"objref" => arguments.name(4),
                _ => None,
            };
            set.into_iter().try_for_each(|set| self.set(chain, set))?;
            let mut bytes = expression.0.to_vec();
            if after_link && name_of(expression) == b"cmp" {
                // The value is the last that a comparison lists.
                bytes.last_chunk_mut().into_iter().for_each(|index| self.renumber(index));
            }
            after_link = name_of(expression) == b"meta" && matches!(arguments.be32(2), Some(4 | 5));
            list.push(bytes);
        }
        let mut message = request(command::NEW_RULE, 0, self.id);
        message
            .copy(saved, |kind| matches!(kind, rule::CHAIN | rule::USERDATA))
            .nest(rule::EXPRESSIONS, |out| {
                list.iter().fold(out, |out, bytes| out.nest(wire::LIST_ENTRY, |out| out.raw(bytes)))
            });
        self.archive.push(Record::Rule, payload(&message));
        Ok(())
    }

    fn set(&mut self, chain: &str, name: String) -> Result<(), Error> {
        const LINK_INDEX: u32 = 20;
        if !self.sets.insert(name.clone()) {
            return Ok(());
        }
        let mut question = request(command::GET_SET, 0, self.id);
        let saved = self.connection.socket.get("copy a set", question.name(set::NAME, &name))?;
        let intervals = objects::set(body(saved)).is_some_and(|(_, set)| set.intervals);
        let holds_links = body(saved).be32(set::KEY_TYPE) == Some(LINK_INDEX);
        self.archive.push(Record::Set, saved);
        let mut entries = self.connection.collect_elements(self.id, &name, <[u8]>::to_vec)?;
        entries.retain(|entry| match objects::element(Attrs(entry)).value {
            Value::Verdict(action) => action.chain().is_none_or(|target| self.follows(chain, target)),
            _ => true,
        });
        // The key comes first, behind two headers.
        let keys = entries
            .iter_mut()
            .filter(|_| holds_links)
            .filter_map(|entry| entry.get_mut(8..)?.first_chunk_mut());
        keys.for_each(|index| self.renumber(index));
        self.archive.push_elements(self.id, &name, intervals, entries);
        Ok(())
    }

    fn renumber(&self, index: &mut [u8; 4]) {
        *index = self.renumbered.get(&u32::from_ne_bytes(*index)).map_or(*index, |new| new.to_ne_bytes());
    }
}

/// For a test of a packet rate: whether it holds while there is little traffic.
fn holds_under_light_load(name: &[u8], arguments: Attrs<'_>) -> Option<bool> {
    match name {
        b"limit" => Some(arguments.be32(5).unwrap_or(0) & 1 == 0),
        b"connlimit" => Some(arguments.be32(2).unwrap_or(0) & 1 == 0),
        b"dynset" => {
            let mut inner = arguments.bytes(7).map(Attrs).into_iter().chain(arguments.nested(10).entries());
            inner.find_map(|one| holds_under_light_load(name_of(one), one.nested(2)))
        }
        b"match" => extensions::under_light_load(
            c_text(arguments.bytes(1)?),
            arguments.be32(2)? as u8,
            arguments.bytes(3)?,
        ),
        _ => None,
    }
}

fn name_of(expression: Attrs<'_>) -> &[u8] {
    c_text(expression.bytes(1).unwrap_or_default())
}

fn payload(message: &Messages) -> &[u8] {
    message.message(0).map_or(&[], |(_, payload)| payload)
}
