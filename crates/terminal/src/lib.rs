//! What both binaries give back: output for people and for programs, and an exit code.

mod exit;
mod format;
mod page;

pub use exit::Exit;
pub use format::{Format, yaml};
pub use page::{BAD, GOOD, HEADING, PLAIN, Page, Style, WARN};
