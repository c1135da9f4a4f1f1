use jiff::Timestamp;
use proxyshift_cleanup::{Error, Restoration};
use proxyshift_driver::Host;
use proxyshift_model::{HistoryEntry, Phase, counted};
use proxyshift_terminal::{Exit, Format, GOOD};
use serde_json::json;

use super::{cleanup, history};

pub const EXAMPLES: &str = "\
Refused after a reboot or a change of mode, and where the old rules would win over the live ones.

Examples:
  proxyshift restore                           the latest cleanup
  proxyshift restore 00003-20261225T094753Z    an earlier one";

#[derive(clap::Args, Debug)]
pub struct Args {
    /// The backup, as the cleanup named it [default: the latest]
    id: Option<String>,
}

pub fn run(host: &Host, args: &Args, format: Format) -> anyhow::Result<Exit> {
    let done = apply(host, args.id.as_deref(), &history::user())?;
    format.print(
        || json!({ "backup": done.backup, "restored": done.restored, "totals": cleanup::totals(&done.plan) }),
        |page| page.line(GOOD, restored(&done)),
    );
    Ok(Exit::Done)
}

pub fn apply(host: &Host, id: Option<&str>, asked_by: &str) -> Result<Restoration, Error> {
    let lock = host.lock_for_cleanup()?;
    host.record(&lock, HistoryEntry::begin("restore", asked_by, Timestamp::now()), |entry| {
        let result = host.with_cleaner(|cleaner| cleaner.restore(&lock, id));
        match &result {
            Ok(done) => entry.end(Phase::Succeeded, &restored(done)),
            Err(error) => entry.end(cleanup::phase_after(error), &error.to_string()),
        }
        result
    })
}

pub fn restored(done: &Restoration) -> String {
    match done.restored {
        0 => format!("Everything in backup {} is already in place.", done.backup),
        count => format!("Restored {} from backup {}.", counted(count, "object"), done.backup),
    }
}
