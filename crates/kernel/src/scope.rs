//! What a caller wants of all that the kernel has.

use crate::{ipvs::Listener, ruleset::TableId};

/// How deep to read. Names are always listed; contents cost time and memory.
pub trait Scope {
    fn wants_rules(&self, table: &TableId, chain: &str) -> bool;
    /// Verdict maps and anonymous sets come with their rules anyway.
    fn wants_elements(&self, table: &TableId, set: &str) -> bool;
    fn wants_members(&self, ipset: &str) -> bool;
}

/// What a copy may leave out, so that a node with very many rules gets a small twin.
pub trait Pruning {
    /// Such a chain is copied only if a rule that is copied leads to it.
    fn is_optional(&self, table: &TableId, chain: &str) -> bool;
    /// Whether to copy the rules and map elements by which `from` leads to the optional chain `to`.
    fn follows(&self, table: &TableId, from: &str, to: &str) -> bool;
    fn keeps_table(&self, table: &TableId) -> bool;
    fn keeps_server(&self, listener: Listener) -> bool;
}
