//! Whether a cleanup may happen at all, and which objects it may take.

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Owned, Plane, Usage};
use proxyshift_model::{Mode, Observation};
use serde::{Deserialize, Serialize};

use crate::Error;

/// What was asked for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Selection {
    /// Empty for every mode but the live one.
    pub modes: Vec<Mode>,
    /// Virtual servers here are never kube-proxy's.
    pub exclude_cidrs: Vec<IpNet>,
    /// Take `modes` on the caller's word when no kube-proxy runs. One that is restarting looks
    /// the same, so this is for a person.
    pub without_proxy: bool,
    /// A standby is said to serve the traffic. Where the kernel bears that out, no kube-proxy need have synced.
    pub behind_standby: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Take,
    /// Asked for, but nothing has taken over its IP family.
    TooEarly,
    Leave,
}

impl Selection {
    pub(crate) fn authorize(&self, observation: &Observation, assessment: &Assessment) -> Result<(), Error> {
        let refused = |reason: String| Err(Error::Refused(reason));
        if let Some(live) = observation.running_mode().filter(|live| self.modes.contains(live)) {
            return refused(format!("kube-proxy runs in {live} mode, so those rules are in use"));
        }
        // A kube-proxy that is starting cannot be asked anything, and the standby serves whatever it does.
        let is_covered = self.is_covered(assessment);
        let problems = if is_covered { assessment.snapshot.problems() } else { assessment.problems.clone() };
        if !problems.is_empty() {
            return Err(Error::Unchecked(problems.join("; ")));
        }
        match &assessment.live {
            _ if assessment.owned.is_empty() || is_covered => Ok(()),
            None if !self.without_proxy => refused("no kube-proxy is running, so its last rules may still serve traffic".into()),
            None if self.modes.is_empty() => refused(
                "no kube-proxy is running, so its last rules may still serve traffic. Name what to remove with --mode".into(),
            ),
            Some(live) if live.synced.is_empty() => refused(format!(
                "kube-proxy runs in {} mode but has not completed a sync, or its rules are gone, so older rules may still serve traffic",
                live.mode
            )),
            _ => Ok(()),
        }
    }

    /// Whether a standby is hooked in every IP family in which the named modes route anything.
    pub(crate) fn is_covered(&self, assessment: &Assessment) -> bool {
        let has_standby = |plane: &Plane| {
            let table = assessment.snapshot.table(&proxyshift_standby::table_id(plane.family));
            table.is_some_and(|table| table.hooked().next().is_some())
                || assessment.frontends(*plane).is_empty()
        };
        let mut named = assessment.programmed.iter().filter(|plane| self.modes.contains(&plane.mode));
        self.behind_standby && !self.modes.is_empty() && named.all(has_standby)
    }

    /// Only meaningful once [`Selection::authorize`] has agreed.
    pub(crate) fn choose(&self, assessment: &Assessment, is_covered: bool, owned: &Owned) -> Choice {
        let named = self.modes.contains(&owned.mode);
        match owned.usage {
            Usage::Live => Choice::Leave,
            _ if !named && !self.modes.is_empty() => Choice::Leave,
            Usage::Residue => Choice::Take,
            Usage::Unproven if named && (assessment.live.is_none() || is_covered) => Choice::Take,
            Usage::Unproven => Choice::TooEarly,
        }
    }
}
