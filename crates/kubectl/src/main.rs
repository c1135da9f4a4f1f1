//! `kubectl proxyshift`. It acts on nodes only through their annotations, and keeps no state.

mod cli;
mod commands;
mod configuration;
mod connection;
mod consent;
mod contexts;
mod distribution;
mod findings;
mod fleet;
mod gitops;
mod interrupt;
mod moving;
mod objects;
#[cfg(unix)]
mod through_kubectl;

use std::process::ExitCode;

use proxyshift_cluster::Error;
use proxyshift_terminal::Exit;

/// Selects what the chart has made.
const OWN_OBJECTS: &str = "app.kubernetes.io/name=proxyshift";

fn main() -> ExitCode {
    cli::run().into()
}

fn exit_of(error: &anyhow::Error) -> Exit {
    match error.downcast_ref() {
        None | Some(Error::Fixtures(_) | Error::Refused { code: 409 | 422, .. }) => Exit::NotDone,
        Some(_) => Exit::CouldNotCheck,
    }
}
