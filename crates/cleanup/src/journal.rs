use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::{Error, Selection};

const FILE: &str = "cleanup.journal";

/// Exists from just before the first change to just after the last.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Journal {
    pub boot_id: String,
    pub backup: String,
    pub intent: Intent,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Intent {
    Cleanup(Selection),
    Restore,
}

impl Document for Journal {
    const KIND: &'static str = "cleanup-journal";
    const VERSION: u32 = 1;
}

impl Journal {
    pub fn read(state: &StateDir) -> Result<Option<Journal>, proxyshift_state::Error> {
        state.read(FILE)
    }

    pub fn begin(&self, state: &StateDir) -> Result<(), Error> {
        Ok(state.write(FILE, self)?)
    }

    pub fn end(state: &StateDir) -> Result<(), Error> {
        Ok(state.remove(FILE)?)
    }
}
