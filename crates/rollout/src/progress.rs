//! Where one node stands on its way to a goal.

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Mode, Phase, RequestStep, Status, Step, Verdict, keys};

use crate::{
    Agent, Goal, Member,
    status::Run,
    tracker::TO_PICK_UP,
    turn::{End, Ending, Turn},
};

/// A node that stops being Ready so soon after its turn counts as a failure of that.
const AFTERMATH: SignedDuration = SignedDuration::from_mins(10);
/// A node that has refused is asked again after this, and twice as late each time, up to five hours.
const REFUSED_PAUSE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It runs no kube-proxy.
    Exempt,
    Done,
    /// With a request of the rollout's, or anyone else's.
    Moving {
        is_soaking: bool,
    },
    Waiting,
    /// These two are passed over, and taken up once they can be.
    Unavailable(&'static str),
    Blocked(String),
    Failed(String),
}

pub struct Judge<'a> {
    pub goal: &'a Goal,
    pub run: &'a Run,
    pub waived: &'a [String],
    pub now: Timestamp,
}

impl Judge<'_> {
    pub fn progress(&self, node: &Member) -> Progress {
        let turn = node.turn.as_ref().filter(|turn| turn.goal == self.run.goal);
        let end = turn.and_then(|turn| turn.end.as_ref());
        let recent = turn.filter(|_| end.is_none_or(|end| end.at >= self.run.started));
        let has_broken = |turn: &Turn| {
            let is_its_doing = |end: &End, since| end.result != Ending::Refused && since < end.at + AFTERMATH;
            node.not_ready_since.is_some_and(|since| {
                since.as_second() >= turn.asked.as_second() && end.is_none_or(|end| is_its_doing(end, since))
            })
        };
        if recent.is_some_and(has_broken) {
            return Progress::Failed("It stopped being Ready during its turn, or just after.".into());
        }
        let running = node.status.as_ref().filter(|status| !status.phase.is_final());
        let moving = Progress::Moving {
            is_soaking: running.is_some_and(|status| status.step == RequestStep::Handover(Step::Soak)),
        };
        if node.open_turn().is_some() && (node.not_ready_since.is_none() || self.goal.is_back()) {
            return moving;
        }
        let has_succeeded = end.is_some_and(|end| end.result == Ending::Succeeded);
        let is_handing_over = running.is_some_and(|status| matches!(status.step, RequestStep::Handover(_)));
        if !is_handing_over && self.has_arrived(node, has_succeeded) {
            return Progress::Done;
        }
        if let Some(failure) = self.run.failures.iter().find(|failure| failure.uid == node.uid) {
            return Progress::Failed(failure.message.clone());
        }
        match recent.and(end) {
            Some(End { result: Ending::Failed, message, .. }) => return Progress::Failed(message.clone()),
            Some(_) if has_succeeded && !is_handing_over && node.mode.is_some() => {
                return Progress::Failed("Its turn has been undone.".into());
            }
            Some(end) if has_succeeded && !is_handing_over && self.now < end.at + AFTERMATH => {
                return Progress::Failed("Its kube-proxy has stopped just after its turn.".into());
            }
            _ if node.verdict == Some(Verdict::NotApplicable) && !has_succeeded && !self.goal.is_back() => {
                return Progress::Exempt;
            }
            _ if node.mode.is_none() && (has_succeeded || self.is_new(node)) => {
                return Progress::Unavailable("No kube-proxy shows its mode.");
            }
            _ => {}
        }
        if let Some(why) = self.why_unavailable(node) {
            return Progress::Unavailable(why);
        }
        if running.is_some() {
            return moving;
        }
        let pause = REFUSED_PAUSE * (1 << self.refusals(node).clamp(1, 7)) / 2;
        let refusal =
            recent.and(end).filter(|end| end.result == Ending::Refused && self.now < end.at + pause);
        self.why_blocked(node)
            .or(refusal.map(|end| end.message.clone()))
            .map_or(Progress::Waiting, Progress::Blocked)
    }

    /// In this run, one after the other.
    pub fn refusals(&self, node: &Member) -> u8 {
        let is_refusal = |end: &End| end.result == Ending::Refused && end.at >= self.run.started;
        let turn = node.turn.as_ref().filter(|turn| turn.end.as_ref().is_some_and(is_refusal));
        turn.map_or(0, |turn| turn.refusals.saturating_add(1))
    }

    /// Why its open turn is going to end as a failure. The way back can take minutes, in which no other may start.
    pub fn coming_failure(&self, node: &Member) -> Option<String> {
        let turn = node.open_turn().filter(|turn| turn.goal == self.run.goal && turn.obstacle.is_none())?;
        let turning =
            node.status.as_ref().filter(|status| status.request == turn.request && status.turning_back);
        let end = self.end(node, turn).filter(|end| end.result == Ending::Failed);
        end.map(|end| end.message).or(turning.map(|status| status.message.clone()))
    }

    /// It has never had the pod that a restart replaces.
    fn is_new(&self, node: &Member) -> bool {
        self.goal.is_restart()
            && node.created.zip(self.run.prepared).is_some_and(|(born, prepared)| born > prepared)
    }

    fn has_arrived(&self, node: &Member, has_succeeded: bool) -> bool {
        let is_restarted = || (has_succeeded || self.is_new(node)) && node.mode.is_some();
        match *self.goal {
            Goal::Move(to) => node.mode == Some(to) && (has_succeeded || node.failed_move != Some(to)),
            Goal::Back(left) => node.mode_before.is_none() || node.mode_before == left,
            Goal::Restart { .. } => is_restarted(),
            Goal::Finalize(_) => is_restarted() && !node.labels.contains_key(keys::KUBE_PROXY_LABEL),
        }
    }

    fn why_unavailable(&self, node: &Member) -> Option<&'static str> {
        match Agent::of(node.heartbeat, self.now) {
            // Going back may be what makes it Ready again.
            _ if node.not_ready_since.is_some() && !self.goal.is_back() => Some("It is not Ready."),
            Agent::None => Some("It has no agent."),
            Agent::Stale => Some("Its agent has stopped reporting."),
            Agent::Live => node.observe_only.then_some("Its agent only observes."),
        }
    }

    fn why_blocked(&self, node: &Member) -> Option<String> {
        match *self.goal {
            Goal::Move(to) if node.has_breached && node.failed_move == Some(to) => {
                Some("It breached a criterion in its soak, and has not gone back.".into())
            }
            Goal::Move(Mode::Nftables) => {
                let ids = node.blockers.iter().filter(|id| !self.waived.contains(id)).map(String::as_str);
                let ids = Vec::from_iter(ids).join(", ");
                (!ids.is_empty()).then(|| format!("Findings: {ids}."))
            }
            Goal::Finalize(_) if node.exec => Some("Its agent restarts kube-proxy by a command.".into()),
            _ => None,
        }
    }

    /// How an open turn has ended, once it has or no answer will come.
    pub fn end(&self, node: &Member, turn: &Turn) -> Option<End> {
        let end = |result, message: &str| Some(End { result, at: self.now, message: message.to_owned() });
        let is_live = Agent::of(node.heartbeat, self.now) == Agent::Live;
        match &node.status {
            Some(Status { request, phase, message, .. }) if *request == turn.request => match phase {
                Phase::Running if is_live => None,
                Phase::Running => end(Ending::Failed, "Its agent stopped reporting during its turn."),
                Phase::Succeeded => end(Ending::Succeeded, ""),
                Phase::RolledBack if turn.obstacle.is_some() => {
                    end(Ending::Refused, turn.obstacle.as_deref()?)
                }
                Phase::Blocked | Phase::Rejected => end(Ending::Refused, message),
                Phase::Failed | Phase::RolledBack => end(Ending::Failed, &format!("{phase}. {message}")),
            },
            // Our own abort.
            Some(status) if turn.obstacle.is_some() && node.request.as_ref() == Some(&status.request) => {
                end(Ending::Refused, turn.obstacle.as_deref()?)
                    .filter(|_| status.phase.is_final() || !is_live)
            }
            // Requests run in order, so the turn's is over.
            Some(status) if node.request.as_ref() == Some(&status.request) => {
                end(Ending::Failed, "Another request hid the result of its turn.")
            }
            Some(status) if !status.phase.is_final() && is_live => None,
            status => {
                let idle_since =
                    status.iter().filter_map(|status| status.finished).fold(turn.asked, Ord::max);
                let has_waited = self.now.duration_since(idle_since) > TO_PICK_UP || !is_live;
                end(Ending::Refused, "Its agent did not take the request.").filter(|_| has_waited)
            }
        }
    }
}
