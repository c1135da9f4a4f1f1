//! The `proxyshift` binary: commands for one node, and the daemon that runs them on request.

mod cli;
mod commands;
mod daemon;
mod guarding;
mod logging;
mod requests;
mod soaking;
#[cfg(test)]
mod stored_tests;
mod switching;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    cli::Cli::parse().run().into()
}
