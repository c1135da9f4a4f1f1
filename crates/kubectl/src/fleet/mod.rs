//! The Nodes that a command is about.

mod agents;
mod drift;
mod requests;

use anyhow::Context;
pub use proxyshift_fleet::{Fleet, NODES};
use proxyshift_rollout::Node;

pub use self::{
    agents::AgentPod,
    drift::{drift, pending_mode},
    requests::{Requests, patch_nodes},
};

/// The nodes with these names, or all if none is given.
pub fn named<'a>(fleet: &'a Fleet, names: &[String]) -> anyhow::Result<Vec<&'a Node>> {
    let find = |name: &String| {
        let name = name.trim().trim_start_matches("node/").to_lowercase();
        fleet.nodes.get(&name).with_context(|| format!("no Linux node that is selected has the name {name}"))
    };
    if names.is_empty() { Ok(fleet.nodes.values().collect()) } else { names.iter().map(find).collect() }
}

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Selection {
    /// Only the nodes with these labels, as for kubectl get
    #[arg(short = 'l', long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    pub selector: String,

    /// The label that names a node's pool [default: the provider's]
    #[arg(long, value_name = "LABEL")]
    pub pool_label: Option<String>,
}
