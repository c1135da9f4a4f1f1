//! Why a flow changed, from the rules that it met before and after.

use std::collections::BTreeSet;

use ipnet::IpNet;
use proxyshift_dataplane::catalogue;
use proxyshift_kernel::ruleset::{self, Action, Hook, Rule};
use proxyshift_model::{Family, Frontend, Handling, Mode};
use serde::{Serialize, Serializer};

use super::{Trace, trace::Step};
use crate::{ClientKind, Fate, Fates, Flow, Target, plan::Services};

#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub phase: Phase,
    pub effect: Effect,
    pub cause: Cause,
    /// What became of the flow in that phase.
    pub outcome: Fates,
    #[serde(serialize_with = "as_text")]
    pub rule: Option<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// A fix is in place, and the move has not begun.
    Fixed,
    During,
    After,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Closes,
    Opens,
    OtherBackends,
    OtherSource,
    OtherLink,
    /// It fails as before, in another way.
    OtherRefusal,
}

/// In the order in which fixes are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    ForwardFirewall,
    InputFirewall,
    /// Another program's NAT rule and kube-proxy's take their turns differently.
    NatOrder,
    /// The two modes' masquerade settings differ.
    Masquerade,
    NodePortAddresses,
    LoopbackNodePorts,
    /// With no endpoint here under a Local policy, only ipvs mode falls back on other nodes'.
    LocalFallback,
    /// Some releases of nftables mode keep the host from such a Service.
    HostAtLocal,
    /// Only nftables mode guards the Service range.
    ServiceRange,
    /// An earlier mode's rules decided it.
    Residue,
    /// The modes are known to differ so, and no client loses or gains an answer.
    Mode,
    Other,
}

/// What is the same for every flow of a phase.
pub struct Circumstances<'a> {
    pub services: &'a Services,
    pub target: Mode,
    pub service_ranges: &'a [IpNet],
    pub masquerading_differs: bool,
    /// Whether NodePorts begin or cease to answer on this address.
    pub changes_sides: &'a (dyn Fn(std::net::IpAddr) -> bool + Sync),
}

impl Effect {
    /// `None` if the two are the same.
    pub fn between(before: &Fates, after: &Fates, has_multipath: bool) -> Option<Effect> {
        let sources = |outcome: &Fates| {
            let source = |fate: &Fate| {
                if let Fate::Answered { backend, source, .. } = fate {
                    Some((*backend, *source))
                } else {
                    None
                }
            };
            BTreeSet::from_iter(outcome.0.iter().filter_map(source))
        };
        let (old, new) = (before.backends(), after.backends());
        let failures = |outcome: &Fates| {
            Vec::from_iter(outcome.0.iter().filter(|fate| fate.backend().is_none()).cloned())
        };
        Some(match () {
            () if after.fails() && !old.is_subset(&new) => Effect::Closes,
            () if before.fails() && !new.is_subset(&old) => Effect::Opens,
            () if old != new || before.fails() != after.fails() => Effect::OtherBackends,
            () if sources(before) != sources(after) => Effect::OtherSource,
            () if failures(before) != failures(after) => Effect::OtherRefusal,
            () if before != after && !has_multipath => Effect::OtherLink,
            () => return None,
        })
    }

    /// A fate of each side that shows the difference.
    pub fn witnesses<'a>(self, before: &'a Fates, after: &'a Fates) -> Option<(&'a Fate, &'a Fate)> {
        let pick = |own: &'a Fates, other: &'a Fates, fails: bool| {
            own.0.iter().max_by_key(|fate| (fate.backend().is_none() == fails, !other.0.contains(fate)))
        };
        pick(before, after, self == Effect::Opens).zip(pick(after, before, self == Effect::Closes))
    }
}

impl Circumstances<'_> {
    pub fn explain(
        &self,
        flow: &Flow,
        effect: Effect,
        was: &Fates,
        [before, after]: [&Trace; 2],
    ) -> (Cause, Option<Step>) {
        let stop = match effect {
            Effect::OtherRefusal => return (Cause::Mode, None),
            Effect::Opens => before.stop(),
            _ => after.stop(),
        };
        let plane = self
            .services
            .maps
            .iter()
            .map(|(plane, _)| plane)
            .find(|plane| plane.family == Family::of(flow.destination.ip()));
        let with_ipvs = self.target == Mode::Ipvs || plane.is_some_and(|plane| plane.mode == Mode::Ipvs);
        let is_from_host = flow.client.kind == ClientKind::Host;
        let only_in_one = |of_destination, wanted: fn(&Rule) -> bool| {
            let others = |trace| {
                Vec::from_iter(
                    Trace::in_nat(trace, of_destination).filter(|(step, rule)| !step.is_own && wanted(rule)),
                )
            };
            let (old, new) = (others(before), others(after));
            old.iter().chain(&new).find(|one| old.contains(one) != new.contains(one)).map(|(step, _)| *step)
        };
        let own_translation = |trace, of_destination| {
            Trace::in_nat(trace, of_destination)
                .find(|(step, rule)| step.is_own && translates(rule))
                .map(|(step, _)| step)
        };
        // An accept or a return matters only if it kept the packet from kube-proxy's rule.
        let exemption = |of_destination| {
            let sides = [before, after].map(|trace| own_translation(trace, of_destination).is_some());
            let exempted = if sides[0] { after } else { before };
            let exempts = |(step, rule): &(&Step, &Rule)| {
                !step.is_own
                    && (rule.action == Action::Accept
                        || (rule.action == Action::Return && step.chain == step.entry.0))
            };
            let never_met = !exempted.in_nat(of_destination).any(|(step, _)| step.is_own);
            exempted
                .in_nat(of_destination)
                .find(exempts)
                .map(|(step, _)| step)
                .filter(|_| sides[0] != sides[1] && never_met)
        };
        let stale = before.in_nat(true).map(|(step, _)| step).find(|step| {
            catalogue::is_per_service(&step.table, &step.chain)
                && plane.is_some_and(|plane| plane.mode == Mode::Ipvs || plane.nat_table() != step.table)
        });
        let route = match flow.target {
            Target::NodePort => self.services.route(Frontend::node_port(
                Family::of(flow.destination.ip()),
                flow.protocol,
                flow.destination.port(),
            )),
            _ => self.services.route(Frontend::at(flow.destination, flow.protocol)),
        };
        let keeps_source = route.is_some_and(|route| {
            matches!(route.from_outside, Handling::Drop | Handling::Forward { masquerade: false, .. })
        });
        let is_local_policy = keeps_source && matches!(flow.target, Target::External | Target::NodePort);
        let in_range = |address| self.service_ranges.iter().any(|range| range.contains(&address));
        let is_squatter = was.backends().iter().any(|one| in_range(one.ip()))
            || (flow.target == Target::Other && in_range(flow.destination.ip()));
        // ipvs mode masquerades that only for an endpoint which names its node.
        let calls_itself = was
            .0
            .iter()
            .any(|fate| matches!(fate, Fate::Answered { backend, source, .. } if backend.ip() == *source));
        let is_about_fate = matches!(effect, Effect::Closes | Effect::Opens);
        let is_on_the_node = matches!(flow.target, Target::NodePort | Target::HealthCheck);

        let (cause, step) = if let Some(step) = only_in_one(true, translates).or_else(|| exemption(true)) {
            (Cause::NatOrder, Some(step))
        } else if stale.is_some() {
            (Cause::Residue, stale)
        } else if is_on_the_node && is_about_fate && (self.changes_sides)(flow.destination.ip()) {
            (
                if flow.destination.ip().is_loopback() {
                    Cause::LoopbackNodePorts
                } else {
                    Cause::NodePortAddresses
                },
                None,
            )
        } else if let Some(step) = stop.filter(|step| !step.is_own) {
            match step.entry.1.hook {
                Hook::Forward => (Cause::ForwardFirewall, stop),
                Hook::Input => (Cause::InputFirewall, stop),
                _ => (Cause::Other, stop),
            }
        } else if is_about_fate {
            match () {
                () if is_squatter => (Cause::ServiceRange, stop),
                () if is_local_policy && with_ipvs => (Cause::LocalFallback, stop),
                () if is_local_policy && is_from_host => (Cause::HostAtLocal, stop),
                () => (Cause::Other, stop),
            }
        } else if with_ipvs && (is_from_host || calls_itself) {
            (Cause::Mode, None)
        } else if let Some(step) = only_in_one(true, marks).filter(|_| effect != Effect::OtherBackends) {
            (Cause::NatOrder, Some(step))
        } else {
            let masquerade = own_translation(before, false).or(own_translation(after, false));
            let was_first = |trace: &Trace| trace.in_nat(false).any(|(step, _)| step.is_own);
            match only_in_one(false, translates).or_else(|| exemption(false)) {
                _ if self.masquerading_differs
                    && effect == Effect::OtherSource
                    && was_first(before)
                    && was_first(after) =>
                {
                    (Cause::Masquerade, masquerade)
                }
                _ if with_ipvs && is_local_policy && flow.client.kind == ClientKind::Pod => {
                    (Cause::Mode, None)
                }
                Some(step) => (Cause::NatOrder, Some(step)),
                None => (Cause::Other, masquerade),
            }
        };
        (cause, step.cloned())
    }
}

fn translates(rule: &Rule) -> bool {
    use Action::*;
    matches!(rule.action, Dnat { .. } | DnatMap(_) | Redirect | Masquerade | Snat | Unknown(_))
}

fn marks(rule: &Rule) -> bool {
    rule.effects
        .iter()
        .any(|effect| matches!(effect, ruleset::Effect::SetMark { .. } | ruleset::Effect::SetConnmark))
}

fn as_text<S: Serializer>(step: &Option<Step>, serializer: S) -> Result<S::Ok, S::Error> {
    step.as_ref().map(ToString::to_string).serialize(serializer)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a1` is backend a, which sees source 1; `a1'` is the same by another link.
    fn outcome(text: &str) -> Fates {
        let fate = |word: &str| match word.as_bytes() {
            b"dropped" => Fate::Dropped,
            b"rejected" => Fate::Rejected,
            [backend, source, link @ ..] => Fate::Answered {
                backend: ([10, 0, 0, *backend], 80).into(),
                source: [10, 1, 0, *source].into(),
                link: Some(format!("eth{}", link.len())),
            },
            _ => unreachable!(),
        };
        Fates(text.split(' ').map(fate).collect())
    }

    #[test]
    fn each_difference_has_its_effect() {
        for (before, after, expected) in [
            ("a1 b1", "b1 a1", None),
            ("a1", "dropped", Some(Effect::Closes)),
            ("a1 b1", "a1 rejected", Some(Effect::Closes)),
            ("a1 dropped", "b1 dropped", Some(Effect::Closes)),
            ("rejected", "a1", Some(Effect::Opens)),
            ("a1 dropped", "a1 b1", Some(Effect::Opens)),
            ("a1", "b1", Some(Effect::OtherBackends)),
            ("a1", "a1 dropped", Some(Effect::OtherBackends)),
            ("a1 b1", "a1 b2", Some(Effect::OtherSource)),
            ("a1", "a1'", Some(Effect::OtherLink)),
            ("rejected", "dropped", Some(Effect::OtherRefusal)),
        ] {
            assert_eq!(
                Effect::between(&outcome(before), &outcome(after), false),
                expected,
                "{before} to {after}"
            );
        }
        assert_eq!(Effect::between(&outcome("a1"), &outcome("a1'"), true), None);
    }
}
