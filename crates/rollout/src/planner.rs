//! Which nodes start next. It keeps nothing between calls, so whoever runs it can die at any moment.

use std::collections::HashMap;

use jiff::Timestamp;
use proxyshift_model::counted;

use crate::{
    Action, ActionKind, Counts, Goal, Member, Reason, RolloutStatus, Spec, Stage,
    action::waivers,
    batches::{Candidate, ranked},
    following::follow,
    progress::{Judge, Progress},
    some_of,
    status::{Attention, Failure, Run},
    turn::Turn,
};

const MOST_ATTENTION: usize = 20;

/// What holds nodes back, apart from the Nodes and the spec.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Facts {
    /// Why kube-proxy's DaemonSets cannot be used. An agent with a command needs none.
    pub unprepared: Option<String>,
    /// Why the gate is closed.
    pub gate: Option<String>,
    pub slots: usize,
    /// Someone is watching, so a node may wait for its slot for as long as it takes.
    pub is_attended: bool,
}

pub struct Decision {
    /// To be stored before any action is taken.
    pub status: RolloutStatus,
    pub actions: Vec<Action>,
}

type Staged<'a> = Vec<(&'a Member, Progress)>;
type Hold = (Reason, String);

pub fn decide(
    goal: &Goal,
    spec: &Spec,
    before: &RolloutStatus,
    nodes: &[&Member],
    facts: &Facts,
    now: Timestamp,
) -> Decision {
    let mut run = before.run.clone();
    if !run.is_for(goal, spec) || run.superseded {
        run = Run { goal: goal.to_string(), retry: spec.retry.clone(), started: now, ..Run::default() };
    }
    run.prepared = run.prepared.or(facts.unprepared.is_none().then_some(now));
    let (known, waived) = (run.clone(), spec.waived(now));
    let judge = Judge { goal, run: &known, waived: &waived, now };
    let stages = assign(spec, nodes, &judge);
    count_failures(&mut run, &stages, &judge);
    let counts = count(stages.iter().flatten());
    let mut actions = Vec::from_iter(
        nodes.iter().filter_map(|node| follow(node, &judge, facts.unprepared.is_none(), facts.is_attended)),
    );

    let failed = over_budget(goal, spec, &run);
    let (current, at_stage) = advance(goal, spec, &stages, &mut run, failed.is_some());
    let starts =
        choose(spec, &stages[..stages.len().min(current + 1)], free_slots(goal, facts, &stages), &judge);
    let held = failed.or_else(|| strays(goal, nodes)).or_else(|| hold(goal, spec, facts, &starts, now));
    let is_moving = counts.moving > 0 || !starts.is_empty();
    actions.extend(starts.into_iter().filter(|_| held.is_none()));

    let stage = spec.stages.get(current).map(|stage| stage.name.clone()).unwrap_or_default();
    let progressing =
        || (Reason::Progressing, format!("{} left to do.", counted(counts.total - counts.done, "node")));
    let (phase, message) =
        held.or(is_moving.then(progressing)).or(at_stage).unwrap_or_else(|| conclusion(goal, counts));
    let progress = format!("{}/{}", counts.done, counts.total);
    let status = RolloutStatus {
        stage,
        progress,
        nodes: counts,
        attention: attention(&stages),
        run,
        ..before.clone()
    };
    Decision { status: status.saying(phase, &message, now), actions }
}

/// A node belongs to the first stage that selects it.
fn assign<'a>(spec: &Spec, nodes: &[&'a Member], judge: &Judge<'_>) -> Vec<Staged<'a>> {
    let numbered = || spec.stages.iter().enumerate();
    let named: HashMap<&str, usize> = numbered()
        .rev()
        .flat_map(|(n, stage)| stage.nodes.iter().flatten().map(move |name| (&**name, n)))
        .collect();
    let selecting = Vec::from_iter(numbered().filter(|(_, stage)| stage.nodes.is_none()));
    let mut stages = vec![Staged::new(); spec.stages.len()];
    for &node in nodes {
        let selected = selecting.iter().find(|(_, stage)| stage.node_selector.selects(&node.labels));
        if let Some(n) = selected.map(|&(n, _)| n).into_iter().chain(named.get(&*node.name).copied()).min() {
            stages[n].extend(
                Some((node, judge.progress(node))).filter(|(_, progress)| *progress != Progress::Exempt),
            );
        }
    }
    stages
}

fn count_failures(run: &mut Run, stages: &[Staged<'_>], judge: &Judge<'_>) {
    for (node, progress) in stages.iter().flatten() {
        let message = match progress {
            Progress::Failed(message) => Some(message.clone()),
            _ => judge.coming_failure(node),
        };
        if *progress == Progress::Done {
            run.failures.retain(|failure| failure.uid != node.uid);
        } else if let Some(message) =
            message.filter(|_| run.failures.iter().all(|known| known.uid != node.uid))
        {
            run.failures.push(Failure { node: node.name.clone(), uid: node.uid.clone(), message });
        }
    }
}

fn count<'a>(nodes: impl Iterator<Item = &'a (&'a Member, Progress)>) -> Counts {
    let mut counts = Counts::default();
    for (_, progress) in nodes {
        counts.total += 1;
        *match progress {
            Progress::Done | Progress::Exempt => &mut counts.done,
            Progress::Moving { .. } => &mut counts.moving,
            Progress::Waiting => &mut counts.waiting,
            Progress::Unavailable(_) => &mut counts.unavailable,
            Progress::Blocked(_) => &mut counts.blocked,
            Progress::Failed(_) => &mut counts.failed,
        } += 1;
    }
    counts
}

fn over_budget(goal: &Goal, spec: &Spec, run: &Run) -> Option<Hold> {
    let first =
        run.failures.first().filter(|_| run.failures.len() > spec.failure_budget && !goal.is_back())?;
    let names = some_of(run.failures.iter().map(|failure| &failure.node));
    let advice = "Change spec.retry to try again, or raise failureBudget.";
    Some((Reason::NodesFailed, format!("Failed: {names}. {advice} {}: {}", first.node, first.message)))
}

/// A node that joined just before the commit that finalizes. It can still move while no node has been handed back.
fn strays(goal: &Goal, nodes: &[&Member]) -> Option<Hold> {
    let &Goal::Finalize(mode) = goal else { return None };
    let names =
        some_of(nodes.iter().filter(|node| node.mode.is_some_and(|own| own != mode)).map(|node| &node.name));
    let advice = "Replace them, or, if no node has been handed back yet, revert the commit that finalizes.";
    (!names.is_empty()).then(|| (Reason::NodesBlocked, format!("Not in {mode} mode: {names}. {advice}")))
}

/// Passes each stage that has ended. Gives the first that has not, and what it waits for besides its nodes.
fn advance(
    goal: &Goal,
    spec: &Spec,
    stages: &[Staged<'_>],
    run: &mut Run,
    has_failed: bool,
) -> (usize, Option<Hold>) {
    for (n, (Stage { name, approval, is_canary, .. }, nodes)) in spec.stages.iter().zip(stages).enumerate() {
        if run.passed.contains(name) {
            continue;
        }
        let counts = count(nodes.iter());
        if has_failed || counts.waiting + counts.moving > 0 {
            return (n, None);
        }
        if *is_canary && counts.done == 0 && !goal.is_back() {
            let why = if nodes.is_empty() { "selects no node" } else { "has no node that can move" };
            let reason = if counts.blocked > 0 { Reason::NodesBlocked } else { Reason::NoCanary };
            return (n, Some((reason, format!("Stage {name} {why}, and later stages wait for it."))));
        }
        if *approval && !spec.approved.contains(name) && !goal.is_back() {
            return (n, Some((Reason::AwaitingApproval, format!("To go on, add {name} to spec.approved."))));
        }
        run.passed.push(name.clone());
    }
    (stages.len(), None)
}

fn in_handover(nodes: &Staged<'_>) -> usize {
    nodes.iter().filter(|(_, progress)| *progress == Progress::Moving { is_soaking: false }).count()
}

/// A node that waits for a slot would go on after a failure, so no more are asked than there are slots.
fn free_slots(goal: &Goal, facts: &Facts, stages: &[Staged<'_>]) -> usize {
    if goal.is_restart() {
        usize::MAX
    } else {
        facts.slots.saturating_sub(stages.iter().map(in_handover).sum())
    }
}

/// `open` are the current stage and those before it, whose late nodes come first.
fn choose(spec: &Spec, open: &[Staged<'_>], mut room: usize, judge: &Judge<'_>) -> Vec<Action> {
    let mut starts = Vec::new();
    for (n, (stage, nodes)) in spec.stages.iter().zip(open).enumerate() {
        let free = stage.concurrency.of(nodes.len()).saturating_sub(in_handover(nodes)).min(room);
        if free == 0 || nodes.iter().all(|(_, progress)| *progress != Progress::Waiting) {
            continue;
        }
        let candidates = Vec::from_iter(nodes.iter().map(|(node, _)| Candidate {
            name: &node.name,
            pool: &node.pool,
            is_control_plane: node.is_control_plane,
            has_failed: node.failed_move.is_some(),
        }));
        let waiting = ranked(&candidates)
            .map(|place| &nodes[place])
            .filter(|(_, progress)| *progress == Progress::Waiting);
        let mut waiting = Vec::from_iter(waiting.map(|&(node, _)| node));
        // Those that keep refusing must not take every turn.
        waiting.sort_by_key(|node| judge.refusals(node));
        for node in waiting.into_iter().take(free) {
            let is_new = |id: &&String| waivers(&node.waive).all(|own| own != *id);
            let waived = judge.waived.iter().filter(is_new).cloned().collect();
            let turn = Turn::new(
                judge.run.goal.clone(),
                &judge.goal.request(),
                waived,
                judge.refusals(node),
                judge.now,
            );
            let soak = stage.soak.filter(|_| !judge.goal.is_back());
            starts.push(Action { node: node.clone(), kind: ActionKind::Start { stage: n, soak }, turn });
            room -= 1;
        }
    }
    starts
}

/// Why `starts` must wait. The way back heeds no window and no gate: what closed the gate may be its reason.
fn hold(goal: &Goal, spec: &Spec, facts: &Facts, starts: &[Action], now: Timestamp) -> Option<Hold> {
    if starts.is_empty() {
        return None;
    }
    if spec.paused {
        return Some((Reason::Paused, "No node starts while spec.paused is set.".into()));
    }
    if let Some(why) = facts.unprepared.as_ref().filter(|_| starts.iter().any(|start| !start.node.exec)) {
        return Some((Reason::NotPrepared, why.clone()));
    }
    if goal.is_back() {
        return None;
    }
    if !spec.windows.is_empty() && !spec.windows.iter().any(|window| window.is_open(now)) {
        return Some((Reason::OutsideWindow, "No node starts outside the windows.".into()));
    }
    facts.gate.clone().map(|why| (Reason::GateClosed, why))
}

/// Once every stage has passed, and nothing moves.
fn conclusion(goal: &Goal, counts: Counts) -> Hold {
    let left = |count, state: &str| format!("{} {state}: see status.attention.", counted(count, "node"));
    match counts {
        Counts { failed: 1.., .. } => (Reason::NodesFailed, left(counts.failed, "failed")),
        Counts { blocked: 1.., .. } => (Reason::NodesBlocked, left(counts.blocked, "blocked")),
        Counts { unavailable: 1.., .. } => {
            (Reason::NodesUnavailable, left(counts.unavailable, "unavailable"))
        }
        Counts { total: 0, .. } => (Reason::NodesUnavailable, "No stage selects a node.".into()),
        Counts { done, .. } => {
            let state = match goal {
                Goal::Move(mode) => format!("in {mode} mode"),
                Goal::Back(_) => "with no move left to undo".into(),
                Goal::Restart { .. } => "restarted".into(),
                Goal::Finalize(_) => "back with DaemonSet kube-proxy".into(),
            };
            (Reason::Complete, format!("{} {state}.", counted(done, "node")))
        }
    }
}

fn attention(stages: &[Staged<'_>]) -> Vec<Attention> {
    let mut all = Vec::from_iter(stages.iter().flatten().filter_map(|(node, progress)| match progress {
        Progress::Failed(why) => Some((0, &node.name, "Failed", &**why)),
        Progress::Blocked(why) => Some((1, &node.name, "Blocked", &**why)),
        Progress::Unavailable(why) => Some((2, &node.name, "Unavailable", *why)),
        _ => None,
    }));
    all.sort();
    let first = all.into_iter().take(MOST_ATTENTION);
    first
        .map(|(_, node, state, why)| Attention {
            node: node.clone(),
            state: state.into(),
            message: why.into(),
        })
        .collect()
}
