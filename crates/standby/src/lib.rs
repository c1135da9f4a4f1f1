//! The standby: tables `ip proxyshift` and `ip6 proxyshift`, which route as the old rules did.
//!
//! It is flat. One verdict map leads each frontend to the chain for its shape, of which there are
//! few, and that chain picks from one map of all endpoints.
//!
//! Every function acts in the calling thread's network namespace.

pub mod affinity;
mod api_view;
mod counters;
mod error;
mod fence;
mod health;
mod hooks;
mod keeper;
mod keys;
mod options;
mod placements;
mod precedence;
mod routes;
mod shape;
mod standby;
#[cfg(test)]
mod stored_tests;
mod stuck;
mod tables;

pub use api_view::ApiView;
pub use counters::Counters;
pub use error::Error;
pub use keeper::{Keeper, Shared};
pub use keys::table_id;
pub use options::{Options, Record};
pub use precedence::Precedence;
pub use routes::{HealthReply, Routes, decode_live, not_understood};
pub use standby::Standby;
pub use tables::{Tables, families, remove, remove_tables};

/// Whether a table of this name goes with the process that wrote it, and so cannot be copied.
pub fn is_owned(table: &str) -> bool {
    [counters::WITNESS_TABLE, fence::FENCE_TABLE].contains(&table)
}
