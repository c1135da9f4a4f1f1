use proxyshift_model::{Mode, Reading};
use proxyshift_state::{Document, Lock, StateDir};
use serde::{Deserialize, Serialize};

use crate::Error;

const FILE: &str = "handover.baseline";

/// How the node did before the last move.
#[derive(Serialize, Deserialize)]
pub(crate) struct Baseline {
    pub from: Mode,
    pub to: Mode,
    pub reading: Reading,
    /// A soak was asked for, and has not come to a verdict.
    pub soak_due: bool,
}

impl Document for Baseline {
    const KIND: &'static str = "handover-baseline";
    const VERSION: u32 = 1;
}

impl Baseline {
    pub fn read(state: &StateDir) -> Result<Option<Baseline>, Error> {
        Ok(state.read(FILE)?)
    }

    pub fn write(&self, state: &StateDir) -> Result<(), Error> {
        Ok(state.write(FILE, self)?)
    }

    pub fn remove(state: &StateDir) -> Result<(), Error> {
        Ok(state.remove(FILE)?)
    }

    pub fn if_due(state: &StateDir) -> Option<Baseline> {
        Baseline::read(state).ok().flatten().filter(|baseline| baseline.soak_due)
    }

    pub fn close(self, state: &StateDir) -> Result<(), Error> {
        Baseline { soak_due: false, ..self }.write(state)
    }
}

/// The mode whose soak still lacks a verdict.
pub fn soak_due(state: &StateDir) -> Option<Mode> {
    Baseline::if_due(state).map(|baseline| baseline.to)
}

/// Gives up a soak that was cut short, and says so. `None` if there is none.
pub fn abandon_soak(state: &StateDir, _: &Lock) -> Result<Option<String>, Error> {
    let Some(baseline) = Baseline::if_due(state) else { return Ok(None) };
    let (from, to) = (baseline.from, baseline.to);
    baseline.close(state)?;
    Ok(Some(format!(
        "The soak of {to} mode has ended with no verdict. The mode was left alone: use rollback for {from} mode."
    )))
}
