use proxyshift_cleanup::Restoration;
use proxyshift_driver::Host;
use proxyshift_model::counted;
use proxyshift_terminal::{Exit, Format, GOOD};
use serde_json::json;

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
    let lock = host.lock_for_cleanup()?;
    let done = host.with_cleaner(|cleaner| cleaner.restore(&lock, args.id.as_deref()))?;
    format.print(
        || json!({ "backup": done.backup, "restored": done.restored, "totals": super::cleanup::totals(&done.plan) }),
        |page| page.line(GOOD, restored(&done)),
    );
    Ok(Exit::Done)
}

pub fn restored(done: &Restoration) -> String {
    match done.restored {
        0 => format!("Everything in backup {} is already in place.", done.backup),
        count => format!("Restored {} from backup {}.", counted(count, "object"), done.backup),
    }
}
