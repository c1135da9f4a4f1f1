//! The handover under way, and those that this agent has run.

use std::{collections::BTreeMap, fmt, time::Duration};

use jiff::Timestamp;
use prometheus_client::{
    encoding::DescriptorEncoder,
    metrics::{counter::ConstCounter, gauge::ConstGauge},
};
use proxyshift_handover::{Journal, Report};
use proxyshift_model::{Family, Mode, Phase, ProbeStatus, Step};

use super::{family, gauge};

const OUTCOMES: [Phase; 4] = [Phase::Succeeded, Phase::Blocked, Phase::Failed, Phase::RolledBack];

#[derive(Clone, Debug, Default)]
pub struct Handovers {
    /// From the journal, so a command's too.
    pub pending: Option<Journal>,
    pub journal_unreadable: bool,
    /// Of the one that this agent runs now.
    pub step: Option<Step>,
    pub durations: BTreeMap<Step, Duration>,
    outcomes: BTreeMap<Phase, u64>,
    first_syncs: BTreeMap<Mode, f64>,
    /// Of the last handover, by stage. An operator's targets have no family, and are left out.
    probes: BTreeMap<(&'static str, String, Family), ProbeStatus>,
}

impl Handovers {
    pub fn count(&mut self, report: &Report) {
        *self.outcomes.entry(report.phase).or_default() += 1;
        self.probes.clear();
        for (stage, probes) in [("before", &report.probes_before), ("after", &report.probes_after)] {
            self.probes.extend(
                probes
                    .iter()
                    .filter_map(|probe| Some(((stage, probe.id.clone(), probe.family?), probe.status))),
            );
        }
        self.first_syncs.extend(report.first_sync_seconds.map(|seconds| (report.to, seconds)));
    }

    pub fn encode(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        if !self.journal_unreadable {
            let current = self.step.or(self.pending.as_ref().map(|pending| pending.step));
            let steps =
                Step::ALL.map(|step| (vec![("step", step.to_string())], gauge(current == Some(step))));
            family(out, "handover_step", steps)?;
            let age = (self.pending.as_ref()).map_or(0.0, |pending| {
                Timestamp::now().duration_since(pending.started).as_secs_f64().max(0.0)
            });
            family(out, "standby_age_seconds", [(vec![], ConstGauge::new(age))])?;
        }
        let durations = (self.durations.iter())
            .map(|(step, took)| (vec![("step", step.to_string())], ConstGauge::new(took.as_secs_f64())));
        family(out, "handover_step_seconds", durations)?;
        let outcomes = OUTCOMES.map(|phase| {
            let count = self.outcomes.get(&phase).copied().unwrap_or(0);
            (vec![("phase", phase.to_string())], ConstCounter::new(count))
        });
        family(out, "handovers", outcomes)?;
        let probes = self.probes.iter().flat_map(|((stage, probe, ip_family), current)| {
            [ProbeStatus::Pass, ProbeStatus::Fail, ProbeStatus::Skipped].map(|status| {
                let labels = vec![
                    ("probe", probe.clone()),
                    ("ip_family", ip_family.to_string()),
                    ("stage", stage.to_string()),
                    ("status", status.to_string()),
                ];
                (labels, gauge(status == *current))
            })
        });
        family(out, "probe_status", probes)?;
        let syncs = (self.first_syncs.iter())
            .map(|(mode, seconds)| (vec![("mode", mode.to_string())], ConstGauge::new(*seconds)));
        family(out, "first_sync_seconds", syncs)
    }
}
