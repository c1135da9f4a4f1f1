//! Says whether a node can move to a mode: [`Facts`] in, findings out.

mod checks;
mod facts;
mod shell;

pub use checks::{ids, judge};
pub use facts::{Facts, Rehearsed, Rehearsing};
