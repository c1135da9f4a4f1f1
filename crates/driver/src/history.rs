//! The record of what has been done to this node.

use jiff::Timestamp;
use proxyshift_model::{History, HistoryEntry};
use proxyshift_state::{Document, Error, Lock};
use tracing::warn;

use crate::{Host, records::Stored};

const FILE: &str = "history";

impl Document for Stored<History> {
    const KIND: &'static str = "history";
    const VERSION: u32 = 1;
}

impl Host {
    pub fn history(&self) -> Result<History, Error> {
        Ok(self.state.read::<Stored<History>>(FILE)?.map(|stored| stored.0).unwrap_or_default())
    }

    /// The entry is stored before `work` too, so that a crash leaves a trace. A full disk stops no work.
    pub fn record<T>(
        &self,
        _: &Lock,
        mut entry: HistoryEntry,
        work: impl FnOnce(&mut HistoryEntry) -> T,
    ) -> T {
        let store = |entry: &HistoryEntry| {
            let mut history = match self.history() {
                Err(Error::Damaged { .. }) => History::default(),
                known => known?,
            };
            history.put(entry.clone());
            self.state.write(FILE, &Stored(history))
        };
        let _ = store(&entry);
        let result = work(&mut entry);
        entry.finished = Some(Timestamp::now());
        store(&entry).unwrap_or_else(|error| warn!(%error, "the history lacks this change"));
        result
    }
}
