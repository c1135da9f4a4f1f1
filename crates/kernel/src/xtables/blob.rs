//! Decodes the block of entries that is one x_tables table.

use ipnet::IpNet;
use proxyshift_model::{Backend, Family};

use super::extensions::{self, Struct};
use crate::{
    Error,
    netlink::{address_from, c_text, name_from},
    ruleset::{Action, Base, Chain, ChainKind, Hook, Interface, Rule, Table, TableId, Test},
};

const BUILT_IN: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// Size, name and revision, in front of each match and target.
pub(super) const EXTENSION_HEADER: usize = 32;
const SHRINK_STEP: usize = 4 << 20;

/// Offsets in `ipt_entry` and `ip6t_entry`.
pub(super) struct Layout {
    address: usize,
    flags: usize,
    pub target_offset: usize,
    pub counters: usize,
    goto: u8,
    /// Flags for tests that are not modelled: fragments in IPv4, traffic class in IPv6.
    unmodelled: u8,
}

pub(super) const fn layout(family: Family) -> Layout {
    match family {
        Family::V4 => {
            Layout { address: 4, flags: 82, target_offset: 88, counters: 96, goto: 2, unmodelled: 1 }
        }
        Family::V6 => {
            Layout { address: 16, flags: 131, target_offset: 140, counters: 152, goto: 4, unmodelled: 2 }
        }
    }
}

pub(super) struct Entry<'a> {
    pub offset: usize,
    pub bytes: &'a [u8],
    pub matches: &'a [u8],
    pub target: Extension<'a>,
}

pub(super) struct Extension<'a> {
    pub name: &'a [u8],
    pub revision: u8,
    pub data: &'a [u8],
}

/// A chain's place in the blob.
pub(super) struct Span {
    pub name: String,
    pub hook: Option<Hook>,
    pub rules: usize,
    /// Where its first rule is, and its last entry: the policy, or the return of a user's chain.
    pub first: usize,
    pub last: Option<usize>,
}

/// `starts` has the offset of each built-in chain that the table has, in hook order. The entries begin
/// at `header` in `buffer`, which shrinks as its chains are decoded: a large one has 60 MB.
pub(crate) fn decode(
    family: Family,
    name: &str,
    starts: [Option<usize>; 5],
    (mut buffer, header): (Vec<u8>, usize),
    wants_rules: &dyn Fn(&TableId, &str) -> bool,
) -> Result<Table, Error> {
    let (layout, malformed) = (layout(family), || Error::Malformed("an x_tables table"));
    let spans = buffer.get(header..).and_then(|blob| spans(&layout, starts, blob)).ok_or_else(malformed)?;
    let name_at = |offset| Some(&*spans[spans.binary_search_by_key(&offset, |span| span.first).ok()?].name);

    let (mut table, mut chains) =
        (Table::new(TableId::new(Backend::Legacy, family, name)), Vec::with_capacity(spans.len()));
    for span in spans.iter().rev() {
        let blob = &buffer[header..];
        let last = span.last.and_then(|offset| entry(&layout, blob, offset)).ok_or_else(malformed)?;
        let drops = Struct(last.target.data).u32(0) == Some(-1i32 as u32);
        let mut chain = Chain { base: span.hook.map(|hook| base(name, hook, drops)), rules: None };
        if wants_rules(&table.id, &span.name) {
            let (rules, mut offset) = (chain.rules.insert(Vec::with_capacity(span.rules)), span.first);
            while offset < last.offset {
                let entry = entry(&layout, blob, offset).ok_or_else(malformed)?;
                rules.push(rule(family, &entry, rules.len() as u64 + 1, &name_at).ok_or_else(malformed)?);
                offset += entry.bytes.len();
            }
        }
        chains.push(chain);
        if buffer.len() - span.first > SHRINK_STEP {
            buffer.truncate(header + span.first);
            buffer.shrink_to_fit();
        }
    }
    table.chains = spans.into_iter().map(|span| span.name).zip(chains.into_iter().rev()).collect();
    Ok(table)
}

/// A chain runs to the next head. The last head only ends the table.
pub(super) fn spans(layout: &Layout, starts: [Option<usize>; 5], blob: &[u8]) -> Option<Vec<Span>> {
    let (mut spans, mut offset) = (Vec::<Span>::new(), 0);
    while offset < blob.len() {
        let found = entry(layout, blob, offset)?;
        let next = offset + found.bytes.len();
        if let Some(hook) = starts.iter().position(|&start| start == Some(offset)) {
            let (name, hook) = (BUILT_IN[hook].to_owned(), Some(Hook::IP[hook]));
            spans.push(Span { name, hook, rules: 0, first: offset, last: Some(offset) });
        } else if found.target.name == b"ERROR" {
            spans.push(Span {
                name: name_from(found.target.data),
                hook: None,
                rules: 0,
                first: next,
                last: None,
            });
        } else if let Some(span) = spans.last_mut() {
            span.rules += usize::from(span.last.replace(offset).is_some());
        }
        offset = next;
    }
    spans.pop();
    Some(spans)
}

fn base(table: &str, hook: Hook, drops_by_default: bool) -> Base {
    let (kind, priority) = match (table, hook) {
        ("nat", Hook::Prerouting | Hook::Output) => (ChainKind::Nat, -100),
        ("nat", _) => (ChainKind::Nat, 100),
        ("raw", _) => (ChainKind::Filter, -300),
        ("mangle", _) => (ChainKind::Filter, -150),
        ("security", _) => (ChainKind::Filter, 50),
        _ => (ChainKind::Filter, 0),
    };
    Base { hook, priority, kind, drops_by_default }
}

pub(super) fn entry<'a>(layout: &Layout, blob: &'a [u8], offset: usize) -> Option<Entry<'a>> {
    let rest = Struct(blob.get(offset..)?);
    let target_offset = usize::from(rest.u16(layout.target_offset)?);
    let bytes = rest.slice(0, rest.u16(layout.target_offset + 2)?.into())?;
    let matches = bytes.get(layout.counters + 16..target_offset)?;
    let (target, _) = extension(bytes.get(target_offset..)?)?;
    Some(Entry { offset, bytes, matches, target })
}

pub(super) fn extension(bytes: &[u8]) -> Option<(Extension<'_>, &[u8])> {
    let (whole, rest) = bytes.split_at_checked(Struct(bytes).u16(0)?.into())?;
    let (header, data) = whole.split_first_chunk::<EXTENSION_HEADER>()?;
    Some((Extension { name: c_text(&header[2..31]), revision: header[31], data }, rest))
}

fn rule<'n>(
    family: Family,
    entry: &Entry<'_>,
    position: u64,
    chain_at: &dyn Fn(usize) -> Option<&'n str>,
) -> Option<Rule> {
    let (layout, fields) = (layout(family), Struct(entry.bytes));
    let mut rule = Rule { handle: position, packets: fields.u64(layout.counters), ..Rule::default() };
    add_header_tests(&mut rule, &layout, fields)?;

    let mut rest = entry.matches;
    while !rest.is_empty() {
        let found;
        (found, rest) = extension(rest)?;
        extensions::add_match(&mut rule, Some(family), found.name, found.revision, found.data);
    }

    let target = &entry.target;
    if !target.name.is_empty() {
        extensions::add_target(&mut rule, Some(family), target.name, target.revision, target.data);
        return Some(rule);
    }
    rule.action = match Struct(target.data).u32(0)? as i32 {
        -1 => Action::Drop,
        -2 => Action::Accept,
        -5 => Action::Return,
        ..0 => Action::Unknown("QUEUE".to_owned()),
        next if next as usize == entry.offset + entry.bytes.len() => Action::Continue,
        offset => {
            let chain = chain_at(offset as usize)?.to_owned();
            if fields.u8(layout.flags)? & layout.goto != 0 {
                Action::Goto(chain)
            } else {
                Action::Jump(chain)
            }
        }
    };
    Some(rule)
}

fn add_header_tests(rule: &mut Rule, layout: &Layout, fields: Struct<'_>) -> Option<()> {
    let (width, inverted) = (layout.address, fields.u8(layout.flags + 1)?);
    for (slot, bit, test) in [(0, 0x08, Test::Source as fn(IpNet) -> Test), (1, 0x10, Test::Destination)] {
        let address = address_from(fields.slice(slot * width, width)?)?;
        match IpNet::with_netmask(address, address_from(fields.slice((slot + 2) * width, width)?)?) {
            Ok(network) if network.prefix_len() == 0 && inverted & bit == 0 => {}
            Ok(network) => rule.require(inverted & bit != 0, test(network)),
            Err(_) => rule.require(false, Test::Unknown("address mask".to_owned())),
        }
    }
    for (slot, bit, test) in [(0, 1, Test::InInterface as fn(Interface) -> Test), (1, 2, Test::OutInterface)]
    {
        let name = c_text(fields.slice(4 * width + slot * 16, 16)?);
        if !name.is_empty() {
            // The mask of a whole name covers its NUL too.
            let whole = fields.u8(4 * width + 32 + slot * 16 + name.len())? != 0;
            let prefix = name.strip_suffix(b"+").unwrap_or(name);
            let interface =
                if whole { Interface::Named(name_from(name)) } else { Interface::Prefix(name_from(prefix)) };
            rule.require(inverted & bit != 0, test(interface));
        }
    }
    if let protocol @ 1.. = fields.u16(4 * width + 64)? {
        rule.require(inverted & 0x40 != 0, Test::Protocol(protocol as u8));
    }
    if fields.u8(layout.flags)? & layout.unmodelled != 0 {
        rule.require(false, Test::Unknown("IP header".to_owned()));
    }
    Some(())
}
