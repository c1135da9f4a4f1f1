//! Restarts kube-proxy by moving the node to the other DaemonSet.

use proxyshift_cluster::{Backoff, Error::Refused, NodeUpdate, Split};
use proxyshift_handover::{Fault, FaultKind, SwitchStatus};
use proxyshift_model::{Mode, keys::KUBE_PROXY_LABEL};
use proxyshift_state::Document;
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, task::JoinHandle, time::timeout};
use tracing::{info, warn};

use crate::{
    Error, Host, KnownSplit,
    api::NodeApi,
    runtime::{block_on, spawn},
};

const FILE: &str = "split";

#[derive(Serialize, Deserialize)]
pub struct WasSplit {}

impl Document for WasSplit {
    const KIND: &'static str = "split";
    const VERSION: u32 = 1;
}

pub struct Label {
    api: NodeApi,
    split: KnownSplit,
    /// The mode of the next flip, and whether that is the way back.
    pub due: Option<(Mode, bool)>,
    flip: Option<JoinHandle<()>>,
    /// The flip is tried until it is settled, or this is dropped.
    pub status: Option<watch::Receiver<SwitchStatus>>,
}

impl Label {
    /// `None` if the cluster is not split. While the API is away, the last answer holds: a label that
    /// an earlier run has flipped must be flipped back.
    pub fn find(host: &Host) -> Result<Option<Label>, Error> {
        let (api, was_split) = (host.node_api()?, host.state.path(FILE).exists());
        let is_split = match block_on(host.split.refresh(&api.rest)) {
            Err(_) if was_split || host.split.get().is_some() => true,
            found => found?.is_some(),
        };
        // On a full disk the handover's own journal says so.
        let _ = match (was_split, is_split) {
            (false, true) => host.state.write(FILE, &WasSplit {}),
            (true, false) => host.state.remove(FILE),
            _ => Ok(()),
        };
        Ok(is_split.then(|| Label { api, split: host.split.clone(), due: None, flip: None, status: None }))
    }

    pub fn vet(&self, mode: Mode) -> Result<(), Error> {
        let split = block_on(self.split.refresh(&self.api.rest))?.ok_or(Error::NotSplit)?;
        check_split(&split, mode)?;
        let node = block_on(self.api.rest.node(&self.api.node).read())?;
        let label = node.as_ref().and_then(|node| node.labels.get(KUBE_PROXY_LABEL)).map(String::as_str);
        if split.serving(label) == split.running(mode) { Err(Error::NothingToFlip(mode)) } else { Ok(()) }
    }

    pub fn start(&mut self) {
        let Some((mode, is_way_back)) = self.due.take() else { return };
        let (api, split, earlier) = (self.api.clone(), self.split.clone(), self.flip.take());
        let (status, shown) = watch::channel(SwitchStatus::Working);
        let keep_trying = async move {
            // A write that is still on its way must not land after this one.
            if let Some(earlier) = earlier {
                let _ = earlier.await;
            }
            let mut backoff = Backoff::default();
            while !status.is_closed() {
                let pause = match flip(&api, &split, mode, is_way_back).await {
                    Ok(true) => return drop(status.send(SwitchStatus::Done)),
                    Ok(false) => {
                        warn!("cannot set the label while there is no Node");
                        backoff.pause()
                    }
                    Err(Error::Api(error))
                        if error.is_transient() || matches!(error, Refused { code: 404 | 409, .. }) =>
                    {
                        warn!(%error, "cannot set the label yet");
                        backoff.pause_after(&error)
                    }
                    Err(error) => {
                        let fault = Fault { kind: FaultKind::Failed, message: error.to_string() };
                        return drop(status.send(SwitchStatus::Refused(fault)));
                    }
                };
                let _ = timeout(pause, status.closed()).await;
            }
        };
        (self.flip, self.status) = (Some(spawn(keep_trying)), Some(shown));
    }

    pub fn status(&self) -> SwitchStatus {
        self.status.as_ref().map_or(SwitchStatus::Done, |status| status.borrow().clone())
    }
}

/// False while there is no Node. It may be made again, and the standby serves meanwhile.
async fn flip(api: &NodeApi, split: &KnownSplit, mode: Mode, is_way_back: bool) -> Result<bool, Error> {
    // A node whose move has failed is better off with its old DaemonSet, however late that starts.
    if !is_way_back {
        check_split(&*split.refresh(&api.rest).await?.ok_or(Error::NotSplit)?, mode)?;
    }
    let node = api.rest.node(&api.node);
    let Some(state) = node.read().await? else { return Ok(false) };
    let labels = [(KUBE_PROXY_LABEL, Some(mode.to_string()))].into();
    let label = state.labels.get(KUBE_PROXY_LABEL).map(String::as_str);
    // After a flip that was refused too, there is nothing to undo.
    let is_served = split.get().is_some_and(|split| split.serving(label) == split.running(mode));
    let is_set = label == Some(mode.as_str())
        || match node.publish(&NodeUpdate { labels, ..NodeUpdate::default() }, &state).await {
            Err(Refused { code: 403 | 422, .. }) if is_way_back && is_served => return Ok(true),
            result => result?,
        };
    if is_set {
        info!(%mode, "set the label {KUBE_PROXY_LABEL}");
    }
    Ok(is_set)
}

/// A flip must leave the node with one kube-proxy, in `mode`.
fn check_split(split: &Split, mode: Mode) -> Result<(), Error> {
    match split.fault_towards(mode) {
        Some(fault) => Err(Error::BrokenSplit(fault)),
        None => split.running(mode).map(drop).ok_or(Error::NoDaemonSet(mode)),
    }
}
