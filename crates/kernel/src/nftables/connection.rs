use super::{
    expressions,
    listing::Listing,
    objects,
    wire::{self, command, element, rule, set},
};
use crate::{
    Error,
    netlink::{Messages, NLM_F_DUMP, Socket, body},
    ruleset::{Element, Rule, Table, TableId},
};

/// A dump that others' commits keep interrupting is taken as it is after so many tries.
const DUMP_ATTEMPTS: usize = 12;

/// One socket to nf_tables. Closing it waits for the kernel to free what a batch deleted.
pub struct Connection {
    pub(super) socket: Socket,
    /// The kernel remembers a socket's largest read, so short dumps have their own.
    short: Option<Socket>,
    unsettled: bool,
}

impl Connection {
    pub fn open() -> Result<Connection, Error> {
        Ok(Connection { socket: Socket::netfilter()?, short: None, unsettled: false })
    }

    /// Runs `work`, whose dumps are of per-Service chains or their sets.
    pub(super) fn in_short_dumps<T>(
        &mut self,
        work: impl FnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let short = self.short.take().map_or_else(|| Socket::netfilter().map(Socket::for_short_dumps), Ok)?;
        let usual = std::mem::replace(&mut self.socket, short);
        let result = work(self);
        self.short = Some(std::mem::replace(&mut self.socket, usual));
        result
    }

    /// Whether every dump so far could be trusted to hide nothing.
    pub fn is_settled(&self) -> bool {
        !self.unsettled
    }

    pub(super) fn distrust(&mut self) {
        self.unsettled = true;
    }

    /// Grows with every commit in this namespace.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let mut request = Messages::default();
        request.netfilter(wire::SUBSYSTEM, command::GET_GENERATION, 0, 0);
        let reply = self.socket.get("ask nf_tables for its generation", &request)?;
        body(reply).be32(1).ok_or(Error::Malformed("the nf_tables generation"))
    }

    /// A table without its contents.
    pub fn table(&mut self, id: &TableId) -> Result<Option<Table>, Error> {
        match self.socket.get("read an nf_tables table", &request(command::GET_TABLE, 0, id)) {
            Err(error) if error.is_not_found() => Ok(None),
            reply => Ok(objects::table(reply?)),
        }
    }

    pub fn rule(&mut self, table: &TableId, chain: &str, handle: u64) -> Result<Option<Rule>, Error> {
        match self.raw_rule(table, chain, handle) {
            Err(error) if error.is_not_found() => Ok(None),
            reply => Ok(Some(expressions::rule(table.family, body(reply?)))),
        }
    }

    pub(super) fn raw_rule(&mut self, table: &TableId, chain: &str, handle: u64) -> Result<&[u8], Error> {
        let mut request = request(command::GET_RULE, 0, table);
        self.socket.get("read an nf_tables rule", request.name(rule::CHAIN, chain).be64(rule::HANDLE, handle))
    }

    /// One chain's rules. A dump of a whole table restarts its walk at every read, which is quadratic.
    pub fn rules(&mut self, table: &TableId, chain: &str) -> Result<Vec<Rule>, Error> {
        self.collect_rules(table, chain, |payload| expressions::rule(table.family, body(payload)))
    }

    pub(super) fn collect_rules<T>(
        &mut self,
        table: &TableId,
        chain: &str,
        decode: impl Fn(&[u8]) -> T,
    ) -> Result<Vec<T>, Error> {
        let mut request = request(command::GET_RULE, NLM_F_DUMP, table);
        self.collect("list nf_tables rules", request.name(rule::CHAIN, chain), |payload, found| {
            found.push(body(payload).bytes(rule::HANDLE), decode(payload));
        })
    }

    /// A set's elements; none if it has gone meanwhile.
    pub fn elements(&mut self, table: &TableId, set: &str) -> Result<Vec<Element>, Error> {
        self.collect_elements(table, set, |entry| objects::element(crate::netlink::Attrs(entry)))
    }

    pub(super) fn collect_elements<T>(
        &mut self,
        table: &TableId,
        set: &str,
        decode: impl Fn(&[u8]) -> T,
    ) -> Result<Vec<T>, Error> {
        let mut request = request(command::GET_ELEMENTS, NLM_F_DUMP, table);
        let elements =
            self.collect("list an nf_tables set", request.name(set::NAME, set), |payload, found| {
                for entry in body(payload).nested(set::ELEMENTS).entries() {
                    // One interval's end can have the key of the next one's start.
                    let identity =
                        [element::KEY, element::KEY_END, element::FLAGS].map(|kind| entry.bytes(kind));
                    found.push(identity, decode(entry.0));
                }
            });
        match elements {
            Err(error) if error.is_not_found() => Ok(Vec::new()),
            other => other,
        }
    }

    /// Dumps until the answer can be trusted. Any commit marks a dump as interrupted, a neighbour's
    /// too, so one that has all of the dump before it also counts.
    pub(super) fn collect<T>(
        &mut self,
        action: &str,
        request: &Messages,
        mut each: impl FnMut(&[u8], &mut Listing<T>),
    ) -> Result<Vec<T>, Error> {
        let (mut attempts, mut previous) = (0, None);
        loop {
            let mut found = Listing::new();
            if self.socket.dump(action, request, |payload| each(payload, &mut found))? {
                return Ok(found.into_items());
            }
            attempts += 1;
            let is_whole = previous.is_some_and(|previous| found.has_all_of(&previous));
            if is_whole || attempts == DUMP_ATTEMPTS {
                self.unsettled |= !is_whole;
                return Ok(found.without_repeats());
            }
            previous = Some(found.into_listed());
        }
    }
}

/// A request about one table.
pub(super) fn request(command: u8, flags: u16, table: &TableId) -> Messages {
    let mut request = Messages::default();
    request.netfilter(wire::SUBSYSTEM, command, flags, table.family.number()).name(wire::TABLE, &table.name);
    request
}
