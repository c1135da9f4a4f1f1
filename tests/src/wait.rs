use std::{
    thread::sleep,
    time::{Duration, Instant},
};

/// Long enough for an emulated node on a busy machine. Only a failing test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);

/// What a polled check may return: `bool`, or an `Option` whose value is handed back.
pub trait Attempt {
    type Value;
    fn success(self) -> Option<Self::Value>;
}

impl Attempt for bool {
    type Value = ();
    fn success(self) -> Option<()> {
        self.then_some(())
    }
}

impl<T> Attempt for Option<T> {
    type Value = T;
    fn success(self) -> Option<T> {
        self
    }
}

/// Polls until `check` gives `true` or `Some`. Panics after five minutes or `$LAB_WAIT` seconds, naming `what`.
#[track_caller]
pub fn eventually<A: Attempt>(what: &str, check: impl FnMut() -> A) -> A::Value {
    let asked = std::env::var("LAB_WAIT").ok().and_then(|seconds| seconds.trim().parse().ok());
    eventually_within(asked.map_or(PATIENCE, Duration::from_secs), what, check)
}

/// [`eventually`] with a limit of one's own.
#[track_caller]
pub fn eventually_within<A: Attempt>(limit: Duration, what: &str, mut check: impl FnMut() -> A) -> A::Value {
    let start = Instant::now();
    loop {
        if let Some(value) = check().success() {
            return value;
        }
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        // Backs off, so that polling does not starve what it waits for.
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(500)));
    }
}
