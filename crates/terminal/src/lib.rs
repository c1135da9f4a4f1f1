//! What both binaries give back: output for people and for programs, and an exit code.

pub mod bundle;
mod exit;
pub mod explain;
mod format;
pub mod history;
mod page;
pub mod progress;

pub use exit::Exit;
pub use format::{Format, yaml};
pub use page::{BAD, GOOD, HEADING, PLAIN, Page, Style, WARN};
