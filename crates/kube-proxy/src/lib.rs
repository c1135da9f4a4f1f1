//! Finds this node's kube-proxy and asks it what it is doing. Changes nothing, and runs no program.

mod error;
mod finder;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod kubeconfig;
mod launch;
mod listener;
mod metrics;
mod port;
mod postmortem;
mod process;
mod view;

pub use finder::Finder;
pub use kubeconfig::ApiServer;
pub use launch::as_given;
pub use listener::{Listening, listening};
pub use metrics::{Histogram, Latency, LatencyKind};
pub use port::{has_metrics_port, progress};
pub use postmortem::{ProxyWatch, last_errors, recent_log};
pub use process::{identify, is_alive};
pub use view::{ProcessView, Resolved};
