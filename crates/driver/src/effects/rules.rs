//! The effects on kube-proxy's own rules: compare the new ones, give them their clients, remove the old.

use std::net::IpAddr;

use proxyshift_cleanup::Selection;
use proxyshift_handover::{Compared, Fact, Removal};
use proxyshift_model::{self as model, Declared, Family, Mode, Parity, ServiceMap, VirtualServer};
use proxyshift_standby::{affinity, decode_live, not_understood};

use super::Driver;
use crate::Error;

impl Driver<'_> {
    pub(super) fn compare(
        &mut self,
        (old_mode, new_mode): (Mode, Mode),
        carry_over_waived: bool,
        addresses: &[IpAddr],
        earlier: Option<&Parity>,
    ) -> Result<Compared, Error> {
        let (host, none) = (self.node.host, ServiceMap::default());
        let (observation, latency) = host.finder.observe_with_latency();
        let mut assessment = self.assess_for_routes(&observation);
        let decoded = decode_live(&mut assessment)?;
        let new = |family| {
            decoded.iter().find(|(plane, _)| plane.family == family).map_or(&none, |(_, new)| &new.map)
        };
        let standby = self.held.copy.standby.lock();
        let (routes, api, changed) = (standby.routes(), standby.api(), &standby.api().changed.clone());
        let compare = |declared: Option<&Declared>| {
            let mut parity = Parity::default();
            let how = model::Comparison { old_mode, new_mode, declared, changed, earlier, carry_over_waived };
            Family::ALL
                .into_iter()
                .for_each(|family| parity.compare(routes.map(family).unwrap_or(&none), new(family), how));
            parity
        };
        let mut parity = compare(api.current());
        drop(standby);
        if let Some(fresh) = (parity.wrong + parity.unconfirmed > 0).then(|| self.list_services()).flatten() {
            parity = compare(fresh.ok().as_ref());
        }

        let own = assessment.node_addresses();
        let is_dark = |address: &IpAddr| {
            let map = new(Family::of(*address));
            let has_node_ports = map.routes.keys().any(|frontend| frontend.ip().is_none());
            own.contains(address) && has_node_ports && !map.node_port_addresses.include(*address)
        };
        let sync = observation.proxy().map(|proxy| proxy.sync.clone());
        let is_waiting = |(family, queued): (Option<Family>, _)| {
            let last =
                sync.as_ref().and_then(|sync| family.map_or(sync.latest(), |family| sync.last(family)));
            last.is_some_and(|last| queued > last)
        };
        let comparison = Compared {
            parity,
            frontends: decoded.iter().map(|(_, decoded)| decoded.map.routes.len()).sum(),
            not_understood: not_understood(&decoded),
            dark_address: addresses.iter().copied().find(is_dark),
            has_queued: latency.into_iter().flat_map(|latency| latency.last_queued).any(is_waiting),
            sync,
        };
        Ok(comparison)
    }

    pub(super) fn carry_affinity(&mut self) -> Result<(), Error> {
        self.held.copy.standby.lock().note_placements()?;
        let records = &self.routes()?.affinity;
        if std::mem::replace(&mut self.held.copy.carried_clients, records.len()) == records.len() {
            return Ok(());
        }
        let (mut assessment, mut carried) = (self.assess_for_routes(&self.node.host.finder.observe()), 0);
        for (plane, decoded) in decode_live(&mut assessment)? {
            carried +=
                affinity::write(plane, &decoded, records).map_err(|error| self.caution(error)).unwrap_or(0);
        }
        self.tell(Fact::AffinityCarried(carried));
        Ok(())
    }

    pub(super) fn remove(&self, mode: Option<Mode>, spared: &[VirtualServer]) -> Result<Removal, Error> {
        let selection =
            Selection { modes: mode.into_iter().collect(), behind_standby: true, ..Selection::default() };
        self.node.host.with_cleaner(|cleaner| {
            let plan = cleaner.apply_sparing(self.node.lock, &selection, spared)?.plan;
            if mode.is_none() {
                cleaner.recover(self.node.lock)?;
            }
            Ok(Removal { removed: plan.remove.len(), kept: plan.keep.len(), reasons: plan.kept_lines() })
        })
    }
}
