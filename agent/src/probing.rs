//! Runs the traffic probes on this node, with whatever fixtures the cluster has for it.

use std::{net::IpAddr, time::Duration};

use jiff::{SignedDuration, Timestamp};
use proxyshift_cluster::FixtureSet;
use proxyshift_conformance::{Depth, Endpoints, Suite, Target};
use proxyshift_dataplane::{Assessment, routes};
use proxyshift_model::{EchoPod, EchoService, Family, Fixtures, Mode, Observation, ProbeResult, ProbeStatus};

use crate::{api::Session, host::Host};

/// Fixtures that are about to be removed would fail probes that passed a moment ago.
const MARGIN: SignedDuration = SignedDuration::from_secs(60);
const NONE_MADE: &str =
    "this node has no fixtures: make them with `proxyshift verify --keep 2h` and an operator's KUBECONFIG";

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Targets {
    /// Also try this from the host: tcp://HOST:PORT, or http://HOST/PATH for a status below 400
    #[arg(long = "target", value_name = "URL")]
    pub urls: Vec<Target>,
}

/// A node's fixtures, or why it has none.
pub struct Probes {
    fixtures: Result<Fixtures, String>,
    api: Option<(Session, FixtureSet)>,
}

impl Probes {
    /// Uses the fixtures that someone has left for this node.
    pub fn find(host: &Host) -> Probes {
        match Session::open(host).and_then(|session| Ok((session.fixtures(host)?, session))) {
            Ok((set, session)) => {
                let found = session.block_on(set.find()).map_err(|error| error.to_string());
                Probes {
                    fixtures: found.and_then(|found| found.ok_or(NONE_MADE.to_owned())),
                    api: Some((session, set)),
                }
            }
            Err(error) => Probes { fixtures: Err(format!("{error:#}")), api: None },
        }
    }

    /// Makes fixtures in place of any others. The cluster removes them after `lifetime` at the latest.
    pub fn create(&mut self, image: Option<&str>, lifetime: Duration) {
        if let Some((session, set)) = &mut self.api {
            let made = session.block_on(set.create(image, lifetime + MARGIN.unsigned_abs()));
            self.fixtures = made.map_err(|error| format!("no fixtures could be made: {error}"));
        }
    }

    pub fn usable(&self) -> Result<&Fixtures, &str> {
        match &self.fixtures {
            Ok(fixtures) if Timestamp::now().duration_until(fixtures.expires) < MARGIN => {
                Err("the fixtures have expired")
            }
            other => other.as_ref().map_err(String::as_str),
        }
    }

    /// Removes what [`Probes::create`] made, if it got as far as making anything.
    pub fn discard(&self) -> anyhow::Result<()> {
        if self.has_created() { self.remove() } else { Ok(()) }
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        match &self.api {
            Some((session, set)) => Ok(session.block_on(set.remove())?),
            None => anyhow::bail!("{}", self.usable().err().unwrap_or_default()),
        }
    }

    /// `may_change` lets probes change the fixtures' endpoints, which the agent has no right to.
    pub fn run(&self, host: &Host, targets: &Targets, depth: Depth, may_change: bool) -> Vec<ProbeResult> {
        let fixtures = self.usable();
        let node = fixtures.ok().map(|fixtures| NodeFacts::read(host, fixtures)).unwrap_or_default();
        let endpoints = may_change.then_some(self as &dyn Endpoints);
        Suite {
            fixtures,
            endpoints,
            targets: &targets.urls,
            mode: node.mode.unwrap_or(Mode::Nftables),
            spreads: node.spreads,
            node_port_addresses: &node.node_port_addresses,
            node_addresses: &node.addresses,
        }
        .run(depth)
    }

    /// The quick probes. Fixtures that someone has removed or replaced meanwhile are not the node's fault.
    pub fn run_in_handover(&self, host: &Host, targets: &Targets) -> Vec<ProbeResult> {
        let results = self.run(host, targets, Depth::Quick, false);
        let (Some((session, set)), Ok(known)) = (&self.api, &self.fixtures) else { return results };
        let has_failed = results.iter().any(|probe| probe.status == ProbeStatus::Fail);
        match has_failed.then(|| session.block_on(set.find())) {
            Some(Ok(now)) if now.as_ref() != Some(known) => {
                let fixtures = now.ok_or("the fixtures have been removed".to_owned());
                Probes { fixtures, api: None }.run(host, targets, Depth::Quick, false)
            }
            _ => results,
        }
    }

    pub fn expire_within(&self, period: Duration) -> bool {
        let left = |fixtures: &Fixtures| Timestamp::now().duration_until(fixtures.expires) - MARGIN;
        self.usable().is_ok_and(|fixtures| left(fixtures).unsigned_abs() < period)
    }

    pub fn has_created(&self) -> bool {
        self.api.as_ref().is_some_and(|(_, set)| set.has_created())
    }
}

impl Endpoints for Probes {
    fn set(&self, service: EchoService, pods: &[EchoPod]) -> Result<(), String> {
        let (Some((session, set)), Ok(fixtures)) = (&self.api, &self.fixtures) else {
            return Err(NONE_MADE.to_owned());
        };
        session.block_on(set.set_endpoints(fixtures, service, pods)).map_err(|error| error.to_string())
    }
}

#[derive(Default)]
struct NodeFacts {
    mode: Option<Mode>,
    spreads: bool,
    addresses: Vec<IpAddr>,
    /// All that the rules name, or else the Node's own.
    node_port_addresses: Vec<IpAddr>,
}

impl NodeFacts {
    fn read(host: &Host, fixtures: &Fixtures) -> NodeFacts {
        let observation = host.finder.observe();
        let assessment = Assessment::read(&host.finder.host_root, &observation, &[]);
        let mut all = Vec::from_iter(assessment.node_addresses());
        all.sort_by_key(|address| !fixtures.node_ips.contains(address));
        let of_family = |family| {
            // kube-proxy counts packets to loopback, and the check would take ours for a client's.
            let own = all
                .iter()
                .copied()
                .filter(move |address| Family::of(*address) == family && !address.is_loopback());
            let settings = assessment
                .live
                .as_ref()
                .and_then(|live| live.plane(family))
                .map(|plane| routes::settings(&assessment, plane));
            let named: Vec<IpAddr> = own
                .clone()
                .filter(|address| {
                    settings.as_ref().is_some_and(|map| map.node_port_addresses.include(*address))
                })
                .collect();
            if named.is_empty() {
                own.filter(|address| fixtures.node_ips.contains(address)).collect()
            } else {
                named
            }
        };
        let node_port_addresses = Family::ALL.into_iter().flat_map(of_family).collect();
        let scheduler = match &observation {
            Observation::Running(proxy) if proxy.mode == Mode::Ipvs => {
                proxy.config.as_ref().and_then(|config| config.scheduler.as_deref())
            }
            _ => None,
        };
        let spreads = matches!(scheduler, None | Some("" | "rr" | "wrr"));
        NodeFacts { mode: observation.running_mode(), spreads, addresses: all, node_port_addresses }
    }
}
