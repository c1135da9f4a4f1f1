//! Decides which nodes move, how, and when, from what their Node objects show. Nothing here talks to a
//! cluster or reads a clock.

mod batches;
mod node;
mod plan;
mod refusal;
mod switch;
mod tracker;

pub use batches::Batch;
pub use node::{Agent, CORDONED_ANNOTATION, Condition, Node};
pub use plan::{Limits, Nodes, Plan, going_back, refuse_unarmed};
pub use refusal::{Refusal, some_of};
pub use switch::{DaemonSets, Switch};
pub use tracker::{Arming, Change, Reply, Tracker};
