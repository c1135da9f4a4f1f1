//! The effects that write the standby, and keep it current.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use proxyshift_carry_over as carry_over;
use proxyshift_dataplane::{Assessment, WithRoutes};
use proxyshift_handover::{Copied, Event, Fact};
use proxyshift_kernel::memory;
use proxyshift_model::{Declared, Family, KubeProxy, Mode, counted};
use proxyshift_standby::{self as standby, Keeper, Options, Routes, Shared};
use tokio::task::JoinHandle;

use super::Driver;
use crate::{
    Error,
    api::Reader,
    cautions,
    health::{self, Responder},
    runtime,
};

/// The routes are stored as they change, for whoever takes over after a crash. That may take this share of the time.
const SAVING_SHARE: u32 = 10;
const BETWEEN_SAVES: Duration = Duration::from_millis(500);
/// And a millisecond for each frontend. The standby may be hiding rules that are right meanwhile.
const TO_LIST: Duration = Duration::from_millis(1500);

/// The copy of the old routes, and all that keeps it current.
#[derive(Default)]
pub(super) struct LiveCopy {
    pub standby: Shared,
    has_routes: bool,
    /// Of a handover that has ended.
    last_families: Option<Vec<Family>>,
    keeper: Option<Keeper>,
    has_sought_api: bool,
    api: Option<Reader>,
    watch: Option<JoinHandle<()>>,
    with_ipvs: bool,
    /// By the port of kube-proxy's that each answers for.
    responders: BTreeMap<u16, Responder>,
    next_save: Option<Instant>,
    /// How many sticky clients there were when they were last carried over.
    pub carried_clients: usize,
}

impl LiveCopy {
    pub fn families(&self) -> Option<Vec<Family>> {
        if self.has_routes {
            Some(self.standby.lock().routes().families())
        } else {
            self.last_families.clone()
        }
    }

    fn adopt(&mut self, routes: Routes) -> Result<(), Error> {
        self.standby.lock().adopt(routes)?;
        self.has_routes = true;
        Ok(())
    }

    fn keeper(&mut self) -> Result<&Keeper, Error> {
        let keeper = self.keeper.take().map_or_else(|| Keeper::start(self.standby.clone()), Ok);
        Ok(self.keeper.insert(keeper.map_err(Error::Thread)?))
    }
}

impl Drop for LiveCopy {
    fn drop(&mut self) {
        self.watch.iter().for_each(JoinHandle::abort);
    }
}

impl Driver<'_> {
    pub(super) fn routes(&self) -> Result<Arc<Routes>, Error> {
        self.held.copy.has_routes.then(|| self.held.copy.standby.lock().routes()).ok_or(Error::NoRoutes)
    }

    pub(super) fn load_routes(&mut self, routes: Option<Routes>, is_pending: bool) -> Result<(), Error> {
        self.held.copy.last_families = routes.as_ref().map(Routes::families);
        routes.filter(|_| is_pending).map_or(Ok(()), |routes| self.held.copy.adopt(routes))
    }

    pub(super) fn watch_services(&mut self) -> Result<(), Error> {
        if std::mem::replace(&mut self.held.copy.has_sought_api, true) {
            return Ok(());
        }
        match self.node.host.reader() {
            Err(error) => self.caution(format!(
                "there is no API to follow, so changes to Services wait while no kube-proxy runs ({error})"
            )),
            Ok(reader) => {
                if !self.node.host.api.takes_requests {
                    (self.node.on_event)(Event::Notice(format!("The API is found by {}.", reader.found_by)));
                }
                let watch = reader
                    .rest
                    .clone()
                    .watch_services(reader.viewer.clone(), self.held.copy.keeper()?.listener());
                (self.held.copy.watch, self.held.copy.api) = (Some(runtime::spawn(watch)), Some(reader));
            }
        }
        Ok(())
    }

    /// A watch can stall unnoticed, so only a fresh list may turn the node back. `None` with no API.
    pub(super) fn list_services(&self) -> Option<Result<Declared, Error>> {
        let standby = self.held.copy.standby.lock();
        let reader = self.held.copy.api.as_ref().filter(|_| !standby.api().is_anothers())?;
        let limit = TO_LIST + Duration::from_millis(standby.routes().frontends() as u64);
        drop(standby);
        Some(reader.declared(limit))
    }

    pub(super) fn follow_api(&mut self, follows: bool) {
        let mut standby = self.held.copy.standby.lock();
        standby.follows_api = follows;
        // If that fails, so does the keeper's next try.
        let _ = standby.catch_up();
    }

    /// For what the keeper has done meanwhile.
    pub(super) fn mind_copy(&mut self) {
        if let Some(Err(error)) = self.held.copy.keeper.as_mut().map(Keeper::check) {
            self.tell(Fact::StandbyLost(Error::from(error).into()));
        }
        let (start, mut standby) = (Instant::now(), self.held.copy.standby.lock());
        let is_due = standby.is_serving() && self.held.copy.next_save <= Some(start);
        let unsaved = (is_due && standby.take_unsaved()).then(|| standby.routes());
        let problem = standby.api().problem.clone().filter(|_| standby.is_serving() && standby.follows_api);
        drop(standby);
        if let Some(routes) = unsaved {
            routes.save(&self.node.host.state).unwrap_or_else(|error| self.caution(error));
            self.held.copy.next_save = Some(start + BETWEEN_SAVES.max(SAVING_SHARE * start.elapsed()));
        }
        problem
            .into_iter()
            .for_each(|problem| self.caution(format!("the standby does not follow the API: {problem}")));
    }

    pub(super) fn let_go(&mut self) {
        self.held.copy.next_save = None;
        self.mind_copy();
        self.held.copy.standby.lock().let_go();
        self.held.copy.responders.clear();
    }

    /// No waiver reaches this: without whole rules to copy there can be no standby.
    pub(super) fn copy_rules(&mut self, to: Mode) -> Result<Copied, Error> {
        let observation = self.last_observation();
        let proxy = observation.proxy().ok_or(Error::NoKubeProxy)?;
        // What the rehearsal has freed would otherwise add to this reading's peak.
        memory::release_unused();
        let mut assessment =
            Assessment::read_within(&WithRoutes, &self.node.host.finder.host_root, &observation, &[]);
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
        let (frontends, mut cautions) =
            (routes.frontends(), cautions::foresee(proxy, to, &routes, &foreign_servers));
        self.held.copy.adopt(routes)?;
        let standby = self.held.copy.standby.lock();
        let disputed = Vec::from_iter(standby.api().disputed(&standby.routes()));
        cautions.extend(disputed.first().map(|first| {
            format!(
                "the API disputes {}, which the standby serves as the old rules do, such as {first}",
                counted(disputed.len(), "frontend")
            )
        }));
        Ok(Copied { frontends, foreign_servers, cautions })
    }

    pub(super) fn serve(&mut self, with_ipvs: bool) -> Result<(), Error> {
        let (routes, copy) = (self.routes()?, &mut self.held.copy);
        (copy.with_ipvs, copy.carried_clients) = (with_ipvs, 0);
        copy.keeper()?;
        let mut responders = BTreeMap::new();
        for listener in routes.health.iter().map(|reply| reply.listener) {
            let port = listener.port();
            let responder =
                copy.responders.remove(&port).or_else(|| Responder::start(port, copy.standby.clone()).ok());
            responders.extend(responder.as_ref().map(|responder| (listener, responder.port)));
            copy.responders.extend(responder.map(|responder| (port, responder)));
        }
        let (standby, plain) =
            (copy.standby.clone(), Options { masquerade_host: with_ipvs, ..Options::default() });
        let first = standby.lock().serve(Options { responders, ..plain.clone() });
        let released = match first {
            // Passing them on needs more of the kernel than anything else here.
            Err(error) if !routes.health.is_empty() => {
                let released = standby.lock().serve(plain)?;
                self.caution(format!("health checks go unanswered while kube-proxy restarts ({error})"));
                released
            }
            result => result?,
        };
        self.tell(Fact::Serving(released));
        Ok(())
    }

    pub(super) fn follow(&mut self, then_carry: bool) -> Result<(), Error> {
        let (observation, old) = (self.last_observation(), self.routes()?);
        let Some(proxy) = observation.proxy() else { return Ok(()) };
        let mut assessment = self.assess_for_routes(&observation);
        let Some(next) = self.read_sync(proxy, &mut assessment, &old) else { return Ok(()) };
        let has_news = next.routes().any(|(frontend, _)| old.route(frontend).is_none());
        let has_other_ports = next.health_ports() != old.health_ports();
        drop(old);
        self.held.copy.standby.lock().follow_rules(next)?;
        if !self.held.copy.standby.lock().is_serving() {
            return Ok(());
        }
        if has_other_ports {
            self.serve(self.held.copy.with_ipvs)?;
        }
        if then_carry && has_news { self.carry(&assessment) } else { Ok(()) }
    }

    /// `None` if what was read cannot be used.
    fn read_sync(&mut self, proxy: &KubeProxy, assessment: &mut Assessment, old: &Routes) -> Option<Routes> {
        let (next, health) = (Routes::read(assessment), health::record(proxy));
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
        if old.undo_wipe(&mut next, assessment) {
            self.caution("something has wiped the old rules, and the standby still serves their Services");
        }
        Some(Routes { health, ..next })
    }

    pub(super) fn carry(&mut self, assessment: &Assessment) -> Result<(), Error> {
        let routes = self.routes()?;
        carry_over::keep_addresses(assessment, &routes.health_ports())?;
        self.tell(Fact::Carried(carry_over::carry(&self.node.host.state, assessment, &routes)?));
        Ok(())
    }
}
