//! Removes what a mode of kube-proxy left behind, and puts it back.
//!
//! A cleanup is: judge who may remove what, plan, back up, journal, remove, read the kernel again.

mod authority;
mod backup;
mod cautions;
mod cleaner;
mod error;
mod flows;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod holders;
mod journal;
mod placement;
mod plan;
mod remove;
mod restore;
#[cfg(test)]
mod stored_tests;

pub use authority::Selection;
pub use cleaner::{Cleaner, Cleanup};
pub use error::Error;

pub use plan::{Kept, Plan, Removal};
pub use restore::Restoration;
