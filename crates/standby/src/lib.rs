//! The standby: tables `ip proxyshift` and `ip6 proxyshift`, which route as the old rules did.
//!
//! It is flat. One verdict map leads each frontend to the chain for its shape, of which there are
//! few, and that chain picks from one map of all endpoints.
//!
//! Every function acts in the calling thread's network namespace.

pub mod affinity;
mod error;
mod hooks;
mod keeper;
mod options;
mod precedence;
mod routes;
mod shape;
#[cfg(test)]
mod stored_tests;
pub mod stuck;
mod tables;

pub use error::Error;
pub use keeper::Keeper;
use options::Kind;
pub use options::{Health, Options, Record};
pub use precedence::Precedence;
pub use routes::{HealthReply, Routes, decode_live, not_understood};
pub use tables::{families, remove, remove_tables, serve, table_id};
