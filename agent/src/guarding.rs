//! Starts the guard, which minds a standby once the process that ran its handover has gone.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use proxyshift_cluster::Server;
use proxyshift_driver::{ApiAccess, Handover, Host, guard};
use proxyshift_handover::{Event, Failure, Options, Outcome, Request};
use proxyshift_terminal::Exit;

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
    guard::stand(&Host { api, ..host }, Duration::from_millis(timeout_ms))?;
    Ok(Exit::Done)
}

/// Takes the handover from any guard, and leaves it to a new one.
pub fn run(handover: Handover<'_>, request: Request, options: Options) -> Result<Outcome, Failure> {
    let owner = (!options.dry_run).then(|| -> anyhow::Result<_> {
        let owner = guard::take_over(&handover.host.state)?;
        start(handover.host, options.timeout).map(|()| owner)
    });
    if let Some(Err(error)) = &owner {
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
