use std::time::Duration;

use proxyshift_model::{Mode, Parity, Phase, Preflight, ProbeResult, Signal, Step, Traffic};
use serde::{Serialize, Serializer};

/// How a request ended.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub phase: Phase,
    pub message: String,
    /// Only if a handover was checked, begun or taken up.
    pub report: Option<Report>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Timing {
    pub step: Step,
    #[serde(rename = "seconds", serialize_with = "seconds")]
    pub took: Duration,
    pub ok: bool,
    pub detail: String,
}

/// How a handover ended.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// `Failed` is the only phase in which the standby may still serve.
    pub phase: Phase,
    pub message: String,
    pub from: Mode,
    pub to: Mode,
    pub steps: Vec<Timing>,
    pub preflight: Option<Preflight>,
    /// What cannot be kept in this direction, or was not.
    pub cautions: Vec<String>,
    pub parity: Option<Parity>,
    pub probes_before: Vec<ProbeResult>,
    /// With the standby gone. Empty where none passed before.
    pub probes_after: Vec<ProbeResult>,
    /// Before and after. Empty for a rollback, and for a move that did not arrive.
    pub signals: Vec<Signal>,
    /// `None` if it could not be counted.
    pub traffic: Option<Traffic>,
    pub frontends_before: usize,
    pub frontends_after: Option<usize>,
    pub flows_carried: usize,
    pub flows_lost: usize,
    #[serde(rename = "longest_hold_seconds", serialize_with = "seconds")]
    pub longest_hold: Duration,
    pub affinity_carried: usize,
    /// From the end of the old kube-proxy to the first complete sync of the new.
    pub first_sync_seconds: Option<f64>,
    /// The longest that neighbours' virtual servers can have been gone.
    pub foreign_ipvs_gone_seconds: Option<f64>,
    pub removed: usize,
    pub kept: Vec<String>,
    /// Service addresses that stay local until the host's connections from them close.
    pub draining: usize,
}

impl Report {
    /// It goes on from "kube-proxy".
    pub(crate) fn change(&self) -> String {
        let Report { from, to, .. } = self;
        if from == to { format!("restarted in {to} mode") } else { format!("moved from {from} to {to} mode") }
    }

    pub(crate) fn new(from: Mode, to: Mode) -> Report {
        Report {
            phase: Phase::Running,
            message: String::new(),
            from,
            to,
            steps: Vec::new(),
            preflight: None,
            cautions: Vec::new(),
            parity: None,
            probes_before: Vec::new(),
            probes_after: Vec::new(),
            signals: Vec::new(),
            traffic: None,
            frontends_before: 0,
            frontends_after: None,
            flows_carried: 0,
            flows_lost: 0,
            longest_hold: Duration::ZERO,
            affinity_carried: 0,
            first_sync_seconds: None,
            foreign_ipvs_gone_seconds: None,
            removed: 0,
            kept: Vec::new(),
            draining: 0,
        }
    }
}

fn seconds<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(duration.as_millis() as f64 / 1e3)
}
