use std::time::Duration;

use proxyshift_cluster::{Credentials, Server};
use proxyshift_fleet::{Controller, Leader};
use proxyshift_terminal::Exit;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use crate::logging::Logging;

const CALL_LIMIT: Duration = Duration::from_secs(10);

#[derive(clap::Args, Debug)]
pub struct Args {
    /// Where the Lease proxyshift-controller is
    #[arg(long, value_name = "NAME", default_value = "proxyshift")]
    namespace: String,

    /// How many slots the agents have
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    slots: u16,

    /// This replica's name in the Lease [default: the host name]
    #[arg(long, env = "POD_NAME", value_name = "NAME")]
    identity: Option<String>,

    /// The API server's own address [default: KUBECONFIG's, else the kubernetes Service]
    #[arg(long, value_name = "URL")]
    api_server: Option<Server>,

    #[command(flatten)]
    logging: Logging,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    args.logging.start();
    let identity = args.identity.map_or_else(|| std::fs::read_to_string("/proc/sys/kernel/hostname"), Ok)?;
    proxyshift_driver::runtime::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let api = Credentials::load().await?.rest(args.api_server.as_ref())?.with_limit(CALL_LIMIT);
        let leader = Leader::new(&api, args.namespace.trim(), identity.trim().to_owned());
        let mut controller = Controller::new(&api, leader, args.slots.into());
        info!(version = env!("CARGO_PKG_VERSION"), "controller started");
        tokio::select! {
            ended = controller.run() => match ended? {},
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        controller.leader.resign().await?;
        Ok(Exit::Done)
    })
}
