//! The kinds of rule that kube-proxy writes on a frontend's way. A [`Route`](proxyshift_model::Route) can
//! hold the meaning of these, and of no other.

use proxyshift_kernel::ruleset::{Action, CtStates, Effect, Field, Match, Rule, Table, Test};

use crate::catalogue;

pub(super) const MARK_CHAINS: [&str; 2] = ["KUBE-MARK-MASQ", "mark-for-masquerade"];

fn is_any(chain: &str, prefixes: [&str; 2]) -> bool {
    prefixes.iter().any(|prefix| chain.starts_with(prefix))
}

/// In the layout proposed for 1.38, all ClusterIPs with N endpoints share the chain `dispatch-N`.
pub(super) fn is_shared(chain: &str) -> bool {
    chain.strip_prefix("dispatch-").is_some_and(|count| count.parse::<u32>().is_ok())
}

pub(super) fn effects(rule: &Rule) -> impl Iterator<Item = &Effect> {
    rule.effects.iter().filter(|effect| !matches!(effect, Effect::Observe | Effect::Nfacct(_)))
}

pub(super) fn changes_nothing(rule: &Rule) -> bool {
    effects(rule).next().is_none()
}

/// Whether nothing is negated, and every test is `allowed`.
pub(super) fn tests_only(rule: &Rule, allowed: impl Fn(&Test) -> bool) -> bool {
    rule.matches.iter().all(|condition| !condition.negated && allowed(&condition.test))
}

/// A rule that picks out a frontend asks nothing about the client.
pub(super) fn picks_frontend(rule: &Rule) -> bool {
    changes_nothing(rule)
        && tests_only(rule, |test| match test {
            Test::Destination(_) | Test::Protocol(_) | Test::DestinationPort(_) => true,
            _ => matches!(test, Test::DestinationIsLocal | Test::CtState(CtStates::NEW)),
        })
}

pub(super) fn only_marks(rule: &Rule) -> bool {
    let goes_on = match &rule.action {
        Action::Jump(target) => MARK_CHAINS.contains(&&**target),
        action => *action == Action::Continue,
    };
    goes_on && effects(rule).all(|effect| matches!(effect, Effect::SetMark { .. }))
}

/// How long a client is remembered, if this test looks for a remembered client.
pub(super) fn affinity(table: &Table, test: &Test) -> Option<u32> {
    match test {
        Test::Recent { seconds, .. } => Some(*seconds),
        Test::InSet(lookup) if lookup.key == [Field::Source] => {
            table.sets.get(&lookup.set)?.timeout?.as_secs().try_into().ok()
        }
        _ => None,
    }
}

/// For a rule in a per-Service chain, apart from those for source ranges.
pub(super) fn belongs_in(table: &Table, chain: &str, rule: &Rule) -> bool {
    let is_unconditional = |rule: &Rule| tests_only(rule, |test| matches!(test, Test::Protocol(_)));
    match &rule.action {
        _ if is_any(chain, ["KUBE-FW-", "firewall-"]) => {
            rule.action == Action::Continue && changes_nothing(rule)
        }
        _ if only_marks(rule) => true,
        Action::Continue | Action::Dnat { .. } | Action::DnatMap(_) | Action::VerdictMap(_) => {
            is_unconditional(rule)
        }
        Action::Reject => chain == "reject-chain" && rule.matches.is_empty(),
        Action::Jump(target) | Action::Goto(target) => {
            if !catalogue::is_per_service(&table.id, target) || is_any(target, ["KUBE-FW-", "firewall-"]) {
                return false;
            }
            let rules = table.rules(chain);
            let is_sticky = |rule: &Rule| rule.required().any(|test| affinity(table, test).is_some());
            // Whoever a rule for only some packets misses must still get a backend.
            let is_one_choice = is_any(target, ["KUBE-SEP-", "endpoint-"])
                && rules.last().is_some_and(|last| is_unconditional(last) && !only_marks(last));
            match &rule.matches[..] {
                [] => true,
                [Match { negated: false, test: Test::Chance }] => is_one_choice,
                [_] if is_sticky(rule) => {
                    let leads_there = |other| table.targets(other).any(|chain| chain == target);
                    is_one_choice && rules.iter().rev().any(|other| leads_there(other) && !is_sticky(other))
                }
                [Match { negated: false, test }] => {
                    is_any(chain, ["KUBE-EXT-", "external-"]) && is_client_test(table, test)
                }
                _ => false,
            }
        }
        _ => false,
    }
}

fn is_client_test(table: &Table, test: &Test) -> bool {
    match test {
        Test::Source(network) => !network.addr().is_loopback(),
        Test::InSet(lookup) => lookup.key == [Field::Source] && affinity(table, test).is_none(),
        _ => matches!(test, Test::SourceIsLocal | Test::InInterface(_)),
    }
}
