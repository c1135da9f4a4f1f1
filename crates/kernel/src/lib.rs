//! Reads and writes the kernel's packet-handling state. Knows nothing of Kubernetes.
//!
//! Reading changes nothing: no table is created and no counter is reset.

pub mod confined;
pub mod conntrack;
pub mod exit;
pub mod features;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
pub mod ipset;
pub mod ipvs;
pub mod ipvs_templates;
pub mod links;
pub mod local_routes;
pub mod memory;
pub mod nfacct;
pub mod nftables;
pub mod queue;
pub mod ruleset;
pub mod sysctl;
pub mod twin;
pub mod wildcard;
pub mod xtables;

mod archive;
mod error;
mod modules;
mod netlink;
mod scope;
mod snapshot;
mod source;

pub use archive::Archive;
pub use error::Error;
pub use scope::{Pruning, Scope};
pub use snapshot::Snapshot;
pub use source::Source;
