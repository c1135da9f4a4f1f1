//! Runs the traffic probes on this node, with whatever fixtures the cluster has for it.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use proxyshift_cluster::FixtureSet;
use proxyshift_conformance::{Depth, Endpoints, Suite, Target};
use proxyshift_model::{
    EchoPod, EchoService, FIXTURES_NAMESPACE, Fixtures, Mode, ProbeResult, ProbeStatus, ProbeTally,
};

use crate::{
    Error, Host, pending,
    probing::NodeFacts,
    runtime::block_on,
    verification::{self, Verdict, Verification},
};

/// Fixtures that are about to be removed would fail probes that passed a moment ago.
const MARGIN: SignedDuration = SignedDuration::from_secs(60);
const CATCHING_UP: Duration = Duration::from_secs(90);

#[derive(Debug, thiserror::Error)]
pub enum NoFixtures {
    #[error(
        "this node has no fixtures: make them with `proxyshift verify --keep 2h` and an operator's KUBECONFIG"
    )]
    NoneMade,
    #[error("no fixtures could be made: {0}")]
    NotMade(proxyshift_cluster::Error),
    #[error("the fixtures have expired")]
    Expired,
    #[error("the fixtures have been removed")]
    Removed,
    #[error(transparent)]
    NotFound(#[from] Error),
}

/// A node's fixtures, or why it has none.
pub struct Probes {
    fixtures: Result<Fixtures, NoFixtures>,
    set: Option<FixtureSet>,
}

impl Probes {
    /// Uses the fixtures that someone has left for this node.
    pub fn find(host: &Host) -> Probes {
        match host
            .rest()
            .and_then(|rest| Ok(rest.fixtures(&host.likely_node_name().ok_or(Error::NoNodeName)?)))
        {
            Ok(set) => {
                let found = block_on(set.find()).map_err(|error| NoFixtures::NotFound(error.into()));
                Probes { fixtures: found.and_then(|found| found.ok_or(NoFixtures::NoneMade)), set: Some(set) }
            }
            Err(error) => Probes { fixtures: Err(error.into()), set: None },
        }
    }

    /// Makes fixtures in place of any others. The cluster removes them after `lifetime` at the latest.
    pub fn create(&mut self, image: Option<&str>, lifetime: Duration) {
        if let Some(set) = &mut self.set {
            self.fixtures =
                block_on(set.create(image, lifetime + MARGIN.unsigned_abs())).map_err(NoFixtures::NotMade);
        }
    }

    pub fn usable(&self) -> Result<&Fixtures, &NoFixtures> {
        match &self.fixtures {
            Ok(fixtures) if Timestamp::now().duration_until(fixtures.expires) < MARGIN => {
                Err(&NoFixtures::Expired)
            }
            other => other.as_ref(),
        }
    }

    /// On a large or slow node, kube-proxy needs a while for new Services. That is no fault.
    pub fn await_rules(&self, host: &Host) {
        let start = Instant::now();
        let is_behind =
            || verification::verify(host).api.is_some_and(|api| api.namespaces.contains(FIXTURES_NAMESPACE));
        while self.usable().is_ok() && is_behind() && start.elapsed() < CATCHING_UP {}
    }

    pub fn has_created(&self) -> bool {
        self.set.as_ref().is_some_and(FixtureSet::has_created)
    }

    pub fn remove(self) -> Result<(), NoFixtures> {
        match self.set {
            Some(set) => Ok(block_on(set.remove()).map_err(Error::from)?),
            None => self.fixtures.map(drop),
        }
    }

    /// The rules against the API, and then every probe.
    pub fn verify(&self, host: &Host, targets: &[Target], may_change: bool) -> Verification {
        let mut found = verification::verify(host);
        found.probes = self.run(host, targets, Depth::Full, may_change);
        let tally = ProbeTally::of(&found.probes);
        let any_passed = found.probes.iter().any(|probe| probe.status == ProbeStatus::Pass);
        (found.verdict, found.message) =
            match (found.probes.iter().find(|probe| probe.status == ProbeStatus::Fail), pending(&host.state))
            {
                (Some(first), _) => {
                    (Verdict::Wrong, format!("Probes: {tally}. {} failed: {}", first.name(), first.detail))
                }
                (None, Ok(Some(handover))) => {
                    (Verdict::Unknown, format!("kube-proxy's rules do not decide the traffic: {handover}"))
                }
                (None, _) if any_passed => (found.verdict, format!("{}. Probes: {tally}", found.message)),
                (None, _) => (found.verdict, format!("{}. No traffic was sent", found.message)),
            };
        found
    }

    /// `may_change` lets probes change the fixtures' endpoints, which the agent has no right to.
    fn run(&self, host: &Host, targets: &[Target], depth: Depth, may_change: bool) -> Vec<ProbeResult> {
        let node = self.usable().map(|fixtures| NodeFacts::read(host, fixtures)).unwrap_or_default();
        Suite {
            fixtures: self.usable().map_err(|why| why as _),
            endpoints: may_change.then_some(self as &dyn Endpoints),
            targets,
            mode: node.mode.unwrap_or(Mode::Nftables),
            spreads: node.spreads,
            node_port_addresses: &node.node_port_addresses,
            node_addresses: &node.addresses,
        }
        .run(depth)
    }

    /// The quick probes. Fixtures that someone has removed or replaced meanwhile are not the node's fault.
    pub(crate) fn run_in_handover(&self, host: &Host, targets: &[Target]) -> Vec<ProbeResult> {
        let results = self.run(host, targets, Depth::Quick, false);
        let (Some(set), Ok(known)) = (&self.set, &self.fixtures) else { return results };
        let has_failed = results.iter().any(|probe| probe.status == ProbeStatus::Fail);
        match has_failed.then(|| block_on(set.find())) {
            Some(Ok(now)) if now.as_ref() != Some(known) => {
                Probes { fixtures: now.ok_or(NoFixtures::Removed), set: None }.run(
                    host,
                    targets,
                    Depth::Quick,
                    false,
                )
            }
            _ => results,
        }
    }

    pub(crate) fn expire_within(&self, period: Duration) -> bool {
        let left = |fixtures: &Fixtures| Timestamp::now().duration_until(fixtures.expires) - MARGIN;
        self.usable().is_ok_and(|fixtures| left(fixtures).unsigned_abs() < period)
    }
}

impl Endpoints for Probes {
    fn set(&self, service: EchoService, pods: &[EchoPod]) -> Result<(), Box<dyn std::error::Error>> {
        let (Some(set), Ok(fixtures)) = (&self.set, &self.fixtures) else {
            return Err(NoFixtures::NoneMade.into());
        };
        Ok(block_on(set.set_endpoints(fixtures, service, pods))?)
    }
}
