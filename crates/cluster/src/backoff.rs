use std::time::Duration;

use backon::ExponentialBuilder;
use kube::runtime::watcher::ExponentialBackoff;

use crate::Error;

/// Doubling pauses, from 0.25 s to 30 s at most, spread at random so that a fleet does not return in step.
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Backoff {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(125))
            .with_max_delay(Duration::from_secs(15));
        Backoff(pauses.with_jitter().without_max_times().into())
    }
}

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        self.0.next().unwrap_or_default()
    }

    /// The same, on top of any pause that the server has asked for.
    pub fn pause_after(&mut self, error: &Error) -> Duration {
        self.pause()
            + if let Error::Refused { retry_after, .. } = error { *retry_after } else { Duration::ZERO }
    }

    pub fn reset(&mut self) {
        *self = Backoff::default();
    }
}
