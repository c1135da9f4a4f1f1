//! Makes the move in fresh twins, as a handover would on the node.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    panic, thread,
};

use proxyshift_dataplane::{Plane, Usage, catalogue, routes};
use proxyshift_kernel::{ipvs, twin::Inside};
use proxyshift_kube_proxy::as_given;
use proxyshift_model::{
    Backend, Family, Form, KubeProxy, Mode, NodePortAddresses, Observation, ServiceMap, Setting, SyncState,
};
use proxyshift_standby as standby;

use crate::{
    Error, Fix, Phase,
    control::{Control, Differences},
    copy::Copy,
    testbed::{Objects, Refusal, Start, Testbed, run_command},
};

pub struct Move<'a> {
    pub copy: &'a Copy<'a>,
    pub target: Mode,
}

#[derive(Default)]
pub struct Play {
    pub differences: Differences,
    pub ending: Ending,
    pub node_port_addresses: BTreeMap<Family, NodePortAddresses>,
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

type Maps = Vec<(Plane, ServiceMap)>;

impl<'a> Move<'a> {
    /// kube-proxy starts in one twin while the standby is tried in another. Unless `with_standby`,
    /// only the end is tried. `None` if one of the fix's commands fails.
    pub fn play(
        &self,
        fix: &Fix,
        control: &mut Control<'_>,
        with_standby: bool,
    ) -> Result<Option<Play>, Error> {
        let is_a_program = |proxy: &&KubeProxy| {
            self.copy.node.recorded.is_none()
                && proxy.process.as_ref().is_none_or(|process| process.form != Form::Embedded)
        };
        let mut play = Play::default();
        let (started, standing_by) = thread::scope(|scope| {
            let starting =
                self.proxy().filter(is_a_program).map(|proxy| scope.spawn(|| self.start(proxy, fix)));
            let standing_by =
                self.stand_by(fix, with_standby.then_some((&mut *control, &mut play.differences)));
            (
                starting.map(|thread| thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))),
                standing_by,
            )
        });
        let Some(standing_by) = standing_by? else { return Ok(None) };
        let testbed = match started.transpose()? {
            Some(Ok(testbed)) => {
                play.ending = Ending::KubeProxy;
                play.node_port_addresses = self.node_port_addresses(&testbed)?;
                testbed
            }
            other => {
                play.ending = other
                    .and_then(Result::err)
                    .map_or(Ending::StandIn, |Refusal(words)| Ending::Refused(words));
                let maps = self.stand_in(&fix.settings);
                self.serve(&standing_by, &maps)?;
                play.node_port_addresses =
                    maps.into_iter().map(|(plane, map)| (plane.family, map.node_port_addresses)).collect();
                standing_by
            }
        };
        control.compare(&testbed, Phase::After, &play.node_port_addresses, &mut play.differences)?;
        Ok(Some(play))
    }

    fn proxy(&self) -> Option<&'a KubeProxy> {
        self.copy.node.observation.proxy()
    }

    fn involves(&self, mode: Mode) -> bool {
        self.target == mode || self.copy.services.maps.iter().any(|(plane, _)| plane.mode == mode)
    }

    /// `None` if one of the fix's commands fails.
    fn fixed_testbed(&self, fix: &Fix) -> Result<Option<Testbed<'a>>, Error> {
        let testbed = self.copy.testbed()?;
        for command in &fix.commands {
            let Some(process) = self.proxy().and_then(|proxy| proxy.process.as_ref()) else {
                return Ok(None);
            };
            if !testbed.twin.enter(|twin| run_command(twin, process, command))? {
                return Ok(None);
            }
        }
        Ok(Some(testbed))
    }

    /// The standby serves in front of the old rules, and then alone.
    fn stand_by(
        &self,
        fix: &Fix,
        mut judge: Option<(&mut Control<'_>, &mut Differences)>,
    ) -> Result<Option<Testbed<'a>>, Error> {
        let Some(testbed) = self.fixed_testbed(fix)? else { return Ok(None) };
        let mut compare = |phase| {
            judge
                .as_mut()
                .map_or(Ok(()), |(control, found)| control.compare(&testbed, phase, &BTreeMap::new(), found))
        };
        if !fix.commands.is_empty() {
            compare(Phase::Fixed)?;
        }
        self.serve(&testbed, &self.maps())?;
        compare(Phase::During)?;
        // Between ipvs and iptables modes, which share chains, the old rules go only once the new are there.
        if self.involves(Mode::Nftables) {
            testbed.remove(&self.moved(), |owned| owned.usage != Usage::Live)?;
            compare(Phase::During)?;
        }
        Ok(Some(testbed))
    }

    fn maps(&self) -> Maps {
        let mut maps = self.copy.services.maps.clone();
        maps.iter_mut().flat_map(|(_, map)| map.routes.values_mut()).for_each(|route| route.affinity = None);
        maps
    }

    fn serve(&self, testbed: &Testbed<'_>, maps: &Maps) -> Result<(), Error> {
        let options = standby::Options { masquerade_host: self.involves(Mode::Ipvs), ..Default::default() };
        let precedence = standby::Precedence::read(&self.copy.assessment);
        let routes = standby::Routes { maps: maps.clone(), precedence, ..Default::default() };
        Ok(testbed.twin.enter(|_| standby::Tables::write(&routes, options).map(drop))?)
    }

    /// Like nftables mode, the standby accepts nothing on Services' behalf. It only needs that mode's addresses.
    fn stand_in(&self, settings: &[Setting]) -> Maps {
        let mut maps = self.maps();
        let Some(mut next) = self.proxy().and_then(KubeProxy::next_config).cloned() else { return maps };
        for setting in settings.iter().filter(|setting| setting.path == "nodePortAddresses") {
            next.node_port_addresses = serde_json::from_value(setting.value.clone()).unwrap_or_default();
        }
        for (plane, map) in &mut maps {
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
        maps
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

    /// A twin as the target kube-proxy leaves it after its first sync.
    fn start(&self, proxy: &KubeProxy, fix: &Fix) -> Result<Result<Testbed<'a>, Refusal>, Error> {
        let process = proxy.process.as_ref().ok_or(Error::ProxyHidden)?;
        // Settings that we cannot read are for kube-proxy itself to refuse.
        let stored = &proxy.stored.clone().or_else(|| as_given(process)).ok_or(Error::ProxyHidden)?;
        let (Copy { services, assessment, listeners, .. }, moved) = (self.copy, self.moved());
        let Some(mut testbed) = self.fixed_testbed(fix)? else { return Ok(Err(Refusal(Vec::new()))) };
        testbed.remove(&moved, |owned| owned.usage != Usage::Live)?;
        testbed.listen(&listeners.iter().filter(|one| !one.is_held).copied().collect())?;

        let start = Start {
            process,
            stored,
            mode: self.target,
            settings: &fix.settings,
            families: services.families(),
        };
        let has_rules = |twin: &Inside<'_>| {
            let now = testbed.assess(twin, &moved);
            let serving = now
                .programmed
                .iter()
                .filter(|plane| plane.mode == self.target && !now.frontends(**plane).is_empty());
            start.families.iter().all(|&family| serving.clone().any(|plane| plane.family == family))
        };
        let started = testbed.twin.enter(|twin| {
            let started = start.run(twin, self.objects(proxy), || has_rules(twin))?;
            // The node may be in the middle of a handover.
            standby::remove()?;
            // A handover puts back the virtual servers that kube-proxy wipes at its start.
            let others: Vec<_> =
                assessment.virtual_servers().filter(|(_, own)| !own).map(|(server, _)| server).collect();
            if !others.is_empty() {
                ipvs::Connection::open()?.create(others)?;
            }
            Ok::<_, Error>(started)
        })?;
        let listeners = match started {
            Ok(listeners) => listeners,
            Err(refusal) => return Ok(Err(refusal)),
        };
        testbed.listen(&listeners)?;
        testbed.forget_affinity(&moved)?;
        Ok(Ok(testbed))
    }

    fn objects(&self, proxy: &KubeProxy) -> Objects {
        let Copy { node, services, assessment, service_ranges, .. } = self.copy;
        // ipvs mode lists the node's own endpoints, so as to masquerade those that call themselves.
        let hairpins =
            Family::ALL.map(|family| assessment.snapshot.ipset(&catalogue::ipset_name(family, "LOOP-BACK")));
        let on_this_node: BTreeSet<IpAddr> =
            hairpins.iter().flatten().flat_map(|set| set.members()).filter_map(|one| one.address).collect();
        let pod_ranges = if node.pod_ranges.is_empty() {
            services.pod_ranges().collect()
        } else {
            node.pod_ranges.to_vec()
        };
        Objects::new(
            services,
            Some(&on_this_node).filter(|_| proxy.mode == Mode::Ipvs),
            (node.primary, &pod_ranges, service_ranges),
        )
    }

    fn node_port_addresses(
        &self,
        testbed: &Testbed<'_>,
    ) -> Result<BTreeMap<Family, NodePortAddresses>, Error> {
        testbed.twin.enter(|twin| {
            let assessment = testbed.assess(twin, &self.moved());
            let planes = assessment.programmed.iter().filter(|plane| plane.mode == self.target);
            Ok(planes
                .map(|&plane| (plane.family, routes::settings(&assessment, plane).node_port_addresses))
                .collect())
        })
    }
}
