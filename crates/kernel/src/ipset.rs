//! ipsets over nfnetlink.

use std::net::IpAddr;

use netlink_packet_core::NLA_F_NET_BYTEORDER;
use nix::errno::Errno;

use crate::{
    Archive, Error,
    archive::Record,
    netlink::{Attrs, Messages, NLM_F_CREATE, NLM_F_DUMP, Socket, address_from, body},
};

const SUBSYSTEM: u8 = 6;
/// The first protocol in which a listing gives each set's index (Linux 5.0).
const PROTOCOL: u8 = 7;

const CREATE: u8 = 2;
const DESTROY: u8 = 3;
const LIST: u8 = 7;
const ADD: u8 = 9;

const NAME: u16 = 2;
const TYPE_NAME: u16 = 3;
const FLAGS: u16 = 6;
const DATA: u16 = 7;
const MEMBERS: u16 = 8;
const LINE_NUMBER: u16 = 9;
const INDEX: u16 = 11;

const ADDRESS: u16 = 1;
const SECOND_ADDRESS: u16 = 20;
const ELEMENT_COUNT: u16 = 24;
const REFERENCES: u16 = 25;
const MEMORY: u16 = 26;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct IpSet {
    pub name: String,
    /// How rules refer to it.
    pub index: u16,
    /// How many rules and sets use it.
    pub references: u32,
    /// `None` when they were not read.
    pub members: Option<Vec<Member>>,
}

/// One entry. Which fields it has depends on the set's type.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Member {
    pub address: Option<IpAddr>,
    pub prefix: Option<u8>,
    pub protocol: Option<u8>,
    pub port: Option<u16>,
    pub second_address: Option<IpAddr>,
    pub second_prefix: Option<u8>,
    /// In a set of sets.
    pub set: Option<String>,
}

impl IpSet {
    /// The members that were read.
    pub fn members(&self) -> &[Member] {
        self.members.as_deref().unwrap_or_default()
    }
}

/// Lists every set, with the members of sets of sets and of those wanted.
pub fn read(wants_members: &dyn Fn(&str) -> bool) -> Result<Vec<IpSet>, Error> {
    const HEADERS_ONLY: u32 = 1 << 2;
    let mut socket = Socket::netfilter()?;
    let mut request = Messages::default();
    begin(&mut request, LIST, NLM_F_DUMP).be32(FLAGS | NLA_F_NET_BYTEORDER, HEADERS_ONLY);
    let mut sets = Vec::new();
    socket.dump("list ipsets", &request, |payload| {
        let attributes = body(payload);
        if let (Some(name), Some(index)) = (attributes.name(NAME), attributes.be16(INDEX)) {
            let wanted = wants_members(&name) || attributes.name(TYPE_NAME).as_deref() == Some("list:set");
            let references = attributes.nested(DATA).be32(REFERENCES).unwrap_or(0);
            sets.push(IpSet { name, index, references, members: wanted.then(Vec::new) });
        }
    })?;
    for set in &mut sets {
        if let Some(members) = &mut set.members {
            list(&mut socket, &set.name, |payload| {
                members.extend(body(payload).nested(MEMBERS).entries().map(member))
            })?;
        }
    }
    Ok(sets)
}

/// The kernel refuses to destroy a set that is in use. One that is already gone is no error.
pub fn destroy(name: &str) -> Result<(), Error> {
    let mut request = Messages::default();
    begin(&mut request, DESTROY, 0).name(NAME, name);
    Socket::netfilter()?.execute_all(&format!("destroy ipset {name}"), &request, &[Errno::ENOENT])
}

/// Fails if the kernel has no such type of set.
pub(crate) fn find_type(kind: &str) -> Result<(), Error> {
    const TYPE: u8 = 13;
    let mut request = Messages::default();
    begin(&mut request, TYPE, 0).name(TYPE_NAME, kind).put(5, &[libc::AF_INET as u8]);
    Socket::netfilter()?.get(&format!("find the ipset type {kind}"), &request).map(drop)
}

/// Creates the sets in a namespace that has none, so that each one's index is its place.
pub(crate) fn create_in_order(sets: &[Option<Archive>]) -> Result<(), Error> {
    let (mut requests, mut members) = (Messages::default(), Messages::default());
    for (index, set) in sets.iter().enumerate() {
        let before = requests.len();
        for saved in set.iter().flat_map(|set| set.records(Record::IpSet)).map(body) {
            create(&mut requests, saved);
            fill(&mut members, saved);
        }
        if requests.len() == before {
            begin(&mut requests, CREATE, NLM_F_CREATE).name(NAME, &format!("unused-{index}"));
            requests.name(TYPE_NAME, "hash:ip").put(4, &[0]).put(5, &[libc::AF_INET as u8]);
        }
    }
    // A set of sets may list a later one.
    [requests, members].iter().try_for_each(|all| Socket::netfilter()?.execute_all("copy ipsets", all, &[]))
}

impl Archive {
    pub fn add_ipset(&mut self, name: &str) -> Result<(), Error> {
        list(&mut Socket::netfilter()?, name, |payload| self.push(Record::IpSet, payload))
    }

    /// Creates and fills the saved sets. Without `NLM_F_EXCL`, what exists already is no error.
    pub fn replay_ipsets(&self) -> Result<(), Error> {
        let requests = self.ipset_requests();
        if requests.len() == 0 {
            Ok(())
        } else {
            Socket::netfilter()?.execute_all("restore ipsets", &requests, &[])
        }
    }

    pub(crate) fn ipset_requests(&self) -> Messages {
        let mut requests = Messages::default();
        for saved in self.records(Record::IpSet).map(body) {
            create(&mut requests, saved);
            fill(&mut requests, saved);
        }
        requests
    }
}

/// Only the first message of a listing describes the set.
fn create(requests: &mut Messages, saved: Attrs<'_>) {
    if saved.bytes(TYPE_NAME).is_some() {
        let is_setting = |kind| !matches!(kind, ELEMENT_COUNT | REFERENCES | MEMORY);
        // Name, type, revision and family.
        begin(requests, CREATE, NLM_F_CREATE)
            .copy(saved, |kind| matches!(kind, 2..=5))
            .nest(DATA, |data| data.copy(saved.nested(DATA), is_setting));
    }
}

fn fill(requests: &mut Messages, saved: Attrs<'_>) {
    if let Some(members @ [_, ..]) = saved.bytes(MEMBERS) {
        begin(requests, ADD, 0)
            .copy(saved, |kind| kind == NAME)
            .ne32(LINE_NUMBER, 0)
            .nest(MEMBERS, |list| Attrs(members).entries().fold(list, copy_member));
    }
}

/// The kernel lists addresses without the byte-order flag, and takes them only with it.
fn copy_member<'a>(list: &'a mut Messages, member: Attrs<'_>) -> &'a mut Messages {
    let is_address = |kind| matches!(kind, ADDRESS | SECOND_ADDRESS);
    list.nest(DATA, |out| {
        for (kind, address) in member.iter().filter(|(kind, _)| is_address(*kind)) {
            out.nest(kind, |out| {
                Attrs(address)
                    .iter()
                    .fold(out, |out, (family, bytes)| out.put(family | NLA_F_NET_BYTEORDER, bytes))
            });
        }
        out.copy(member, |kind| !is_address(kind))
    })
}

fn begin(messages: &mut Messages, command: u8, flags: u16) -> &mut Messages {
    messages.netfilter(SUBSYSTEM, command, flags, libc::AF_INET as u8).put(1, &[PROTOCOL])
}

fn list(socket: &mut Socket, name: &str, each: impl FnMut(&[u8])) -> Result<(), Error> {
    let mut request = Messages::default();
    match socket.dump("list an ipset", begin(&mut request, LIST, NLM_F_DUMP).name(NAME, name), each) {
        Err(error) if !error.is_not_found() => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn member(entry: Attrs<'_>) -> Member {
    let address = |kind| entry.nested(kind).iter().next().and_then(|(_, bytes)| address_from(bytes));
    Member {
        address: address(ADDRESS),
        prefix: entry.u8(3),
        port: entry.be16(4),
        protocol: entry.u8(7),
        set: entry.name(18),
        second_address: address(SECOND_ADDRESS),
        second_prefix: entry.u8(21),
    }
}
