//! This node's turn among those that want to move.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use proxyshift_cluster::{Backoff, Claim, Slots};
use proxyshift_handover::Error;
use tracing::warn;

use crate::{api::NodeApi, host::Host};

const USUAL_NAMESPACE: &str = "proxyshift";
const RENEWAL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Slot {
    /// Renews it until the sender is dropped.
    renewer: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
    /// What is in the way, and when to look again.
    waiting: Option<(String, Instant)>,
    backoff: Backoff,
}

impl Slot {
    /// `None` once this node may go ahead; else what it waits for.
    pub fn claim(&mut self, host: &Host) -> Result<Option<String>, Error> {
        if let Some((obstacle, _)) = self.waiting.as_ref().filter(|(_, next)| Instant::now() < *next) {
            return Ok(Some(obstacle.clone()));
        }
        let claim = open(host).and_then(|(api, slots)| Ok(api.block_on(slots.claim())?));
        let obstacle = match (claim, &host.api.slots_namespace) {
            (Ok(Claim::Held), _) => {
                self.renewer = self.renewer.take().or_else(|| renew(host.clone()));
                None
            }
            (Ok(Claim::AllTaken(holders)), _) => Some(format!("a slot, held by {}", holders.join(", "))),
            (Ok(Claim::NoSlots), Some(namespace)) => {
                return Err(Error::Refused(format!(
                    "namespace {namespace} has no Lease proxyshift-slot-0 that the agent may read: install the chart again"
                )));
            }
            (Err(error), namespace) if namespace.is_some() || self.waiting.is_some() => {
                Some(format!("a slot ({error})"))
            }
            // Nobody has asked for slots, and a handover needs no API.
            (Ok(Claim::NoSlots) | Err(_), _) => None,
        };
        self.waiting = obstacle.clone().map(|obstacle| (obstacle, Instant::now() + self.backoff.pause()));
        Ok(obstacle)
    }

    /// Also one that an earlier run of the agent took. If this fails, the slot expires.
    pub fn release(&mut self, host: &Host) {
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            let _ = thread.join();
        }
        keep(host, false);
    }
}

fn renew(host: Host) -> Option<(mpsc::Sender<()>, JoinHandle<()>)> {
    let (stop, stopped) = mpsc::channel();
    let renewing = move || {
        while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
            keep(&host, true);
        }
    };
    Some((stop, thread::Builder::new().name("slot".into()).spawn(renewing).ok()?))
}

fn keep(host: &Host, keep: bool) {
    if let Err(error) = open(host).and_then(|(api, slots)| Ok(api.block_on(slots.keep(keep))?)) {
        warn!(%error, "cannot update this node's slot");
    }
}

fn open(host: &Host) -> anyhow::Result<(NodeApi, Slots)> {
    let api = NodeApi::open(host)?;
    let namespace = host.api.slots_namespace.as_deref().unwrap_or(USUAL_NAMESPACE).to_owned();
    let slots = Slots { api: api.rest.clone(), namespace, node: api.node.clone() };
    Ok((api, slots))
}
