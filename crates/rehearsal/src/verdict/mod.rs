//! Says what changed and why, and what might cure it. All here is pure.

mod cause;
mod fixes;
mod gaps;
mod trace;

pub use cause::{Cause, Change, Circumstances, Effect, Phase};
pub use fixes::{Fix, candidates};
pub use gaps::{Gap, GapKind, gaps};
pub use trace::Trace;
