//! The latest preflight under the Node's waivers: its condition and its Events.

use std::sync::Arc;

use proxyshift_cluster::Condition;
use proxyshift_model::{Preflight, Verdict, keys, printable};
use tracing::{info, warn};

use super::View;
use crate::requests::Waivers;

const NOT_MEASURED: &str = "NotMeasured";

impl View {
    pub fn set_preflight(&mut self, unwaived: Preflight) {
        let before = self.blocked_condition();
        self.preflight = Some(Arc::new(unwaived));
        self.announce_turn(&before);
    }

    /// Says whether they changed.
    pub fn set_waivers(&mut self, waivers: Waivers) -> bool {
        if self.waivers.as_ref() == Some(&waivers) {
            return false;
        }
        info!(waived = ?waivers.ids, "waivers");
        let earlier_error = self.waivers.as_ref().and_then(|earlier| earlier.error.as_ref());
        if let Some(error) = waivers.error.as_ref().filter(|error| Some(*error) != earlier_error) {
            let message = format!("In {}, {error}", keys::WAIVE_ANNOTATION);
            warn!("{message}");
            self.announce(true, "UnknownWaiver", message);
        }
        let before = self.blocked_condition();
        self.waivers = Some(waivers);
        self.announce_turn(&before);
        true
    }

    pub fn waived_preflight(&self) -> Option<Preflight> {
        let Preflight { target, verdict, findings, .. } = self.preflight.as_deref()?;
        let waived = self.waivers.as_ref().map(|waivers| waivers.ids.clone()).unwrap_or_default();
        Some(Preflight::new(*target, findings.clone(), waived, *verdict != Verdict::NotApplicable))
    }

    /// The message names findings by id alone: their texts hold counters, and each change costs a write.
    pub fn blocked_condition(&self) -> Condition {
        let kind = keys::BLOCKED_CONDITION;
        // Without the waivers, a restart would announce a block that the operator has accepted.
        let Some(report) = self.waivers.as_ref().and_then(|_| self.waived_preflight()) else {
            let message = "The agent has not read this node yet".into();
            return Condition { kind, holds: None, reason: NOT_MEASURED, message };
        };
        let (holds, reason) = match report.verdict {
            Verdict::Ready => (Some(false), "MigrationReady"),
            Verdict::NotApplicable => (Some(false), "MigrationNotApplicable"),
            Verdict::Blocked => (Some(true), "MigrationBlocked"),
            Verdict::Unknown => (None, "MigrationUnknown"),
        };
        let mut message = report.headline();
        if holds != Some(false) {
            message += &format!(" For details, set the annotation {}=check@ID", keys::REQUEST_ANNOTATION);
        }
        Condition { kind, holds, reason, message }
    }

    fn announce_turn(&mut self, before: &Condition) {
        let after = self.blocked_condition();
        if after.reason == before.reason {
            return;
        }
        info!(reason = after.reason, detail = %printable(&after.message), "preflight");
        // Only a block is news when the agent starts.
        if before.reason != NOT_MEASURED || after.holds == Some(true) {
            self.announce(after.holds != Some(false), after.reason, after.message);
        }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Finding, Mode, Severity};

    use super::*;

    fn scan(status: Severity, summary: &str, applies: bool) -> Preflight {
        let finding = Finding { id: "residue".into(), ..Finding::new(status, summary) };
        Preflight::new(Mode::Nftables, vec![finding], Default::default(), applies)
    }

    #[test]
    fn each_turn_has_one_event_and_counters_change_nothing() {
        let mut view = View::default();
        view.set_preflight(scan(Severity::Block, "1 packet", true));
        assert_eq!(view.blocked_condition().reason, NOT_MEASURED);
        assert!(
            view.set_waivers(Waivers::parse("residue")) && !view.set_waivers(Waivers::parse(" Residue,"))
        );
        assert_eq!((view.blocked_condition().holds, view.events.len()), (Some(false), 0));

        view.set_waivers(Waivers::parse(""));
        let blocked = view.blocked_condition();
        view.set_preflight(scan(Severity::Block, "2 packets", true));
        assert_eq!((blocked.holds, &blocked), (Some(true), &view.blocked_condition()));

        for (status, applies, holds) in [
            (Severity::Unknown, true, None),
            (Severity::Warn, true, Some(false)),
            (Severity::Block, false, Some(false)),
        ] {
            view.set_preflight(scan(status, "", applies));
            assert_eq!(view.blocked_condition().holds, holds);
        }
        let reasons: Vec<_> = view.events.iter().map(|(_, event)| &*event.reason).collect();
        assert_eq!(
            reasons,
            ["MigrationBlocked", "MigrationUnknown", "MigrationReady", "MigrationNotApplicable"]
        );
    }
}
