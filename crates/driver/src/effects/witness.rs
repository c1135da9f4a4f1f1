//! The effects that count the node's real traffic.

use std::{net::SocketAddr, time::Instant};

use proxyshift_handover::Fact;
use proxyshift_model::{Client, FIXTURES_NAMESPACE, Frontend, Witness};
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
        let is_current = api.declared.is_some() && api.problem.is_none();
        drop(standby);
        if has_yielded {
            witness.arrive(&counts, now);
        }
        let (mut traffic, suspects) =
            witness.read(&counts, now, |frontend, client| backends(&routes, frontend, client));
        // With neither the API nor a kube-proxy, any pod may have gone.
        let live = (!is_current && !suspects.is_empty())
            .then(|| Routes::read(&mut self.assess(&self.node.host.finder.observe())).unwrap_or_default());
        let routes = live.as_ref().unwrap_or(&routes);
        let lost =
            suspects.iter().filter(|one| !one.is_explained_by(&backends(routes, &one.frontend, one.client)));
        traffic.lost = lost.take(MOST_NAMED).map(ToString::to_string).collect();
        self.tell(Fact::Traffic(traffic));
        Ok(())
    }
}

fn backends(routes: &Routes, frontend: &Frontend, client: Client) -> Vec<SocketAddr> {
    routes.route(frontend).map(|route| route.handling(client).backends().to_vec()).unwrap_or_default()
}
