//! Carries requests from the Node to the worker, and the worker's view back.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    time::{Duration, Instant},
};

use anyhow::anyhow;
use futures_util::TryStreamExt;
use proxyshift_cluster::{Backoff, Credentials, Error, NodeState, NodeUpdate, OwnNode, Rest, Server};
use proxyshift_driver::{Host, KnownSplit, server_address};
use proxyshift_model::{Status, keys, printable};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};

use super::{Args, Message, View};
use crate::requests::Waivers;

/// A connection that lasts this long has worked, so the next failure starts with a short pause.
const STABLE: Duration = Duration::from_secs(30);
/// How often to see whether a heartbeat is due, or kube-proxy has shown the API server's address.
const RECHECK: Duration = Duration::from_secs(30);
const SPLIT_RECHECK: Duration = Duration::from_secs(300);
/// The fix of a finding may be a change to the second ConfigMap. The pause doubles while the node stays blocked.
const BLOCKED_SPLIT_RECHECK: Duration = Duration::from_secs(15);

pub struct Link {
    host: Host,
    name: String,
    given_server: Option<Server>,
    inbox: mpsc::Sender<Message>,
    view: watch::Sender<View>,
    connected: Arc<AtomicBool>,
    /// The request annotation's value when last seen.
    request: Option<String>,
    node: Option<OwnNode>,
    state: watch::Sender<Option<NodeState>>,
    publisher: Publisher,
}

impl Link {
    /// Fails on missing or broken credentials, which no retry would mend.
    pub async fn new(
        host: &Host,
        args: &Args,
        view: watch::Sender<View>,
        inbox: mpsc::Sender<Message>,
        connected: Arc<AtomicBool>,
    ) -> anyhow::Result<Link> {
        let name = args.node_name()?;
        let client = Credentials::load().await.and_then(|found| found.rest(args.api_server.as_ref()));
        client.map_err(|error| anyhow!("{error}. To run without a cluster, pass --standalone"))?;
        let (state, seen) = watch::channel(None);
        let publisher = Publisher {
            view: view.subscribe(),
            state: seen,
            events_sent: 0,
            events_due: None,
            events_backoff: Backoff::default(),
        };
        let (host, given_server) = (host.clone(), args.api_server.clone());
        Ok(Link {
            host,
            name,
            given_server,
            inbox,
            view,
            connected,
            request: None,
            node: None,
            state,
            publisher,
        })
    }

    pub async fn run(&mut self) -> Infallible {
        let mut backoff = Backoff::default();
        loop {
            let began = Instant::now();
            let ended = self.stay_connected().await;
            self.connected.store(false, Ordering::Relaxed);
            self.state.send_replace(None);
            if began.elapsed() > STABLE {
                backoff.reset();
            }
            if let Err(error) = ended {
                let pause = backoff.pause_after(&error);
                warn!(error = %printable(&error.to_string()), retry_in = ?pause, "no contact with the API server");
                sleep(pause).await;
            }
        }
    }

    /// Writes what the worker did last, before the agent stops.
    pub async fn report_once(&mut self) {
        if let Some(node) = &self.node
            && let Err(error) = self.publisher.publish(node).await
        {
            warn!(%error, "the Node is not up to date; the next start will update it");
        }
    }

    /// Ends on a failure, or when a better address turns up.
    async fn stay_connected(&mut self) -> Result<(), Error> {
        let credentials = Credentials::load().await?;
        let mut server = self.given_server.clone();
        if server.is_none() && credentials.depend_on_kube_proxy() {
            server = own_address(&self.host).await;
        }
        let through_service = server.is_none() && credentials.depend_on_kube_proxy();
        if through_service {
            warn!(
                "no kube-proxy shows the API server's address, so using the kubernetes Service: set --api-server"
            );
        }
        let api = credentials.rest(server.as_ref())?;
        let node = self.node.insert(api.node(&self.name)).clone();
        let split = follow_split(&api, &self.host.split, self.state.subscribe(), self.view.subscribe());

        let mut existed = None;
        let follow = node.states().try_for_each(|state| {
            if existed.replace(state.is_some()) != Some(state.is_some()) {
                match state {
                    Some(_) => info!(
                        node = self.name,
                        server = server.as_ref().map(Server::url),
                        "watching the Node"
                    ),
                    None => warn!(node = self.name, "there is no such Node: waiting for it"),
                }
            }
            let annotation = |key| state.as_ref()?.annotations.get(key);
            // Before the request, which must run with the waivers that came with it.
            if state.is_some() {
                let waivers = Waivers::parse(annotation(keys::WAIVE_ANNOTATION).map_or("", String::as_str));
                let soak = annotation(keys::SOAK_ANNOTATION).filter(|soak| !soak.trim().is_empty());
                self.view.send_if_modified(|view| {
                    view.soak = soak.cloned();
                    view.set_waivers(waivers)
                });
            }
            let request = annotation(keys::REQUEST_ANNOTATION).filter(|value| !value.trim().is_empty());
            if let Some(value) = request.filter(|value| Some(*value) != self.request.as_ref()) {
                let shown =
                    annotation(keys::STATUS_ANNOTATION).and_then(|text| Status::from_annotation(text));
                let asked_by = state.as_ref().and_then(|state| state.asked_by.clone());
                let _ = self.inbox.send(Message::Request {
                    value: value.clone(),
                    asked_by,
                    shown: shown.map(Box::new),
                });
                self.request = Some(value.clone());
            }
            self.connected.store(state.is_some(), Ordering::Relaxed);
            self.state.send_replace(state);
            std::future::ready(Ok(()))
        });
        let better_address = async {
            loop {
                sleep(RECHECK).await;
                if own_address(&self.host).await.is_some() {
                    break;
                }
            }
        };
        tokio::select! {
            failed = follow => failed,
            never = self.publisher.run(&node) => match never {},
            never = split => match never {},
            () = better_address, if through_service => Ok(()),
        }
    }
}

/// After the first time, it asks only while the cluster is split, or the node has the label or is blocked, so that
/// an agent outside a migration makes no call but its watch.
async fn follow_split(
    api: &Rest,
    known: &KnownSplit,
    mut node: watch::Receiver<Option<NodeState>>,
    view: watch::Receiver<View>,
) -> Infallible {
    let is_blocked = || view.borrow().blocked_condition().holds == Some(true);
    let label = |node: &Option<NodeState>| node.as_ref()?.labels.get(keys::KUBE_PROXY_LABEL).cloned();
    let (mut is_due, mut backoff) = (true, Backoff::default());
    let mut blocked_pause = BLOCKED_SPLIT_RECHECK;
    loop {
        let seen = label(&node.borrow());
        if (std::mem::take(&mut is_due) || seen.is_some() || known.get().is_some() || is_blocked())
            && let Err(error) = known.refresh(api).await
        {
            warn!(error = %printable(&error.to_string()), "cannot read kube-proxy's DaemonSets");
            if error.is_transient() {
                is_due = true;
                sleep(backoff.pause_after(&error)).await;
                continue;
            }
        }
        backoff.reset();
        let read = tokio::time::Instant::now();
        while timeout(BLOCKED_SPLIT_RECHECK, node.wait_for(|now| label(now) != seen)).await.is_err()
            && read.elapsed() < SPLIT_RECHECK
            && !(is_blocked() && known.get().is_some() && read.elapsed() >= blocked_pause)
        {}
        blocked_pause =
            if is_blocked() { SPLIT_RECHECK.min(2 * blocked_pause) } else { BLOCKED_SPLIT_RECHECK };
    }
}

async fn own_address(host: &Host) -> Option<Server> {
    let host = host.clone();
    tokio::task::spawn_blocking(move || server_address::find(&host.finder, &host.state)).await.ok()?
}

struct Publisher {
    view: watch::Receiver<View>,
    state: watch::Receiver<Option<NodeState>>,
    events_sent: u64,
    /// After a failure. Events have a rate limit of their own, which must not hold up the status.
    events_due: Option<Instant>,
    events_backoff: Backoff,
}

impl Publisher {
    async fn run(&mut self, node: &OwnNode) -> Infallible {
        let (mut backoff, mut last) = (Backoff::default(), None);
        loop {
            match self.publish(node).await {
                // Someone undoes our writes: do not fight them at full speed.
                Ok(Some(update))
                    if last.as_ref().is_some_and(|(same, at)| *same == update && is_recent(at)) =>
                {
                    sleep(backoff.pause()).await;
                    last = Some((update, Instant::now()));
                }
                Ok(Some(update)) => {
                    backoff.reset();
                    last = Some((update, Instant::now()));
                }
                Ok(None) => {}
                Err(error) => {
                    let pause = backoff.pause_after(&error);
                    warn!(error = %printable(&error.to_string()), retry_in = ?pause, "cannot write to the API server");
                    sleep(pause).await;
                    continue;
                }
            }
            let pause = self.events_due.map_or(RECHECK, |due| due.saturating_duration_since(Instant::now()));
            tokio::select! {
                Ok(()) = self.view.changed() => {}
                Ok(()) = self.state.changed() => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Returns the update if it had to be written.
    async fn publish(&mut self, node: &OwnNode) -> Result<Option<NodeUpdate>, Error> {
        self.events_due.take_if(|due| *due <= Instant::now());
        let Some(state) = self.state.borrow_and_update().clone() else { return Ok(None) };
        let (update, events): (_, Vec<_>) = {
            let view = self.view.borrow_and_update();
            (
                view.update(&state),
                view.events.iter().filter(|(n, _)| *n > self.events_sent).cloned().collect(),
            )
        };
        let written = node.publish(&update, &state).await?;
        if written {
            debug!("updated the Node");
        }
        for (number, event) in events {
            if self.events_due.is_some() {
                break;
            }
            match node.record(&event, &state).await {
                Err(error) if error.is_transient() => {
                    warn!(error = %printable(&error.to_string()), "cannot record an Event yet");
                    self.events_due = Some(Instant::now() + self.events_backoff.pause_after(&error));
                    break;
                }
                Err(error) => warn!(%error, "dropped an Event"),
                Ok(()) => self.events_backoff.reset(),
            }
            self.events_sent = number;
        }
        Ok(written.then_some(update))
    }
}

fn is_recent(moment: &Instant) -> bool {
    moment.elapsed() < STABLE
}
