//! Findings about the host: its kernel, programs and files.

use proxyshift_model::Finding;

use super::Check;
use crate::Facts;

pub(super) const CHECKS: &[Check] = &[];

/// The part of `foreign-references` that lies in the CNI configuration.
pub(super) fn cni_references(_facts: &Facts) -> Vec<Finding> {
    Vec::new()
}
