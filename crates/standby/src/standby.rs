//! A copy of the routes that stays current, whether or not it serves.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use proxyshift_dataplane::catalogue::IPVS_LINK;
use proxyshift_kernel::links;
use proxyshift_model::{Family, Frontend, Protocol, Route, ServiceEvent};

use crate::{ApiView, Error, Options, Routes, Tables, affinity, fence::Fence, placements, stuck, tables};

#[derive(Default)]
pub struct Standby {
    routes: Arc<Routes>,
    api: ApiView,
    /// While it is false, the old kube-proxy's rules alone decide.
    pub follows_api: bool,
    /// While it should serve.
    options: Option<Options>,
    tables: Option<Tables>,
    /// Before Linux 5.12 there is none.
    fence: Option<Fence>,
    node_addresses: BTreeSet<IpAddr>,
    /// Those whose flows may lead nowhere now.
    pub(crate) unswept: BTreeSet<Frontend>,
    /// What the old rules had for those that have taken a change from the API.
    overtaken: BTreeMap<Frontend, Option<Route>>,
    is_unsaved: bool,
}

impl Standby {
    pub fn routes(&self) -> Arc<Routes> {
        self.routes.clone()
    }

    pub fn api(&self) -> &ApiView {
        &self.api
    }

    /// Whether the routes have changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        std::mem::take(&mut self.is_unsaved)
    }

    /// Starts from these routes, and writes nothing yet.
    pub fn adopt(&mut self, routes: Routes) -> Result<(), Error> {
        let own = links::read()?.into_iter().filter(|link| link.name != IPVS_LINK);
        self.node_addresses = own.flat_map(|link| link.addresses).map(|address| address.addr()).collect();
        self.routes = Arc::new(Routes { affinity: affinity::merge(routes.affinity), ..routes });
        self.let_go();
        self.follows_api = false;
        self.overtaken.clear();
        self.api.learn(&self.routes, &self.node_addresses);
        self.api.compare(&self.routes);
        Ok(())
    }

    /// Says how many stuck connections it has released.
    pub fn serve(&mut self, options: Options) -> Result<usize, Error> {
        let options = Options { node_addresses: self.node_addresses.clone(), ..options };
        // The table that is replaced may be an earlier process's. Its sticky clients are no reason not to serve.
        let _ = self.note_placements();
        self.tables = None;
        self.tables = Some(Tables::write(&self.routes, options.clone())?);
        self.options = Some(options);
        self.fence = self
            .fence
            .take()
            .filter(|fence| fence.fits(&self.routes))
            .or_else(|| Fence::raise(&self.routes).ok());
        let all = self.routes.routes().map(|(frontend, _)| *frontend).collect();
        stuck::release(&all, |frontend, backend| self.serves(frontend, backend))
    }

    pub fn is_serving(&self) -> bool {
        self.options.is_some()
    }

    /// Leaves the standby's tables as they are from now on.
    pub fn let_go(&mut self) {
        (self.options, self.tables, self.fence) = (None, None, None);
    }

    pub fn withdraw(&mut self) -> Result<(), Error> {
        // Those who first came since affinity was carried over. Nothing that fails for them undoes a move.
        let _ = self.note_placements();
        self.let_go();
        Ok(tables::remove()?)
    }

    /// Takes the clients that the standby has placed into the routes.
    pub fn note_placements(&mut self) -> Result<(), Error> {
        let placed = placements::read(&self.routes)?;
        if !placed.is_empty() {
            let records = &mut Arc::make_mut(&mut self.routes).affinity;
            *records = affinity::merge(records.drain(..).chain(placed));
        }
        Ok(())
    }

    /// Takes a later reading of the old kube-proxy's rules.
    pub fn follow_rules(&mut self, mut next: Routes) -> Result<(), Error> {
        let old = self.routes();
        self.api.compare(&next);
        // A sync from before the API's change must not undo it.
        self.overtaken.retain(|frontend, then| {
            next.route(frontend) == then.as_ref() && self.api.changed.contains(frontend)
        });
        self.overtaken.keys().for_each(|frontend| next.set(*frontend, old.route(frontend).cloned()));
        let all = old.routes().chain(next.routes()).map(|(frontend, _)| *frontend);
        let before = self.before(all.map(|frontend| (frontend, next.route(&frontend))));
        let is_alike = self.routes.has_the_frame_of(&next);
        // The old rules have seen no client since the standby began to serve.
        let affinity = affinity::merge(next.affinity.iter().chain(&self.routes.affinity).copied());
        self.routes = Arc::new(Routes { affinity, ..next });
        self.tables.take_if(|_| !is_alike);
        self.write(&before)
    }

    pub(crate) fn hear(&mut self, event: ServiceEvent) {
        self.api.hear(event, &self.routes, &self.node_addresses);
    }

    /// Writes the API's changes, and the whole standby if something has flushed it.
    pub fn catch_up(&mut self) -> Result<(), Error> {
        let due = if self.follows_api { self.api.take_due(&self.routes) } else { Vec::new() };
        // A terminating pod leaves with no change to the route.
        self.unswept
            .extend(due.iter().map(|(frontend, _)| *frontend).filter(|one| one.protocol == Protocol::Udp));
        let before = self.before(due.iter().map(|(frontend, route)| (*frontend, route.as_ref())));
        for (frontend, route) in due.into_iter().filter(|(frontend, _)| before.contains_key(frontend)) {
            self.overtaken.entry(frontend).or_insert_with(|| before[&frontend].clone());
            Arc::make_mut(&mut self.routes).set(frontend, route);
        }
        self.write(&before)
    }

    /// What the frontends that are about to change are now. Their clients are noted first, and so stay.
    fn before<'a>(
        &mut self,
        next: impl Iterator<Item = (Frontend, Option<&'a Route>)>,
    ) -> BTreeMap<Frontend, Option<Route>> {
        let changing = next.filter(|(frontend, route)| self.routes.route(frontend) != *route);
        let before = BTreeMap::from_iter(
            changing.map(|(frontend, _)| (frontend, self.routes.route(&frontend).cloned())),
        );
        if before.values().flatten().any(|route| route.affinity.is_some()) {
            // A client that changes its pod is better than one that keeps a dead one.
            let _ = self.note_placements();
        }
        before
    }

    fn write(&mut self, before: &BTreeMap<Frontend, Option<Route>>) -> Result<(), Error> {
        self.is_unsaved |= !before.is_empty();
        let Some(options) = &self.options else { return Ok(()) };
        if self.fence.take_if(|fence| fence.follow(&self.routes, before.keys()).is_err()).is_some() {
            self.fence = Fence::raise(&self.routes).ok();
        }
        let is_written = self.tables.as_mut().is_some_and(|tables| {
            tables.change(&self.routes, before).is_ok() && tables.exist(&self.routes).unwrap_or(false)
        });
        if !is_written {
            return self.serve(options.clone()).map(drop);
        }
        let may_stick = |(frontend, old): &(&Frontend, &Option<Route>)| {
            frontend.protocol == Protocol::Udp || old.is_none()
        };
        self.unswept.extend(before.iter().filter(may_stick).map(|(frontend, _)| *frontend));
        Ok(())
    }

    /// Whether a flow may stay with this backend. A terminating pod keeps its flows while it serves.
    pub(crate) fn serves(&self, frontend: &Frontend, backend: SocketAddr) -> bool {
        let claim = self.api.current().and_then(|declared| declared.claim(frontend));
        let is_declared =
            || claim.is_some_and(|claim| claim.endpoints.iter().any(|one| one.address == backend));
        !self.is_serving()
            || self
                .routes
                .route(frontend)
                .is_some_and(|route| route.backends().contains(&backend) || is_declared())
    }

    /// How many ready endpoints the Service with this health-check port has here, while the API decides.
    pub fn local_endpoints(&self, check: SocketAddr) -> Option<usize> {
        let all = self.api.current().filter(|_| self.follows_api)?.frontends.iter();
        let mut claims = all
            .filter(|(frontend, _)| frontend.family() == Family::of(check.ip()))
            .flat_map(|(_, claims)| claims);
        let Some(claim) = claims.find(|claim| claim.health_check_port == Some(check.port())) else {
            return Some(0);
        };
        claim.endpoints.iter().filter(|one| one.ready).map(|one| one.on_this_node.map(usize::from)).sum()
    }
}
