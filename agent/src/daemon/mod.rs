//! `proxyshift agent`. One worker thread reads and changes the node, and shares a [`View`] of it. The
//! main thread serves that view over HTTP, writes it to the Node, adds the Node's waivers to it, and
//! hands requests to the worker. A handover gets a thread of its own.

mod api;
mod args;
mod cpu;
pub mod ledger;
mod message;
mod metrics;
mod monitor;
mod pages;
mod preflight;
mod queue;
mod record;
mod rehearsals;
mod runner;
mod series;
mod upkeep;
mod view;
mod worker;

use std::{
    sync::{Arc, atomic::AtomicBool, mpsc},
    time::Duration,
};

use anyhow::{Context, bail};
use proxyshift_driver::{ApiAccess, Host};
use proxyshift_model::NodeRecord;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{oneshot, watch},
    time::timeout,
};
use tracing::{info, warn};

pub use args::Args;
use message::Message;
use view::View;

/// Together these stay inside Kubernetes' default grace period of 30 s.
const WORKER_GRACE: Duration = Duration::from_secs(22);
const LAST_REPORT_GRACE: Duration = Duration::from_secs(3);

pub fn run(host: Host, args: Args) -> anyhow::Result<()> {
    args.logging.start();
    let api = ApiAccess {
        standalone: args.standalone,
        server: args.api_server.clone(),
        node_name: args.node_name().ok(),
        takes_requests: !args.standalone,
        slots_namespace: args.slots_namespace.clone(),
    };
    let host =
        Host { api, targets: args.switching.targets.urls.clone(), observe_only: args.observe_only, ..host };
    let result = proxyshift_driver::runtime::block_on(serve(host, args));
    proxyshift_carry_over::hold_no_more();
    result
}

async fn serve(host: Host, args: Args) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let record = NodeRecord {
        version: env!("CARGO_PKG_VERSION").into(),
        exec: args.switching.exec.is_some(),
        observe_only: args.observe_only,
        ..NodeRecord::default()
    };
    let (publisher, view) = watch::channel(View { record, split: host.split.clone(), ..View::default() });
    let (inbox, messages) = mpsc::channel();
    let connected = Arc::new(AtomicBool::new(false));
    let mut link = match args.standalone {
        true => None,
        false => {
            Some(api::Link::new(&host, &args, publisher.clone(), inbox.clone(), connected.clone()).await?)
        }
    };
    let listener = args.listen.bind().await.with_context(|| format!("cannot listen on {}", args.listen))?;
    info!(version = env!("CARGO_PKG_VERSION"), listen = %listener.local_addr()?, "agent started");
    tokio::spawn(pages::serve(
        listener,
        pages::Pages { view, connected: link.is_some().then_some(connected) },
    ));

    // `alive` is dropped however the thread ends.
    let (alive, mut worker_ended) = oneshot::channel::<()>();
    let takes_requests = link.is_some();
    let runner =
        runner::Runner::new(host.clone(), args.switching.clone(), args.soaking.settings(), inbox.clone());
    std::thread::Builder::new().name("worker".into()).spawn(move || {
        let _alive = alive;
        worker::run(&host, takes_requests, runner, &messages, &publisher);
    })?;

    let talk = async {
        match &mut link {
            Some(link) => link.run().await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        _ = talk => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
        _ = &mut worker_ended => bail!("the worker thread stopped unexpectedly"),
    }

    info!("stopping");
    let _ = inbox.send(Message::Stop);
    if timeout(WORKER_GRACE, worker_ended).await.is_err() {
        warn!("work is still going on; the next start will finish it");
    }
    if let Some(link) = &mut link
        && timeout(LAST_REPORT_GRACE, link.report_once()).await.is_err()
    {
        warn!("the Node is not up to date; the next start will update it");
    }
    Ok(())
}
