//! Reads the node, and changes nothing.

use std::{
    collections::BTreeSet,
    sync::{Arc, PoisonError},
};

use proxyshift_dataplane::{Assessment, Plane};
use proxyshift_kernel::Snapshot;
use proxyshift_model::{Mode, Observation, Preflight, ResidueCount};
use proxyshift_preflight::{Facts, Rehearsed, Rehearsing, judge};
use proxyshift_rehearsal::{AskedFlow, Recording};

use crate::Host;

/// Why residue cannot be told from rules in use.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownResidue(pub String);

/// What the daemon keeps of a scan.
pub struct Survey {
    pub residue: Result<Vec<ResidueCount>, UnknownResidue>,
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
            residue: assessment
                .why_residue_is_unknown()
                .map_or_else(|| Ok(assessment.residue_counts()), |why| Err(UnknownResidue(why))),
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

    pub fn recording(&self) -> Result<Recording, proxyshift_rehearsal::Error> {
        let (host_root, cluster) = (&self.finder.host_root, &|| self.cluster_network());
        let facts = self.facts(Mode::Nftables, self.finder.observe());
        facts.record(&Rehearsing { host_root, cluster, asked: &[], wants_fix: &|_, _| false })
    }

    pub fn facts(&self, target: Mode, observation: Observation) -> Facts {
        let observation = observation.restarting_with(self.split.config_for(target));
        let assessment = Assessment::read(&self.finder.host_root, &observation, &[]);
        Facts::gather(&self.finder.host_root, target, observation, assessment)
    }
}
