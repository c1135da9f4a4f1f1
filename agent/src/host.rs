//! The node that this process runs on.

use std::collections::BTreeSet;

use proxyshift_cleanup::Cleaner;
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::Snapshot;
use proxyshift_kube_proxy::Finder;
use proxyshift_model::{Mode, Observation, Preflight, ResidueCount};
use proxyshift_preflight::{Facts, judge};
use proxyshift_state::StateDir;

#[derive(Clone)]
pub struct Host {
    pub state: StateDir,
    pub finder: Finder,
}

/// What the daemon keeps of a scan.
pub struct Survey {
    /// The error says why residue cannot be told from rules in use.
    pub residue: Result<Vec<ResidueCount>, String>,
    /// For a move to nftables mode, with nothing waived.
    pub preflight: Preflight,
}

impl Host {
    /// Changes with every nf_tables commit. Other subsystems have no such counter.
    pub fn fingerprint(&self) -> u64 {
        Snapshot::current_generation(&self.finder.host_root).map_or(0, u64::from)
    }

    pub fn survey(&self, observation: &Observation) -> Survey {
        let facts = self.facts(Mode::Nftables, observation.clone());
        let preflight = judge(&facts, BTreeSet::new());
        let assessment = facts.into_assessment();
        Survey {
            preflight,
            residue: assessment.why_residue_is_unknown().map_or_else(|| Ok(assessment.residue_counts()), Err),
        }
    }

    pub fn check(&self, target: Mode, waived: BTreeSet<String>) -> Preflight {
        judge(&self.facts(target, self.finder.observe()), waived)
    }

    pub fn facts(&self, target: Mode, observation: Observation) -> Facts {
        let assessment = Assessment::read(&self.finder.host_root, &observation, &[]);
        Facts::gather(&self.finder.host_root, target, observation, assessment)
    }

    pub fn with_cleaner<T>(&self, work: impl FnOnce(&Cleaner<'_>) -> T) -> T {
        work(&Cleaner {
            host_root: &self.finder.host_root,
            state: &self.state,
            observe: &|| self.finder.observe(),
        })
    }

    /// Finishes a change that a crash interrupted, and says what it did.
    pub fn recover(&self) -> anyhow::Result<Option<String>> {
        self.with_cleaner(|cleaner| {
            if cleaner.interrupted().is_some() { Ok(cleaner.recover(&self.state.lock()?)?) } else { Ok(None) }
        })
    }
}
