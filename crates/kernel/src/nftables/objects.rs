//! Decodes tables, chains, sets and elements from their netlink messages.

use std::time::Duration;

use proxyshift_model::Backend;

use super::wire::{self, chain, data, element, set, table, verdict};
use crate::{
    netlink::{Attrs, body, c_text},
    ruleset::{Action, Base, Chain, ChainKind, Element, Hook, Set, Table, TableFamily, TableId, Value},
};

/// The table that any nf_tables message is about.
pub(crate) fn table_id(payload: &[u8]) -> Option<TableId> {
    let family = TableFamily::from_number(*payload.first()?)?;
    Some(TableId { backend: Backend::Nft, family, name: body(payload).name(wire::TABLE)? })
}

pub(crate) fn table(payload: &[u8]) -> Option<Table> {
    let attributes = body(payload);
    Some(Table {
        handle: attributes.be64(table::HANDLE).unwrap_or(0),
        dormant: attributes.be32(table::FLAGS).unwrap_or(0) & 1 != 0,
        ..Table::new(table_id(payload)?)
    })
}

pub(crate) fn chain(family: TableFamily, attributes: Attrs<'_>) -> Option<(String, Chain)> {
    let base = attributes.bytes(chain::HOOK).map(Attrs).map(|hook| {
        let in_ip_stack = family == TableFamily::Inet || family.ip().is_some();
        let number = hook.be32(1).filter(|_| in_ip_stack).and_then(|number| Hook::IP.get(number as usize));
        Base {
            hook: number.copied().unwrap_or(Hook::Other),
            priority: hook.be32(2).unwrap_or(0) as i32,
            kind: match attributes.bytes(chain::TYPE).map(c_text) {
                Some(b"nat") => ChainKind::Nat,
                Some(b"route") => ChainKind::Route,
                _ => ChainKind::Filter,
            },
            drops_by_default: attributes.be32(chain::POLICY) == Some(verdict::DROP as u32),
        }
    });
    Some((attributes.name(chain::NAME)?, Chain { base, rules: None }))
}

pub(crate) fn set(attributes: Attrs<'_>) -> Option<(String, Set)> {
    let flags = attributes.be32(set::FLAGS).unwrap_or(0);
    let decoded = Set {
        anonymous: flags & set::ANONYMOUS != 0,
        intervals: flags & set::INTERVAL != 0,
        verdicts: attributes.be32(set::DATA_TYPE) == Some(set::VERDICT_TYPE),
        timeout: attributes.be64(set::TIMEOUT).map(Duration::from_millis),
        userdata: attributes.bytes(set::USERDATA).unwrap_or_default().to_vec(),
        elements: None,
    };
    Some((attributes.name(set::NAME)?, decoded))
}

pub(crate) fn element(attributes: Attrs<'_>) -> Element {
    let bytes = |kind| attributes.nested(kind).bytes(data::VALUE).map(<[u8]>::to_vec);
    Element {
        key: bytes(element::KEY).unwrap_or_default(),
        key_end: bytes(element::KEY_END),
        ends_interval: attributes.be32(element::FLAGS).unwrap_or(0) & 1 != 0,
        value: match attributes.nested(element::DATA).bytes(data::VERDICT) {
            Some(found) => Value::Verdict(verdict(Attrs(found))),
            None => bytes(element::DATA).map_or(Value::None, Value::Data),
        },
        expires: attributes.be64(element::EXPIRATION).map(Duration::from_millis),
        packets: attributes.nested(element::EXPRESSION).nested(2).be64(2).unwrap_or(0),
    }
}

pub(crate) fn verdict(attributes: Attrs<'_>) -> Action {
    match (attributes.be32(verdict::CODE).map(|code| code as i32), attributes.name(verdict::CHAIN)) {
        (Some(verdict::DROP), _) => Action::Drop,
        (Some(verdict::ACCEPT), _) => Action::Accept,
        (Some(verdict::CONTINUE), _) => Action::Continue,
        (Some(verdict::RETURN), _) => Action::Return,
        (Some(verdict::JUMP), Some(chain)) => Action::Jump(chain),
        (Some(verdict::GOTO), Some(chain)) => Action::Goto(chain),
        _ => Action::Unknown("verdict".to_owned()),
    }
}
