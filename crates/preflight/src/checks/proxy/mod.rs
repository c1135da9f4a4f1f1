//! Findings about kube-proxy, its configuration and the traffic that it carries.

use super::Check;
use crate::Facts;

pub(super) const CHECKS: &[Check] = &[];

/// What serves this node's Services in place of kube-proxy.
pub(super) fn replacement(_facts: &Facts) -> Option<String> {
    None
}
