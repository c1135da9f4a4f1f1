//! Real traffic through a node's Services, and the echo server that answers it.

mod client;
mod echo;
mod probes;
mod run;
mod suite;
mod target;
mod threads;

pub use echo::Echo;
pub use suite::{Depth, Endpoints, Suite};
pub use target::{InvalidTarget, Target};
