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
mod node_state;
mod rest;
mod service_watch;
mod services;
mod slots;
mod split;
mod throttle;
mod tls;
mod update;
mod watch;

pub use backoff::Backoff;
pub use connect::{Credentials, Server};
pub use error::Error;
pub use event::Event;
pub use fixtures::FixtureSet;
pub use kubeconfig::read_kubeconfig;
pub use node::OwnNode;
pub use node_state::NodeState;
pub use rest::{Rest, items};
pub use service_watch::Viewer;
pub use slots::{Claim, Holder, Slots, holder};
pub use split::{Fault, FaultKind, ProxyDaemonSet, Split, UnknownConfig};
pub use tls::client;
pub use update::{Condition, NodeUpdate};
