//! The handover's documents in the state directory.

use proxyshift_handover::{Baseline, Journal, LastMove, Records};
use proxyshift_kernel::sysctl;
use proxyshift_standby::Routes;
use proxyshift_state::{Document, Error::Damaged, StateDir};
use serde::{Deserialize, Serialize};

use crate::Error;

pub(crate) const JOURNAL: &str = "handover.journal";
pub(crate) const LAST_MOVE: &str = "handover.last";
pub(crate) const BASELINE: &str = "handover.baseline";
/// It is empty, so that a full disk can hold it.
pub(crate) const ABORT: &str = "handover.abort";

#[derive(Serialize, Deserialize)]
pub(crate) struct Stored<T>(pub T);

impl Document for Stored<Journal> {
    const KIND: &'static str = "handover-journal";
    const VERSION: u32 = 1;
}

impl Document for Stored<LastMove> {
    const KIND: &'static str = "handover-history";
    const VERSION: u32 = 1;
}

impl Document for Stored<Baseline> {
    const KIND: &'static str = "handover-baseline";
    const VERSION: u32 = 1;
}

/// The handover that has begun and not ended, in this process or any other. None outlives a reboot.
pub fn pending(state: &StateDir) -> Result<Option<Journal>, Error> {
    let boot_id = sysctl::boot_id()?;
    Ok(read::<Journal>(state, JOURNAL)?.filter(|journal| journal.boot_id == boot_id))
}

/// Asks whichever process runs the handover to turn back.
pub fn request_abort(state: &StateDir) -> Result<(), Error> {
    Ok(state.touch(ABORT)?)
}

/// With the routes of the last handover, where those can be used.
pub(crate) fn load(state: &StateDir) -> Result<(Records, Option<Routes>), Error> {
    let (boot_id, routes) = (sysctl::boot_id()?, Routes::last(state));
    let (journal, routes) = match (read::<Journal>(state, JOURNAL), routes) {
        (Ok(Some(journal)), Ok(None)) if journal.boot_id == boot_id => (Err(Error::NoRoutes), None),
        (Ok(Some(journal)), Err(error)) if journal.boot_id == boot_id => (Err(error.into()), None),
        (Ok(journal), routes) => (Ok(journal), routes.unwrap_or_default()),
        (Err(error), _) => (Err(error.into()), None),
    };
    let journal = match journal {
        Err(damage @ (Error::NoRoutes | Error::State(Damaged { .. }))) => Err(damage.into()),
        other => Ok(other?),
    };
    let history = read(state, LAST_MOVE).map_err(|error| Error::from(error).into());
    let (baseline, frontends) =
        (read(state, BASELINE).unwrap_or_default(), routes.as_ref().map_or(0, Routes::frontends));
    Ok((Records { boot_id, journal, history, baseline, frontends }, routes))
}

fn read<T>(state: &StateDir, file: &str) -> Result<Option<T>, proxyshift_state::Error>
where
    Stored<T>: Document,
{
    Ok(state.read::<Stored<T>>(file)?.map(|stored| stored.0))
}
