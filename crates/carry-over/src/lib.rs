//! Keeps open connections alive when a node leaves ipvs mode.

mod drain;
mod error;
mod flows;
mod hold;
mod rounds;
#[cfg(test)]
mod stored_tests;

pub use drain::{drain, keep_addresses};
pub use error::Error;
pub use flows::{carry, resume};
pub use hold::hold_no_more;
