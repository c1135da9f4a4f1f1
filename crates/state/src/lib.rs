//! The state directory: one lock, and versioned documents that survive a crash whole or not at all.

mod directory;
mod document;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;

pub use directory::{Lock, StateDir};
pub use document::Document;
pub use error::Error;
