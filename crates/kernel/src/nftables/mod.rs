//! nf_tables over netlink: native tables and those of iptables-nft alike.

mod batch;
mod connection;
mod copy;
mod define;
mod encode;
pub(crate) mod expressions;
mod key;
mod listing;
pub(crate) mod objects;
mod read;
mod replay;
#[cfg(test)]
mod replay_tests;
mod wire;

pub use batch::{Batch, Sealed};
pub use connection::Connection;
pub(crate) use copy::{Afresh, copy};
pub use define::{Holds, SetSpec, TableWriter};
pub use key::{Key, KeyReader};
pub(crate) use read::{load_reachable, read_all};
pub use replay::{Place, Replay};
