use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProbeStatus {
    Pass,
    Fail,
    /// It could not run here. That is never a pass.
    Skipped,
}

/// What one probe's real traffic showed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    pub id: String,
    /// `None` for an operator's own target, and for a probe that had no fixtures to run with.
    pub family: Option<Family>,
    pub status: ProbeStatus,
    pub detail: String,
    pub seconds: f64,
}

impl ProbeResult {
    pub fn name(&self) -> String {
        self.family.map_or_else(|| self.id.clone(), |family| format!("{} over {family}", self.id))
    }

    /// The probes that passed `before`, and fail in `after`.
    pub fn regressions<'a>(before: &[ProbeResult], after: &'a [ProbeResult]) -> Vec<&'a ProbeResult> {
        let passed = |now: &ProbeResult| {
            before
                .iter()
                .any(|then| (&then.id, then.family, then.status) == (&now.id, now.family, ProbeStatus::Pass))
        };
        after.iter().filter(|now| now.status == ProbeStatus::Fail && passed(now)).collect()
    }
}

impl fmt::Display for ProbeStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            ProbeStatus::Pass => "pass",
            ProbeStatus::Fail => "fail",
            ProbeStatus::Skipped => "skipped",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{ProbeStatus::*, *};

    #[test]
    fn only_a_pass_that_became_a_failure_is_a_regression() {
        let result = |status| {
            [ProbeResult {
                id: "hairpin".into(),
                family: Some(Family::V4),
                status,
                detail: String::new(),
                seconds: 0.0,
            }]
        };
        for (before, after, expected) in
            [(Pass, Fail, 1), (Fail, Fail, 0), (Skipped, Fail, 0), (Pass, Skipped, 0), (Pass, Pass, 0)]
        {
            assert_eq!(ProbeResult::regressions(&result(before), &result(after)).len(), expected);
        }
    }
}
