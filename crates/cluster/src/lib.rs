//! The Kubernetes API as an agent uses it: one Node, written only through `nodes/status`, Events, and
//! what Services declare.

mod backoff;
mod connect;
mod declare;
mod error;
mod event;
mod fixtures;
mod node;
mod report;
mod services;

pub use backoff::Backoff;
pub use connect::{Credentials, Server};
pub use error::Error;
pub use event::Event;
pub use fixtures::FixtureSet;
pub use node::{NodeState, OwnNode};
pub use report::{Condition, Report};
