//! The steps from the new kube-proxy's first sync to the standby's end.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_cleanup::{Cleaner, Selection};
use proxyshift_dataplane::{Assessment, Comparison, Parity, Plane, routes::Decoded};
use proxyshift_model::{Declared, Family, Mode, ServiceMap, SyncState, counted};
use proxyshift_standby as standby;

use super::{Run, probes::tallied};
use crate::{
    Error, affinity, drain, felix,
    served::{decode_live, not_understood},
};

/// A difference may be kube-proxy trailing the API by a sync, so it must last to count.
const COMPARISONS: usize = 4;
/// While kube-proxy has changes waiting, it must also last so many of its syncs, which can be slow.
const SYNCS: usize = 6;
const BETWEEN_COMPARISONS: Duration = Duration::from_secs(1);

impl Run<'_, '_> {
    pub(super) fn compare(&mut self, goal: Mode) -> Result<String, Error> {
        let going_back = self.journal.failure.is_some();
        let (mut attempt, mut syncs, mut earlier) = (1, BTreeSet::new(), None);
        let (assessment, decoded, parity) = loop {
            let observation = (self.node.observe)();
            let sync = observation.proxy().map(|proxy| proxy.sync.clone());
            syncs.insert(sync.as_ref().and_then(SyncState::latest));
            let mut assessment = self.node.assess(&observation);
            let decoded = decode_live(&mut assessment)?;
            let mut parity = self.parity(goal, &decoded, None, earlier.as_ref());
            if parity.wrong + parity.unconfirmed > 0
                && let Ok(declared) = (self.node.declared)()
            {
                parity = self.parity(goal, &decoded, Some(&declared), earlier.as_ref());
            }
            let may_catch_up = || {
                attempt < COMPARISONS
                    || (syncs.len() <= SYNCS && sync.is_some_and(|sync| self.is_catching_up(&sync)))
            };
            if (parity.holds() && not_understood(&decoded).is_none()) || going_back || !may_catch_up() {
                break (assessment, decoded, parity);
            }
            (attempt, earlier) = (attempt + 1, Some(parity));
            thread::sleep(BETWEEN_COMPARISONS);
            self.check_course()?;
        };
        let mut summary = parity.to_string();
        // Back in the old mode there is nowhere else to go, and its rules are fresher than the standby.
        if let Some(rules) = not_understood(&decoded).filter(|_| !going_back) {
            let unchecked =
                format!("parity is unchecked, as this in the new rules is not understood: {rules}");
            if !self.can_probe() {
                return Err(Error::Failed(unchecked));
            }
            self.caution(unchecked);
            summary = "unchecked, so the probes decide".to_owned();
        } else if !going_back {
            self.report.frontends_after =
                Some(decoded.iter().map(|(_, decoded)| decoded.map.routes.len()).sum());
            let failure = parity.failures.first().map(|first| {
                format!("{goal} mode routes {} differently: {first}", counted(parity.wrong, "frontend"))
            });
            self.report.parity = Some(parity);
            let failure = failure.or_else(|| self.dark_address(&assessment, &decoded));
            failure.map_or(Ok(()), |reason| Err(Error::Failed(reason)))?;
        }
        felix::await_restart(&self.felix);
        self.carry_affinity(&assessment, &decoded);
        Ok(summary)
    }

    /// A switch can give kube-proxy another configuration than the one that was rehearsed.
    fn dark_address(&self, assessment: &Assessment, decoded: &[(Plane, Decoded)]) -> Option<String> {
        let own = assessment.node_addresses();
        let is_dark = |address: &&IpAddr| {
            let map = decoded
                .iter()
                .find(|(plane, _)| plane.family == Family::of(**address))
                .map(|(_, new)| &new.map);
            let has_node_ports =
                |map: &&ServiceMap| map.routes.keys().any(|frontend| frontend.ip().is_none());
            own.contains(address)
                && map.filter(has_node_ports).is_some_and(|map| !map.node_port_addresses.include(**address))
        };
        let dark = self.journal.node_port_addresses.iter().find(is_dark)?;
        Some(format!("NodePorts no longer answer on {dark}, as the switch has changed nodePortAddresses"))
    }

    /// Whether a sync after `sync` may be coming, and there is time to wait for it. One that was asked
    /// for during `sync` shows nowhere, but takes no longer than the first did.
    fn is_catching_up(&self, sync: &SyncState) -> bool {
        let queued = || (self.node.latency)().map(|latency| latency.last_queued).unwrap_or_default();
        let is_waiting = |(family, time): (Option<Family>, _)| {
            family.map_or(sync.latest(), |family| sync.last(family)).is_some_and(|last| time > last)
        };
        let since = sync.latest().map(|last| Timestamp::now().duration_since(last).as_secs_f64());
        let may_be_running =
            since.zip(self.report.first_sync_seconds).is_some_and(|(since, first)| since < first);
        Instant::now() < self.deadline && (may_be_running || queued().into_iter().any(is_waiting))
    }

    fn parity(
        &self,
        goal: Mode,
        decoded: &[(Plane, Decoded)],
        declared: Option<&Declared>,
        earlier: Option<&Parity>,
    ) -> Parity {
        let how = Comparison {
            old_mode: self.journal.from,
            new_mode: goal,
            declared,
            earlier,
            carry_over_waived: self.journal.ignore_masquerade,
        };
        let (mut parity, none) = (Parity::default(), ServiceMap::default());
        for family in Family::ALL {
            let old = self
                .served
                .maps
                .iter()
                .find(|(plane, _)| plane.family == family)
                .map_or(&none, |(_, map)| map);
            let new = decoded
                .iter()
                .find(|(plane, _)| plane.family == family)
                .map_or(&none, |(_, decoded)| &decoded.map);
            parity.compare(old, new, how);
        }
        parity
    }

    /// A client that loses its backend is a nuisance, and no reason to turn back.
    fn carry_affinity(&mut self, assessment: &Assessment, decoded: &[(Plane, Decoded)]) {
        let placed = self
            .note_if_failed(affinity::from_flows(&self.served, &assessment.node_addresses()))
            .unwrap_or_default();
        // What the old rules remembered is what the standby went by.
        let records = affinity::merge(placed.into_iter().chain(self.served.affinity.iter().copied()));
        for (plane, decoded) in decoded {
            self.report.affinity_carried +=
                self.note_if_failed(affinity::write(*plane, decoded, &records)).unwrap_or(0);
        }
    }

    /// The new mode routes rightly by now, so residue that will not go is reported, not fought over.
    pub(super) fn tidy(&mut self) -> Result<String, Error> {
        let cleaner =
            Cleaner { host_root: self.node.host_root, state: self.node.state, observe: self.node.observe };
        let selection = Selection { behind_standby: true, ..Selection::default() };
        let cleaned = cleaner
            .apply_sparing(self.lock, &selection, &self.journal.bystanders)
            .and_then(|done| cleaner.recover(self.lock).map(|_| done));
        let Some(done) = self.note_if_failed(cleaned.map_err(|error| format!("residue remains: {error}")))
        else {
            return Ok("residue remains".to_owned());
        };
        self.report.removed += done.plan.remove.len();
        self.report.kept = done.plan.kept_lines();
        let kept = if done.plan.keep.is_empty() {
            String::new()
        } else {
            format!(", {} kept", done.plan.keep.len())
        };
        Ok(format!("{}{kept}", counted(done.plan.remove.len(), "object")))
    }

    pub(super) fn yield_traffic(&mut self) -> Result<String, Error> {
        let goal = self.journal.goal();
        if !self.is_synced(&(self.node.observe)(), goal) {
            return Err(Error::Failed(format!("kube-proxy no longer runs synced in {goal} mode")));
        }
        self.finish_interrupted_slice()?;
        self.keeper = None;
        standby::remove()?;
        let (results, verdict) = self.probe(&format!("in {goal} mode"));
        let probed = tallied(&results);
        if !results.is_empty() {
            self.report.probes_after = results;
        }
        verdict?;
        self.report.draining = self.note_if_failed(drain()).unwrap_or(0);
        Ok(match self.report.draining {
            0 => format!("{goal} mode serves{probed}"),
            count => format!(
                "{goal} mode serves{probed}; {} local until the host's connections close",
                counted(count, "Service address")
            ),
        })
    }
}
