//! The handover, as a state machine: it changes kube-proxy's mode while a standby serves the traffic.
//!
//! Nothing here touches a node or reads a clock. A driver gives [`step`] each [`Input`], and performs
//! the [`Effect`]s that it gets back.

mod effect;
mod failure;
mod input;
mod journal;
mod machine;
mod report;
mod request;
mod startup;

pub use effect::{Effect, Event, Span};
pub use failure::{Awaited, Failure, Fault, FaultKind};
pub use input::{Carried, Compared, Copied, Fact, Input, Look, Now, Records, Removal, SwitchStatus};
pub use journal::{Baseline, Direction, Journal, LastMove};
pub use machine::{State, step};
pub use report::{Outcome, Report, Timing};
pub use request::{Attempt, Options, Request, Soak};
