//! Which packets a neighbour got to before kube-proxy could masquerade them.
//!
//! The first source NAT wins, and a chain of ours cannot stand between two rules of a neighbour's. So the
//! standby masquerades ahead of all of them, but for the packets found here, which it takes up behind them.

use std::cmp::Ordering;

use ipnet::IpNet;
use proxyshift_dataplane::{Assessment, Plane, catalogue};
use proxyshift_kernel::ruleset::{
    Action, ChainKind, CtStates, Effect, Hook, Interface, Match, Rule, Table, Test,
};
use proxyshift_model::{Backend, Family};
use serde::{Deserialize, Serialize};

/// kube-proxy's in every mode, and that of iptables' nat table.
pub(crate) const SOURCE_NAT: i32 = 100;
const MASQUERADING: &str = "KUBE-POSTROUTING";

/// Beyond these limits, more packets are left to the neighbours than they might take.
const MOST_RULES: usize = 2000;
const MOST_PATTERNS: usize = 64;
const MOST_CONDITIONS: usize = 24;
const DEEPEST: usize = 32;

/// It can be read only while the old rules stand, so a handover stores it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Precedence {
    pub(crate) family: Family,
    /// A neighbour may translate these first.
    pub(crate) contested: Vec<Pattern>,
    /// These left kube-proxy's own base chain before its rule, and were never masqueraded.
    pub(crate) exempt: Vec<Pattern>,
}

/// The packets for which each condition has this truth.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pattern(Vec<(Condition, bool)>);

/// The tests that the standby can repeat.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Condition {
    Source(IpNet),
    Destination(IpNet),
    Protocol(u8),
    Port(u16),
    LeavesBy(Interface),
    Mark { value: u32, mask: u32 },
    FromHost,
    ToHost,
    Diverted,
}

impl Precedence {
    /// For each family, as the running kube-proxy's rules stand among the others.
    pub fn read(assessment: &Assessment) -> Vec<Precedence> {
        let planes = Family::ALL.into_iter().filter_map(|family| assessment.live.as_ref()?.plane(family));
        let tables: Vec<&Table> = assessment.snapshot.tables().collect();
        planes.filter_map(|plane| Precedence::among(&tables, plane)).collect()
    }

    fn among(tables: &[&Table], plane: Plane) -> Option<Precedence> {
        let own = tables.iter().find(|table| table.id == plane.nat_table())?;
        let found = Precedence { family: plane.family, contested: Vec::new(), exempt: Vec::new() };
        let (mut search, all) = (Search { found, rules_left: MOST_RULES }, [Path::default()]);
        let seeing = |table: &&&Table| table.id.family.sees(plane.family);
        for table in tables.iter().filter(seeing).filter(|table| !catalogue::is_nftables_table(&table.id)) {
            for (chain, base) in table.hooked() {
                let rules = table.rules(chain);
                if (base.kind, base.hook) != (ChainKind::Nat, Hook::Postrouting) {
                    continue;
                }
                match rules.iter().position(is_kube_proxys).filter(|_| table.id == own.id) {
                    Some(jump) => search.follow(table, &rules[..jump], all.to_vec(), Place::OWN),
                    None if may_run_first(table, base.priority, own) => {
                        search.follow(table, rules, all.to_vec(), Place::OTHER)
                    }
                    None => {}
                }
            }
        }
        Some(search.found)
    }
}

fn is_kube_proxys(rule: &Rule) -> bool {
    rule.action.chain() == Some(MASQUERADING) && rule.matches.is_empty()
}

/// Among equals the chain hooked last runs first. Only nf_tables shows which table is the younger.
fn may_run_first(table: &Table, priority: i32, own: &Table) -> bool {
    match priority.cmp(&SOURCE_NAT) {
        // Any lower, and it runs before the standby too.
        Ordering::Less => priority == SOURCE_NAT - 1,
        Ordering::Equal => {
            [table, own].iter().any(|table| table.id.backend == Backend::Legacy) || table.handle >= own.handle
        }
        Ordering::Greater => false,
    }
}

/// The packets that get to a rule.
#[derive(Clone, Default)]
struct Path {
    pattern: Pattern,
    /// Only some of those in the pattern may.
    loose: bool,
}

impl Path {
    /// `None` if no packet is left.
    fn and(mut self, condition: Option<(Condition, bool)>) -> Option<Path> {
        match condition {
            Some((condition, holds)) if self.pattern.0.contains(&(condition.clone(), !holds)) => return None,
            Some(condition) if self.pattern.0.contains(&condition) => {}
            Some(condition) if self.pattern.0.len() < MOST_CONDITIONS => self.pattern.0.push(condition),
            _ => self.loose = true,
        }
        Some(self)
    }
}

#[derive(Clone, Copy)]
struct Place {
    /// Reached from the base chain that has kube-proxy's jump.
    is_own: bool,
    depth: usize,
}

impl Place {
    const OWN: Place = Place { is_own: true, depth: 0 };
    const OTHER: Place = Place { is_own: false, depth: 0 };
}

struct Search {
    found: Precedence,
    rules_left: usize,
}

impl Search {
    fn follow(&mut self, table: &Table, rules: &[Rule], mut ways: Vec<Path>, place: Place) {
        let family = self.found.family;
        let is_for_family = |rule: &&Rule| {
            rule.matches.iter().all(|condition| match condition.test {
                Test::Family(wanted) => (wanted == family) != condition.negated,
                _ => true,
            })
        };
        // A kube-proxy's leftover masquerades as the standby does.
        for rule in rules.iter().filter(is_for_family).filter(|rule| !is_kube_proxys(rule)) {
            if self.rules_left == 0 || place.depth > DEEPEST {
                return self.contest(&ways);
            }
            self.rules_left -= 1;
            let tests = rule.matches.iter().filter(|condition| !matches!(condition.test, Test::Family(_)));
            let conditions: Vec<_> = tests.map(|condition| Condition::of(condition, family)).collect();
            let hit: Vec<Path> = ways
                .iter()
                .filter_map(|way| conditions.iter().cloned().try_fold(way.clone(), Path::and))
                .collect();

            if rule.effects.iter().any(|effect| matches!(effect, Effect::SetMark { .. } | Effect::Unknown(_)))
            {
                self.contest(&hit);
            }
            let leaves = matches!(rule.action, Action::Accept | Action::Return | Action::Goto(_));
            if place.is_own && leaves && (place.depth == 0 || rule.action == Action::Accept) {
                let sure = hit.iter().filter(|way| !way.loose).map(|way| way.pattern.clone());
                self.found.exempt.extend(sure.take(MOST_PATTERNS - self.found.exempt.len()));
            }
            match &rule.action {
                Action::Continue | Action::Accept | Action::Return => {}
                Action::Jump(chain) | Action::Goto(chain) => {
                    match table.chains.get(chain).and_then(|chain| chain.rules.as_ref()) {
                        Some(rules) => {
                            self.follow(table, rules, hit, Place { depth: place.depth + 1, ..place })
                        }
                        None => self.contest(&hit),
                    }
                }
                _ => self.contest(&hit),
            }
            if leaves {
                ways = missing(ways, &conditions);
            }
        }
    }

    fn contest(&mut self, ways: &[Path]) {
        let contested = &mut self.found.contested;
        for way in ways {
            if !contested.contains(&way.pattern) {
                contested.push(way.pattern.clone());
            }
        }
        if contested.len() > MOST_PATTERNS || contested.contains(&Pattern::default()) {
            *contested = vec![Pattern::default()];
        }
    }
}

/// Those of `ways` that fail one of a rule's conditions.
fn missing(ways: Vec<Path>, conditions: &[Option<(Condition, bool)>]) -> Vec<Path> {
    if conditions.contains(&None) || ways.len() * conditions.len() > MOST_PATTERNS {
        return ways.into_iter().map(|way| Path { loose: true, ..way }).collect();
    }
    let opposites = || conditions.iter().flatten().map(|(condition, holds)| (condition.clone(), !holds));
    ways.iter().flat_map(|way| opposites().filter_map(|opposite| way.clone().and(Some(opposite)))).collect()
}

impl Condition {
    fn of(Match { negated, test }: &Match, family: Family) -> Option<(Condition, bool)> {
        let condition = match *test {
            Test::Source(network) if Family::of(network.addr()) == family => Condition::Source(network),
            Test::Destination(network) if Family::of(network.addr()) == family => {
                Condition::Destination(network)
            }
            Test::Protocol(number) => Condition::Protocol(number),
            Test::DestinationPort(ref ports) => match &ports[..] {
                [only] if only.start() == only.end() => Condition::Port(*only.start()),
                _ => return None,
            },
            Test::OutInterface(Interface::Prefix(ref prefix)) if prefix.is_empty() => return None,
            Test::OutInterface(Interface::Index(_)) => return None,
            Test::OutInterface(ref interface) => Condition::LeavesBy(interface.clone()),
            Test::Mark { value, mask } => Condition::Mark { value, mask },
            Test::SourceIsLocal => Condition::FromHost,
            Test::DestinationIsLocal => Condition::ToHost,
            Test::CtState(CtStates::DNAT) => Condition::Diverted,
            _ => return None,
        };
        Some((condition, !negated))
    }

    fn test(&self) -> Test {
        match *self {
            Condition::Source(network) => Test::Source(network),
            Condition::Destination(network) => Test::Destination(network),
            Condition::Protocol(number) => Test::Protocol(number),
            Condition::Port(port) => Test::DestinationPort(vec![port..=port]),
            Condition::LeavesBy(ref interface) => Test::OutInterface(interface.clone()),
            Condition::Mark { value, mask } => Test::Mark { value, mask },
            Condition::FromHost => Test::SourceIsLocal,
            Condition::ToHost => Test::DestinationIsLocal,
            Condition::Diverted => Test::CtState(CtStates::DNAT),
        }
    }
}

impl Pattern {
    /// A rule that lets these packets out of its chain.
    pub(crate) fn skip(&self) -> Rule {
        let matches =
            self.0.iter().map(|(condition, holds)| Match { negated: !holds, test: condition.test() });
        Rule { matches: matches.collect(), ..Rule::doing(Action::Return) }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_kernel::ruleset::{Base, Chain, TableId};
    use proxyshift_model::Mode;

    use super::*;

    const PLANE: Plane = Plane { mode: Mode::Iptables, backend: Backend::Nft, family: Family::V4 };

    /// Chains are parted by `|`, the base chain first, and rules by `,`. A digit tests for that protocol
    /// and `?` for something unknown. `>N` jumps to the Nth chain, and `kube` is kube-proxy's jump.
    fn table(id: TableId, handle: u64, priority: i32, text: &str) -> Table {
        let rule = |text: &str| {
            text.split_whitespace().fold(Rule::default(), |rule, word| {
                let action = match word {
                    "?" => return rule.when(Test::Unknown("policy".into())),
                    "snat" => Action::Snat,
                    "accept" => Action::Accept,
                    "return" => Action::Return,
                    "kube" => Action::Jump(MASQUERADING.into()),
                    _ if word.starts_with('>') => Action::Jump(word[1..].into()),
                    _ => return rule.when(Test::Protocol(word.parse().unwrap())),
                };
                Rule { action, ..rule }
            })
        };
        let base = Base { hook: Hook::Postrouting, priority, kind: ChainKind::Nat, drops_by_default: false };
        let chains = text.split('|').enumerate().map(|(index, rules)| {
            let rules = Some(rules.split(',').map(rule).collect());
            (index.to_string(), Chain { base: (index == 0).then_some(base), rules })
        });
        Table { handle, chains: chains.collect(), ..Table::new(id) }
    }

    fn show(patterns: &[Pattern]) -> String {
        let word = |(condition, holds): &(Condition, bool)| match condition {
            Condition::Protocol(number) => format!("{}{number}", if *holds { "" } else { "!" }),
            other => format!("{other:?}"),
        };
        patterns
            .iter()
            .map(|pattern| format!("({})", Vec::from_iter(pattern.0.iter().map(word)).join(" ")))
            .collect()
    }

    #[test]
    fn only_rules_ahead_of_the_jump_count_and_a_doubt_goes_to_the_neighbour() {
        for (text, contested, exempt) in [
            ("kube, snat", "", ""),
            ("1 snat, kube, 2 snat", "(1)", ""),
            ("1 >1, kube | 2 3 return, snat", "(1 !2)(1 !3)", ""),
            (">1, 2 snat, kube | return, snat", "(2)", ""),
            ("1 ? snat, kube", "(1)", ""),
            (">1, kube | 1 ? return, 2 snat, 3 accept", "(2)", ""),
            ("1 return, >1, kube | 2 accept", "", "(1)(!1 2)"),
            ("? accept, kube", "", ""),
            ("1 >9, kube", "(1)", ""),
            (">1, kube | >1, >1", "()", ""),
        ] {
            let found = Precedence::among(&[&table(PLANE.nat_table(), 1, 100, text)], PLANE).unwrap();
            assert_eq!((&*show(&found.contested), &*show(&found.exempt)), (contested, exempt), "{text}");
        }
    }

    #[test]
    fn another_table_counts_if_it_may_run_between_the_standby_and_kube_proxy() {
        let own = table(PLANE.nat_table(), 5, 100, "kube");
        for (backend, handle, priority, counts) in [
            (Backend::Nft, 9, 98, false),
            (Backend::Nft, 1, 99, true),
            (Backend::Nft, 1, 100, false),
            (Backend::Nft, 9, 100, true),
            (Backend::Legacy, 0, 100, true),
            (Backend::Nft, 9, 101, false),
        ] {
            let other =
                table(TableId::new(backend, Family::V4, "cni"), handle, priority, "kube, 1 accept, snat");
            let found = Precedence::among(&[&own, &other], PLANE).unwrap();
            assert_eq!(show(&found.contested), if counts { "(!1)" } else { "" }, "{handle} at {priority}");
            assert_eq!(found.exempt, []);
        }
    }
}
