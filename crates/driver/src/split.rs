//! The split of kube-proxy's DaemonSet, as it was when last read.

use std::sync::{Arc, Mutex, PoisonError};

use proxyshift_cluster::{Error, Rest, Split};
use proxyshift_model::{Flags, Mode, ProxyConfig, StoredConfig};

/// Shared by the daemon's threads, so that a scan and a scrape need no API. Empty in a command.
#[derive(Clone, Debug, Default)]
pub struct KnownSplit(Arc<Mutex<Option<Arc<Split>>>>);

impl KnownSplit {
    pub fn get(&self) -> Option<Arc<Split>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// An agent that may not look has no label switch.
    pub async fn refresh(&self, api: &Rest) -> Result<Option<Arc<Split>>, Error> {
        let found = match Split::find(api).await {
            Err(Error::Refused { code: 403, .. }) if self.get().is_none() => None,
            found => found?.map(Arc::new),
        };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&found);
        Ok(found)
    }

    /// What kube-proxy would start with after a flip to `mode`.
    pub fn config_for(&self, mode: Mode) -> Option<StoredConfig> {
        let split = self.get()?;
        let set = split.running(mode)?;
        let place =
            format!("ConfigMap kube-system/{}", set.config_map.as_ref()?["metadata"]["name"].as_str()?);
        let document = ProxyConfig::document(set.config_file()?.1.as_bytes()).ok();
        Some(StoredConfig {
            config: set.config().ok()?,
            file: Some(place.into()),
            flags: Flags::default(),
            document,
        })
    }
}
