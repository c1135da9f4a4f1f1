//! What the API has, and which frontends it has changed since the old rules last agreed with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use proxyshift_model::{Declared, Family, Frontend, Predictor, Route, ServiceEvent};

use crate::Routes;

#[derive(Default)]
pub struct ApiView {
    /// `None` until the first list.
    pub declared: Option<Declared>,
    pub changed: BTreeSet<Frontend>,
    /// Those of `changed` that the standby has yet to take.
    due: BTreeSet<Frontend>,
    predictors: BTreeMap<Family, Predictor>,
    /// Why its changes do not arrive.
    pub problem: Option<String>,
    is_anothers: bool,
}

impl ApiView {
    pub(crate) fn hear(&mut self, event: ServiceEvent, routes: &Routes, node_addresses: &BTreeSet<IpAddr>) {
        let changed: Vec<Frontend> = match (event, &mut self.declared) {
            _ if self.is_anothers => return,
            (ServiceEvent::Lost(why), _) => return self.problem = Some(why),
            (ServiceEvent::Changed { .. }, None) => return,
            (ServiceEvent::Changed { before, now }, Some(declared)) => {
                declared.withdraw(&before);
                let gone = before.iter().filter(|claim| !now.contains(claim));
                let changed = gone
                    .chain(now.iter().filter(|claim| !before.contains(claim)))
                    .map(|claim| claim.0)
                    .collect();
                declared.add(now);
                changed
            }
            (ServiceEvent::Listed(now), known) => {
                let before = known.take();
                let is_changed = |frontend: &&Frontend| match &before {
                    Some(before) => before.claim(frontend) != now.claim(frontend),
                    // What happened between the copy and this first list cannot be told.
                    None => {
                        routes.map(frontend.family()).is_some()
                            && now.disagreement(frontend, routes.route(frontend)).is_some()
                    }
                };
                let earlier = before.iter().flat_map(|before| before.frontends.keys());
                let all =
                    now.frontends.keys().chain(earlier).chain(routes.routes().map(|(frontend, _)| frontend));
                let changed = all.filter(is_changed).copied().collect();
                (self.declared, self.problem) = (Some(now), None);
                if before.is_none() {
                    self.learn(routes, node_addresses);
                }
                changed
            }
        };
        self.changed.extend(changed.iter().filter(|_| !self.is_anothers));
        self.due.extend(changed);
    }

    /// For a first copy of the rules. An operator's `KUBECONFIG` may lead to another cluster.
    pub(crate) fn learn(&mut self, routes: &Routes, node_addresses: &BTreeSet<IpAddr>) {
        let Some(declared) = &self.declared else { return };
        let mut answered = routes.routes().filter(|(_, route)| !route.backends().is_empty()).peekable();
        if answered.peek().is_some()
            && answered.all(|(frontend, route)| declared.disagreement(frontend, Some(route)).is_some())
        {
            let problem = Some(
                "no Service there is as this node routes it, so it is taken for another cluster's".into(),
            );
            return *self = ApiView { problem, is_anothers: true, ..ApiView::default() };
        }
        let learnt = routes.maps.iter().map(|(plane, map)| {
            (plane.family, Predictor::learn(plane.mode, map, declared, node_addresses.clone()))
        });
        self.predictors = learnt.collect();
    }

    /// `None` while changes may be missing from it.
    pub fn current(&self) -> Option<&Declared> {
        self.declared.as_ref().filter(|_| self.problem.is_none())
    }

    pub fn is_anothers(&self) -> bool {
        self.is_anothers
    }

    /// Forgets the changes that the old rules have caught up with. The rest are due again.
    pub(crate) fn compare(&mut self, routes: &Routes) {
        let is_ahead = |frontend: &Frontend| {
            self.route(frontend, routes).is_some_and(|route| route.as_ref() != routes.route(frontend))
        };
        self.changed = self.changed.iter().copied().filter(is_ahead).collect();
        self.due.clone_from(&self.changed);
    }

    /// What each frontend that is due should be.
    pub(crate) fn take_due(&mut self, routes: &Routes) -> Vec<(Frontend, Option<Route>)> {
        // The old rules may have gone on since the watch broke.
        let due = if self.problem.is_none() { std::mem::take(&mut self.due) } else { BTreeSet::new() };
        due.into_iter().filter_map(|frontend| Some((frontend, self.route(&frontend, routes)?))).collect()
    }

    /// Those that the old rules route otherwise than the API has it, though it has not changed them.
    pub fn disputed<'a>(&'a self, routes: &'a Routes) -> impl Iterator<Item = String> {
        let unchanged = routes.routes().filter(|(frontend, _)| !self.changed.contains(frontend));
        unchanged.filter_map(|(frontend, route)| {
            Some(format!("{frontend}: {}", self.declared.as_ref()?.disagreement(frontend, Some(route))?))
        })
    }

    /// `None` if that cannot be told, and `Some(None)` if there is no such frontend.
    fn route(&self, frontend: &Frontend, routes: &Routes) -> Option<Option<Route>> {
        let (predictor, claim) =
            (self.predictors.get(&frontend.family())?, self.declared.as_ref()?.claim(frontend));
        Some(claim.map(|claim| predictor.route(frontend, claim, routes.route(frontend))))
    }
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use proxyshift_dataplane::Plane;
    use proxyshift_model::{Backend, Claims, DeclaredEndpoint, DeclaredRoute, Mode, Protocol, ServiceMap};

    use super::*;

    /// A word is a Service: its one-letter name, and its one pod's.
    fn claims(services: &str) -> Claims {
        let address = |letter: u8| SocketAddr::from(([10, 0, 0, 1], letter.into()));
        let claim = |word: &str| {
            let endpoints = vec![DeclaredEndpoint {
                address: address(word.as_bytes()[1]),
                ready: true,
                on_this_node: None,
            }];
            (
                Frontend::at(address(word.as_bytes()[0]), Protocol::Tcp),
                DeclaredRoute { service: word[..1].into(), endpoints, ..Default::default() },
            )
        };
        services.split_whitespace().map(claim).collect()
    }

    fn rules(services: &str) -> Routes {
        let predictor =
            Predictor::learn(Mode::Iptables, &ServiceMap::default(), &Declared::default(), [].into());
        let routes = claims(services)
            .into_iter()
            .map(|(at, claim)| (at, predictor.route(&at, &claim, None)))
            .collect();
        let plane = Plane { mode: Mode::Iptables, backend: Backend::Nft, family: Family::V4 };
        Routes { maps: vec![(plane, ServiceMap { routes, ..ServiceMap::default() })], ..Routes::default() }
    }

    /// `list …` and `A > B` come from the API, and `copy …` and `sync …` from kube-proxy's rules.
    fn due(script: &str) -> String {
        let (mut view, mut routes, own) = (ApiView::default(), Routes::default(), BTreeSet::new());
        for line in script.split(", ") {
            match (line.split_once(' ').unwrap(), line.split_once('>')) {
                (("list", services), _) => {
                    let mut declared = Declared::default();
                    declared.add(claims(services));
                    view.hear(ServiceEvent::Listed(declared), &routes, &own)
                }
                (("lost", why), _) => view.hear(ServiceEvent::Lost(why.into()), &routes, &own),
                (_, Some((before, now))) => view.hear(
                    ServiceEvent::Changed { before: claims(before), now: claims(now) },
                    &routes,
                    &own,
                ),
                ((verb, services), _) => {
                    routes = rules(services);
                    (verb == "copy").then(|| view.learn(&routes, &own));
                    view.compare(&routes);
                }
            }
        }
        let letter = |port: u16| char::from(port as u8);
        let word = |(frontend, route): (Frontend, Option<Route>)| {
            format!(
                "{}{}",
                letter(frontend.port),
                route.map_or('-', |route| letter(route.from_pod.backends()[0].port()))
            )
        };
        Vec::from_iter(view.take_due(&routes).into_iter().map(word)).join(" ")
    }

    #[test]
    fn only_what_the_api_has_changed_and_the_rules_lack_is_due() {
        for (script, expected) in [
            ("list Kk Aa, copy Kk Aa, Aa > Ab,  > Cc", "Ab Cc"),
            ("list Kk Aa, copy Kk Aa, Aa > ", "A-"),
            ("list Kk Aa, Aa > Ab, copy Kk Aa", "Ab"),
            ("list Kk Aa, copy Kk Aa, Aa > Ab, sync Kk Ab", ""),
            ("list Kk Aa, copy Kk Aa, Aa > Ab, Ab > Ac, sync Kk Ab", "Ac"),
            ("list Kk Aa, copy Kk Aa, Aa > Ab, lost it, sync Kk Ac", ""),
            ("list Kk Aa, copy Kk Aa, Aa > Ab, lost it, sync Kk Ac, list Kk Ad", "Ad"),
            // What differed from the start stays, unless the API came too late to tell.
            ("list Kk Aa, copy Kk Ab Cc", ""),
            ("copy Kk Ab Cc, list Kk Aa", "Aa C-"),
            ("list Kk Aa Bb, copy Kk Aa Bb, list Kk Ac", "Ac B-"),
            // Another cluster.
            ("list Kx Aa, copy Kk Bb, Aa > Ab", ""),
            ("copy Kk Bb, list Kx Aa", ""),
        ] {
            assert_eq!(due(script), expected, "{script}");
        }
    }
}
