//! A process that outlives whoever runs a handover, and minds its standby from then on.
//!
//! Whoever runs one holds `OWNER`, for which the guard waits. The guard holds `GUARD`, and gives way to the
//! next owner. It never takes the node's lock, so no command is refused for its sake.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use proxyshift_handover::{Options, Request};
use proxyshift_state::{Error::Busy, Lock, StateDir};

use crate::{Error, Handover, Host, pending};

const OWNER: &str = "handover.owner";
const GUARD: &str = "handover.guard";
const POLL: Duration = Duration::from_millis(50);
/// A guard ends its effect first, and a kube-proxy that hangs makes one last 9 s.
const TO_GIVE_WAY: Duration = Duration::from_secs(30);

pub fn take_over(state: &StateDir) -> Result<Lock, Error> {
    let (owner, start) = (state.await_lock(OWNER)?, Instant::now());
    while matches!(state.lock_named(GUARD), Err(Busy(_))) && start.elapsed() < TO_GIVE_WAY {
        thread::sleep(POLL / 5);
    }
    Ok(owner)
}

/// Returns once no handover is left, or another guard has it.
pub fn stand(host: &Host, timeout: Duration) -> Result<(), Error> {
    let is_over = || matches!(pending(&host.state), Ok(None));
    loop {
        let lock = &host.state.await_lock(OWNER).and_then(|_owner| host.state.lock_named(GUARD))?;
        if is_over() {
            return Ok(());
        }
        let abort = &AtomicBool::new(false);
        let has_given_way = thread::scope(|scope| {
            scope.spawn(|| {
                while !abort.load(Ordering::Relaxed) {
                    thread::sleep(POLL);
                    abort.fetch_or(
                        matches!(host.state.lock_named(OWNER), Err(Busy(_))) || is_over(),
                        Ordering::Relaxed,
                    );
                }
            });
            let handover = Handover { host, lock, command: None, targets: &[], abort, on_event: &drop };
            let _ = handover.run(Request::Guard, Options { timeout, ..Options::default() });
            abort.swap(true, Ordering::Relaxed)
        });
        if !has_given_way {
            return Ok(());
        }
    }
}
