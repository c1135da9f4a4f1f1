//! The Nodes that a command is about.

mod drift;
mod requests;

pub use proxyshift_fleet::{Fleet, NODES};

pub use self::{
    drift::{drift, pending_mode},
    requests::{Requests, patch_nodes},
};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Selection {
    /// Only the nodes with these labels, as for kubectl get
    #[arg(short = 'l', long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    pub selector: String,

    /// The label that names a node's pool [default: the provider's]
    #[arg(long, value_name = "LABEL")]
    pub pool_label: Option<String>,
}
