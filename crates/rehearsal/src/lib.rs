//! Makes a move in a copy of the node's network, the twin, and says which flows change and why.
//!
//! No rule is interpreted to find a flow's fate: the kernel is given real packets.

mod accepts;
mod control;
mod copy;
mod error;
mod flow;
mod plan;
mod play;
mod recording;
mod rehearsal;
mod testbed;
mod verdict;

pub use accepts::needed_accepts;
pub use copy::{Node, Recorded};
pub use error::Error;
pub use flow::{AskedFlow, Client, ClientKind, Fate, Fates, Flow, InvalidFlow, Origin, Target};
pub use play::Ending;
pub use recording::Recording;
pub use rehearsal::{Rehearsal, Tried, rehearse};
pub use verdict::{Cause, Change, Effect, Fix, Gap, GapKind, Phase};
