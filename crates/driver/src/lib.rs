//! Reads and changes one node, for the command line and the daemon alike. Above all, it performs the
//! effects of the handover's state machine.

mod api;
mod cautions;
mod effects;
mod error;
mod fixtures;
mod foreign_servers;
pub mod guard;
mod health;
mod history;
mod host;
pub mod http;
mod measure;
mod probing;
mod records;
pub mod runtime;
pub mod server_address;
mod split;
#[cfg(test)]
mod stored_tests;
mod survey;
mod switch;
pub mod verification;

pub use effects::Handover;
pub use error::Error;
pub use fixtures::{NoFixtures, Probes};
pub use host::{ApiAccess, Host};
pub use measure::so_far as signals_so_far;
pub use records::{pending, request_abort};
pub use split::KnownSplit;
pub use survey::{Survey, UnknownResidue};
