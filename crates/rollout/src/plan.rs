//! What is left to do. It is read from the Nodes alone, so a run that was cut short resumes.

use std::collections::BTreeMap;

use proxyshift_model::{Mode, Phase, Verdict};

use crate::{
    Batch, Node, Refusal,
    batches::{self, Candidate, Sizes},
    some_of,
};

/// By name.
pub type Nodes = BTreeMap<String, Node>;

pub struct Plan<'a> {
    to: Mode,
    pub arrived: Vec<&'a Node>,
    pub left: Vec<&'a Node>,
    /// Those of `left` whose move an earlier run began, each with its request.
    pub under_way: Vec<(String, String)>,
    /// The others.
    pub waiting: Vec<&'a Node>,
    /// Not part of `left`, since they cannot move now.
    pub not_ready: Vec<&'a Node>,
}

pub struct Limits<'a> {
    pub canary: usize,
    pub largest: usize,
    pub pool_label: Option<&'a str>,
}

impl<'a> Plan<'a> {
    pub fn of(nodes: &'a Nodes, to: Mode) -> Result<Plan<'a>, Refusal> {
        let proxied = nodes.values().filter(|node| node.verdict() != Some(Verdict::NotApplicable));
        let (left, arrived): (Vec<&Node>, _) = proxied
            .partition(|node| node.mode() != Some(to) || node.under_way(to).is_some() || node.has_failed(to));
        refuse(left.iter().copied().filter(|node| node.has_breached(to)), Refusal::Breached)?;
        let (not_ready, left): (Vec<&Node>, Vec<&Node>) =
            left.into_iter().partition(|node| node.is_not_ready());
        let suspects =
            not_ready.iter().copied().filter(|node| node.has_failed(to) || node.under_way(to).is_some());
        refuse(suspects, Refusal::DownSinceMove)?;
        let under_way =
            left.iter().filter_map(|node| Some((node.name().to_owned(), node.under_way(to)?))).collect();
        let waiting = left.iter().copied().filter(|node| node.under_way(to).is_none()).collect();
        Ok(Plan { to, arrived, left, under_way, waiting, not_ready })
    }

    pub fn batches(&self, Limits { canary, largest, pool_label }: Limits<'_>) -> Vec<Batch> {
        let has_moved = |node: &&&Node| node.record().moved.is_some_and(|last| last.summary.to == self.to);
        let moved = self.under_way.len() + self.arrived.iter().filter(has_moved).count();
        let candidates = Vec::from_iter(self.waiting.iter().map(|node| Candidate {
            name: node.name(),
            pool: node.pool(pool_label),
            is_control_plane: node.is_control_plane(),
            has_failed: node.has_failed(self.to),
        }));
        batches::plan(&candidates, Sizes { canary, largest, moved })
    }
}

/// The nodes that have a move to undo, and the mode that they came from.
pub fn going_back(nodes: &Nodes) -> Result<Option<(Vec<&Node>, Mode)>, Refusal> {
    let is_stranded = |node: &&Node| {
        // A later check replaces the status, but not the record.
        let record = node.record();
        let phases = [node.status().map(|status| status.phase), record.moved.map(|last| last.phase)];
        phases.contains(&Some(Phase::Failed)) && record.tables.is_some() && node.mode_before().is_none()
    };
    refuse(nodes.values().filter(is_stranded), Refusal::Stranded)?;
    let (chosen, modes): (Vec<&Node>, Vec<Mode>) =
        nodes.values().filter_map(|node| Some((node, node.mode_before()?))).unzip();
    let Some(&to) = modes.first() else { return Ok(None) };
    modes
        .into_iter()
        .find(|&mode| mode != to)
        .map_or(Ok(Some((chosen, to))), |other| Err(Refusal::MixedModes(to, other)))
}

/// Where one change restarts every kube-proxy, every node of the cluster that it would move must be covered.
pub fn refuse_unarmed(everyone: &Nodes, to: Mode, is_covered: impl Fn(&str) -> bool) -> Result<(), Refusal> {
    let moving = everyone
        .values()
        .filter(|node| node.mode() != Some(to) && node.verdict() != Some(Verdict::NotApplicable));
    refuse(moving.filter(|node| !is_covered(node.name())), Refusal::Unarmed)
}

fn refuse<'a>(nodes: impl Iterator<Item = &'a Node>, refusal: fn(String) -> Refusal) -> Result<(), Refusal> {
    Some(some_of(nodes.map(Node::name))).filter(|names| !names.is_empty()).map(refusal).map_or(Ok(()), Err)
}
