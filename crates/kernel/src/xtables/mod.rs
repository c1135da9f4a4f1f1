//! iptables-legacy, which has no netlink: read by `getsockopt`, written by its own programs.

pub(crate) mod blob;
mod copy;
pub(crate) mod extensions;
mod programs;
mod read;
pub mod recent;

pub(crate) use copy::Blob;
pub use programs::{SavedTable, Script};
pub(crate) use read::{find_extension, read_all, read_table};
