use std::time::Duration;

use crate::Error;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(30);

/// Doubling pauses, spread at random so that a fleet does not return to the API server in step.
#[derive(Debug, Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        self.last = (self.last * 2).clamp(FIRST, LONGEST);
        self.last.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// The same, on top of any pause that the server has asked for.
    pub fn pause_after(&mut self, error: &Error) -> Duration {
        match error {
            Error::Refused { retry_after, .. } => *retry_after + self.pause(),
            _ => self.pause(),
        }
    }

    pub fn reset(&mut self) {
        self.last = Duration::ZERO;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit() {
        let mut backoff = Backoff::default();
        for most in [250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000] {
            assert!((most / 2..=most).contains(&backoff.pause().as_millis()));
        }
        backoff.reset();
        assert!(backoff.pause() <= FIRST);
    }
}
