//! Asks whichever process runs the handover to turn back.

use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};

use crate::Error;

const FILE: &str = "handover.abort";

#[derive(Serialize, Deserialize)]
pub(crate) struct AbortRequest {}

impl Document for AbortRequest {
    const KIND: &'static str = "handover-abort";
    const VERSION: u32 = 1;
}

pub fn request_abort(state: &StateDir) -> Result<(), Error> {
    Ok(state.write(FILE, &AbortRequest {})?)
}

pub(crate) fn is_requested(state: &StateDir) -> bool {
    state.path(FILE).exists()
}

pub(crate) fn clear(state: &StateDir) -> Result<(), Error> {
    Ok(state.remove(FILE)?)
}
