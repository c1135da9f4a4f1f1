//! Whether new rules route as the old ones did, Service by Service.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Client, Declared, Family, Frontend, Handling, Mode, NodePortAddresses, Route, ServiceMap};

/// So many lines of each kind are kept; all are counted.
const MOST_LINES: usize = 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parity {
    pub frontends: usize,
    pub identical: usize,
    /// They differ as the two modes are known to.
    pub expected: usize,
    /// They differ, and the API says that the new rules are right.
    pub changed_meanwhile: usize,
    /// They differ in a way that a changed Service would explain, but no API could be asked.
    pub unconfirmed: usize,
    pub wrong: usize,
    pub warnings: Vec<String>,
    pub failures: Vec<String>,
    /// The new route of each frontend that was objected to.
    #[serde(skip)]
    pub(crate) disputed: BTreeMap<Frontend, Option<Route>>,
    /// Those in which the new rules lack a change that the API has had.
    #[serde(skip)]
    pub trailing: BTreeSet<Family>,
}

/// What is compared, and what helps to judge it.
#[derive(Clone, Copy)]
pub struct Comparison<'a> {
    pub old_mode: Mode,
    pub new_mode: Mode,
    pub declared: Option<&'a Declared>,
    /// Those that the API has been seen to change. kube-proxy may trail in their backends.
    pub changed: &'a BTreeSet<Frontend>,
    /// The operator has accepted that the new mode masquerades differently, or drops under a Local policy.
    pub carry_over_waived: bool,
    /// The comparison before this one. kube-proxy trails the API, so on a busy cluster some backends are
    /// always out of date: they are wrong only if they were then too, and have not moved since.
    pub earlier: Option<&'a Parity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Change {
    /// What endpoints that come and go would do.
    Backends,
    Added,
    Removed,
    /// What only an edit of the Service would do.
    Service,
    /// What only kube-proxy's configuration would do.
    Masquerade,
    /// The modes differ here, and a client that was answered is not any more.
    Closed,
}

impl Comparison<'_> {
    /// With nothing to help.
    pub fn between(old_mode: Mode, new_mode: Mode) -> Comparison<'static> {
        static NONE: BTreeSet<Frontend> = BTreeSet::new();
        Comparison {
            old_mode,
            new_mode,
            declared: None,
            changed: &NONE,
            carry_over_waived: false,
            earlier: None,
        }
    }
}

impl Parity {
    pub fn holds(&self) -> bool {
        self.wrong == 0 && !self.has_nothing_left()
    }

    /// Whatever else changes, the `kubernetes` Service stays.
    pub fn has_nothing_left(&self) -> bool {
        self.unconfirmed > 0 && self.unconfirmed == self.frontends
    }

    /// Adds one IP family.
    pub fn compare(&mut self, old: &ServiceMap, new: &ServiceMap, how: Comparison<'_>) {
        for (frontend, change, detail) in self.sift(old, new, how) {
            let after = new.routes.get(frontend);
            let is_moving = how
                .earlier
                .is_some_and(|earlier| earlier.disputed.get(frontend).map(Option::as_ref) != Some(after));
            match (how.declared.map(|declared| declared.disagreement(frontend, after)), change) {
                (objection, Change::Backends | Change::Added | Change::Removed)
                    if how.changed.contains(frontend) =>
                {
                    self.changed_meanwhile += 1;
                    self.trailing.extend(objection.flatten().map(|_| frontend.family()));
                }
                // The API has no objection to a black hole that the new mode is meant to have.
                (Some(None), Change::Closed) if has_an_old_backend(frontend, old, how) => {
                    self.fail(frontend, after, &detail)
                }
                (Some(None), Change::Masquerade) | (None, Change::Masquerade | Change::Closed) => {
                    self.fail(frontend, after, &detail)
                }
                (Some(None), _) => self.changed_meanwhile += 1,
                (Some(Some(objection)), Change::Backends | Change::Added) if is_moving => {
                    self.changed_meanwhile += 1;
                    self.disputed.insert(*frontend, after.cloned());
                    note(&mut self.warnings, frontend, &format!("it is still changing; {objection}"));
                }
                (Some(Some(objection)), _) => self.fail(frontend, after, &format!("{detail}; {objection}")),
                // An API that has fallen silent has not withdrawn its objection.
                (None, _) if how.earlier.is_some() && !is_moving => self.fail(frontend, after, &detail),
                (None, _) => {
                    self.unconfirmed += 1;
                    note(&mut self.warnings, frontend, &detail);
                }
            }
        }
    }

    /// Adds one IP family, any time after the handover. Services and kube-proxy's configuration may have
    /// changed in every way since, so only the API's `objections` make a difference wrong.
    pub fn compare_later(
        &mut self,
        (old_mode, old): (Mode, &ServiceMap),
        (new_mode, new): (Mode, &ServiceMap),
        objections: Option<&BTreeMap<Frontend, String>>,
    ) {
        let how = Comparison::between(old_mode, new_mode);
        for (frontend, change, detail) in self.sift(old, new, how) {
            match objections.map(|objections| objections.get(frontend)) {
                Some(Some(objection)) => {
                    self.fail(frontend, new.routes.get(frontend), &format!("{detail}; {objection}"))
                }
                Some(None) => self.changed_meanwhile += 1,
                None => self.unconfirmed += 1,
            }
            if objections.is_none() || matches!(change, Change::Masquerade | Change::Closed) {
                note(&mut self.warnings, frontend, &detail);
            }
        }
    }

    /// Counts the frontends that need no judgement, and gives the rest.
    fn sift<'a>(
        &mut self,
        old: &'a ServiceMap,
        new: &'a ServiceMap,
        how: Comparison<'_>,
    ) -> Vec<(&'a Frontend, Change, String)> {
        let mut changes = Vec::new();
        for frontend in old.routes.keys().chain(new.routes.keys()).collect::<BTreeSet<_>>() {
            let (before, after) = (old.routes.get(frontend), new.routes.get(frontend));
            self.frontends += 1;
            if before == after {
                self.identical += 1;
                continue;
            }
            // Only nftables mode lists the NodePorts of a family in which they have no address.
            let is_unreachable = frontend.ip().is_none()
                && [old, new].iter().all(|map| map.node_port_addresses == NodePortAddresses::default())
                && before.is_some() != after.is_some();
            match difference(before, after, how).filter(|_| !is_unreachable) {
                Some((change, detail)) => changes.push((frontend, change, detail)),
                None => self.expected += 1,
            }
        }
        changes
    }

    fn fail(&mut self, frontend: &Frontend, route: Option<&Route>, detail: &str) {
        self.wrong += 1;
        self.disputed.insert(*frontend, route.cloned());
        note(&mut self.failures, frontend, detail);
    }
}

fn note(lines: &mut Vec<String>, frontend: &Frontend, detail: &str) {
    if lines.len() < MOST_LINES {
        lines.push(format!("{frontend}: {detail}"));
    }
}

/// The gravest difference that is not a known one between the two modes.
fn difference(old: Option<&Route>, new: Option<&Route>, how: Comparison<'_>) -> Option<(Change, String)> {
    let (old, new) = match (old, new) {
        (Some(old), Some(new)) => (old, new),
        (Some(_), None) => return Some((Change::Removed, "it is missing".to_owned())),
        (None, _) => return Some((Change::Added, "it is new".to_owned())),
    };
    // Without backends, a mode may leave out the rules for ranges and affinity.
    if !old.backends().is_empty() && !new.backends().is_empty() {
        if old.allowed_sources != new.allowed_sources {
            return Some((Change::Service, "its source ranges differ".to_owned()));
        }
        if old.affinity != new.affinity {
            return Some((Change::Service, "its affinity differs".to_owned()));
        }
    }
    // No setting tells the host from outside clients, as `externalTrafficPolicy: Local` does.
    let is_local = |route: &Route| route.from_host.masquerades() && !route.from_outside.masquerades();
    let is_policy_edit =
        is_local(old) != is_local(new) && old.from_host.masquerades() == new.from_host.masquerades();
    let changes = Client::ALL.into_iter().filter_map(|client| {
        let (before, after) = (old.handling(client), new.handling(client));
        let change = match (before, after) {
            _ if before == after => return None,
            _ if is_known_difference(client, old, new, how) => {
                let closes = !before.backends().is_empty() && after.backends().is_empty();
                // `known-bugs` has told of the releases that drop the host.
                let is_old_bug = client == Client::Host && !involves_ipvs(how);
                let is_accepted = (how.carry_over_waived || is_old_bug) && *after == Handling::Drop;
                (closes && !is_accepted).then_some(Change::Closed)?
            }
            (Handling::Forward { masquerade: then, .. }, Handling::Forward { masquerade: now, .. })
                if then != now
                    && !how.carry_over_waived
                    && !(client == Client::Host && involves_ipvs(how)) =>
            {
                if before.backends() == after.backends() && !is_policy_edit {
                    Change::Masquerade
                } else {
                    Change::Service
                }
            }
            _ if !before.backends().is_empty() && before.backends() == after.backends() => return None,
            (Handling::Forward { .. }, Handling::Drop) => Change::Service,
            _ => Change::Backends,
        };
        Some((change, format!("from {client} it was {before}, and is {after}")))
    });
    changes.max_by_key(|(change, _)| *change as u8)
}

/// If none is left, it is the endpoints' going that has closed the frontend.
fn has_an_old_backend(frontend: &Frontend, old: &ServiceMap, how: Comparison<'_>) -> bool {
    let backends = old.routes.get(frontend).map(Route::backends).unwrap_or_default();
    let claims = how.declared.and_then(|declared| declared.frontends.get(frontend));
    claims
        .into_iter()
        .flatten()
        .flat_map(|claim| &claim.endpoints)
        .any(|endpoint| backends.contains(&endpoint.address))
}

fn involves_ipvs(how: Comparison<'_>) -> bool {
    (how.old_mode == Mode::Ipvs) != (how.new_mode == Mode::Ipvs)
}

fn is_known_difference(client: Client, old: &Route, new: &Route, how: Comparison<'_>) -> bool {
    if involves_ipvs(how) {
        // Under a Local policy, ipvs treats pods and the host like anyone else, and with no local
        // endpoint it falls back to the others.
        let other = if how.old_mode == Mode::Ipvs { new } else { old };
        let is_external_local = other.from_host.masquerades() && !other.from_outside.masquerades();
        return other.from_outside == Handling::Drop || (client != Client::Outside && is_external_local);
    }
    // Before 1.33.6, nftables mode also dropped the node's own clients of such a load balancer.
    let both_drop_outside = old.from_outside == Handling::Drop && new.from_outside == Handling::Drop;
    let dropped_by_nftables =
        |mode, route: &Route| mode == Mode::Nftables && *route.handling(client) == Handling::Drop;
    both_drop_outside && (dropped_by_nftables(how.old_mode, old) || dropped_by_nftables(how.new_mode, new))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DeclaredEndpoint, DeclaredRoute, Protocol};

    /// Pod, host and outside: `a` and `b` are backends, `m` masquerades, `R` rejects and `D` drops.
    fn route(text: &str) -> Route {
        let mut handlings = text.split(' ').map(|word| match word {
            "R" => Handling::Reject,
            "D" => Handling::Drop,
            _ => Handling::Forward {
                backends: word
                    .bytes()
                    .filter(|&letter| letter != b'm')
                    .map(|letter| ([10, 0, 0, letter], 80).into())
                    .collect(),
                masquerade: word.contains('m'),
            },
        });
        let mut next = || handlings.next().unwrap();
        Route {
            from_pod: next(),
            from_host: next(),
            from_outside: next(),
            allowed_sources: None,
            affinity: None,
        }
    }

    fn map(routes: &[&str]) -> ServiceMap {
        ServiceMap {
            routes: routes
                .iter()
                .zip(1..)
                .map(|(text, port)| (Frontend::at(([10, 96, 0, 1], port).into(), Protocol::Tcp), route(text)))
                .collect(),
            ..ServiceMap::default()
        }
    }

    #[test]
    fn backends_that_the_api_disputes_are_wrong_only_while_they_stand_still() {
        let (old, no_services) = (map(&["a am am"]), Declared::default());
        let look = |route: &str, earlier: Option<&Parity>, has_api: bool| {
            let (old_mode, new_mode, declared) =
                (Mode::Iptables, Mode::Nftables, has_api.then_some(&no_services));
            let mut parity = Parity::default();
            parity.compare(
                &old,
                &map(&[route]),
                Comparison { declared, earlier, ..Comparison::between(old_mode, new_mode) },
            );
            parity
        };
        let first = look("b bm bm", None, true);
        assert!(!first.holds());
        for (then, holds) in [("b bm bm", false), ("ab abm abm", true), ("am am am", false)] {
            assert_eq!(look(then, Some(&first), true).holds(), holds, "{then}");
        }
        let moved = look("ab abm abm", Some(&first), true);
        assert!(!look("ab abm abm", Some(&moved), true).holds());
        assert_eq!([None, Some(&first)].map(|earlier| look("b bm bm", earlier, false).wrong), [0, 1]);
    }

    #[test]
    fn backends_that_the_api_has_changed_are_never_wrong() {
        let (old, declared, mut parity) = (map(&["a am am"]), Declared::default(), Parity::default());
        let changed = &old.routes.keys().copied().collect();
        let how = Comparison {
            declared: Some(&declared),
            changed,
            ..Comparison::between(Mode::Iptables, Mode::Nftables)
        };
        parity.compare(&old, &map(&["b bm bm"]), how);
        assert!(parity.holds() && parity.trailing == [Family::V4].into(), "{parity:?}");
        parity.compare(&old, &map(&["am am am"]), how);
        assert!(!parity.holds());
    }

    #[test]
    fn without_an_api_all_but_one_frontend_may_change() {
        for (new, holds) in [
            (&["a a a"][..], true),
            (&["a a a", "R R R", "b b b"], true),
            (&["b b b"; 3], false),
            (&[], false),
        ] {
            let mut parity = Parity::default();
            parity.compare(
                &map(&["a a a"; 3]),
                &map(new),
                Comparison::between(Mode::Iptables, Mode::Nftables),
            );
            assert_eq!(parity.holds(), holds, "{new:?}");
        }
    }

    #[test]
    fn a_frontend_that_falls_silent_needs_the_waiver_or_the_loss_of_its_endpoints() {
        use Mode::*;
        // The API has a Local policy and one endpoint, `b`, on another node.
        let endpoint = DeclaredEndpoint {
            address: ([10, 0, 0, b'b'], 80).into(),
            ready: true,
            on_this_node: Some(false),
        };
        let claim = DeclaredRoute { endpoints: vec![endpoint], local_only: true, ..DeclaredRoute::default() };
        let frontends = map(&["R R R"]).routes.into_keys().map(|frontend| (frontend, vec![claim.clone()]));
        let api = Declared { frontends: frontends.collect() };
        for (old_mode, old, new_mode, new, holds, holds_if_waived) in [
            (Ipvs, "b b b", Nftables, "b bm D", false, true),
            (Ipvs, "b b b", Iptables, "b bm D", false, true),
            (Iptables, "b bm D", Nftables, "b D D", true, true),
            (Iptables, "b bm D", Nftables, "D D D", false, true),
            (Nftables, "b bm D", Ipvs, "R R R", false, false),
            (Ipvs, "a a a", Nftables, "b bm D", true, true),
            (Ipvs, "R R R", Nftables, "D D D", true, true),
            (Nftables, "b bm D", Ipvs, "b b b", true, true),
        ] {
            for (carry_over_waived, expected) in [(false, holds), (true, holds_if_waived)] {
                let how = Comparison {
                    declared: Some(&api),
                    carry_over_waived,
                    ..Comparison::between(old_mode, new_mode)
                };
                let mut parity = Parity::default();
                parity.compare(&map(&[old]), &map(&[new]), how);
                assert_eq!(parity.holds(), expected, "{old} to {new}, waived: {carry_over_waived}");
            }
        }
    }

    fn judged(old_mode: Mode, old: &[&str], new: &[&str]) -> &'static str {
        let mut parity = Parity::default();
        parity.compare(&map(old), &map(new), Comparison::between(old_mode, Mode::Nftables));
        [(parity.wrong, "wrong"), (parity.unconfirmed, "warning"), (parity.expected, "expected"), (1, "same")]
            .iter()
            .find(|(count, _)| *count > 0)
            .unwrap()
            .1
    }

    #[test]
    fn without_an_api_only_what_no_edit_explains_is_wrong() {
        for (old_mode, old, new, expected) in [
            (Mode::Iptables, &["ab abm abm"][..], &["ab abm abm"][..], "same"),
            (Mode::Iptables, &["ab abm abm"], &["a am am"], "warning"),
            (Mode::Iptables, &["ab abm abm"], &["R R R"], "warning"),
            (Mode::Iptables, &[], &["R R R"], "warning"),
            (Mode::Iptables, &["ab abm abm"; 5], &["ab abm abm"; 2], "warning"),
            (Mode::Iptables, &["am am am"], &["a am a"], "warning"),
            (Mode::Iptables, &["a am am"], &["a a a"], "wrong"),
            (Mode::Iptables, &["abm abm abm"], &["ab abm abm"], "wrong"),
            (Mode::Iptables, &["ab abm a"], &["ab abm D"], "warning"),
            (Mode::Iptables, &["b bm D"], &["b D D"], "expected"),
            (Mode::Ipvs, &["a a a"], &["ab abm a"], "expected"),
            (Mode::Ipvs, &["b b b"], &["b bm D"], "wrong"),
            (Mode::Ipvs, &["ab abm ab"], &["ab ab ab"], "expected"),
            (Mode::Ipvs, &["abm abm abm"], &["ab abm abm"], "wrong"),
            (Mode::Ipvs, &["a a a"], &["ab abm b"], "warning"),
        ] {
            assert_eq!(judged(old_mode, old, new), expected, "{old_mode}: {old:?} to {new:?}");
        }
    }
}
