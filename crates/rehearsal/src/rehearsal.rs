//! One whole rehearsal: the move, and then the move again with each fix.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
};

use proxyshift_model::{Family, FlowCount, Mode, NodePortAddresses, counted};
use serde::Serialize;

use crate::{
    AskedFlow, Cause, Change, Effect, Ending, Error, Fates, Fix, Flow, Gap, GapKind, Node, Origin, Phase,
    control::{Control, Difference},
    copy::Copy,
    play::{Move, Play},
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
    pub before: Fates,
    pub during: Fates,
    pub after: Fates,
    pub changed: bool,
    /// One for each cause.
    pub changes: Vec<Change>,
}

impl Rehearsal {
    pub fn count(&self) -> FlowCount {
        FlowCount {
            tried: self.flows.len(),
            changed: self.flows.iter().filter(|tried| tried.changed).count(),
        }
    }
}

/// Leaves the node as it was. A fix is sought for each change that `wants_fix`.
pub fn rehearse(
    node: Node<'_>,
    target: Mode,
    asked: &[AskedFlow],
    wants_fix: &dyn Fn(&Flow, &Change) -> bool,
) -> Result<Rehearsal, Error> {
    let copy = Copy::make(node, asked, node.observation.proxy().is_none())?;
    if let Some(rule) = &copy.services.not_understood {
        return Err(Error::NotUnderstood(rule.clone()));
    }
    let (the_move, mut control) = (Move { copy: &copy, target }, Control::new(&copy, target)?);
    let play = the_move.play(&Fix::default(), &mut control, true)?.unwrap_or_default();
    let fixes = find_fixes(&the_move, &mut control, &play, wants_fix)?;

    let Control { flows, before, .. } = control;
    let unanswered = flows
        .iter()
        .zip(&before)
        .filter(|(flow, outcome)| flow.origin == Origin::Tracked && !outcome.is_answered());
    let unreproduced = unanswered.map(|(flow, _)| flow.to_string());
    let mut not_rehearsed = copy.gaps.clone();
    let (sampled, all) = (copy.plan.frontends.len(), copy.frontends);
    let sample = (sampled < all).then(|| format!("{sampled} of {all} stand for the others of their kinds"));
    not_rehearsed.extend(Gap::at(GapKind::Sample, "some Service addresses", sample));
    let left_out = copy.plan.left_out.iter().map(|(what, &count)| counted(count, what));
    not_rehearsed.extend(Gap::at(GapKind::Sample, "what did not fit", left_out));
    not_rehearsed.extend(Gap::at(
        GapKind::Routes,
        "routes that cannot be copied",
        copy.before.twin.missing_routes.clone(),
    ));
    not_rehearsed.extend(Gap::at(
        GapKind::Unreproduced,
        "tracked connections that the twin does not answer",
        unreproduced,
    ));
    if play.ending == Ending::StandIn {
        let why = match node.recorded {
            Some(_) => "a bundle holds no program, so the standby stood in for it",
            None => "none runs here as a program of its own, so the standby stood in for it",
        };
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

    let Play { mut differences, ending, node_port_addresses } = play;
    let tried = |(index, (flow, before)): (usize, (Flow, Fates))| {
        let Difference { outcomes, changes } = differences.remove(&index).unwrap_or_default();
        let [during, after] =
            [Phase::During, Phase::After].map(|phase| outcomes.get(&phase).unwrap_or(&before).clone());
        // Nobody gains or loses an answer by another kind of refusal.
        let changed = changes
            .iter()
            .any(|change| change.effect != Effect::OtherRefusal || flow.origin == Origin::Asked);
        Tried { flow, before, during, after, changed, changes }
    };
    let flows = flows.into_iter().zip(before).enumerate().map(tried).collect();
    Ok(Rehearsal { flows, fixes, not_rehearsed, ending, node_port_addresses })
}

fn find_fixes(
    the_move: &Move<'_>,
    control: &mut Control<'_>,
    play: &Play,
    wants_fix: &dyn Fn(&Flow, &Change) -> bool,
) -> Result<BTreeMap<Cause, Fix>, Error> {
    fn changes(play: &Play) -> impl Iterator<Item = (usize, &Change)> {
        play.differences
            .iter()
            .flat_map(|(&index, one)| one.changes.iter().map(move |change| (index, change)))
    }
    let marks = |play: &Play| {
        let grave = changes(play).filter(|(_, change)| change.cause != Cause::Mode);
        BTreeSet::from_iter(grave.map(|(index, change)| (index, change.cause, change.effect)))
    };
    let (flows, copy) = (control.flows.clone(), the_move.copy);
    let wanted = changes(play)
        .filter(|(index, change)| wants_fix(&flows[*index], change))
        .map(|(_, change)| change.cause);
    let (mut fixes, mut so_far, mut left) = (BTreeMap::new(), Fix::default(), marks(play));
    for cause in BTreeSet::from_iter(wanted) {
        let own: Vec<_> = changes(play)
            .filter(|(_, change)| change.cause == cause)
            .map(|(index, change)| (&flows[index], change))
            .collect();
        let in_force = copy.node.observation.proxy().and_then(|proxy| proxy.config.as_ref());
        let ground = (&copy.assessment.snapshot, &copy.services);
        for fix in candidates(cause, &own, ground, (in_force, copy.node.masquerading_for(the_move.target))) {
            let together = Fix {
                commands: [&so_far.commands[..], &fix.commands].concat(),
                settings: [&so_far.settings[..], &fix.settings].concat(),
            };
            // Settings change nothing before kube-proxy starts.
            let Some(trial) = the_move.play(&together, control, !fix.commands.is_empty())? else { continue };
            let after = marks(&trial);
            let acts_at_once = trial.differences.values().any(|one| one.outcomes.contains_key(&Phase::Fixed));
            let cures = after.iter().all(|mark| mark.1 != cause && left.contains(mark));
            if cures && !acts_at_once && discriminant(&trial.ending) == discriminant(&play.ending) {
                (so_far, left) = (together, after);
                fixes.insert(cause, fix);
                break;
            }
        }
    }
    Ok(fixes)
}
