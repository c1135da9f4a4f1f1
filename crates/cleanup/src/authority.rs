//! Whether a cleanup may happen at all, and which objects it may take.

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Owned, Standing};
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
    /// the same, so this is for a person, or a handover whose standby serves.
    pub without_proxy: bool,
    /// A standby serves the traffic, so the running kube-proxy need not have synced yet.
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
        if !assessment.problems.is_empty() {
            return Err(Error::Unchecked(assessment.problems.join("; ")));
        }
        match &assessment.live {
            _ if assessment.owned.is_empty() => Ok(()),
            None if !self.without_proxy => refused("no kube-proxy is running, so its last rules may still serve traffic".into()),
            None if self.modes.is_empty() => refused(
                "no kube-proxy is running, so its last rules may still serve traffic. Name what to remove with --mode".into(),
            ),
            Some(live) if live.synced.is_empty() && !self.behind_standby => refused(format!(
                "kube-proxy runs in {} mode but has not completed a sync, or its rules are gone, so older rules may still serve traffic",
                live.mode
            )),
            _ => Ok(()),
        }
    }

    /// Only meaningful once [`Selection::authorize`] has agreed.
    pub(crate) fn choose(&self, assessment: &Assessment, owned: &Owned) -> Choice {
        let named = self.modes.contains(&owned.mode);
        match owned.standing {
            Standing::Live => Choice::Leave,
            _ if !named && !self.modes.is_empty() => Choice::Leave,
            Standing::Residue => Choice::Take,
            Standing::Unproven if named && (assessment.live.is_none() || self.behind_standby) => Choice::Take,
            Standing::Unproven => Choice::TooEarly,
        }
    }
}
