//! A route without its addresses. All routes of one shape share a chain.

use std::net::SocketAddr;

use proxyshift_kernel::ruleset::{Action, Effect, Field, Interface, Rule, Test};
use proxyshift_model::{Client, Handling, PodTraffic, Route};

use crate::keys::{DESTINATION, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    /// In the order of [`Client::ALL`].
    picks: [Pick; 3],
    pub restricted: bool,
    pub sticky: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Pick {
    /// Among these indexes of the frontend's endpoints.
    Forward {
        first: u32,
        count: u32,
        masquerade: bool,
    },
    Reject,
    Drop,
}

impl Shape {
    /// The shape, and the endpoints that its indexes mean.
    pub fn of(route: &Route, masquerade_host: bool) -> (Shape, Vec<SocketAddr>) {
        let mut endpoints: Vec<SocketAddr> = Vec::new();
        let picks = Client::ALL.map(|client| match route.handling(client) {
            Handling::Forward { backends, masquerade } if !backends.is_empty() => {
                let first = endpoints
                    .windows(backends.len())
                    .position(|listed| listed == backends)
                    .unwrap_or_else(|| {
                        endpoints.extend(backends);
                        endpoints.len() - backends.len()
                    });
                Pick::Forward {
                    first: first as u32,
                    count: backends.len() as u32,
                    masquerade: *masquerade || (masquerade_host && client == Client::Host),
                }
            }
            Handling::Drop => Pick::Drop,
            _ => Pick::Reject,
        });
        (
            Shape { picks, restricted: route.allowed_sources.is_some(), sticky: route.affinity.is_some() },
            endpoints,
        )
    }

    pub fn rules(&self, kind: Kind, pods: Option<&PodTraffic>, mark: u32) -> Vec<Rule> {
        let look_up = |role, last| kind.lookup(role, DESTINATION, &[last]);
        let mut rules = Vec::new();
        if self.restricted {
            rules.push(Rule::doing(Action::Drop).unless(Test::InSet(look_up("allowed", Field::Source))));
        }
        let [pod, host, outside] = self.picks;
        let mut cases: Vec<(Option<Test>, Pick)> = Vec::new();
        if pod != outside || pod != host {
            cases.extend(pod_tests(pods).into_iter().map(|test| (Some(test), pod)));
        }
        cases.extend((host != outside).then_some((Some(Test::SourceIsLocal), host)));
        cases.push((None, outside));

        for (test, pick) in cases {
            let rule = |action| test.iter().cloned().fold(Rule::doing(action), Rule::when);
            match pick {
                Pick::Reject => rules.push(rule(Action::Reject)),
                Pick::Drop => rules.push(rule(Action::Drop)),
                Pick::Forward { first, count, masquerade } => {
                    let choice = if self.sticky {
                        Field::SourceHash { count, first }
                    } else {
                        Field::Number { count, first }
                    };
                    // A lookup that finds nothing goes on to the next rule. One that coincides with a change of
                    // its element can, before Linux 6.17, so it is made twice.
                    let remembered = self.sticky.then(|| look_up("clients", Field::Source));
                    let lookups =
                        remembered.into_iter().chain([choice; 2].map(|choice| look_up("endpoints", choice)));
                    let effects =
                        Vec::from_iter(masquerade.then_some(Effect::SetMark { keep: !mark, flip: mark }));
                    rules.extend(
                        lookups
                            .map(|lookup| Rule { effects: effects.clone(), ..rule(Action::DnatMap(lookup)) }),
                    );
                }
            }
        }
        rules
    }
}

fn pod_tests(pods: Option<&PodTraffic>) -> Vec<Test> {
    match pods {
        None => Vec::new(),
        Some(PodTraffic::Sources(networks)) => networks.iter().copied().map(Test::Source).collect(),
        Some(PodTraffic::Interface(name)) => vec![Test::InInterface(Interface::Named(name.clone()))],
        Some(PodTraffic::InterfacePrefix(prefix)) => {
            vec![Test::InInterface(Interface::Prefix(prefix.clone()))]
        }
    }
}
