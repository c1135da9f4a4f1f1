//! The effects that count the node's real traffic.

use std::time::Instant;

use proxyshift_handover::Fact;
use proxyshift_model::{FIXTURES_NAMESPACE, Witness};
use proxyshift_standby::{Counters, Routes};

use super::Driver;
use crate::Error;

const MOST_NAMED: usize = 6;

pub(super) struct Watching {
    counters: Counters,
    began: Instant,
    witness: Witness,
}

impl Driver<'_> {
    pub(super) fn start_witness(&mut self) -> Result<(), Error> {
        if self.held.witness.is_none() {
            let observation = self.last_observation();
            let config = observation.proxy().and_then(|proxy| proxy.config.as_ref());
            let counters = Counters::start(
                &self.assess(&observation),
                config.map_or(&[], |config| &config.cluster_cidrs),
            );
            let counters = counters.map_err(Error::NoWitness)?;
            self.held.witness =
                Some(Watching { counters, began: Instant::now(), witness: Witness::default() });
        }
        Ok(())
    }

    pub(super) fn judge_traffic(&mut self, has_yielded: bool) -> Result<(), Error> {
        let Some(Watching { counters, began, witness }) = &mut self.held.witness else { return Ok(()) };
        let (mut counts, now) = (counters.read().map_err(Error::NoWitness)?, began.elapsed());
        let standby = self.held.copy.standby.lock();
        let (routes, api) = (standby.routes(), standby.api());
        // Our own probes are no real traffic, and some are meant to go unanswered.
        counts.retain(|(frontend, _), _| {
            let claim = api.declared.as_ref().and_then(|declared| declared.claim(frontend));
            claim.is_none_or(|claim| claim.service.split('/').next() != Some(FIXTURES_NAMESPACE))
        });
        drop(standby);
        if has_yielded {
            witness.arrive(&counts, now);
        }
        let (mut traffic, mut suspects) =
            witness.read(&counts, now, |frontend| routes.route(frontend).cloned());
        if !suspects.is_empty() {
            let declared = self.list_services().and_then(Result::ok);
            suspects.retain(|one| {
                declared.as_ref().is_none_or(|all| !one.is_explained_by_api(all.claim(&one.frontend)))
            });
            // With neither the API nor a kube-proxy, any pod may have gone.
            let live = || {
                Routes::read(&mut self.assess(&self.node.host.finder.observe())).unwrap_or_default().into()
            };
            let routes = if declared.is_some() { self.routes()? } else { live() };
            suspects.retain(|one| !one.is_explained_by(routes.route(&one.frontend)));
        }
        traffic.lost = suspects.iter().take(MOST_NAMED).map(ToString::to_string).collect();
        self.tell(Fact::Traffic(traffic));
        Ok(())
    }
}
