use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand, error::ErrorKind};
use proxyshift_driver::Host;
use proxyshift_handover::{Failure, FaultKind};
use proxyshift_kube_proxy::Finder;
use proxyshift_state::StateDir;
use proxyshift_terminal::{Exit, Format, Page, explain, progress};

use crate::{
    commands::{
        bundle, check, cleanup, controller, echo, history, inspect, migrate, rehearse, restore, routes,
        verify,
    },
    daemon, guarding,
    switching::Switching,
};

const EXAMPLES: &str = "\
Examples:
  proxyshift inspect              what is on this node, and whose it is
  proxyshift check                whether it can move to nftables mode
  proxyshift migrate              move it, without losing a connection
  proxyshift history              what was done here, and how it ended
  proxyshift cleanup              what an earlier mode left behind
  proxyshift cleanup --apply      remove it
  proxyshift restore              put it back

Exit codes:
  0  done, or fine
  1  blocked, refused, failed or rolled back, or a cleanup that had to keep something
  2  wrong usage
  3  could not check";

#[derive(Parser, Debug)]
#[command(version, about, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,

    /// json prints one object, with "schema": 1. junit is for verify
    #[arg(
        short,
        long,
        global = true,
        value_parser = Format::parser(&[Format::Table, Format::Json, Format::Junit]),
        value_name = "FORMAT",
        default_value = "table",
        ignore_case = true
    )]
    #[arg(help_heading = "Global options")]
    output: Format,

    /// Where backups, journals and the lock are kept
    #[arg(
        long,
        global = true,
        env = "PROXYSHIFT_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/proxyshift"
    )]
    #[arg(help_heading = "Global options")]
    state_dir: PathBuf,

    /// Where the node's own files are, when run in a container
    #[arg(long, global = true, env = "PROXYSHIFT_HOST_ROOT", value_name = "DIR", default_value = "/")]
    #[arg(value_parser = directory, help_heading = "Global options")]
    host_root: PathBuf,

    /// kube-proxy's metrics address [default: found from its configuration]
    #[arg(long, global = true, value_name = "URL", help_heading = "Global options")]
    kube_proxy_url: Option<String>,
}

#[derive(Subcommand, Debug)]
enum Command {
    /// Show kube-proxy's modes, every owner's objects, and residue. Changes nothing
    #[command(after_help = inspect::EXAMPLES)]
    Inspect(inspect::Args),
    /// Show where each hooked mode sends Service traffic, decoded from the kernel. Changes nothing
    Routes,
    /// Say whether this node can move, what would break, and the fix. Changes nothing
    #[command(after_help = check::EXAMPLES)]
    Check(check::Args),
    /// Make the move in a copy of this node's network, and show what becomes of each flow. Changes nothing
    #[command(after_help = rehearse::EXAMPLES)]
    Rehearse(rehearse::Args),
    /// Say what a finding means, why it matters, and what to do
    #[command(after_help = "Example:\n  proxyshift explain forward-policy")]
    Explain(explain::Args),
    /// Preview, or remove, what an earlier mode left behind
    #[command(after_help = cleanup::EXAMPLES)]
    Cleanup(cleanup::Args),
    /// Undo a cleanup
    #[command(after_help = restore::EXAMPLES)]
    Restore(restore::Args),
    /// Change kube-proxy's mode without losing a connection
    #[command(after_help = migrate::EXAMPLES)]
    Migrate(migrate::Args),
    /// Restart kube-proxy in its own mode, for a new image or configuration, without losing a connection
    #[command(after_help = migrate::RESTART_EXAMPLES)]
    Restart(migrate::Judged),
    /// Hand over again, back to the mode before the last handover
    #[command(after_help = "Example:\n  proxyshift rollback --exec /usr/local/sbin/restart-kube-proxy")]
    Rollback(migrate::Common),
    /// Turn a running or interrupted handover back
    #[command(after_help = "Example:\n  proxyshift abort")]
    Abort(Switching),
    /// Hold the live rules against the API and the last handover, and send real traffic through them
    #[command(after_help = verify::EXAMPLES)]
    Verify(verify::Args),
    /// Show every move, cleanup and turn-back on this node: who asked, the steps, and how it ended
    History,
    /// Write one archive for a bug report, with no token or key in it. Changes nothing
    #[command(after_help = bundle::EXAMPLES)]
    Bundle(bundle::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(proxyshift completion bash)")]
    Completion {
        #[arg(value_enum, ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Answer verify's probes. The echo pods run this
    #[command(hide = true)]
    Echo(echo::Args),
    /// Mind the standby once the process that runs a handover has gone. That process starts this
    #[command(hide = true)]
    Guard(guarding::Args),
    /// Run the daemon: requests from the Node's annotation, and metrics
    #[command(
        after_help = "Examples:\n  proxyshift agent --node-name worker-1\n  proxyshift agent --standalone --listen 127.0.0.1:19249"
    )]
    Agent(daemon::Args),
    /// Run the controller, which carries out ProxyRollouts. It needs no privileges
    Controller(controller::Args),
}

impl Cli {
    pub fn run(self) -> Exit {
        if self.output == Format::Junit && !matches!(self.command, Command::Verify(_)) {
            Cli::command().error(ErrorKind::InvalidValue, "only verify prints junit").exit();
        }
        let finder = Finder { host_root: self.host_root, url: self.kube_proxy_url };
        let host = Host::new(StateDir::new(self.state_dir), finder);
        let format = self.output;
        let result = match self.command {
            Command::Inspect(args) => inspect::run(&host, &args, format),
            Command::Routes => routes::run(&host, format),
            Command::Check(args) => check::run(&host, &args, format),
            Command::Rehearse(args) => rehearse::run(&host, &args, format),
            Command::Explain(args) => Ok(explain::run(&args, format)),
            Command::History => history::run(&host, format),
            Command::Bundle(args) => bundle::run(&host, &args, format),
            Command::Completion { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "proxyshift", &mut script);
                Page::verbatim(String::from_utf8_lossy(&script).into()).show();
                Ok(Exit::Done)
            }
            Command::Cleanup(args) => cleanup::run(&host, args, format),
            Command::Restore(args) => restore::run(&host, &args, format),
            Command::Migrate(args) => migrate::migrate(&host, &args, format),
            Command::Restart(args) => migrate::restart(&host, &args, format),
            Command::Guard(args) => guarding::stand(host, args),
            Command::Rollback(args) => migrate::rollback(&host, &args, format),
            Command::Abort(switching) => migrate::abort(&host, &switching, format),
            Command::Verify(args) => verify::run(&host, &args, format),
            Command::Controller(args) => controller::run(args),
            Command::Echo(args) => echo::run(args),
            Command::Agent(args) => daemon::run(host, args).map(|()| Exit::Done),
        };
        progress::clear();
        result.unwrap_or_else(|error| {
            format.error("proxyshift", &error);
            let is_unchecked = matches!(error.downcast_ref(), Some(proxyshift_cleanup::Error::Unchecked(_)))
                || error
                    .downcast_ref::<Failure>()
                    .is_some_and(|failure| failure.kind() == FaultKind::Unchecked);
            if is_unchecked { Exit::CouldNotCheck } else { Exit::NotDone }
        })
    }
}

/// A mistyped root would otherwise look like a node without any files.
fn directory(text: &str) -> anyhow::Result<PathBuf> {
    let path = PathBuf::from(text);
    anyhow::ensure!(path.is_dir(), "there is no such directory");
    Ok(path)
}
