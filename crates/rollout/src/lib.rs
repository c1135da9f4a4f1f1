//! Decides which nodes move, how, and when, from what their Node objects show. Nothing here talks to a
//! cluster or reads a clock.

mod action;
mod batches;
mod following;
mod member;
mod node;
mod plan;
mod planner;
mod progress;
mod refusal;
mod selector;
mod spec;
mod status;
mod switch;
mod tracker;
mod turn;
mod window;

pub use action::{Action, ActionKind};
pub use batches::Batch;
pub use following::wind_down;
pub use member::Member;
pub use node::{Agent, CORDONED_ANNOTATION, Condition, Node};
pub use plan::{Limits, Nodes, Plan, going_back, refuse_unarmed};
pub use planner::{Decision, Facts, decide};
pub use refusal::{Refusal, some_of};
pub use spec::{Concurrency, Gate, Goal, InvalidSpec, Spec, Stage};
pub use status::{Counts, Reason, RolloutStatus};
pub use switch::{DaemonSets, Switch};
pub use tracker::{Arming, Change, Reply, Tracker};
