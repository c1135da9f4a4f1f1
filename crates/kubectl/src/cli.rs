use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use proxyshift_terminal::{Exit, Format, Page};

use crate::{commands::*, connection::Connection};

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
    #[arg(
        short,
        long,
        global = true,
        value_parser = Format::parser(&[Format::Table, Format::Wide, Format::Json, Format::Yaml, Format::Markdown, Format::Html]),
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    #[arg(help_heading = "Global options")]
    output: Format,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand, Debug)]
enum Command {
    /// Say which mode clusters run, and what a move or an upgrade would change. Needs no agent
    Audit(audit::Args),
    /// Show each node's mode, verdict, residue and request, and any drift
    Status(status::Args),
    /// Give a mode a DaemonSet and ConfigMap of its own, or repair them. Restarts nothing
    Prepare(prepare::Args),
    /// Check the nodes, move a canary, soak it, and move the rest in widening batches. Run again, it resumes
    Rollout(rollout::Args),
    /// Have nodes compare their rules with the API, and send real traffic through them
    Verify(verify::Args),
    /// Move nodes back to the mode that they had before
    Rollback(rollback::Args),
    /// Go back to one stock DaemonSet, in the mode that every node now runs
    Finalize(finalize::Args),
    /// Remove the agents, and every label, annotation and condition of ours
    Uninstall(uninstall::Args),
    /// Print a shell's completion script
    #[command(after_help = completion::EXAMPLES)]
    Completion(completion::Args),
    /// Write a move's evidence for a change review, as Markdown or one HTML page
    Report(report::Args),
}

pub fn run() -> Exit {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    if words.next().is_some_and(|program| program.contains(completion::KUBECTL_HOOK)) {
        Page::verbatim(completion::for_kubectl(Cli::command(), &Vec::from_iter(words))).show();
        return Exit::Done;
    }
    let Cli { command, output: format, connection } = Cli::parse();
    if matches!(format, Format::Markdown | Format::Html) && !matches!(command, Command::Report(_)) {
        Cli::command().error(ErrorKind::InvalidValue, "only report prints markdown and html").exit();
    }
    let work = async {
        match command {
            Command::Audit(args) => audit::run(&connection, &args, format).await,
            Command::Status(args) => status::run(&connection, &args, format).await,
            Command::Prepare(args) => prepare::run(&connection, &args, format).await,
            Command::Rollout(args) => rollout::run(&connection, &args, format).await,
            Command::Verify(args) => verify::run(&connection, &args, format).await,
            Command::Rollback(args) => rollback::run(&connection, &args, format).await,
            Command::Finalize(args) => finalize::run(&connection, &args, format).await,
            Command::Uninstall(args) => uninstall::run(&connection, &args, format).await,
            Command::Completion(args) => {
                completion::run(Cli::command(), &args);
                Ok(Exit::Done)
            }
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
        format.error("kubectl proxyshift", &error);
        crate::exit_of(&error)
    })
}
