//! The edge of the fleet's planner: the Nodes that it reads and writes, and the controller that runs it.

mod controller;
mod daemon_sets;
mod gate;
mod leader;
mod nodes;
mod pending_pods;
mod resource;

pub use controller::Controller;
pub use daemon_sets::daemon_sets;
pub use leader::Leader;
pub use nodes::{Fleet, NODES};
pub use pending_pods::PendingPods;
pub use resource::{ProxyRollout, ROLLOUTS};
