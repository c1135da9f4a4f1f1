//! The node that this process runs on.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use proxyshift_cleanup::{Cleaner, Error};
use proxyshift_cluster::Server;
use proxyshift_conformance::Target;
use proxyshift_kube_proxy::Finder;
use proxyshift_model::{HistoryEntry, Phase};
use proxyshift_preflight::Rehearsed;
use proxyshift_state::{Lock, StateDir};

use crate::{KnownSplit, pending};

#[derive(Clone)]
pub struct Host {
    pub state: StateDir,
    pub finder: Finder,
    pub api: ApiAccess,
    /// The operator's own addresses to probe.
    pub targets: Vec<Target>,
    pub split: KnownSplit,
    /// The daemon must change nothing.
    pub observe_only: bool,
    pub last_rehearsal: Arc<Mutex<Option<LastRehearsal>>>,
}

/// With the fingerprint of the facts that it was made from.
type LastRehearsal = (u64, Arc<Rehearsed>);

/// What the daemon's command line says about the API. A command has the default.
#[derive(Clone, Default)]
pub struct ApiAccess {
    pub standalone: bool,
    pub server: Option<Server>,
    pub node_name: Option<String>,
    /// Only the daemon flips the label and takes slots.
    pub takes_requests: bool,
    /// Where slots must exist.
    pub slots_namespace: Option<String>,
}

impl Host {
    pub fn new(state: StateDir, finder: Finder) -> Host {
        Host {
            state,
            finder,
            api: ApiAccess::default(),
            targets: Vec::new(),
            observe_only: false,
            split: KnownSplit::default(),
            last_rehearsal: Arc::default(),
        }
    }

    /// The node's lock, for a command. The state directory would stop other users too, without saying why.
    pub fn lock(&self) -> Result<Lock, Error> {
        match self.state.lock() {
            Err(_) if !nix::unistd::geteuid().is_root() => {
                Err(Error::Unchecked("only root can examine or change a node".into()))
            }
            lock => Ok(lock?),
        }
    }

    /// The node's lock, unless a handover is unfinished: its old rules may be the way back.
    pub fn lock_for_cleanup(&self) -> Result<Lock, Error> {
        let lock = self.lock()?;
        if let Some(handover) = pending(&self.state).map_err(|error| Error::Unchecked(error.to_string()))? {
            return Err(Error::Refused(handover.to_string()));
        }
        proxyshift_carry_over::drain().map_err(|error| Error::Unchecked(error.to_string()))?;
        Ok(lock)
    }

    /// What a crash left unfinished, in words.
    pub fn interrupted(&self) -> Option<String> {
        match pending(&self.state) {
            Ok(Some(handover)) => Some(handover.to_string()),
            Ok(None) => self.with_cleaner(|cleaner| cleaner.interrupted()),
            Err(error) => Some(error.to_string()),
        }
    }

    pub fn with_cleaner<T>(&self, work: impl FnOnce(&Cleaner<'_>) -> T) -> T {
        work(&Cleaner {
            host_root: &self.finder.host_root,
            state: &self.state,
            observe: &|| self.finder.observe(),
        })
    }

    /// Finishes a change that a crash interrupted, and says what it did. One that is part of an
    /// unfinished handover is left to that, which may need the old rules for its way back.
    pub fn recover(&self) -> Result<Option<String>, Error> {
        if !matches!(pending(&self.state), Ok(None)) {
            return Ok(None);
        }
        if self.with_cleaner(|cleaner| cleaner.interrupted().is_none()) {
            return Ok(None);
        }
        let lock = self.state.lock()?;
        self.record(&lock, HistoryEntry::begin("recover", "proxyshift", Timestamp::now()), |entry| {
            let result = self.with_cleaner(|cleaner| cleaner.recover(&lock));
            match &result {
                Ok(done) => entry.end(Phase::Succeeded, done.as_deref().unwrap_or_default()),
                Err(error) => entry.end(Phase::Failed, &error.to_string()),
            }
            result
        })
    }
}
