use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use proxyshift_terminal::{Exit, Format, Page, explain, progress};

use crate::{commands::*, connection::Connection, interrupt};

const EXAMPLES: &str = "\
From start to end:
  kubectl proxyshift audit                    which mode runs, and what a move would change
  kubectl proxyshift check                    which nodes can move, what would break, and the fix
  kubectl proxyshift prepare                  give nftables mode a DaemonSet of its own
  kubectl proxyshift rollout -l pool=canary   move some nodes
  kubectl proxyshift rollout                  and the rest
  kubectl proxyshift report -o html > change.html
  kubectl proxyshift finalize                 back to one DaemonSet
  kubectl proxyshift uninstall

When a node is blocked or has failed:
  kubectl proxyshift status                   which nodes need attention
  kubectl proxyshift check NODE               what blocks it, and the fix
  kubectl proxyshift explain ID               what a finding means
  kubectl proxyshift history NODE             what was done to it, and why it turned back
  kubectl proxyshift bundle NODE              an archive for a bug report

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
    /// Say which distribution and mode clusters run, what a move would change, and how to make it. Needs no agent
    Audit(audit::Args),
    /// Show each node's mode, verdict, residue and request, and any drift
    Status(status::Args),
    /// Check and rehearse nodes now: what blocks them, which flows would change, and the fix. Changes no traffic
    Check(check::Args),
    /// Say what a finding means, why it matters, and what to do
    Explain(explain::Args),
    /// Show every move, cleanup and turn-back: who asked, the steps, and how it ended
    History(history::Args),
    /// Write one node's archive for a bug report, with no token, key or Secret in it
    #[command(after_help = bundle::EXAMPLES)]
    Bundle(bundle::Args),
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

impl Command {
    /// `None` for one that leaves nothing unfinished.
    fn after_an_interrupt(&self) -> Option<&'static str> {
        Some(match self {
            Command::Rollout(_) => {
                "No other node starts. Run the same command to go on, `kubectl proxyshift status --watch` to follow, or `kubectl proxyshift rollback` to go back."
            }
            Command::Rollback(_) => "No other node starts. Run the same command to go on.",
            Command::Finalize(_) => {
                "An armed node disarms at its timeout, and Services keep working. Run the same command to go on."
            }
            Command::Prepare(_) | Command::Uninstall(_) => {
                "It may be half done. Run the same command to finish."
            }
            Command::Verify(_) => "Any echo pods end by themselves within 10 minutes.",
            Command::Check(_) => "`kubectl proxyshift status` will show the verdicts.",
            _ => return None,
        })
    }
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
    command.after_an_interrupt().into_iter().for_each(|advice| interrupt::tell_of(advice, format));
    let work = async {
        match command {
            Command::Audit(args) => audit::run(&connection, &args, format).await,
            Command::Status(args) => status::run(&connection, &args, format).await,
            Command::Check(args) => check::run(&connection, &args, format).await,
            Command::Explain(args) => Ok(explain::run(&args, format)),
            Command::History(args) => history::run(&connection, &args, format).await,
            Command::Bundle(args) => bundle::run(&connection, &args, format).await,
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
    progress::clear();
    result.unwrap_or_else(|error| {
        format.error("kubectl proxyshift", &error);
        crate::exit_of(&error)
    })
}
