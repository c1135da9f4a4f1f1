use nix::errno::Errno;
use proxyshift_model::printable;

use super::{
    Connection, objects,
    wire::{self, chain, command, rule, set},
};
use crate::{
    Error,
    netlink::{Messages, body},
    ruleset::TableId,
};

const BEGIN: u16 = 16;
const END: u16 = 17;
const BATCH_HEADER: [u8; 4] = [0, 0, 0, wire::SUBSYSTEM];
/// Where the generation id lies in the first message: behind its header and an attribute's.
const GENERATION_OFFSET: usize = 8;

/// Changes that nf_tables makes together or not at all.
#[derive(Debug)]
pub struct Batch {
    messages: Messages,
}

impl Default for Batch {
    fn default() -> Batch {
        let mut messages = Messages::default();
        messages.begin(BEGIN, 0, &BATCH_HEADER).be32(1, 0);
        Batch { messages }
    }
}

/// A finished batch. It can be sent again under a newer generation.
#[derive(Debug)]
pub struct Sealed {
    messages: Messages,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.messages.len() == 1
    }

    pub fn delete_table(&mut self, table: &TableId) {
        self.begin(command::DELETE_TABLE, 0, table);
    }

    pub fn delete_rule(&mut self, table: &TableId, chain: &str, handle: u64) {
        self.begin(command::DELETE_RULE, 0, table).name(rule::CHAIN, chain).be64(rule::HANDLE, handle);
    }

    pub fn flush_chain(&mut self, table: &TableId, chain: &str) {
        self.begin(command::DELETE_RULE, 0, table).name(rule::CHAIN, chain);
    }

    /// The kernel refuses, and undoes the whole batch, while anything refers to the chain.
    pub fn delete_chain(&mut self, table: &TableId, name: &str) {
        self.begin(command::DELETE_CHAIN, 0, table).name(chain::NAME, name);
    }

    pub(super) fn begin(&mut self, command: u8, flags: u16, table: &TableId) -> &mut Messages {
        self.messages
            .netfilter(wire::SUBSYSTEM, command, flags, table.family.number())
            .name(wire::TABLE, &table.name)
    }

    /// A number that no other message of this batch has.
    pub(super) fn fresh_id(&self) -> u32 {
        self.messages.len() as u32
    }

    pub fn seal(mut self) -> Sealed {
        self.messages.begin(END, 0, &BATCH_HEADER);
        Sealed { messages: self.messages }
    }
}

impl Connection {
    /// With a `guard`, nothing happens unless that is still the generation.
    pub fn commit(&mut self, batch: &mut Sealed, guard: Option<u32>) -> Result<(), Error> {
        batch.messages.patch_first(GENERATION_OFFSET, &guard.unwrap_or(0).to_be_bytes());
        match self.socket.execute("change nf_tables", batch.messages.bytes())?.first() {
            None => Ok(()),
            Some(&(index, number)) => Err(Error::Kernel {
                action: batch
                    .messages
                    .message(index)
                    .and_then(describe)
                    .unwrap_or_else(|| "change nf_tables".into()),
                errno: Errno::from_raw(number),
            }),
        }
    }
}

fn describe((kind, payload): (u16, &[u8])) -> Option<String> {
    let (what, name) = match kind.to_be_bytes() {
        [wire::SUBSYSTEM, command::NEW_TABLE] => {
            return Some(format!("create {}", objects::table_id(payload)?));
        }
        [wire::SUBSYSTEM, command::DELETE_TABLE] => {
            return Some(format!("delete {}", objects::table_id(payload)?));
        }
        [wire::SUBSYSTEM, command::NEW_CHAIN] => ("create chain", chain::NAME),
        [wire::SUBSYSTEM, command::DELETE_CHAIN] => ("delete chain", chain::NAME),
        [wire::SUBSYSTEM, command::NEW_RULE] => ("add a rule to", rule::CHAIN),
        [wire::SUBSYSTEM, command::DELETE_RULE] => ("delete a rule from", rule::CHAIN),
        [wire::SUBSYSTEM, _] => ("write", set::NAME),
        _ => return None,
    };
    Some(format!("{what} {} in {}", printable(&body(payload).name(name)?), objects::table_id(payload)?))
}
