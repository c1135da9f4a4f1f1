//! The Kubernetes API: an agent's one Node, written only through `nodes/status`, Events, slots, what
//! Services declare, and kube-proxy's DaemonSets.

mod backoff;
mod connect;
mod declare;
mod error;
mod event;
mod fixtures;
mod kubeconfig;
mod network;
mod node;
mod report;
mod rest;
mod services;
mod slots;
mod split;
mod throttle;

pub use backoff::Backoff;
pub use connect::{Credentials, Server};
pub use error::Error;
pub use event::Event;
pub use fixtures::FixtureSet;
pub use kubeconfig::read_kubeconfig;
pub use node::{NodeState, OwnNode};
pub use report::{Condition, Report};
pub use rest::{Rest, items};
pub use slots::{Claim, Holder, Slots};
pub use split::{Fault, FaultKind, ProxyDaemonSet, Split};
