//! `kubectl proxyshift`. It acts on nodes only through their annotations, and keeps no state.

mod cli;
mod commands;
mod configuration;
mod connection;
mod exit;
mod fleet;
mod moving;
mod objects;
mod output;

use std::process::ExitCode;

/// Selects what the chart has made.
const OWN_OBJECTS: &str = "app.kubernetes.io/name=proxyshift";

fn main() -> ExitCode {
    cli::run().into()
}
