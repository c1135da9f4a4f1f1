//! Says whether a node can move to a mode: [`Facts`] in, findings out.

mod checks;
mod explain;
mod facts;
mod shell;
mod waivers;

pub use checks::{ids, judge};
pub use explain::explain;
pub use facts::{Facts, Rehearsed, Rehearsing};
pub use waivers::{UnknownId, known_id, parse_waivers};
