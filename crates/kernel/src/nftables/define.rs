//! Writes a table of our own: chains, sets, and rules in the form that they are read in.

use std::time::Duration;

use proxyshift_model::{Backend, Family};

use super::{
    Batch, encode,
    wire::{self, chain, command, data, element, rule, set, table, verdict},
};
use crate::{
    Error,
    netlink::{Messages, NLM_F_APPEND, NLM_F_CREATE},
    ruleset::{Base, ChainKind, Element, Field, Rule, TableId, Value},
};

/// The longest element takes under 400 bytes, and a list's length has 16 bits.
const ELEMENTS_PER_MESSAGE: usize = 128;
/// Once a set that packets add to is full, their rule no longer matches.
const MOST_DYNAMIC_ELEMENTS: u32 = 1 << 19;

/// Adds to one table, within a batch.
pub struct TableWriter<'a> {
    batch: &'a mut Batch,
    id: TableId,
    family: Family,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SetSpec<'a> {
    pub key: &'a [Field],
    pub value: Holds,
    pub intervals: bool,
    pub timeout: Option<Duration>,
    /// Packets add to it.
    pub dynamic: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Holds {
    #[default]
    Nothing,
    Verdicts,
    /// An address and a port.
    Endpoints,
    Ports,
}

impl Batch {
    /// Removes the table if it exists.
    pub fn discard_table(&mut self, id: &TableId) {
        self.begin(command::NEW_TABLE, NLM_F_CREATE, id);
        self.delete_table(id);
    }

    /// Starts an empty table in place of any other of that name. Packets see the old one or the new.
    pub fn replace_table(&mut self, family: Family, name: &str, comment: &str) -> TableWriter<'_> {
        let writer = self.edit_table(family, name);
        writer.batch.discard_table(&writer.id);
        let userdata = [&[0, comment.len() as u8 + 1], comment.as_bytes(), &[0]].concat();
        writer.batch.begin(command::NEW_TABLE, NLM_F_CREATE, &writer.id).put(table::USERDATA, &userdata);
        writer
    }

    /// Starts a table that nobody else can change, and that goes when the committing connection closes.
    /// Needs Linux 5.12.
    pub fn own_table(&mut self, family: Family, name: &str) -> TableWriter<'_> {
        let writer = self.edit_table(family, name);
        writer.batch.begin(command::NEW_TABLE, NLM_F_CREATE, &writer.id).be32(table::FLAGS, table::OWNED);
        writer
    }

    pub fn edit_table(&mut self, family: Family, name: &str) -> TableWriter<'_> {
        TableWriter { batch: self, id: TableId::new(Backend::Nft, family, name), family }
    }
}

impl TableWriter<'_> {
    pub fn chain(&mut self, name: &str, base: Option<Base>, rules: &[Rule]) -> Result<(), Error> {
        let message = self.batch.begin(command::NEW_CHAIN, NLM_F_CREATE, &self.id).name(chain::NAME, name);
        if let Some(base) = base {
            message
                .nest(chain::HOOK, |hook| hook.be32(1, base.hook as u32).be32(2, base.priority as u32))
                .be32(
                    chain::POLICY,
                    if base.drops_by_default { verdict::DROP } else { verdict::ACCEPT } as u32,
                )
                .name(chain::TYPE, if base.kind == ChainKind::Nat { "nat" } else { "filter" });
        }
        for one in rules {
            let mut written = Ok(());
            self.batch
                .begin(command::NEW_RULE, NLM_F_CREATE | NLM_F_APPEND, &self.id)
                .name(rule::CHAIN, name)
                .nest(rule::EXPRESSIONS, |list| {
                    written = encode::rule(list, self.family, one);
                    list
                });
            written?;
        }
        Ok(())
    }

    /// No user data is written: that of newer `nft` releases crashes older ones.
    pub fn set(&mut self, name: &str, spec: SetSpec<'_>) {
        let is_range_of_many = spec.intervals && spec.key.len() > 1;
        let flags = [
            (spec.intervals, set::INTERVAL),
            (spec.value != Holds::Nothing, set::MAP),
            (spec.timeout.is_some(), set::TIMEOUTS),
            (spec.dynamic, set::EVAL),
            (is_range_of_many, set::CONCATENATED),
        ];
        let (set_id, family) = (self.batch.fresh_id(), self.family);
        let message = self.batch.begin(command::NEW_SET, NLM_F_CREATE, &self.id);
        message.name(set::NAME, name).be32(set::ID, set_id);
        message.be32(set::FLAGS, flags.iter().filter(|(on, _)| *on).map(|(_, flag)| flag).sum());
        let (key_type, key_length) = datatype(family, spec.key);
        message.be32(set::KEY_TYPE, key_type).be32(set::KEY_LENGTH, key_length);
        match spec.value {
            Holds::Nothing => {}
            Holds::Verdicts => _ = message.be32(set::DATA_TYPE, set::VERDICT_TYPE),
            Holds::Endpoints | Holds::Ports => {
                let endpoint = [Field::Destination, Field::DestinationPort];
                let (data_type, data_length) =
                    datatype(family, &endpoint[usize::from(spec.value == Holds::Ports)..]);
                message.be32(set::DATA_TYPE, data_type).be32(set::DATA_LENGTH, data_length);
            }
        }
        if let Some(timeout) = spec.timeout {
            message.be64(set::TIMEOUT, timeout.as_millis() as u64);
        }
        if spec.dynamic {
            message.nest(set::DESCRIPTION, |description| description.be32(1, MOST_DYNAMIC_ELEMENTS));
        }
        if is_range_of_many {
            message.nest(set::DESCRIPTION, |description| {
                description.nest(2, |fields| {
                    let widths = spec.key.iter().map(|field| field.width(family) as u32);
                    widths.fold(fields, |fields, width| {
                        fields.nest(wire::LIST_ENTRY, |field| field.be32(1, width))
                    })
                })
            });
        }
    }

    /// An element that is there already stays as it is.
    pub fn elements(&mut self, name: &str, elements: impl IntoIterator<Item = Element>) {
        self.list(command::NEW_ELEMENTS, NLM_F_CREATE, name, elements);
    }

    /// Each must be there.
    pub fn remove_elements(&mut self, name: &str, elements: impl IntoIterator<Item = Element>) {
        let keys = elements.into_iter().map(|element| Element { value: Value::None, ..element });
        self.list(command::DELETE_ELEMENTS, 0, name, keys);
    }

    fn list(&mut self, command: u8, flags: u16, name: &str, elements: impl IntoIterator<Item = Element>) {
        let mut elements = elements.into_iter().peekable();
        while elements.peek().is_some() {
            self.batch.begin(command, flags, &self.id).name(set::NAME, name).nest(set::ELEMENTS, |list| {
                let some = elements.by_ref().take(ELEMENTS_PER_MESSAGE);
                some.fold(list, |list, one| list.nest(wire::LIST_ENTRY, |out| write_element(out, &one)))
            });
        }
    }
}

fn write_element<'a>(out: &'a mut Messages, one: &Element) -> &'a mut Messages {
    out.nest(element::KEY, |key| key.put(data::VALUE, &one.key));
    if let Some(last) = &one.key_end {
        out.nest(element::KEY_END, |key| key.put(data::VALUE, last));
    }
    if let Some(expires) = one.expires {
        out.be64(element::TIMEOUT, expires.as_millis() as u64);
    }
    match &one.value {
        Value::None => out,
        Value::Data(bytes) => out.nest(element::DATA, |value| value.put(data::VALUE, bytes)),
        Value::Verdict(action) => out.nest(element::DATA, |value| encode::verdict(value, action)),
    }
}

/// `nft`'s own number for the type, without which it could not list the set, and the length.
fn datatype(family: Family, fields: &[Field]) -> (u32, u32) {
    let number = |field: &Field| match field {
        Field::Source | Field::Destination | Field::OriginalDestination => {
            if family == Family::V4 {
                7
            } else {
                8
            }
        }
        Field::Protocol => 12,
        Field::SourcePort | Field::DestinationPort | Field::OriginalPort => 13,
        _ => 19,
    };
    let length = match fields {
        [only] => only.width(family),
        _ => fields.iter().map(|field| field.width(family).next_multiple_of(4)).sum(),
    };
    (fields.iter().fold(0, |all, field| all << 6 | number(field)), length as u32)
}
