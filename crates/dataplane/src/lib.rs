//! What kube-proxy owns in a snapshot of the kernel, which of that is residue, and what it routes.

pub mod catalogue;
pub mod flows;
pub mod routes;

mod assessment;
mod inventory;
mod neighbours;
mod object;
mod ownership;
mod parity;
mod scope;
mod standing;
mod virtual_servers;

pub use assessment::Assessment;
pub use inventory::{Holding, Owner, inventory};
pub use neighbours::Neighbour;
pub use object::{Object, Owned, Plane, Standing};
pub use parity::{Comparison, Parity};
pub use scope::Summary;
pub use standing::Live;
