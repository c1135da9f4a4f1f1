//! Which of kube-proxy's ACCEPT chains traffic depends on. nftables mode has none.

use std::{collections::BTreeMap, path::Path};

use proxyshift_dataplane::{Object, catalogue::ACCEPT_CHAINS};
use proxyshift_kernel::{
    Snapshot,
    ruleset::{Action, Rule},
};
use proxyshift_model::Observation;

use crate::{
    Effect, Error, Node, Phase,
    control::{Control, Differences},
    copy::Copy,
};

/// Those of the `going` jumps without which a flow closes, each with the reason.
pub fn needed_accepts<'a>(
    host_root: &Path,
    observation: &Observation,
    snapshot: &Snapshot,
    going: impl Iterator<Item = &'a Object>,
) -> BTreeMap<Object, String> {
    let at_stake: Vec<&Object> = going.filter(|jump| may_shield(snapshot, jump)).collect();
    if at_stake.is_empty() {
        return BTreeMap::new();
    }
    let node = Node {
        host_root,
        observation,
        recorded: None,
        primary: &[],
        pod_ranges: &[],
        service_ranges: None,
        failover: &[],
    };
    try_without(node, &at_stake).unwrap_or_else(|error| {
        at_stake
            .into_iter()
            .map(|jump| {
                (jump.clone(), format!("traffic may depend on it, and that could not be tried: {error}"))
            })
            .collect()
    })
}

/// Whether it leads to an accept, with anyone else's drop behind it.
fn may_shield(snapshot: &Snapshot, jump: &Object) -> bool {
    let Object::Jump { table, chain, target, .. } = jump else { return false };
    let Some(table) = snapshot.table(table).filter(|_| ACCEPT_CHAINS.contains(&&**target)) else {
        return false;
    };
    let may_drop = |rule: &Rule| {
        matches!(rule.action, Action::Drop | Action::Reject | Action::VerdictMap(_) | Action::Unknown(_))
    };
    let mut others = table
        .reachable([&**chain])
        .into_iter()
        .filter(|name| proxyshift_dataplane::catalogue::is_foreign(&table.id, name, None));
    table.rules(target).iter().any(|rule| rule.action == Action::Accept)
        && (table.hooked().any(|(name, base)| name == chain && base.drops_by_default)
            || others.any(|name| name != "KUBE-FIREWALL" && table.rules(name).iter().any(may_drop)))
}

fn try_without(node: Node<'_>, jumps: &[&Object]) -> Result<BTreeMap<Object, String>, Error> {
    let mode = node.observation.running_mode().unwrap_or(proxyshift_model::Mode::Nftables);
    let copy = Copy::make(node, &[], true)?;
    let (mut control, mut needed) = (Control::new(&copy, mode)?, BTreeMap::new());
    for &jump in jumps {
        let Object::Jump { table, chain, target, .. } = jump else { continue };
        // It accepts what a Service's rules have marked, so only a Service can show the need.
        if &**target == "KUBE-FORWARD" && node.observation.proxy().is_none() && !serves(&copy, jump) {
            let reason = "Services may depend on it, and none is here to try: clean up once kube-proxy runs";
            needed.insert(jump.clone(), reason.to_owned());
            continue;
        }
        let (testbed, mut found) = (copy.testbed()?, Differences::new());
        // Handles differ in a twin.
        testbed.remove(node.observation, |owned| {
            matches!(&owned.object, Object::Jump { table: id, chain: from, target: to, .. } if (id, from, to) == (table, chain, target))
        })?;
        control.compare(&testbed, Phase::After, &BTreeMap::new(), &mut found)?;
        if let Some(change) =
            found.values().flat_map(|one| &one.changes).find(|change| change.effect == Effect::Closes)
        {
            let rule = change.rule.as_ref().map_or("the firewall".to_owned(), ToString::to_string);
            needed.insert(jump.clone(), format!("it accepts traffic that {rule} would drop"));
        }
    }
    Ok(needed)
}

/// Whether any mode's Services are hooked in the jump's family.
fn serves(copy: &Copy<'_>, jump: &Object) -> bool {
    let in_family = copy.assessment.owned.iter().filter(|owned| owned.object.family() == jump.family());
    in_family.map(|owned| &owned.object).any(|object| match object {
        Object::Jump { table, target, .. } => table.name == "nat" && &**target == "KUBE-SERVICES",
        other => matches!(other, Object::Table { .. }),
    })
}
