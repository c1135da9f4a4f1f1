//! This node's turn among those that want to move.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use proxyshift_cluster::{Backoff, Claim, Holder, Slots};
use proxyshift_model::{clipped, printable};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    Error, Host,
    runtime::{block_on, spawn},
};

const USUAL_NAMESPACE: &str = "proxyshift";
const RENEWAL: Duration = Duration::from_secs(15);
/// About five minutes' worth. The slot has long expired by then.
const RELEASE_RETRIES: usize = 20;
/// Leaves room in the status for what to do.
const LONGEST_NAMES: usize = 600;
const FREE: &str = r#"{"spec":{"holderIdentity":null}}"#;

#[derive(Default)]
pub struct Slot {
    /// Renews it until the sender is dropped.
    renewer: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
    /// What is in the way, and when to look again.
    waiting: Option<(String, Instant)>,
    backoff: Backoff,
    /// For the release, should no new client be had then.
    claimed: Option<Slots>,
}

impl Slot {
    /// `None` once this node may go ahead; else what it waits for.
    pub fn claim(&mut self, host: &Host, is_rollback: bool) -> Result<Option<String>, Error> {
        if let Some((obstacle, _)) = self.waiting.as_ref().filter(|(_, next)| Instant::now() < *next) {
            return Ok(Some(obstacle.clone()));
        }
        let slots = match open(host) {
            Err(_) if is_rollback => return Ok(None),
            Err(Error::Api(error)) => return Ok(self.wait(format!("a slot ({error})"), RENEWAL)),
            slots => slots?,
        };
        let (obstacle, pause) = match (block_on(slots.claim()), &host.api.slots_namespace) {
            (Ok(Claim::Held), _) => {
                self.renewer.get_or_insert_with(|| renew(slots.clone()));
                self.claimed = Some(slots);
                return Ok(None);
            }
            // The move may be what has silenced the holders, or the API.
            (Ok(Claim::AllTaken(holders)), _) if is_rollback && holders.iter().all(|one| one.is_silent) => {
                return Ok(None);
            }
            (Ok(Claim::NoSlots) | Err(_), _) if is_rollback => return Ok(None),
            (Ok(Claim::NoSlots), namespace) => {
                return namespace.clone().map_or(Ok(None), |one| Err(Error::NoSlots(one)));
            }
            (Ok(Claim::AllTaken(holders)), _) => (describe(&holders, &slots.namespace), self.backoff.pause()),
            // An API server that cannot tell has not said that there are no slots.
            (Err(error), _) => (format!("a slot ({error})"), self.backoff.pause_after(&error)),
        };
        Ok(self.wait(obstacle, pause))
    }

    fn wait(&mut self, obstacle: String, pause: Duration) -> Option<String> {
        Some(self.waiting.insert((obstacle, Instant::now() + pause)).0.clone())
    }

    /// Only the first attempt holds up the outcome.
    pub fn release(self, host: &Host) {
        if let Some((stop, task)) = self.renewer {
            drop(stop);
            let _ = block_on(task);
        }
        let opened =
            open(host).inspect_err(|error| warn!(%error, "cannot make a client to give up this node's slot"));
        let Some(slots) = opened.ok().or(self.claimed) else { return };
        let (ended, mut backoff) = (Timestamp::now(), Backoff::default());
        let Some(mut pause) = block_on(try_to_release(&slots, ended, &mut backoff)) else { return };
        spawn(async move {
            for _ in 0..RELEASE_RETRIES {
                sleep(pause).await;
                let Some(next) = try_to_release(&slots, ended, &mut backoff).await else { return };
                pause = next;
            }
        });
    }
}

/// Gives the pause before the next attempt, if one is needed.
async fn try_to_release(slots: &Slots, ended: Timestamp, backoff: &mut Backoff) -> Option<Duration> {
    match slots.release(ended).await {
        Ok(is_free) => (!is_free).then(|| backoff.pause()),
        Err(error) => {
            warn!(error = %printable(&error.to_string()), "cannot give up this node's slot yet");
            Some(backoff.pause_after(&error))
        }
    }
}

fn describe(holders: &[Holder], namespace: &str) -> String {
    let names: Vec<_> = holders.iter().map(|holder| holder.node.as_str()).collect();
    let held = format!("a slot, held by {}", clipped(&names.join(", "), LONGEST_NAMES));
    let Some(Holder { node, lease, .. }) = holders.iter().find(|holder| holder.is_silent) else {
        return held;
    };
    format!(
        "{held}. {node} has stopped renewing its slot, and may be in the middle of its handover. Bring its agent back, \
         delete its Node, or free the slot: `kubectl -n {namespace} patch lease {lease} --type merge -p '{FREE}'`"
    )
}

fn renew(slots: Slots) -> (oneshot::Sender<()>, JoinHandle<()>) {
    let (stop, mut stopped) = oneshot::channel();
    let renewing = async move {
        while timeout(RENEWAL, &mut stopped).await.is_err() {
            if let Err(error) = slots.renew().await {
                warn!(error = %printable(&error.to_string()), "cannot renew this node's slot");
            }
        }
    };
    (stop, spawn(renewing))
}

fn open(host: &Host) -> Result<Slots, Error> {
    let (api, namespace) = (host.node_api()?, host.api.slots_namespace.as_deref().unwrap_or(USUAL_NAMESPACE));
    Ok(Slots { api: api.rest, namespace: namespace.to_owned(), node: api.node })
}
