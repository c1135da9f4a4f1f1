//! Judges a handover by the node's real traffic, and by what its neighbours do once the new rules serve.

use std::{collections::BTreeSet, time::Duration};

use proxyshift_model::{Mode, Observation};

use super::{Context, Move, Progress, Task};
use crate::{Effect, Failure, Journal, Look, machine::context::TRAFFIC_POLL};

/// What stops answering so soon after the standby began to serve is held against it.
const STANDBY_ON_TRIAL: Duration = Duration::from_secs(10);
/// How much longer a frontend that is in doubt is watched.
const OVERTIME: Duration = Duration::from_secs(5);
/// Calico's Felix looks for kube-proxy's table every 15 s, and some of its settings never restart it.
const FELIX_PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Watch {
    /// Every process of Felix's so far.
    felix: BTreeSet<i32>,
    /// It restarts when `kube-ipvs0` comes or goes, and again when kube-proxy's nftables table does.
    restarts_due: usize,
    restarted: Option<Duration>,
}

impl Watch {
    pub(super) fn new(felix: BTreeSet<i32>, journal: &Journal) -> Watch {
        let causes = [Mode::Ipvs, Mode::Nftables].into_iter().filter(|&mode| journal.involves(mode));
        let restarts_due = if felix.is_empty() || journal.is_restart() { 0 } else { causes.count() };
        Watch { felix, restarts_due, restarted: None }
    }
}

impl Move {
    /// While the standby serves. An outage on a node that has long been armed has another cause, and a node
    /// that cannot go back is best served by going on.
    pub(super) fn mind_traffic(&self, cx: &mut Context) -> Progress {
        let is_judged = cx.options.soak.is_some_and(|soak| !soak.watch.is_zero());
        if !is_judged || self.journal.is_turning_back() || (self.journal.switched && !cx.can_restart) {
            return Ok(());
        }
        if self.journal.switched || cx.since(self.handed_over) < STANDBY_ON_TRIAL {
            cx.check_traffic()?;
        }
        cx.report.traffic.iter_mut().for_each(|traffic| traffic.lost.clear());
        cx.judge_traffic(false);
        Ok(())
    }

    pub(super) fn watch(&mut self, mut watch: Watch, look: &Look, cx: &mut Context) -> Progress {
        cx.check_traffic()?;
        if look.observation == Observation::Absent || look.mode().is_some_and(|mode| mode != self.journal.to)
        {
            return Err(Failure::NoLongerSynced(self.journal.to));
        }
        if watch.restarts_due > 0 && !cx.felix.is_subset(&watch.felix) {
            watch.felix.extend(&cx.felix);
            (watch.restarts_due, watch.restarted) = (watch.restarts_due - 1, Some(cx.now.clock));
        }
        let traffic = cx.report.traffic.clone().unwrap_or_default();
        let has_subject = traffic.before.answered > 0 || watch.restarted.is_some();
        let period = cx.options.soak.filter(|_| has_subject).map_or(Duration::ZERO, |soak| soak.watch);
        let period = if traffic.is_in_doubt { period + OVERTIME } else { period };
        let awaits_felix = watch.restarts_due > 0 && cx.since(self.handed_over) < FELIX_PATIENCE;
        if cx.is_abort_asked {
            cx.caution(
                "the abort came after the new rules had begun to serve, and has only cut the watch short"
                    .into(),
            );
        } else if awaits_felix || cx.since(watch.restarted.unwrap_or(self.handed_over)) < period {
            cx.perform(awaits_felix.then_some(Effect::FindFelix));
            cx.attempt(Effect::JudgeTraffic { has_yielded: true });
            cx.observe_after(TRAFFIC_POLL, false, None);
            return self.awaiting(Task::Watch(watch));
        }
        if watch.restarted.is_some() { self.probe(cx) } else { self.end_watch(cx) }
    }

    pub(super) fn end_watch(&mut self, cx: &mut Context) -> Progress {
        let seen =
            cx.report.traffic.as_ref().map_or("it could not be counted".to_owned(), ToString::to_string);
        self.complete(format!("real traffic: {seen}"), cx)
    }
}
