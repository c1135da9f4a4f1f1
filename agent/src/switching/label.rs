//! Restarts kube-proxy by moving the node to the other DaemonSet.

use std::time::Instant;

use proxyshift_cluster::{Backoff, Error::Refused, FaultKind, Report, Split};
use proxyshift_handover::{Error, Switch, pending};
use proxyshift_model::{Mode, StoredConfig, keys::KUBE_PROXY_LABEL};
use proxyshift_state::Document;
use serde::{Deserialize, Serialize};
use tracing::{info, warn};

use crate::{api::NodeApi, host::Host};

const FILE: &str = "split";

#[derive(Serialize, Deserialize)]
pub struct WasSplit {}

impl Document for WasSplit {
    const KIND: &'static str = "split";
    const VERSION: u32 = 1;
}

pub struct Label<'a> {
    host: &'a Host,
    api: NodeApi,
    /// A flip that the API has not confirmed, and when to try it next.
    due: Option<(Mode, Instant)>,
    backoff: Backoff,
}

enum Flip {
    Done,
    /// It may be made again, and the standby serves meanwhile.
    NoNode,
    Refused(String),
}

impl<'a> Label<'a> {
    /// `None` if the cluster is not split. While the API is away, the last answer holds: a label that
    /// an earlier run has flipped must be flipped back.
    pub fn find(host: &'a Host) -> anyhow::Result<Option<Label<'a>>> {
        let (api, was_split) = (NodeApi::open(host)?, host.state.path(FILE).exists());
        let is_split = match api.block_on(host.split.refresh(&api.rest)) {
            Err(_) if was_split || host.split.get().is_some() => true,
            found => found?.is_some(),
        };
        // On a full disk the handover's own journal says so.
        let _ = match (was_split, is_split) {
            (false, true) => host.state.write(FILE, &WasSplit {}),
            (true, false) => host.state.remove(FILE),
            _ => Ok(()),
        };
        Ok(is_split.then_some(Label { host, api, due: None, backoff: Backoff::default() }))
    }

    fn flip(&self, mode: Mode) -> Result<Flip, proxyshift_cluster::Error> {
        // A node whose move has failed is better off with its old DaemonSet, however late that starts.
        let going_back = matches!(pending(&self.host.state), Ok(Some(handover)) if handover.from == mode);
        self.api.block_on(async {
            if !going_back
                && let Err(why) = is_open(self.host.split.refresh(&self.api.rest).await?.as_deref(), mode)
            {
                return Ok(Flip::Refused(why));
            }
            let node = self.api.rest.node(&self.api.node);
            let Some(state) = node.read().await? else { return Ok(Flip::NoNode) };
            if state.labels.get(KUBE_PROXY_LABEL).is_some_and(|label| label == mode.as_str()) {
                return Ok(Flip::Done);
            }
            let labels = [(KUBE_PROXY_LABEL, Some(mode.to_string()))].into();
            // Nothing is written if the Node has gone since.
            let is_written = node.publish(&Report { labels, ..Report::default() }, &state).await?;
            Ok(if is_written { Flip::Done } else { Flip::NoNode })
        })
    }
}

impl Switch for Label<'_> {
    fn acts(&self) -> bool {
        true
    }

    fn vet(&mut self, mode: Mode) -> Result<Option<StoredConfig>, Error> {
        let split = self.api.block_on(self.host.split.refresh(&self.api.rest));
        let split = split.map_err(|error| Error::Unchecked(error.to_string()))?;
        is_open(split.as_deref(), mode).map_err(Error::Refused)?;
        let node = self.api.block_on(self.api.rest.node(&self.api.node).read());
        let node = node.map_err(|error| Error::Unchecked(error.to_string()))?;
        let label = node.as_ref().and_then(|node| node.labels.get(KUBE_PROXY_LABEL));
        if split.is_some_and(|split| split.serving(label.map(String::as_str)) == split.running(mode)) {
            return Err(Error::Refused(format!(
                "this node's DaemonSet already names {mode} mode, so no flip of its label would restart kube-proxy"
            )));
        }
        Ok(self.host.split.config_for(mode))
    }

    fn request(&mut self, mode: Mode) -> Result<Option<i32>, Error> {
        self.due = Some((mode, Instant::now()));
        self.backoff.reset();
        self.is_done().map(|_| None)
    }

    fn is_done(&mut self) -> Result<bool, Error> {
        if let Some((mode, _)) = self.due.take_if(|(_, at)| *at <= Instant::now()) {
            match self.flip(mode) {
                Ok(Flip::Done) => info!(%mode, "set the label {KUBE_PROXY_LABEL}"),
                Ok(Flip::Refused(why)) => return Err(Error::Failed(why)),
                Ok(Flip::NoNode) => {
                    warn!("cannot set the label while there is no Node");
                    self.due = Some((mode, Instant::now() + self.backoff.pause()));
                }
                Err(error) if error.is_transient() || matches!(error, Refused { code: 404 | 409, .. }) => {
                    warn!(%error, "cannot set the label yet");
                    self.due = Some((mode, Instant::now() + self.backoff.pause_after(&error)));
                }
                Err(error) => return Err(Error::Failed(error.to_string())),
            }
        }
        Ok(self.due.is_none())
    }
}

/// Whether a flip would leave the node with one kube-proxy, in `mode`.
fn is_open(split: Option<&Split>, mode: Mode) -> Result<(), String> {
    let split = split.ok_or("kube-proxy's DaemonSet is no longer split")?;
    // After an upgrade the stock image is the newer one, and no reason to keep a node from going back.
    let to_second = split.second.as_ref().is_some_and(|(second, _)| *second == mode);
    if let Some(fault) = split.faults().into_iter().find(|fault| to_second || fault.kind != FaultKind::Images)
    {
        return Err(format!("the split is not whole: {}. See `kubectl proxyshift status`", fault.detail));
    }
    split.running(mode).map(drop).ok_or(format!("neither of kube-proxy's DaemonSets runs {mode} mode"))
}
