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
use crate::{Facts, facts::host::kubelet::Manifest, shell};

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

/// Where a change to kube-proxy's image or environment has to be made.
#[derive(Clone, Copy, PartialEq)]
enum Home<'a> {
    DaemonSet,
    /// It writes the static pod's manifest anew at every start.
    Rke2,
    StaticPod(&'a Path),
    Host,
}

/// Most run in a DaemonSet, so one that is not there to ask is taken to.
fn home(facts: &Facts) -> Home<'_> {
    let process = facts.proxy().and_then(|proxy| proxy.process.as_ref());
    let is_kube_proxy = |(_, manifest): &&(_, Manifest)| matches!(manifest, Manifest::Pod(pod) if pod["metadata"]["name"] == "kube-proxy");
    match facts.host.static_pods.iter().flatten().find(is_kube_proxy) {
        _ if process.is_some_and(|process| process.form != Form::Pod) => Home::Host,
        Some((path, _)) if path.iter().any(|part| part == "rke2") => Home::Rke2,
        Some((path, _)) => Home::StaticPod(path),
        None => Home::DaemonSet,
    }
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
