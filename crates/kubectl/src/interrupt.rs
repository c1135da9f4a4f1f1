//! What Ctrl-C leaves behind.

use std::{process, thread};

use proxyshift_terminal::{Format, WARN, progress};

/// As a shell reports a command that SIGINT has ended.
const INTERRUPTED: i32 = 130;

/// On a thread of its own, since a question blocks the main one.
pub fn tell_of(advice: &'static str, format: Format) {
    let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else { return };
    let _ = thread::Builder::new().spawn(move || {
        if runtime.block_on(tokio::signal::ctrl_c()).is_ok() {
            match progress::clear() {
                idle if idle.is_empty() => {
                    format.say(WARN, "Interrupted while no node was at work for this command.")
                }
                going_on => format.say(
                    WARN,
                    format!("Interrupted. This goes on without us, and ends by itself: {going_on}"),
                ),
            }
            format.say(WARN, advice);
            process::exit(INTERRUPTED);
        }
    });
}
