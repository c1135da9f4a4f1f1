//! The moments before each change to the state directory or the kernel. The few functions through
//! which a command makes them report here, so a new step is a crash point without anyone listing it.
//!
//! With `PROXYSHIFT_KILL_AT` set, a debug build prints each point, and dies at the one so named. With
//! `PROXYSHIFT_TERMINATE_AT` it sends itself SIGTERM there instead. A release build does neither.

use std::{
    collections::BTreeMap,
    env,
    fmt::Display,
    fs,
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// Long enough for a process that would end at once to do so.
const AFTER_SIGTERM: Duration = Duration::from_secs(5);

static SEEN: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

pub fn before(change: impl Display) {
    if !cfg!(debug_assertions) {
        return;
    }
    let ways = [("PROXYSHIFT_KILL_AT", Signal::SIGKILL), ("PROXYSHIFT_TERMINATE_AT", Signal::SIGTERM)];
    let Some((fatal, signal)) =
        ways.into_iter().find_map(|(name, signal)| Some((env::var_os(name)?, signal)))
    else {
        return;
    };
    // What is done in a scratch namespace is no change to the node.
    if fs::read_link("/proc/thread-self/ns/net").ok() != fs::read_link("/proc/self/ns/net").ok() {
        return;
    }
    let count = *SEEN
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(change.to_string())
        .and_modify(|n| *n += 1)
        .or_insert(1);
    let point = format!("{change} #{count}");
    eprintln!("crash point: {point}");
    if fatal == *point {
        let _ = kill(Pid::this(), signal);
        thread::sleep(AFTER_SIGTERM);
    }
}
