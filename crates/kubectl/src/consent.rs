//! A command's one question.

use std::io::{self, IsTerminal};

use anyhow::{bail, ensure};

use crate::connection::Connection;

#[derive(clap::Args, Clone, Copy, Debug)]
pub struct Consent {
    /// Show what would be done, and do nothing
    #[arg(long)]
    pub dry_run: bool,

    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    pub fn ask(self, connection: &Connection, question: &str) -> anyhow::Result<()> {
        anstream::eprintln!("This is {}.", proxyshift_model::printable(&connection.describe()));
        if self.yes {
            return Ok(());
        }
        anstream::eprint!("{question} [y/N] ");
        let mut answer = String::new();
        if io::stdin().read_line(&mut answer)? == 0 && !io::stdin().is_terminal() {
            anstream::eprintln!();
            bail!("nothing was changed, as nobody answered: give --yes");
        }
        ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was changed");
        Ok(())
    }
}
