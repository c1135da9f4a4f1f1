//! When a scan rehearses the move again: only after a change, and at a bounded share of one core.

use std::{
    sync::{Arc, PoisonError},
    time::{Duration, Instant},
};

use proxyshift_driver::Host;
use proxyshift_preflight::{Facts, Rehearsed};
use tracing::debug;

use super::cpu;

/// Each second of CPU time is paid for by so many of rest: 0.5% of a core while the node keeps changing.
const REST: u32 = 200;
/// So much rest may be owed, so that someone who mends a firewall sees each step's result.
const CREDIT: Duration = Duration::from_secs(3600);
/// One that failed is tried again after this, changed or not.
const RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Rehearsals {
    /// When all that was spent will have been paid for.
    paid: Option<Instant>,
    /// When the next one is wanted, if the last is out of date or failed.
    wanted: Option<Instant>,
    cost: Duration,
}

impl Rehearsals {
    pub fn is_due(&self, now: Instant) -> bool {
        self.wanted.is_some_and(|wanted| wanted <= now) && self.paid.is_none_or(|paid| paid <= now + CREDIT)
    }

    /// The latest rehearsal, which is made now if one is due and the node `is_at_rest`.
    pub fn current(&mut self, host: &Host, facts: &Facts, is_at_rest: bool) -> Option<Arc<Rehearsed>> {
        let (last, now) =
            (host.last_rehearsal.lock().unwrap_or_else(PoisonError::into_inner).clone(), Instant::now());
        if last.as_ref().is_none_or(|(fingerprint, _)| *fingerprint != facts.fingerprint()) {
            self.wanted = Some(now);
        } else if last.as_ref().is_some_and(|(_, rehearsed)| rehearsed.result.is_ok()) {
            self.wanted = None;
        }
        if !is_at_rest || !self.is_due(now) {
            return last.map(|(_, rehearsed)| rehearsed);
        }
        let before = cpu::spent_working();
        let rehearsed = host.rehearse(facts, &[], false);
        self.cost = before
            .and_then(|before| Ok(cpu::spent_working()?.saturating_sub(before)))
            .unwrap_or(now.elapsed());
        debug!(cpu_seconds = self.cost.as_secs_f64(), "rehearsed the move");
        self.spend(now, self.cost);
        self.wanted = rehearsed.result.is_err().then(|| now + RETRY);
        Some(rehearsed)
    }

    /// Call it after each scan. `needed` says whether that scan had a move to rehearse.
    pub fn take_cost(&mut self, needed: bool) -> Duration {
        self.wanted = self.wanted.filter(|_| needed);
        std::mem::take(&mut self.cost)
    }

    fn spend(&mut self, now: Instant, cost: Duration) {
        self.paid = Some(self.paid.map_or(now, |paid| paid.max(now)) + cost * REST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_that_always_changes_is_rehearsed_within_the_budget() {
        let (start, cost, day) = (Instant::now(), Duration::from_secs(2), 86_400);
        let mut rehearsals = Rehearsals::default();
        assert!(!rehearsals.is_due(start), "nothing has changed");
        rehearsals.wanted = Some(start);
        let mut seconds = Vec::new();
        for second in 0..day {
            let now = start + Duration::from_secs(second);
            if rehearsals.is_due(now) {
                rehearsals.spend(now, cost);
                seconds.push(second);
            }
        }
        assert_eq!(seconds[..9], [0, 1, 2, 3, 4, 5, 6, 7, 8]);
        assert_eq!(seconds.len(), 216 + 9, "0.5% of a day, and the credit");
    }
}
