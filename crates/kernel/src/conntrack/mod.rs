//! Connection tracking over ctnetlink.

mod create;
pub(crate) mod flow;
mod statistics;

pub use create::Table;
pub use flow::{Flow, Tuple, delete, for_each, for_each_ipvs};
pub use statistics::{Statistics, statistics};

const SUBSYSTEM: u8 = 1;

/// Whether the kernel tracks connections at all. Asking by netlink would load the module.
pub fn is_loaded() -> bool {
    !matches!(crate::sysctl::read("net.netfilter.nf_conntrack_count"), crate::Source::Absent)
}
