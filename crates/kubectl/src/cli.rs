use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};

use crate::{commands::*, connection::Connection, exit::Exit, output::Format};

const EXAMPLES: &str = "\
From start to end:
  kubectl proxyshift audit                    which mode runs, and what a move would change
  kubectl proxyshift prepare                  give nftables mode a DaemonSet of its own
  kubectl proxyshift rollout -l pool=canary   move some nodes
  kubectl proxyshift rollout                  and the rest
  kubectl proxyshift report -o html > change.html
  kubectl proxyshift finalize                 back to one DaemonSet
  kubectl proxyshift uninstall

Exit codes:
  0  done, or fine
  1  blocked, refused, failed or rolled back
  2  wrong usage
  3  could not look";

#[derive(Parser, Debug)]
#[command(version, about, bin_name = "kubectl proxyshift", after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,

    /// json and yaml print one object, with "schema": 1. markdown and html are for report
    #[arg(short, long, global = true, value_enum, value_name = "FORMAT", default_value_t, ignore_case = true)]
    #[arg(help_heading = "Global options")]
    output: Format,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand, Debug)]
enum Command {
    /// Say which mode clusters run, and what a move or an upgrade would change. Needs no agent
    Audit(audit::Args),
    /// Write a move's evidence for a change review, as Markdown or one HTML page
    Report(report::Args),
}

pub fn run() -> Exit {
    let Cli { command, output: format, connection } = Cli::parse();
    if matches!(format, Format::Markdown | Format::Html) && !matches!(command, Command::Report(_)) {
        Cli::command().error(ErrorKind::InvalidValue, "only report prints markdown and html").exit();
    }
    let work = async {
        match command {
            Command::Audit(args) => audit::run(&connection, &args, format).await,
            Command::Report(args) => report::run(&connection, &args, format).await,
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(work);
        // A name lookup that hangs must not hold up the exit.
        runtime.shutdown_background();
        result
    });
    result.unwrap_or_else(|error| {
        format.error(&error);
        Exit::of_error(&error)
    })
}

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text.trim()) {
        Ok(period) if period > Duration::from_secs(7 * 24 * 3600) => Err("it must be at most 7 days".to_owned()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}
