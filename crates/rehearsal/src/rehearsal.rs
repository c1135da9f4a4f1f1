//! One whole rehearsal: the move, and then the move again with each fix.

use std::collections::{BTreeMap, BTreeSet};

use proxyshift_model::{Family, Mode, NodePortAddresses, counted};
use serde::Serialize;

use crate::{
    AskedFlow, Cause, Change, Ending, Error, Fix, Flow, Gap, GapKind, Node, Origin, Outcome, Phase, Target,
    copy::Copy,
    play::{Play, Player},
    verdict::candidates,
};

#[derive(Clone, Debug, Default)]
pub struct Rehearsal {
    pub flows: Vec<Tried>,
    /// Only those that cured their cause's flows and changed no other, each on top of those before it.
    pub fixes: BTreeMap<Cause, Fix>,
    pub not_rehearsed: Vec<Gap>,
    pub ending: Ending,
    /// Where NodePorts would answer afterwards.
    pub node_port_addresses: BTreeMap<Family, NodePortAddresses>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Tried {
    #[serde(flatten)]
    pub flow: Flow,
    pub before: Outcome,
    pub during: Outcome,
    pub after: Outcome,
    pub changed: bool,
    /// One for each cause.
    pub changes: Vec<Change>,
}

/// Leaves the node as it was. A fix is sought for each change that `wants_fix`.
pub fn rehearse(
    node: Node<'_>,
    target: Mode,
    asked: &[AskedFlow],
    wants_fix: &dyn Fn(&Flow, &Change) -> bool,
) -> Result<Rehearsal, Error> {
    let mut player = Player::new(Copy::make(node, asked, node.observation.proxy().is_none())?, target)?;
    let unreproduced = drop_stale_flows(&mut player);
    let play = player.play(&Fix::default())?.unwrap_or_default();
    let fixes = find_fixes(&mut player, &play, wants_fix)?;

    let Player { copy, before, .. } = player;
    let mut not_rehearsed = copy.gaps;
    let (sampled, all) = (copy.plan.frontends.len(), copy.frontends);
    let by_sample = [
        (sampled < all).then(|| format!("{sampled} of {all} stand for the others of their kinds")),
        (copy.plan.left_out > 0).then(|| format!("{} did not fit", counted(copy.plan.left_out, "flow"))),
        copy.services.puzzle.map(|rule| format!("this is not understood: {rule}")),
    ];
    not_rehearsed.extend(Gap::at(GapKind::Sample, "some Service addresses", by_sample.into_iter().flatten()));
    not_rehearsed.extend(Gap::at(
        GapKind::Unreproduced,
        "tracked connections that the twin does not answer",
        unreproduced,
    ));
    if play.ending == Ending::StandIn {
        let why = "none runs here as a program of its own, so the standby stood in for it";
        not_rehearsed.push(Gap::new(GapKind::KubeProxy, "kube-proxy's own start", why));
    } else if target == Mode::Nftables && node.service_ranges.is_none() {
        let why = "the API was not asked, or did not answer";
        not_rehearsed.push(Gap::new(
            GapKind::ServiceRange,
            "the Service range and the Node's addresses",
            why,
        ));
    }
    not_rehearsed.sort_by_key(|gap| gap.kind);

    let Play { mut changes, ending, node_port_addresses } = play;
    let tried = |(index, (flow, before)): (usize, (Flow, Outcome))| {
        let changes = changes.remove(&index).unwrap_or_default();
        let [during, after] = [Phase::During, Phase::After]
            .map(|phase| changes.outcomes.get(&phase).unwrap_or(&before).clone());
        Tried { flow, before, during, after, changed: !changes.causes.is_empty(), changes: changes.causes }
    };
    let flows = copy.plan.flows.into_iter().zip(before).enumerate().map(tried).collect();
    Ok(Rehearsal { flows, fixes, not_rehearsed, ending, node_port_addresses })
}

/// A tracked connection may have outlived its Service. Names the others that the twin does not answer.
fn drop_stale_flows(player: &mut Player<'_>) -> Vec<String> {
    let (copy, before) = (&mut player.copy, std::mem::take(&mut player.before));
    let is_stale = |flow: &Flow, outcome: &Outcome| {
        let is_translated = outcome.backends().iter().any(|backend| *backend != flow.destination);
        flow.target == Target::Other && copy.translated.contains(flow) && !is_translated
    };
    let both = std::mem::take(&mut copy.plan.flows).into_iter().zip(before);
    (copy.plan.flows, player.before) = both.filter(|(flow, outcome)| !is_stale(flow, outcome)).unzip();
    let both = copy.plan.flows.iter().zip(&player.before);
    both.filter(|(flow, outcome)| flow.origin == Origin::Tracked && !outcome.is_answered())
        .map(|(flow, _)| flow.to_string())
        .collect()
}

fn find_fixes(
    player: &mut Player<'_>,
    play: &Play,
    wants_fix: &dyn Fn(&Flow, &Change) -> bool,
) -> Result<BTreeMap<Cause, Fix>, Error> {
    let flows = player.copy.plan.flows.clone();
    let changes =
        || play.changes.iter().flat_map(|(&index, all)| all.causes.iter().map(move |change| (index, change)));
    let marks = |play: &Play| {
        let all = play.changes.iter().flat_map(|(&index, all)| {
            all.causes.iter().map(move |change| (index, change.cause, change.effect))
        });
        BTreeSet::from_iter(all.filter(|(_, cause, _)| *cause != Cause::Mode))
    };
    let wanted = BTreeSet::from_iter(
        changes().filter(|(index, change)| wants_fix(&flows[*index], change)).map(|(_, change)| change.cause),
    );
    let (mut fixes, mut so_far, mut left) = (BTreeMap::new(), Fix::default(), marks(play));
    for cause in wanted {
        let own: Vec<_> = changes()
            .filter(|(_, change)| change.cause == cause)
            .map(|(index, change)| (&flows[index], change))
            .collect();
        let in_force = player.proxy().and_then(|proxy| proxy.config.as_ref());
        let ground = (&player.copy.assessment.snapshot, &player.copy.services);
        for fix in candidates(cause, &own, ground, (in_force, &player.masquerading())) {
            let together = Fix {
                commands: [&so_far.commands[..], &fix.commands].concat(),
                settings: [&so_far.settings[..], &fix.settings].concat(),
            };
            let Some(trial) = player.play(&together)? else { continue };
            let after = marks(&trial);
            let acts_at_once = trial.changes.values().any(|all| all.outcomes.contains_key(&Phase::Fixed));
            let cures = after.iter().all(|mark| mark.1 != cause && left.contains(mark));
            if cures
                && !acts_at_once
                && std::mem::discriminant(&trial.ending) == std::mem::discriminant(&play.ending)
            {
                (so_far, left) = (together, after);
                fixes.insert(cause, fix);
                break;
            }
        }
    }
    Ok(fixes)
}
