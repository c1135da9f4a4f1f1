//! The steps from the new kube-proxy's first sync to the standby's end, and the probes.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use proxyshift_model::{
    Family, KubeProxy, Parity, ProbeResult, ProbeStatus, ProbeTally, Step, SyncState, counted,
};

use super::{Context, Move, Progress, Task};
use crate::{Compared, Effect, Failure, Journal, Look};

/// A difference may be kube-proxy trailing the API by a sync, so it must last to count.
const COMPARISONS: usize = 4;
/// While kube-proxy has changes waiting, it must also last so many of its syncs, which can be slow.
const SYNCS: usize = 6;
const BETWEEN_COMPARISONS: Duration = Duration::from_secs(1);
/// Beyond the time of its first sync, for one with the changes that came meanwhile.
const TO_CATCH_UP: Duration = Duration::from_secs(2);
const MOST_PROBES_NAMED: usize = 6;

#[derive(Default)]
pub(super) struct Comparisons {
    count: usize,
    syncs: BTreeSet<Option<Timestamp>>,
    last: Option<Parity>,
    not_understood: String,
    summary: String,
    has_probed: bool,
    /// The syncs that lacked some change, and until when to wait for later ones.
    trailing: Vec<(Family, Option<Timestamp>)>,
    until: Duration,
}

impl Move {
    pub(super) fn compare(&mut self, mut so_far: Comparisons, cx: &mut Context) -> Progress {
        let Journal { from, carry_over_waived, .. } = self.journal;
        let (modes, addresses) = ((from, self.journal.goal()), self.journal.node_port_addresses.clone());
        cx.perform([Effect::Compare { modes, carry_over_waived, addresses, earlier: so_far.last.take() }]);
        self.awaiting(Task::Compare(so_far))
    }

    pub(super) fn judge_routes(
        &mut self,
        mut so_far: Comparisons,
        now: Compared,
        cx: &mut Context,
    ) -> Progress {
        let (last_sync, summary) = (now.sync.as_ref().and_then(SyncState::latest), now.parity.to_string());
        // Back in the old mode there is nowhere else to go, and its rules are fresher than the standby.
        if self.journal.is_turning_back() && !self.journal.is_restart() {
            return self.catch_up_or_arrive(so_far, &now, summary, cx);
        }
        so_far.count += 1;
        so_far.syncs.insert(last_sync);
        // A sync that was asked for during the last one shows nowhere, but takes no longer than the first did.
        let since_sync = last_sync.map(|last| cx.now.date.duration_since(last).as_secs_f64());
        let may_be_syncing =
            since_sync.zip(cx.report.first_sync_seconds).is_some_and(|(since, first)| since < first);
        let may_catch_up = so_far.syncs.len() <= SYNCS && (may_be_syncing || now.has_queued);
        let has_time = so_far.count < COMPARISONS || (cx.now.clock < self.deadline && may_catch_up);
        if has_time && (!now.parity.holds() || now.not_understood.is_some()) {
            cx.perform([Effect::Wait(BETWEEN_COMPARISONS)]);
            return self.awaiting(Task::Compare(Comparisons { last: Some(now.parity), ..so_far }));
        }
        if let Some(not_understood) = now.not_understood.clone() {
            if self.journal.probes.is_empty() {
                return Err(Failure::NotUnderstood(not_understood));
            }
            cx.perform([Effect::Probe]);
            return self.awaiting(Task::Compare(Comparisons { not_understood, ..so_far }));
        }
        let (mode, wrong, first) = (self.journal.to, now.parity.wrong, now.parity.failures.first().cloned());
        (cx.report.frontends_after, cx.report.parity) = (Some(now.frontends), Some(now.parity.clone()));
        match (first, now.dark_address) {
            (Some(first), _) => Err(Failure::RoutesDiffer { mode, wrong, first }),
            // A switch can give kube-proxy another configuration than the one that was rehearsed.
            (_, Some(address)) => Err(Failure::DarkAddress(address)),
            _ if now.parity.has_nothing_left() => Err(Failure::NothingLeft(mode)),
            _ => self.catch_up_or_arrive(so_far, &now, summary, cx),
        }
    }

    /// A first sync shows the Services as they were when it began, which on a large node is long ago. If the
    /// standby is ahead of it, it serves for one sync more.
    fn catch_up_or_arrive(
        &mut self,
        so_far: Comparisons,
        now: &Compared,
        summary: String,
        cx: &mut Context,
    ) -> Progress {
        if now.parity.trailing.is_empty() {
            return self.arrive(summary, cx);
        }
        let syncs = now
            .parity
            .trailing
            .iter()
            .map(|&family| (family, now.sync.as_ref().and_then(|sync| sync.last(family))));
        let first = self.new_seen.map_or(Duration::ZERO, |seen| cx.since(seen));
        cx.observe(false);
        let (trailing, until) = (syncs.collect(), self.deadline.min(cx.now.clock + first + TO_CATCH_UP));
        self.awaiting(Task::Compare(Comparisons { trailing, until, summary, ..so_far }))
    }

    pub(super) fn await_catching_up(
        &mut self,
        so_far: Comparisons,
        look: &Look,
        cx: &mut Context,
    ) -> Progress {
        self.check_course(cx)?;
        let trails =
            |proxy: &KubeProxy| so_far.trailing.iter().any(|&(family, then)| proxy.sync.last(family) == then);
        let is_waiting = cx.now.clock < so_far.until && look.observation.proxy().is_some_and(trails);
        if !is_waiting {
            return self.arrive(so_far.summary, cx);
        }
        cx.observe_after(Duration::from_millis(50), false, None);
        self.awaiting(Task::Compare(so_far))
    }

    /// Only probes of kube-proxy's own Services can stand in for parity.
    pub(super) fn judge_by_probes(
        &mut self,
        so_far: Comparisons,
        results: &[ProbeResult],
        cx: &mut Context,
    ) -> Progress {
        if !so_far.has_probed && !ProbeResult::regressions(&self.journal.probes, results).is_empty() {
            cx.perform([Effect::Probe]);
            return self.awaiting(Task::Compare(Comparisons { has_probed: true, ..so_far }));
        }
        let unchecked = Failure::NotUnderstood(so_far.not_understood);
        if !results.iter().any(|probe| probe.family.is_some() && probe.status == ProbeStatus::Pass) {
            return Err(unchecked);
        }
        cx.caution(unchecked.to_string());
        self.arrive("unchecked, so the probes decide".into(), cx)
    }

    fn arrive(&mut self, summary: String, cx: &mut Context) -> Progress {
        // A client that loses its backend is a nuisance, and no reason to turn back.
        cx.attempt(Effect::CarryAffinity);
        self.then(Task::AffinityCarried { summary }, [], cx)
    }

    pub(super) fn yield_traffic(&mut self, look: &Look, cx: &mut Context) -> Progress {
        look.shows_arrival(&self.journal)
            .then_some(())
            .ok_or(Failure::NoLongerSynced(self.journal.goal()))?;
        cx.perform([Effect::FinishCarrying, Effect::RemoveStandby]);
        self.handed_over = cx.now.clock;
        if self.journal.switched {
            // Those who first came in the last moment.
            cx.attempt(Effect::CarryAffinity);
        }
        if !self.journal.is_turning_back() {
            cx.attempt(Effect::JudgeTraffic { has_yielded: true });
        }
        self.then(Task::Yielded, [], cx)
    }

    /// Real traffic has the last word: rules can be right, and a firewall still be in their way.
    pub(super) fn probe(&mut self, cx: &mut Context) -> Progress {
        // Nothing but the probes shows that a command has undone a restart.
        let is_undone =
            self.journal.is_restart() && self.journal.switched && self.journal.step == Step::Yield;
        if self.journal.probes.is_empty() || (self.journal.is_turning_back() && !is_undone) {
            return self.after_probes(&[], cx);
        }
        cx.perform([Effect::Probe]);
        self.awaiting(Task::Probe { is_second: false })
    }

    /// One that passed before fails the step by failing twice.
    pub(super) fn judge_probes(
        &mut self,
        results: Vec<ProbeResult>,
        is_second: bool,
        cx: &mut Context,
    ) -> Progress {
        let regressions = ProbeResult::regressions(&self.journal.probes, &results);
        if !regressions.is_empty() && !is_second {
            cx.perform([Effect::Probe]);
            return self.awaiting(Task::Probe { is_second: true });
        }
        let mut situation = "through the standby".to_owned();
        if self.journal.step >= Step::Yield {
            (situation, cx.report.probes_after) = (format!("in {} mode", self.journal.to), results.clone());
        }
        let has_run = |then: &ProbeResult| {
            results.iter().any(|now| now.name() == then.name() && now.status != ProbeStatus::Skipped)
        };
        if let Some(probe) = self.journal.probes.iter().find(|then| !has_run(then)) {
            cx.caution(format!("{} passed before, and cannot be run {situation}", probe.name()));
        }
        let Some((first, others)) = regressions.split_first() else { return self.after_probes(&results, cx) };
        let names = [format!("{} ({})", first.name(), first.detail)]
            .into_iter()
            .chain(others.iter().map(|probe| probe.name()));
        Err(Failure::ProbesFail { situation, probes: names.take(MOST_PROBES_NAMED).collect() })
    }

    fn after_probes(&mut self, results: &[ProbeResult], cx: &mut Context) -> Progress {
        match self.journal.step {
            Step::Yield => {
                return self.complete(format!("{} mode serves{}", self.journal.goal(), tallied(results)), cx);
            }
            Step::Watch => return self.end_watch(cx),
            _ => {}
        }
        let released = match cx.released {
            0 => String::new(),
            count => format!(", {} released", counted(count, "stuck connection")),
        };
        self.complete(
            format!("{}{released}{}", counted(cx.report.frontends_before, "frontend"), tallied(results)),
            cx,
        )
    }
}

fn tallied(results: &[ProbeResult]) -> String {
    if results.is_empty() { String::new() } else { format!("; probes: {}", ProbeTally::of(results)) }
}
