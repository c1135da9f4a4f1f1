//! Runs a handover with its guard, which minds a standby once the process that ran its handover has gone.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use jiff::Timestamp;
use proxyshift_cluster::Server;
use proxyshift_driver::{ApiAccess, Handover, Host, guard};
use proxyshift_handover::{Event, Failure, Options, Outcome, Request, Timing};
use proxyshift_model::{HistoryEntry, RequestStep, TimedStep};
use proxyshift_terminal::Exit;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};

#[derive(clap::Args, Debug)]
pub struct Args {
    #[arg(long)]
    timeout_ms: u64,
    #[arg(long)]
    standalone: bool,
    #[arg(long)]
    api_server: Option<Server>,
}

pub fn stand(host: Host, Args { timeout_ms, standalone, api_server }: Args) -> anyhow::Result<Exit> {
    let api = ApiAccess { standalone, server: api_server, ..ApiAccess::default() };
    let mut signals = Signals::new([SIGINT, SIGTERM, SIGHUP])?;
    thread::Builder::new().spawn(move || {
        signals.forever().next();
        proxyshift_carry_over::hold_no_more();
        std::process::exit(0);
    })?;
    guard::stand(&Host { api, ..host }, Duration::from_millis(timeout_ms))?;
    Ok(Exit::Done)
}

/// Runs a handover, and puts it in the node's history.
pub fn run(
    handover: Handover<'_>,
    request: Request,
    options: Options,
    asked_by: &str,
) -> Result<Outcome, Failure> {
    let action = match request {
        _ if options.dry_run => return handover.run(request, options),
        Request::Migrate(_) => "migrate",
        Request::Restart => "restart",
        Request::Rollback => "rollback",
        Request::Abort { .. } => "abort",
        Request::Settle | Request::Guard => "recover",
    };
    let entry = HistoryEntry {
        waived: options.waived.clone(),
        ..HistoryEntry::begin(action, asked_by, Timestamp::now())
    };
    handover.host.record(handover.lock, entry, |entry| {
        let result = run_guarded(handover, request, options);
        match &result {
            Ok(outcome) => note(entry, outcome),
            Err(failure) => entry.end(failure.phase(), &failure.to_string()),
        }
        result
    })
}

fn note(entry: &mut HistoryEntry, Outcome { phase, message, report }: &Outcome) {
    entry.end(*phase, message);
    let Some(report) = report else { return };
    let timed = |one: &Timing| TimedStep {
        step: RequestStep::Handover(one.step),
        seconds: one.took.as_millis() as f64 / 1e3,
        ok: one.ok,
    };
    (entry.modes, entry.steps) = (Some([report.from, report.to]), report.steps.iter().map(timed).collect());
    entry.rehearsed = report.preflight.as_ref().and_then(|preflight| preflight.rehearsed);
    entry.traffic = report.traffic.as_ref().map(ToString::to_string);
}

/// Takes the handover from any guard, and leaves it to a new one.
fn run_guarded(handover: Handover<'_>, request: Request, options: Options) -> Result<Outcome, Failure> {
    let owner = guard::take_over(&handover.host.state).map_err(anyhow::Error::from);
    let owner = owner.and_then(|owner| start(handover.host, options.timeout).map(|()| owner));
    if let Err(error) = &owner {
        (handover.on_event)(Event::Notice(format!(
            "Caution: nothing would mind the standby after a crash ({error})."
        )));
    }
    handover.run(request, options)
}

fn start(Host { state, finder, api, .. }: &Host, timeout: Duration) -> anyhow::Result<()> {
    // It runs this very file, even if an upgrade has replaced it.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("proxyshift").args([
        "guard",
        "--timeout-ms",
        &timeout.as_millis().min(u64::MAX.into()).to_string(),
    ]);
    command.env("PROXYSHIFT_STATE_DIR", state.path("")).env("PROXYSHIFT_HOST_ROOT", &finder.host_root);
    command.args(finder.url.iter().map(|url| format!("--kube-proxy-url={url}")));
    command.args(api.server.iter().map(|server| format!("--api-server={}", server.url())));
    command
        .args(api.standalone.then_some("--standalone"))
        .envs(api.node_name.iter().map(|name| ("NODE_NAME", name)));
    let mut child =
        command.process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    thread::Builder::new().spawn(move || child.wait())?;
    Ok(())
}
