//! The effects that write the standby, and keep it current.

use std::{collections::BTreeSet, sync::Arc};

use proxyshift_carry_over as carry_over;
use proxyshift_dataplane::Assessment;
use proxyshift_handover::{Copied, Fact};
use proxyshift_model::{Frontend, KubeProxy, Mode};
use proxyshift_standby::{self as standby, Health, Keeper, Options, Routes, affinity, stuck};

use super::Driver;
use crate::{Error, cautions, health};

impl Driver<'_> {
    /// No waiver reaches this: without whole rules to copy there can be no standby.
    pub(super) fn copy_rules(&mut self, to: Mode) -> Result<Copied, Error> {
        let observation = self.last_observation();
        let proxy = observation.proxy().ok_or(Error::NoKubeProxy)?;
        let mut assessment = Assessment::read(&self.node.host.finder.host_root, &observation, &[]);
        if let Some(problem) = assessment.problems.first() {
            return Err(standby::Error::Unread(problem.clone()).into());
        }
        assessment
            .live
            .as_ref()
            .filter(|live| !live.synced.is_empty())
            .ok_or(Error::NotSynced(proxy.mode))?;
        let routes = Routes { health: health::record(proxy), ..Routes::read(&mut assessment)? };
        let others = assessment.virtual_servers().filter(|(_, own)| !own);
        let foreign_servers = Vec::from_iter(others.map(|(server, _)| server.clone()));
        let (frontends, cautions) =
            (routes.frontends(), cautions::foresee(proxy, to, &routes, &foreign_servers));
        self.held.routes = Some(Arc::new(routes));
        Ok(Copied { frontends, foreign_servers, cautions })
    }

    pub(super) fn serve(&mut self, with_ipvs: bool) -> Result<(), Error> {
        self.held.with_ipvs = with_ipvs;
        let routes = self.write_standby()?;
        self.tell(Fact::Serving(stuck::release_all(&routes)?));
        Ok(())
    }

    fn write_standby(&mut self) -> Result<Arc<Routes>, Error> {
        let routes = self.routes()?;
        self.held.keeper = None;
        self.held.responder = self.held.responder.take().or_else(|| health::Responder::start().ok());
        let responder = self.held.responder.as_ref().filter(|_| !routes.health.is_empty());
        responder.inspect(|responder| responder.set(&routes.health));
        let mut options = Options {
            affinity: routes.affinity.clone(),
            health: responder
                .map(|responder| Health { ports: routes.health_ports(), responder: responder.port }),
            precedence: routes.precedence.clone(),
            masquerade_host: self.held.with_ipvs,
        };
        match standby::serve(&routes.maps, &options) {
            // The redirect needs two modules that nothing else here does.
            Err(error) if options.health.take().is_some() => {
                standby::serve(&routes.maps, &options)?;
                self.caution(format!("health checks go unanswered while kube-proxy restarts ({error})"));
            }
            result => result?,
        }
        self.held.keeper = Some(Keeper::start(routes.clone(), options).map_err(Error::Thread)?);
        Ok(routes)
    }

    pub(super) fn follow(&mut self, then_carry: bool) -> Result<(), Error> {
        let (observation, old) = (self.last_observation(), self.routes()?);
        let Some(proxy) = observation.proxy() else { return Ok(()) };
        let mut assessment = self.assess(&observation);
        let Some(next) = self.read_sync(proxy, &mut assessment, &old).map(Arc::new) else { return Ok(()) };
        self.held.responder.iter().for_each(|responder| responder.set(&next.health));
        self.held.routes = Some(next.clone());
        next.save(&self.node.host.state).unwrap_or_else(|error| self.caution(error));
        if self.held.keeper.is_none() || (next.maps == old.maps && next.precedence == old.precedence) {
            return Ok(());
        }
        let was_flushed = !next.is_in_kernel()?;
        self.write_standby()?;
        let all = old.routes().chain(next.routes()).map(|(frontend, _)| *frontend);
        let changed: BTreeSet<Frontend> =
            all.filter(|one| was_flushed || old.route(one) != next.route(one)).collect();
        stuck::release(&next, &changed)?;
        if then_carry { self.carry(&assessment) } else { Ok(()) }
    }

    /// `None` if what was read cannot be used.
    fn read_sync(&mut self, proxy: &KubeProxy, assessment: &mut Assessment, old: &Routes) -> Option<Routes> {
        let next = Routes::read(assessment);
        // It counts only if no successor can have been wiping the rules meanwhile.
        let is_same = |now: &KubeProxy| (now.mode, now.process_id()) == (proxy.mode, proxy.process_id());
        let is_whole = assessment
            .live
            .as_ref()
            .is_some_and(|live| old.families().iter().all(|one| live.synced.contains(one)));
        (is_whole && self.node.host.finder.observe().proxy().is_some_and(is_same)).then_some(())?;
        // A rule that is not understood stays so until the next sync. A reading that failed is tried again.
        if matches!(next, Ok(_) | Err(standby::Error::NotUnderstood(_))) {
            self.tell(Fact::Followed { sync: proxy.sync.latest(), process: proxy.process_id() });
        }
        let mut next = next.map_err(|error| self.caution(error)).ok()?;
        if old.undo_mass_deletion(&mut next) {
            self.caution(
                "the old rules have lost most of their Services at once, and the standby still serves those",
            );
        }
        next.affinity = affinity::merge(old.affinity.iter().chain(&next.affinity).copied());
        Some(Routes { health: health::record(proxy), ..next })
    }

    pub(super) fn carry(&mut self, assessment: &Assessment) -> Result<(), Error> {
        let routes = self.routes()?;
        carry_over::keep_addresses(assessment, &routes.health_ports())?;
        self.tell(Fact::Carried(carry_over::carry(&self.node.host.state, assessment, &routes)?));
        Ok(())
    }
}
