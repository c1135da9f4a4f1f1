//! Entry points for `fuzz/`. Each says whether it understood its input. None reaches the kernel.

use proxyshift_model::{Family, printable};

use crate::{
    Archive, conntrack, ipset, ipvs,
    netlink::{body, name_bytes},
    nftables::{Batch, Place, Replay, expressions, objects},
    ruleset::{Rule, Set, Table, TableFamily, TableId},
    xtables::{SavedTable, Script, blob},
};

/// One message's payload, given to every decoder.
pub fn netlink(payload: &[u8]) -> bool {
    let attributes = body(payload);
    let family = objects::table_id(payload).map_or(TableFamily::Inet, |table| table.family);
    let rule = expressions::rule(family, attributes);
    assert_printable(&rule);

    let elements: Vec<_> = attributes.nested(3).entries().map(objects::element).collect();
    let has_keys = elements.iter().any(|element| !element.key.is_empty());
    for intervals in [false, true] {
        Set { intervals, elements: Some(elements.clone()), ..Set::default() }.networks();
    }
    let members: Vec<_> = attributes.nested(8).entries().map(ipset::member).collect();
    [
        rule.handle != 0 && rule.is_understood(),
        has_keys,
        objects::table(payload).is_some_and(|table| table.handle != 0),
        objects::chain(family, attributes).is_some(),
        objects::set(attributes).is_some_and(|(_, set)| set != Set::default()),
        members.iter().any(|member| member.port.is_some() || member.address.is_some()),
        conntrack::flow::decode(attributes).is_some(),
        ipvs::virtual_server(attributes.nested(1)).is_some(),
        ipvs::real_server(Family::V4, attributes.nested(2)).is_some(),
    ]
    .contains(&true)
}

/// The IP version, the offsets of the five built-in chains, and a table's entries.
pub fn xtables(bytes: &[u8]) -> bool {
    let Some(([version, starts @ ..], _)) = bytes.split_first_chunk::<21>() else { return false };
    let family = if *version == 6 { Family::V6 } else { Family::V4 };
    let starts =
        std::array::from_fn(|hook| usize::try_from(i32::from_le_bytes(starts.as_chunks().0[hook])).ok());
    let Ok(table) = blob::decode(family, "nat", starts, (bytes.to_vec(), 21), &|_, _| true) else {
        return false;
    };
    let chains = table.reachable(table.hooked().map(|(name, _)| name));
    assert!(chains.iter().all(|name| table.chains.contains_key(*name)), "a jump leads nowhere");
    table.chains.values().flat_map(|chain| chain.rules()).for_each(assert_printable);
    !chains.is_empty()
}

/// What `iptables-legacy-save` prints. A rule that may be written back reads back as itself.
pub fn saved_rules(text: &[u8]) -> bool {
    let saved = SavedTable::parse(text);
    for rule in saved.rules("KUBE-SERVICES").iter().filter(|rule| Script::can_write(rule)) {
        let line = [b"-A X ", &*name_bytes(rule)].concat();
        let again = SavedTable::parse(&line);
        assert!(matches!(again.rules("X"), [same] if name_bytes(same) == &line[5..]));
    }
    saved != SavedTable::default()
}

/// A backup's attachment, up to the requests that would restore it.
pub fn archive(bytes: &[u8]) -> bool {
    let Ok(archive) = Archive::from_bytes(bytes.to_vec()) else { return false };
    let (mut batch, ipsets) = (Batch::default(), archive.ipset_requests());
    for (_, payload) in (0..ipsets.len()).filter_map(|index| ipsets.message(index)) {
        assert!(body(payload).bytes(1).is_some(), "a request lacks its protocol version");
    }
    archive.replay_nftables(&mut batch, &EmptyNode).is_ok() && (!batch.is_empty() || ipsets.len() > 0)
}

struct EmptyNode;

impl Replay for EmptyNode {
    fn table(&self, _: &TableId) -> Option<&Table> {
        None
    }

    fn place(&self, _: &TableId, _: &str, old_handle: u64) -> Option<Place> {
        Some(Place::Before(old_handle))
    }

    fn ipset_index(&self, old_index: u16) -> Option<u16> {
        old_index.checked_add(1)
    }
}

fn assert_printable(rule: &Rule) {
    let text = rule.to_string();
    assert_eq!(printable(&text), text);
}

#[cfg(test)]
#[path = "../../../fuzz/replay.rs"]
mod replay;

#[test]
fn netlink_survives_mutation() {
    replay::replay("netlink", netlink);
}

#[test]
fn xtables_survives_mutation() {
    replay::replay("xtables", xtables);
}

#[test]
fn saved_rules_survives_mutation() {
    replay::replay("saved_rules", saved_rules);
}

#[test]
fn archive_survives_mutation() {
    replay::replay("archive", archive);
}
