//! Decides which flows to try. Apart from reading its inputs, all here is pure.

mod clients;
mod flows;
mod named;
mod prefixes;
mod sample;
mod services;
mod topology;
mod tracked;

pub use flows::{Ground, Plan};
pub use named::Named;
pub use services::Services;
pub use topology::{Topology, fill_gaps};
pub use tracked::tracked;
