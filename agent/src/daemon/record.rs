//! What the agent keeps on its Node for `kubectl proxyshift`.

use proxyshift_cluster::NodeState;
use proxyshift_model::{Ended, Move, NodeRecord, Raised, Status, keys};

use super::View;

impl View {
    /// Keeps the outcome of a handover or a `verify`.
    pub fn remember(&mut self, status: &Status) {
        let moved = Ended::<Move>::of(status).filter(|ended| ended.summary.from != ended.summary.to);
        self.record.moved = later(moved, self.record.moved.take());
        self.record.verified = later(Ended::of(status), self.record.verified.take());
    }

    /// `None` until the node has been read.
    pub fn record(&self, node: &NodeState) -> Option<NodeRecord> {
        let shown =
            node.annotations.get(keys::AGENT_ANNOTATION).and_then(|text| NodeRecord::from_annotation(text));
        let (shown, own) = (shown.unwrap_or_default(), self.record.clone());
        let proxy = self.observation.as_ref()?.proxy();
        Some(NodeRecord {
            configured: proxy.and_then(|proxy| Some(proxy.configured.as_ref()?.mode)),
            tables: (self.handovers.pending.as_ref().map(|_| "a handover is unfinished".to_owned()))
                .or(own.tables),
            findings: Raised::all_of(&self.waived_preflight()?, &shown.findings),
            // The Node remembers what a lost state directory does not.
            moved: later(own.moved, shown.moved),
            verified: later(own.verified, shown.verified),
            history: own.history.for_the_api(&shown.history),
            ..own
        })
    }
}

/// A request that is set again shows its old outcome, which is no news.
fn later<T>(new: Option<Ended<T>>, old: Option<Ended<T>>) -> Option<Ended<T>> {
    new.into_iter().chain(old).max_by_key(|ended| ended.finished)
}
