//! The twin in which nothing moves. Every other is compared with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use proxyshift_model::{Family, Mode, NodePortAddresses};

use crate::{
    Change, Effect, Error, Fates, Flow, Phase, Target,
    copy::Copy,
    testbed::{Effort, Testbed},
    verdict::Circumstances,
};

pub struct Control<'a> {
    copy: &'a Copy<'a>,
    target: Mode,
    pub flows: Vec<Flow>,
    pub before: Vec<Fates>,
    /// Those of `before` that were tried thoroughly.
    confirmed: BTreeSet<usize>,
}

/// By the flow's place among the control's.
pub type Differences = BTreeMap<usize, Difference>;

#[derive(Default)]
pub struct Difference {
    /// Of the phases in which it differed.
    pub outcomes: BTreeMap<Phase, Fates>,
    /// One for each cause.
    pub changes: Vec<Change>,
}

impl<'a> Control<'a> {
    pub fn new(copy: &'a Copy<'a>, target: Mode) -> Result<Control<'a>, Error> {
        let outcomes = copy.before.outcomes(copy.plan.flows.iter(), Effort::Glance)?;
        // A tracked connection may have outlived its Service.
        let is_current = |(flow, outcome): &(Flow, Fates)| {
            let is_translated = outcome.backends().iter().any(|backend| *backend != flow.destination);
            flow.target != Target::Other || is_translated || !copy.translated.contains(flow)
        };
        let (flows, before) = copy.plan.flows.iter().cloned().zip(outcomes).filter(is_current).unzip();
        Ok(Control { copy, target, flows, before, confirmed: BTreeSet::new() })
    }

    /// A glance finds what may differ. Only what still does after a thorough look at both sides counts.
    /// `node_ports` says where NodePorts answer in `testbed`, if that may have changed.
    pub fn compare(
        &mut self,
        testbed: &Testbed<'_>,
        phase: Phase,
        node_ports: &BTreeMap<Family, NodePortAddresses>,
        found: &mut Differences,
    ) -> Result<(), Error> {
        let Control { copy, target, flows, before, confirmed } = self;
        let glances = testbed.outcomes(flows.iter(), Effort::Glance)?;
        let doubtful: Vec<usize> =
            (0..flows.len()).filter(|&index| glances[index] != before[index]).collect();
        let fresh: Vec<usize> = doubtful.iter().copied().filter(|&index| confirmed.insert(index)).collect();
        let thoroughly = |testbed: &Testbed<'_>, indexes: &[usize]| {
            testbed.outcomes(indexes.iter().map(|&index| &flows[index]), Effort::Thorough)
        };
        fresh
            .iter()
            .zip(thoroughly(&copy.before, &fresh)?)
            .for_each(|(&index, outcome)| before[index] = outcome);

        let has_multipath = copy.image.network.routes.iter().any(|route| route.is_multipath);
        // A twin loses a stray packet now and then. What the rules do shows twice.
        let first = doubtful.iter().copied().zip(thoroughly(testbed, &doubtful)?);
        let differing = first
            .filter(|(index, outcome)| Effect::between(&before[*index], outcome, has_multipath).is_some());
        let doubtful: Vec<usize> = differing.map(|(index, _)| index).collect();
        let outcomes = thoroughly(testbed, &doubtful)?;
        let changed = doubtful.into_iter().zip(&outcomes).filter_map(|(index, outcome)| {
            let effect = Effect::between(&before[index], outcome, has_multipath)?;
            Some((index, outcome, effect, effect.witnesses(&before[index], outcome)?))
        });
        let changed: Vec<_> = changed.collect();
        if changed.is_empty() {
            return Ok(());
        }
        let (old, new): (Vec<_>, Vec<_>) = changed
            .iter()
            .map(|&(index, _, _, (old, new))| ((&flows[index], old), (&flows[index], new)))
            .unzip();
        let traces = copy.before.trace(&old)?.into_iter().zip(testbed.trace(&new)?);

        let changes_sides = |address: IpAddr| {
            let old = copy.services.map(Family::of(address)).map(|map| &map.node_port_addresses);
            old.zip(node_ports.get(&Family::of(address)))
                .is_some_and(|(old, new)| old.include(address) != new.include(address))
        };
        let circumstances = Circumstances {
            services: &copy.services,
            target: *target,
            service_ranges: &copy.service_ranges,
            masquerading_differs: copy.node.masquerading_for(*target).is_some(),
            changes_sides: &changes_sides,
        };
        for ((index, outcome, effect, _), (old, new)) in changed.into_iter().zip(traces) {
            let (cause, rule) = circumstances.explain(&flows[index], effect, &before[index], [&old, &new]);
            let difference = found.entry(index).or_default();
            difference.outcomes.insert(phase, outcome.clone());
            // What lasts says more than what passes.
            difference.changes.retain(|earlier| earlier.cause != cause);
            difference.changes.push(Change { phase, effect, cause, outcome: outcome.clone(), rule });
        }
        Ok(())
    }
}
