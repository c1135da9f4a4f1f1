//! The moments before each change to the state directory or the kernel. The few functions through
//! which a command makes them report here, so a new step is a crash point without anyone listing it.
//!
//! With `PROXYSHIFT_KILL_AT` set, a debug build prints each point, and dies at the one so named. A
//! release build does neither.

use std::{cell::RefCell, collections::HashMap, env, fmt::Display, thread};

use nix::sys::signal::{Signal, raise};

thread_local! {
    static SEEN: RefCell<HashMap<String, usize>> = RefCell::default();
}

pub fn before(change: impl Display) {
    // Other threads work in scratch namespaces, or at moments that no two runs share.
    if !cfg!(debug_assertions) || thread::current().name() != Some("main") {
        return;
    }
    let Some(fatal) = env::var_os("PROXYSHIFT_KILL_AT") else { return };
    let count =
        SEEN.with_borrow_mut(|seen| *seen.entry(change.to_string()).and_modify(|n| *n += 1).or_insert(1));
    let point = format!("{change} #{count}");
    eprintln!("crash point: {point}");
    if fatal == *point {
        let _ = raise(Signal::SIGKILL);
    }
}
