//! Changes kube-proxy's mode while a standby copy of its rules serves the traffic.

mod abort;
mod affinity;
mod baseline;
mod begin;
mod bystanders;
mod carry;
mod carry_rounds;
mod cautions;
mod control;
mod drain;
mod error;
mod felix;
mod health;
mod journal;
mod keeper;
mod measure;
mod report;
mod run;
mod served;
mod soak;
mod step;
#[cfg(test)]
mod stored_tests;
mod stuck;
mod switch;
mod watch;

pub use abort::request_abort;
pub use baseline::{abandon_soak, soak_due};
pub use control::{Handover, Order};
pub use drain::drain;
pub use error::Error;
pub use journal::{Pending, pending};
pub use measure::so_far as signals_so_far;
pub use report::{Event, Report, Timing};
pub use served::{Served, last_served};
pub use soak::Soak;
pub use step::Step;
pub use switch::{Exec, Switch, Wait};
