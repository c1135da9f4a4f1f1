//! The state directory: one lock, and versioned documents that survive a crash whole or not at all.

mod directory;
mod document;
mod error;

pub use directory::{Lock, StateDir};
pub use document::Document;
pub use error::Error;
