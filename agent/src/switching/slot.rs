//! This node's turn among those that want to move.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_cluster::{Backoff, Claim, Holder, Slots};
use proxyshift_handover::Error;
use proxyshift_model::{clipped, printable};
use tracing::warn;

use crate::{api::NodeApi, host::Host};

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
        let pause = next_pause(&mut self.backoff, claim.as_ref().err());
        let obstacle = match (claim, &host.api.slots_namespace) {
            (Ok(Claim::Held), _) => {
                self.renewer = self.renewer.take().or_else(|| renew(host.clone()));
                None
            }
            (Ok(Claim::AllTaken(holders)), _) => Some(describe(&holders, namespace(host))),
            (Ok(Claim::NoSlots), Some(namespace)) => {
                return Err(Error::Refused(format!(
                    "namespace {namespace} has no Lease proxyshift-slot-0 that the agent may read: install the chart again"
                )));
            }
            (Ok(Claim::NoSlots), None) => None,
            // An API server that cannot tell has not said that there are no slots.
            (Err(error), _) => Some(format!("a slot ({error})")),
        };
        self.waiting = obstacle.clone().map(|obstacle| (obstacle, Instant::now() + pause));
        Ok(obstacle)
    }

    /// Also one that an earlier run of the agent took. Only the first attempt holds up the outcome.
    pub fn release(&mut self, host: &Host) {
        if let Some((stop, thread)) = self.renewer.take() {
            drop(stop);
            let _ = thread.join();
        }
        let (host, ended, mut backoff) = (host.clone(), Timestamp::now(), Backoff::default());
        let mut attempt =
            move || match open(&host).and_then(|(api, slots)| Ok(api.block_on(slots.release(ended))?)) {
                Ok(is_free) => (!is_free).then(|| backoff.pause()),
                Err(error) => {
                    warn!(error = %printable(&error.to_string()), "cannot give up this node's slot yet");
                    Some(next_pause(&mut backoff, Some(&error)))
                }
            };
        let Some(mut pause) = attempt() else { return };
        let _ = thread::Builder::new().name("slot".into()).spawn(move || {
            for _ in 0..RELEASE_RETRIES {
                thread::sleep(pause);
                let Some(next) = attempt() else { return };
                pause = next;
            }
        });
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

fn next_pause(backoff: &mut Backoff, error: Option<&anyhow::Error>) -> Duration {
    match error.and_then(anyhow::Error::downcast_ref) {
        Some(error) => backoff.pause_after(error),
        None => backoff.pause(),
    }
}

fn renew(host: Host) -> Option<(mpsc::Sender<()>, JoinHandle<()>)> {
    let (stop, stopped) = mpsc::channel();
    let renewing = move || {
        while stopped.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
            if let Err(error) = open(&host).and_then(|(api, slots)| Ok(api.block_on(slots.renew())?)) {
                warn!(error = %printable(&error.to_string()), "cannot renew this node's slot");
            }
        }
    };
    Some((stop, thread::Builder::new().name("slot".into()).spawn(renewing).ok()?))
}

fn namespace(host: &Host) -> &str {
    host.api.slots_namespace.as_deref().unwrap_or(USUAL_NAMESPACE)
}

fn open(host: &Host) -> anyhow::Result<(NodeApi, Slots)> {
    let api = NodeApi::open(host)?;
    let slots =
        Slots { api: api.rest.clone(), namespace: namespace(host).to_owned(), node: api.node.clone() };
    Ok((api, slots))
}
