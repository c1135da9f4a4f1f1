//! Findings about the host: its kernel, programs and files.

mod arp;
mod boot;
mod cni;
mod kernel;
mod loopback;
mod neighbours;
mod nft;
mod saved;
mod static_pods;

use std::path::Path;

pub(super) use cni::references as cni_references;
pub(super) use nft::{newer_sets, reads_newer_sets};
use proxyshift_model::{Finding, Form, Mode, printable};

use super::Check;
use crate::{Facts, shell};

pub(super) const CHECKS: &[Check] = &[
    ("kernel-version", kernel::check),
    ("nft-version", nft::check),
    ("neighbours", neighbours::check),
    ("static-pod-references", static_pods::check),
];

fn leaves(facts: &Facts, mode: Mode) -> bool {
    let serves = facts.observation.running_mode() == Some(mode)
        || facts.serving().iter().any(|plane| plane.mode == mode);
    serves && facts.target != mode
}

/// Most do, so one that is not there to ask is taken to.
fn runs_in_a_pod(facts: &Facts) -> bool {
    facts.proxy().and_then(|proxy| proxy.process.as_ref()).is_none_or(|process| process.form == Form::Pod)
}

/// Worth knowing, with nothing to do about it.
fn notice(text: impl Into<String>) -> Finding {
    Finding::pass("").evidence([text])
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy()).to_string()
}

fn quoted(path: &Path) -> String {
    shell::word(&path.to_string_lossy())
}
