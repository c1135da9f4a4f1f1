//! The node that this process runs on.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError},
};

use proxyshift_cleanup::Cleaner;
use proxyshift_dataplane::{Assessment, Plane};
use proxyshift_kernel::Snapshot;
use proxyshift_kube_proxy::Finder;
use proxyshift_model::{ClusterNetwork, Declared, Mode, Observation, Preflight, ResidueCount};
use proxyshift_preflight::{Facts, Rehearsed, Rehearsing, judge};
use proxyshift_rehearsal::AskedFlow;
use proxyshift_state::{Lock, StateDir};

use crate::{
    api::{ApiAccess, Session},
    probing::Targets,
    split::KnownSplit,
};

#[derive(Clone)]
pub struct Host {
    pub state: StateDir,
    pub finder: Finder,
    pub api: ApiAccess,
    /// The daemon's own, for the `verify` request.
    pub targets: Targets,
    pub split: KnownSplit,
    pub last_rehearsal: Arc<Mutex<Option<LastRehearsal>>>,
    /// The daemon must change nothing.
    pub observe_only: bool,
}

/// With the fingerprint of the facts that it was made from.
type LastRehearsal = (u64, Arc<Rehearsed>);

/// What the daemon keeps of a scan.
pub struct Survey {
    /// The error says why residue cannot be told from rules in use.
    pub residue: Result<Vec<ResidueCount>, String>,
    /// For a move to nftables mode, with nothing waived.
    pub preflight: Preflight,
    /// The rules that packets are led into; `None` if part of the kernel could not be read.
    pub programmed: Option<Vec<Plane>>,
    /// A table of ours that is in the kernel.
    pub own_table: Option<String>,
}

impl Host {
    /// Changes with every nf_tables commit. Other subsystems have no such counter.
    pub fn fingerprint(&self) -> u64 {
        Snapshot::current_generation(&self.finder.host_root).map_or(0, u64::from)
    }

    /// `rehearse` gives the rehearsal that goes with these facts.
    pub fn survey(
        &self,
        observation: &Observation,
        rehearse: impl FnOnce(&Facts) -> Option<Arc<Rehearsed>>,
    ) -> Survey {
        let facts = self.facts(Mode::Nftables, observation.clone());
        let rehearsed = facts.needs_rehearsal().then(|| rehearse(&facts)).flatten();
        let facts = facts.with(rehearsed, &self.finder.host_root);
        let preflight = judge(&facts, BTreeSet::new());
        let assessment = facts.into_assessment();
        let mut tables = assessment.snapshot.nftables.items().iter().map(|table| &table.id.name);
        Survey {
            own_table: tables.find(|name| name.starts_with("proxyshift")).map(|name| name.to_string()),
            preflight,
            programmed: assessment.snapshot.problems().is_empty().then(|| assessment.programmed.clone()),
            residue: assessment.why_residue_is_unknown().map_or_else(|| Ok(assessment.residue_counts()), Err),
        }
    }

    pub fn check(&self, target: Mode, waived: BTreeSet<String>) -> Preflight {
        let facts = self.facts(target, self.finder.observe());
        let rehearsed = facts.needs_rehearsal().then(|| self.rehearse(&facts, &[], true));
        judge(&facts.with(rehearsed, &self.finder.host_root), waived)
    }

    /// A rehearsal of the move to nftables mode is kept, for the daemon's scans.
    pub fn rehearse(&self, facts: &Facts, asked: &[AskedFlow], with_fixes: bool) -> Arc<Rehearsed> {
        let cluster = &|| self.cluster_network();
        let how =
            Rehearsing { host_root: &self.finder.host_root, cluster, asked, wants_fix: &|_, _| with_fixes };
        let rehearsed = Arc::new(facts.rehearse(&how));
        if facts.target == Mode::Nftables {
            *self.last_rehearsal.lock().unwrap_or_else(PoisonError::into_inner) =
                Some((facts.fingerprint(), rehearsed.clone()));
        }
        rehearsed
    }

    pub fn cluster_network(&self) -> Option<ClusterNetwork> {
        Session::open(self).ok()?.network(self)
    }

    pub fn facts(&self, target: Mode, observation: Observation) -> Facts {
        let observation = observation.restarting_with(self.split.config_for(target));
        let assessment = Assessment::read(&self.finder.host_root, &observation, &[]);
        Facts::gather(&self.finder.host_root, target, observation, assessment)
    }

    /// The node's lock, for a command. The state directory would stop other users too, without saying why.
    pub fn lock(&self) -> Result<Lock, proxyshift_cleanup::Error> {
        match self.state.lock() {
            Err(_) if !nix::unistd::geteuid().is_root() => {
                Err(proxyshift_cleanup::Error::Unchecked("only root can examine or change a node".into()))
            }
            lock => Ok(lock?),
        }
    }

    /// The node's lock, unless a handover is unfinished: its old rules may be the way back.
    pub fn lock_for_cleanup(&self) -> Result<Lock, proxyshift_cleanup::Error> {
        let lock = self.lock()?;
        let unchecked =
            |error: proxyshift_handover::Error| proxyshift_cleanup::Error::Unchecked(error.to_string());
        if let Some(handover) = proxyshift_handover::pending(&self.state).map_err(unchecked)? {
            return Err(proxyshift_cleanup::Error::Refused(handover.to_string()));
        }
        proxyshift_handover::drain().map_err(unchecked)?;
        Ok(lock)
    }

    /// What a crash left unfinished, in words.
    pub fn interrupted(&self) -> Option<String> {
        match proxyshift_handover::pending(&self.state) {
            Ok(handover) => handover
                .map(|handover| handover.to_string())
                .or_else(|| self.with_cleaner(|cleaner| cleaner.interrupted())),
            Err(error) => Some(error.to_string()),
        }
    }

    /// What the API says this node should route. The error says why it could not be asked.
    pub fn declared(&self) -> Result<Declared, String> {
        Session::open(self).and_then(|session| session.declared(self)).map_err(|error| error.to_string())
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
    pub fn recover(&self) -> anyhow::Result<Option<String>> {
        if !matches!(proxyshift_handover::pending(&self.state), Ok(None)) {
            return Ok(None);
        }
        self.with_cleaner(|cleaner| {
            if cleaner.interrupted().is_some() { Ok(cleaner.recover(&self.state.lock()?)?) } else { Ok(None) }
        })
    }
}
