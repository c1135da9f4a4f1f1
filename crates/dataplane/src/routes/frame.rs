//! The chains that are the same whatever the Services. A map says nothing about them, and so they
//! must be as kube-proxy writes them.

use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, ChainKind, CtStates, Effect, Hook, Match, Rule, Table, Test},
};
use proxyshift_model::{Mode, printable};

use super::{
    Decoded,
    shapes::{MARK_CHAINS, changes_nothing, effects},
};
use crate::{Plane, catalogue};

/// Notes what is unexpected, and the mark that is masqueraded on.
pub(super) fn check(snapshot: &Snapshot, plane: Plane, decoded: &mut Decoded) {
    let Some(nat) = snapshot.table(&plane.nat_table()) else { return };
    let mut frame = Frame { snapshot, plane, decoded };
    frame.masquerading(nat);
    if plane.mode == Mode::Nftables {
        return frame.base_chains(nat);
    }
    for (chain, target) in
        [("PREROUTING", "KUBE-SERVICES"), ("OUTPUT", "KUBE-SERVICES"), ("POSTROUTING", "KUBE-POSTROUTING")]
    {
        // The other rules of a built-in chain are not kube-proxy's, and stay.
        if !nat.rules(chain).iter().any(|rule| is_plain_jump(rule, target)) {
            frame.lacks(chain, &format!("its jump to {target}"));
        }
    }
    let Some(filter) = snapshot.table(&plane.filter_table()) else { return };
    let health_checks = if plane.mode == Mode::Ipvs { "KUBE-NODE-PORT" } else { "KUBE-NODEPORTS" };
    for chain in ["KUBE-FORWARD", health_checks] {
        frame.each(filter, chain, |rule| match (&rule.action, &rule.matches[..]) {
            (Action::Drop, [Match { negated: false, test }]) => *test == Test::CtState(CtStates::INVALID),
            (action, _) => *action == Action::Accept,
        });
    }
    if plane.mode == Mode::Ipvs {
        frame.ipvs_filters(filter);
    }
}

struct Frame<'a> {
    snapshot: &'a Snapshot,
    plane: Plane,
    decoded: &'a mut Decoded,
}

impl Frame<'_> {
    fn each(&mut self, table: &Table, chain: &str, is_expected: impl Fn(&Rule) -> bool) {
        for rule in table.rules(chain).iter().filter(|rule| !is_expected(rule)) {
            self.decoded.note_unknown(chain, rule);
        }
    }

    fn lacks(&mut self, chain: &str, what: &str) {
        self.decoded.not_understood.insert(format!("chain {}, which lacks {what}", printable(chain)));
    }

    fn base_chains(&mut self, table: &Table) {
        let mut hooked = Vec::new();
        for (chain, base) in table.hooked() {
            if base.drops_by_default {
                self.lacks(chain, "the policy accept");
            }
            if base.kind == ChainKind::Nat {
                let target = if base.hook == Hook::Postrouting { "masquerading" } else { "services" };
                self.each(table, chain, |rule| base.hook != Hook::Input && is_plain_jump(rule, target));
                hooked.extend(table.rules(chain).first().map(|_| base.hook));
            }
        }
        for (hook, chain) in [
            (Hook::Prerouting, "nat-prerouting"),
            (Hook::Output, "nat-output"),
            (Hook::Postrouting, "nat-postrouting"),
        ] {
            if !hooked.contains(&hook) {
                self.lacks(chain, "its hook or its jump");
            }
        }
    }

    fn masquerading(&mut self, nat: &Table) {
        let chain = if self.plane.mode == Mode::Nftables { "masquerading" } else { "KUBE-POSTROUTING" };
        let rules: Vec<&Rule> = nat.rules(chain).iter().filter(|rule| !self.is_hairpin(rule)).collect();
        let mark = rules.iter().flat_map(|rule| &rule.matches).find_map(|condition| match condition.test {
            Test::Mark { mask, .. } => Some(mask),
            _ => None,
        });
        self.decoded.map.masquerade_mark = mark;
        let Some(mark) = mark.filter(|mark| mark.is_power_of_two()) else {
            return self.lacks(chain, "a test of the masquerade bit");
        };
        // Whether it is for marked or unmarked packets, whether it clears the mark, and its action.
        let outline = |rule: &Rule| {
            let marked = match rule.matches[..] {
                [] => None,
                [Match { negated, test: Test::Mark { value, mask } }] if mask == mark => {
                    Some((value == mark) != negated)
                }
                _ => return None,
            };
            let clears = effects(rule).all(|effect| *effect == Effect::SetMark { keep: !0, flip: mark });
            clears.then(|| (marked, !changes_nothing(rule), rule.action.clone()))
        };
        let layouts: [&[_]; 2] = [
            &[
                (Some(false), false, Action::Return),
                (None, true, Action::Continue),
                (None, false, Action::Masquerade),
            ],
            &[(Some(true), true, Action::Masquerade)],
        ];
        let outlines: Option<Vec<_>> = rules.iter().map(|rule| outline(rule)).collect();
        if !outlines.is_some_and(|outlines| layouts.contains(&&outlines[..])) {
            let is_known = |rule| outline(rule).is_some_and(|own| layouts.concat().contains(&own));
            match rules.iter().find(|rule| !is_known(rule)) {
                Some(rule) => self.decoded.note_unknown(chain, rule),
                None => self.lacks(chain, "its usual order"),
            }
        }
        let sets = Effect::SetMark { keep: !mark, flip: mark };
        for chain in MARK_CHAINS {
            self.each(nat, chain, |rule| {
                rule.matches.is_empty() && rule.action == Action::Continue && effects(rule).eq([&sets])
            });
        }
    }

    /// How ipvs mode, and nftables mode from 1.36, masquerade a backend that calls itself.
    fn is_hairpin(&self, rule: &Rule) -> bool {
        let is_for_hairpins = match &rule.matches[..] {
            [
                Match { negated: false, test: Test::CtState(CtStates::DNAT) },
                Match { negated: false, test: Test::InSet(lookup) },
            ] => lookup.set == "hairpin-connections",
            [only] => self.is_in(only, &["LOOP-BACK"]),
            _ => false,
        };
        is_for_hairpins && rule.action == Action::Masquerade && changes_nothing(rule)
    }

    fn is_in(&self, condition: &Match, roles: &[&str]) -> bool {
        let Match { negated: false, test: Test::IpSet { index, .. } } = condition else { return false };
        let name = self.snapshot.ipset_at(*index).map(|set| &set.name);
        roles.iter().any(|role| name == Some(&catalogue::ipset_name(self.plane.family, role)))
    }

    /// Source ranges and closed addresses are read from the ipsets, on trust that these rules apply them.
    fn ipvs_filters(&mut self, filter: &Table) {
        const RANGES: &str = "KUBE-SOURCE-RANGES-FIREWALL";
        let ranges = ["LOAD-BALANCER-SOURCE-CIDR", "LOAD-BALANCER-SOURCE-IP"];
        for chain in ["KUBE-PROXY-FIREWALL", RANGES, "KUBE-IPVS-FILTER", "KUBE-IPVS-OUT-FILTER"] {
            for rule in filter.rules(chain) {
                let is_expected = match (chain, &rule.action, &rule.matches[..]) {
                    ("KUBE-PROXY-FIREWALL", Action::Jump(target), [only]) => {
                        target == RANGES && self.is_in(only, &["LOAD-BALANCER-FW"])
                    }
                    (RANGES, Action::Return, [only]) => self.is_in(only, &ranges),
                    (RANGES, Action::Drop, []) => filter.rules(chain).last() == Some(rule),
                    ("KUBE-IPVS-FILTER", Action::Return, [only]) => matches!(only.test, Test::IpSet { .. }),
                    ("KUBE-IPVS-FILTER", Action::Reject, [new, closed]) => {
                        new.test == Test::CtState(CtStates::NEW) && self.is_in(closed, &["IPVS-IPS"])
                    }
                    // Keeps out the host, which sends from the address of a load balancer that is closed to it.
                    ("KUBE-IPVS-OUT-FILTER", Action::Drop, [source, ipvs]) => {
                        matches!(&ipvs.test, Test::Unknown(name) if name == "ipvs")
                            && self.is_restricted(source)
                    }
                    _ => false,
                };
                if !is_expected {
                    self.decoded.note_unknown(chain, rule);
                }
            }
        }
    }

    fn is_restricted(&self, condition: &Match) -> bool {
        let Match { negated: false, test: Test::Source(source) } = condition else { return false };
        let set = self.snapshot.ipset(&catalogue::ipset_name(self.plane.family, "LOAD-BALANCER-FW"));
        set.is_some_and(|set| {
            set.members().iter().any(|member| member.address.map(Into::into) == Some(*source))
        })
    }
}

fn is_plain_jump(rule: &Rule, chain: &str) -> bool {
    matches!(&rule.action, Action::Jump(target) if target == chain)
        && rule.matches.is_empty()
        && changes_nothing(rule)
}
