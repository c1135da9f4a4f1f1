//! What a node needs during its turn, whatever holds the rollout.

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{RequestStep, Step};

use crate::{Action, ActionKind, Goal, Member, progress::Judge, status::Run, turn::Turn};

/// A pod is deleted only if its node stays armed for so long.
const STAYS_ARMED: SignedDuration = SignedDuration::from_secs(20);
/// A node that waits longer for its slot would start at a time that nobody has chosen.
const TO_BEGIN: SignedDuration = SignedDuration::from_mins(10);

pub fn follow(node: &Member, judge: &Judge<'_>, is_prepared: bool, is_attended: bool) -> Option<Action> {
    let turn = node.open_turn()?;
    let action = |kind, turn| Some(Action { node: node.clone(), kind, turn });
    if let Some(end) = judge.end(node, turn) {
        return action(ActionKind::End, Turn { end: Some(end), ..turn.clone() });
    }
    // Another request on the Node may be an abort, which the status does not show yet.
    let is_standing = node.request.as_ref() == Some(&turn.request);
    let status = node
        .status
        .as_ref()
        .filter(|status| is_standing && status.request == turn.request && !status.turning_back)?;
    let (is_wanted, is_restart) = (turn.goal == judge.run.goal, turn.is_restart());
    if let Some(until) = status.armed_until.filter(|_| is_restart) {
        let is_safe = node.not_ready_since.is_none() && judge.now + STAYS_ARMED < until;
        return match (is_safe, turn.pods.is_some()) {
            (true, has_begun) if has_begun || (is_wanted && is_prepared) => {
                let unlabel = is_wanted && matches!(judge.goal, Goal::Finalize(_));
                action(ActionKind::DeletePod { unlabel }, turn.clone())
            }
            (_, true) => None,
            (_, false) => action(ActionKind::Abort, turn.clone()),
        };
    }
    if judge.goal.is_back() && !is_wanted && !is_restart {
        return action(ActionKind::Abort, turn.clone());
    }
    let is_stuck = !is_attended
        && status.step == RequestStep::Handover(Step::Prepare)
        && turn.asked + TO_BEGIN < judge.now;
    let obstacle = is_stuck.then(|| format!("It could not begin. {}", status.message))?;
    action(ActionKind::Abort, Turn { obstacle: Some(obstacle), ..turn.clone() })
}

/// Closes the turns that a rollout has left behind. Moves run to their end, and a node that is only armed disarms.
pub fn wind_down<'a>(nodes: impl Iterator<Item = &'a Member>, now: Timestamp) -> Vec<Action> {
    let goal = Goal::Restart { image: None, revision: String::new() };
    let judge = Judge { goal: &goal, run: &Run::default(), waived: &[], now };
    nodes.filter_map(|node| follow(node, &judge, false, true)).collect()
}
