//! Decides which flows to try. Apart from reading its inputs, all here is pure.

mod clients;
mod flows;
mod ground;
mod named;
mod prefixes;
mod sample;
mod services;
mod topology;
mod tracked;

pub use flows::Plan;
pub use ground::Ground;
pub use named::Named;
pub use services::Services;
pub use topology::{Topology, fill_gaps};
pub use tracked::tracked;
