//! What kube-proxy owns in a snapshot of the kernel, which of that is residue, and what it routes.

pub mod catalogue;
pub mod flows;
pub mod routes;

mod assess;
mod assessment;
mod inventory;
mod ipvs_sets;
mod live;
mod neighbours;
mod object;
mod ownership;
mod scope;
mod virtual_servers;

pub use assessment::Assessment;
pub use inventory::{Holding, Owner, inventory};
pub use live::Live;
pub use neighbours::Neighbour;
pub use object::{Object, Owned, Plane, Usage};
pub use scope::{Summary, WithRoutes};
