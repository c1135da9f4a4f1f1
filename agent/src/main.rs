//! The `proxyshift` binary: commands for one node, and the daemon that runs them on request.

mod api;
mod cli;
mod commands;
mod daemon;

mod exit;
mod host;
mod probing;
mod requests;
mod soaking;
mod split;
#[cfg(test)]
mod stored_tests;
mod switching;
mod terminal;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    cli::Cli::parse().run().into()
}
