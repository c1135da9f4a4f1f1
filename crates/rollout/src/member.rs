use std::collections::BTreeMap;

use jiff::Timestamp;
use proxyshift_model::{Mode, RequestStep, Status, Step, Verdict};

use crate::turn::Turn;

/// What the planner needs of a Node, decoded once. It is a fraction of the Node's size.
#[derive(Clone, Debug)]
pub struct Member {
    pub name: String,
    pub uid: String,
    pub(crate) version: String,
    pub(crate) created: Option<Timestamp>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) pool: String,
    pub(crate) is_control_plane: bool,
    pub(crate) not_ready_since: Option<Timestamp>,
    pub(crate) heartbeat: Option<Timestamp>,
    pub(crate) observe_only: bool,
    pub(crate) exec: bool,
    pub(crate) mode: Option<Mode>,
    pub(crate) mode_before: Option<Mode>,
    /// The mode that its last move failed to bring it to.
    pub(crate) failed_move: Option<Mode>,
    pub(crate) has_breached: bool,
    pub(crate) verdict: Option<Verdict>,
    /// The findings that keep it from nftables mode.
    pub(crate) blockers: Vec<String>,
    pub(crate) request: Option<String>,
    pub(crate) waive: String,
    /// Without its summary.
    pub(crate) status: Option<Status>,
    pub(crate) turn: Option<Turn>,
}

impl Member {
    /// In its turn, its standby serves until the next kube-proxy has synced.
    pub fn awaits_kube_proxy(&self) -> bool {
        let is_waiting =
            |status: &Status| matches!(status.step, RequestStep::Handover(Step::Switch | Step::Sync));
        self.is_in_turn() && self.status.as_ref().is_some_and(is_waiting)
    }

    pub fn is_in_turn(&self) -> bool {
        self.open_turn().is_some()
    }

    /// The rollout's turn, until its end is recorded.
    pub(crate) fn open_turn(&self) -> Option<&Turn> {
        self.turn.as_ref().filter(|turn| turn.end.is_none())
    }
}
