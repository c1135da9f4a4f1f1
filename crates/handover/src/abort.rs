//! Asks whichever process runs the handover to turn back. The file is empty, so that a full disk can hold it.

use proxyshift_state::StateDir;

use crate::Error;

const FILE: &str = "handover.abort";

pub fn request_abort(state: &StateDir) -> Result<(), Error> {
    Ok(state.touch(FILE)?)
}

pub(crate) fn is_requested(state: &StateDir) -> bool {
    state.path(FILE).exists()
}

pub(crate) fn clear(state: &StateDir) -> Result<(), Error> {
    Ok(state.remove(FILE)?)
}
