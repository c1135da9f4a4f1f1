//! What the agent does unasked: it ends a handover that nobody runs, and lets drained addresses go.

use std::time::{Duration, Instant, SystemTime};

use proxyshift_carry_over::drain;
use proxyshift_driver::{Host, pending};
use proxyshift_handover::{Options, Request};
use proxyshift_kernel::local_routes;
use proxyshift_model::{Phase, printable};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    View,
    monitor::{ProxyState, state_touched},
    runner::Runner,
};
use crate::requests::Conclusion;

const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// An attempt may have failed for a reason other than kube-proxy.
const UNCHANGED_PAUSE: Duration = Duration::from_secs(900);
const DRAIN_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Settler {
    last: Option<Try>,
    /// The last failure that an Event has told of.
    announced: String,
}

struct Try {
    proxy: ProxyState,
    at: Instant,
    pause: Duration,
}

impl Try {
    fn may_repeat(&self, proxy: &ProxyState, now: Instant) -> bool {
        let pause = if *proxy == self.proxy { UNCHANGED_PAUSE } else { self.pause };
        now.saturating_duration_since(self.at) >= pause
    }
}

impl Settler {
    pub fn tick(&mut self, host: &Host, view: &watch::Sender<View>, runner: &mut Runner) {
        if matches!(pending(&host.state), Ok(None)) {
            return *self = Settler::default();
        }
        let Some(proxy) = view.borrow().observation.as_ref().map(ProxyState::of) else { return };
        let now = Instant::now();
        if self.last.as_ref().is_some_and(|last| !last.may_repeat(&proxy, now)) {
            return;
        }
        // Whoever runs a handover holds the lock.
        let Ok(lock) = host.state.lock() else { return };
        let pause = self.last.as_ref().map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(last.pause * 2));
        self.last = Some(Try { proxy, at: now, pause });
        runner.start(lock, Request::Settle, Options::default(), None, 0, "the agent".into());
    }

    /// A request has just failed with kube-proxy as it is, so another attempt would too.
    pub fn await_change(&mut self, view: &View) {
        let proxy = view.observation.as_ref().map(ProxyState::of);
        self.last = proxy.map(|proxy| Try { proxy, at: Instant::now(), pause: FIRST_PAUSE });
    }

    /// If someone restores the old mode under an attempt to go forward, it must not wait for the new one.
    pub fn supervise(view: &View, runner: &Runner) {
        let proxy = view.observation.as_ref().and_then(|observation| observation.proxy());
        if let (Some(proxy), Some(handover)) = (proxy, &view.handovers.pending)
            && handover.is_origin(proxy)
            && proxy.sync.latest().is_some()
        {
            runner.abort();
        }
    }

    pub fn finish(&mut self, outcome: Conclusion, view: &watch::Sender<View>) {
        self.last.iter_mut().for_each(|last| last.at = Instant::now());
        if matches!(outcome.phase, Phase::Succeeded | Phase::RolledBack) {
            *self = Settler::default();
            info!(result = %printable(&outcome.message), "ended a handover that nobody ran");
            view.send_modify(|view| view.announce(false, "HandoverSettled", outcome.message));
        } else if self.announced != outcome.message {
            warn!(error = %printable(&outcome.message), "cannot yet end a handover that nobody runs");
            self.announced.clone_from(&outcome.message);
            view.send_modify(|view| view.announce(true, "HandoverStranded", outcome.message));
        }
    }
}

pub struct Drainer {
    /// When the state directory had last changed, as every handover changes it.
    touched: Option<SystemTime>,
    /// `None` while nothing is left.
    next: Option<Instant>,
}

impl Drainer {
    pub fn new() -> Drainer {
        Drainer { touched: None, next: Some(Instant::now()) }
    }

    pub fn tick(&mut self, host: &Host) {
        let (touched, now) = (state_touched(host), Instant::now());
        if std::mem::replace(&mut self.touched, touched) != touched {
            self.next.get_or_insert(now);
        }
        if self.next.is_none_or(|next| now < next) {
            return;
        }
        let is_left = is_left_after_drain(host).unwrap_or_else(|error| {
            warn!(error = %printable(&error.to_string()), "cannot let drained addresses go");
            true
        });
        self.next = is_left.then(|| now + DRAIN_PAUSE);
    }
}

fn is_left_after_drain(host: &Host) -> Result<bool, proxyshift_driver::Error> {
    // A command fails at once on a held lock, so it is not taken for nothing.
    if local_routes::list()?.is_empty() {
        return Ok(false);
    }
    let _lock = match host.state.lock() {
        Err(proxyshift_state::Error::Busy(_)) => return Ok(true),
        lock => lock?,
    };
    Ok(pending(&host.state)?.is_some() || drain()? > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_attempt_is_repeated_after_a_change_and_a_pause_or_much_later() {
        let last = Try { proxy: ProxyState::Absent, at: Instant::now(), pause: Duration::from_secs(8) };
        for (proxy, seconds, repeats) in [
            (ProxyState::Unknown, 7, false),
            (ProxyState::Unknown, 8, true),
            (ProxyState::Absent, 899, false),
            (ProxyState::Absent, 900, true),
        ] {
            assert_eq!(last.may_repeat(&proxy, last.at + Duration::from_secs(seconds)), repeats);
        }
    }
}
