//! `kubectl proxyshift`. It acts on nodes only through their annotations, and keeps no state.

mod cli;
mod commands;
mod connection;
mod exit;
mod fleet;
mod output;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().into()
}
