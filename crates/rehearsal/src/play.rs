//! Makes the move in a fresh twin, and compares each phase with the twin in which nothing moves.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use proxyshift_dataplane::{Plane, Standing, catalogue, routes};
use proxyshift_kernel::{ipvs, twin::Inside};
use proxyshift_kube_proxy::as_given;
use proxyshift_model::{
    Backend, Family, Form, KubeProxy, Mode, NodePortAddresses, Observation, ServiceMap, Setting, SyncState,
};
use proxyshift_standby as standby;

use crate::{
    Error, Flow, Outcome,
    copy::Copy,
    stage::{Effort, Objects, Refusal, Stage, Start, run_command},
    verdict::{Change, Circumstances, Effect, Fix, Phase},
};

/// The two twins' common ground, and what the unmoved one has shown so far.
pub struct Player<'a> {
    pub copy: Copy<'a>,
    pub target: Mode,
    pub before: Vec<Outcome>,
    /// Those of `before` that were tried thoroughly.
    confirmed: BTreeSet<usize>,
}

#[derive(Default)]
pub struct Play {
    /// By the flow's place in the plan.
    pub changes: BTreeMap<usize, Changes>,
    pub ending: Ending,
    pub node_port_addresses: BTreeMap<Family, NodePortAddresses>,
}

#[derive(Default)]
pub struct Changes {
    /// Of the phases in which it differed.
    pub outcomes: BTreeMap<Phase, Outcome>,
    pub causes: Vec<Change>,
}

/// What served in the last phase.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    KubeProxy,
    /// The standby stood in for it, since there is no program to start.
    #[default]
    StandIn,
    /// The standby stood in for it, since it died or could not sync. These are its words.
    Refused(Vec<String>),
}

impl<'a> Player<'a> {
    pub fn new(copy: Copy<'a>, target: Mode) -> Result<Player<'a>, Error> {
        let before = copy.before.outcomes(copy.plan.flows.iter(), Effort::Glance)?;
        Ok(Player { copy, target, before, confirmed: BTreeSet::new() })
    }

    pub fn proxy(&self) -> Option<&'a KubeProxy> {
        self.copy.node.observation.proxy()
    }

    /// The settings that would make the target mode masquerade as the running one does.
    pub fn masquerading(&self) -> Vec<Setting> {
        let (target, Some(proxy)) = (self.target, self.proxy()) else { return Vec::new() };
        let (Some(now), Some(next)) = (&proxy.config, proxy.next_config()) else { return Vec::new() };
        let all = now.settings(proxy.mode).masquerade_all;
        let section = if target == Mode::Ipvs { Mode::Iptables } else { target };
        Vec::from_iter(
            (all != next.settings(target).masquerade_all)
                .then(|| Setting::new(format!("{section}.masqueradeAll"), all)),
        )
    }

    /// `None` if one of the fix's commands fails.
    pub fn play(&mut self, fix: &Fix) -> Result<Option<Play>, Error> {
        let (node, mut play) = (self.copy.node, Play::default());
        let mut stage = Stage::build(&self.copy.image, &self.copy.listeners, node.host_root)?;
        stage.forget_affinity(node.observation)?;
        if !fix.commands.is_empty() {
            let Some(process) = self.proxy().and_then(|proxy| proxy.process.as_ref()) else {
                return Ok(None);
            };
            for command in &fix.commands {
                if !stage.twin.enter(|twin| run_command(twin, process, command))? {
                    return Ok(None);
                }
            }
            self.compare(&stage, Phase::Fixed, &mut play)?;
        }

        let mut maps = self.copy.services.maps.clone();
        maps.iter_mut().flat_map(|(_, map)| map.routes.values_mut()).for_each(|route| route.affinity = None);
        let mut modes = maps.iter().map(|(plane, _)| plane.mode).chain([self.target]);
        let options = standby::Options {
            masquerade_host: modes.clone().any(|mode| mode == Mode::Ipvs),
            precedence: standby::Precedence::read(&self.copy.assessment),
            ..Default::default()
        };
        let has_gap = modes.any(|mode| mode == Mode::Nftables);
        stage.twin.enter(|_| standby::serve(&maps, &options))?;
        self.compare(&stage, Phase::During, &mut play)?;

        // Between ipvs and iptables modes, which share chains, the old rules go only once the new are there.
        let moved = self.moved();
        let program = self
            .proxy()
            .filter(|proxy| proxy.process.as_ref().is_none_or(|process| process.form != Form::Embedded));
        if has_gap || program.is_some() {
            stage.remove(&moved, |owned| owned.standing != Standing::Live)?;
        }
        if has_gap {
            self.compare(&stage, Phase::During, &mut play)?;
        }

        if let Some(proxy) = program {
            play.ending = self.start(proxy, &mut stage, &fix.settings)?;
        }
        if play.ending == Ending::KubeProxy {
            stage.forget_affinity(&moved)?;
            play.node_port_addresses = stage.twin.enter(|twin| {
                standby::remove()?;
                let assessment = stage.assess(twin, &moved);
                let planes = assessment.programmed.iter().filter(|plane| plane.mode == self.target);
                Ok::<_, Error>(
                    planes
                        .map(|&plane| {
                            (plane.family, routes::settings(&assessment, plane).node_port_addresses)
                        })
                        .collect(),
                )
            })?;
        } else {
            self.stand_in(&mut maps, &fix.settings);
            play.node_port_addresses =
                maps.iter().map(|(plane, map)| (plane.family, map.node_port_addresses.clone())).collect();
            stage.twin.enter(|_| standby::serve(&maps, &options))?;
        }
        self.compare(&stage, Phase::After, &mut play)?;
        Ok(Some(play))
    }

    /// What a look at kube-proxy would find after the move.
    fn moved(&self) -> Observation {
        let backend = self.proxy().and_then(|proxy| proxy.iptables_backend);
        let serving = self
            .copy
            .services
            .maps
            .first()
            .map(|(plane, _)| plane)
            .filter(|plane| plane.mode != Mode::Nftables);
        Observation::Running(Box::new(KubeProxy {
            iptables_backend: backend.or(serving.map(|plane| plane.backend)).or(Some(Backend::Nft)),
            config: self.proxy().and_then(|proxy| proxy.config.clone()),
            ..KubeProxy::new(self.target, SyncState::PerFamily { ipv4: None, ipv6: None })
        }))
    }

    fn start(&self, proxy: &KubeProxy, stage: &mut Stage<'_>, settings: &[Setting]) -> Result<Ending, Error> {
        let process = proxy.process.as_ref().ok_or(Error::ProxyHidden)?;
        // Settings that we cannot read are for kube-proxy itself to refuse.
        let stored = &proxy.stored.clone().or_else(|| as_given(process)).ok_or(Error::ProxyHidden)?;
        let Copy { node, services, assessment, listeners, service_ranges, .. } = &self.copy;
        let hairpins =
            Family::ALL.map(|family| assessment.snapshot.ipset(&catalogue::ipset_name(family, "LOOP-BACK")));
        let on_this_node: BTreeSet<IpAddr> = hairpins
            .iter()
            .flatten()
            .flat_map(|set| set.members())
            .filter_map(|member| member.address)
            .collect();
        let told = services.maps.iter().filter_map(|(_, map)| {
            if let Some(proxyshift_model::PodTraffic::Sources(ranges)) = &map.pods {
                ranges.first()
            } else {
                None
            }
        });
        let pod_ranges =
            if node.pod_ranges.is_empty() { told.copied().collect() } else { node.pod_ranges.to_vec() };
        let objects = Objects::new(
            services,
            Some(&on_this_node).filter(|_| proxy.mode == Mode::Ipvs),
            (node.primary, &pod_ranges, service_ranges),
        );
        let start = Start { process, stored, mode: self.target, settings, families: services.families() };

        stage.listen(&listeners.iter().filter(|one| !one.is_held).copied().collect())?;
        let (moved, shared) = (self.moved(), &*stage);
        let has_rules = |twin: &Inside<'_>| {
            let assessment = shared.assess(twin, &moved);
            let serves =
                |plane: &Plane| plane.mode == self.target && !assessment.frontends(*plane).is_empty();
            start.families.iter().all(|&family| {
                assessment.programmed.iter().any(|plane| plane.family == family && serves(plane))
            })
        };
        let started = shared.twin.enter(|twin| {
            let started = start.run(twin, objects, || has_rules(twin))?;
            // A handover puts back the virtual servers that kube-proxy wipes at its start.
            let others: Vec<_> =
                assessment.virtual_servers().filter(|(_, own)| !own).map(|(server, _)| server).collect();
            if !others.is_empty() {
                ipvs::Connection::open()?.create(others)?;
            }
            Ok::<_, Error>(started)
        })?;
        stage.listen(started.as_ref().unwrap_or(listeners))?;
        Ok(started.map_or_else(|Refusal(words)| Ending::Refused(words), |_| Ending::KubeProxy))
    }

    /// Like nftables mode, the standby accepts nothing on Services' behalf. It only needs that mode's addresses.
    fn stand_in(&self, maps: &mut [(Plane, ServiceMap)], settings: &[Setting]) {
        let Some(mut next) = self.proxy().and_then(KubeProxy::next_config).cloned() else { return };
        for setting in settings.iter().filter(|setting| setting.path == "nodePortAddresses") {
            next.node_port_addresses = serde_json::from_value(setting.value.clone()).unwrap_or_default();
        }
        for (plane, map) in maps {
            let own = self
                .copy
                .assessment
                .node_addresses()
                .into_iter()
                .filter(|&address| Family::of(address) == plane.family);
            let answering =
                own.filter(|&address| next.answers_node_ports(self.target, address, self.copy.node.primary));
            map.node_port_addresses = NodePortAddresses::Only(answering.collect());
        }
    }

    /// A glance finds what may differ. Only what still does after a thorough look at both sides counts.
    pub fn compare(&mut self, stage: &Stage<'_>, phase: Phase, play: &mut Play) -> Result<(), Error> {
        let masquerading_differs = !self.masquerading().is_empty();
        let Player { copy, before, confirmed, target } = self;
        let flows = &copy.plan.flows;
        let glances = stage.outcomes(flows.iter(), Effort::Glance)?;
        let doubtful: Vec<usize> =
            (0..flows.len()).filter(|&index| glances[index] != before[index]).collect();
        let fresh: Vec<usize> = doubtful.iter().copied().filter(|&index| confirmed.insert(index)).collect();
        let thoroughly = |stage: &Stage<'_>, indexes: &[usize]| match indexes {
            [] => Ok(Vec::new()),
            _ => stage.outcomes(indexes.iter().map(|&index| &flows[index]), Effort::Thorough),
        };
        fresh
            .iter()
            .zip(thoroughly(&copy.before, &fresh)?)
            .for_each(|(&index, outcome)| before[index] = outcome);

        let has_multipath = copy.image.network.routes.iter().any(|route| route.is_multipath);
        let outcomes = thoroughly(stage, &doubtful)?;
        let changed = doubtful.into_iter().zip(&outcomes).filter_map(|(index, outcome)| {
            let effect = Effect::between(&before[index], outcome, has_multipath)?;
            Some((index, outcome, effect, effect.witnesses(&before[index], outcome)?))
        });
        let changed: Vec<_> = changed.collect();
        if changed.is_empty() {
            return Ok(());
        }
        let (old, new): (Vec<(&Flow, _)>, Vec<_>) = changed
            .iter()
            .map(|&(index, _, _, (old, new))| ((&flows[index], old), (&flows[index], new)))
            .unzip();
        let traces = copy.before.trace(&old)?.into_iter().zip(stage.trace(&new)?);

        let changes_sides = |address: IpAddr| {
            let old =
                copy.services.map(Family::of(address)).map(|map| map.node_port_addresses.include(address));
            let new = play
                .node_port_addresses
                .get(&Family::of(address))
                .map(|addresses| addresses.include(address));
            old.zip(new).is_some_and(|(old, new)| old != new)
        };
        let circumstances = Circumstances {
            services: &copy.services,
            target: *target,
            service_ranges: &copy.service_ranges,
            masquerading_differs,
            changes_sides: &changes_sides,
        };
        for ((index, outcome, effect, _), (old, new)) in changed.into_iter().zip(traces) {
            let (cause, rule) = circumstances.explain(&flows[index], effect, &before[index], [&old, &new]);
            let changes = play.changes.entry(index).or_default();
            // What lasts says more than what passes.
            changes.causes.retain(|earlier| earlier.cause != cause);
            changes.outcomes.insert(phase, outcome.clone());
            changes.causes.push(Change { phase, effect, cause, outcome: outcome.clone(), rule });
        }
        Ok(())
    }
}
