//! Keeps the view of the node current, at a bounded share of one core.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant, SystemTime},
};

use proxyshift_driver::{Host, pending};
use proxyshift_handover::Journal;
use proxyshift_kernel::memory;
use proxyshift_kube_proxy::is_alive;
use proxyshift_model::{Backend, Family, KubeProxy, Mode, Observation, Verdict, printable};
use tokio::sync::watch;
use tracing::{debug, info};

use super::{View, cpu, rehearsals::Rehearsals};

/// Rests, as multiples of the CPU time just spent. While the rules keep changing, scans take 1.4% of a
/// core and looks at kube-proxy 0.4%.
const SCAN_REST: u32 = 70;
const BUSY_LOOK_REST: u32 = 250;
const QUIET: Pace = Pace { tick: Duration::from_secs(2), scan_rest: 2500, look_rest: 4000, looks: (10, 30) };
/// Scans take 0.008% of a core, and looks and ticks about as much each.
const IDLE: Pace =
    Pace { tick: Duration::from_secs(8), scan_rest: 12_500, look_rest: 14_000, looks: (30, 60) };
/// For so long nothing has changed on a node that is idle.
const IDLE_AFTER: Duration = Duration::from_secs(120);
/// kube-proxy sets its sync gauge a moment after its rules appear.
const SETTLING: Duration = Duration::from_secs(5);
/// The fingerprint sees no change to x_tables, IPVS, ipsets or files, so a quiet node is scanned too.
const QUIET_SCANS: Duration = Duration::from_secs(30);
/// While a node is blocked, someone may be waiting to see a fix of that kind. It may cost 0.4% of a core.
const BLOCKED_SCANS: (Duration, u32) = (Duration::from_secs(10), 250);
/// The kernel takes each scan's scratch namespace down later, at a cost that no clock of ours shows.
const BUSY_SCANS: Duration = Duration::from_secs(4);
/// Between a handover's steps residue comes and goes, and the CPU is needed. Scans wait for a lull.
const HANDOVER_LULL: Duration = Duration::from_secs(30);

/// How often a node is read while nothing is seen to change.
struct Pace {
    tick: Duration,
    scan_rest: u32,
    look_rest: u32,
    /// The shortest and the longest rest after a look, in seconds.
    looks: (u64, u64),
}

#[derive(Default)]
pub struct Monitor {
    /// The unfinished handover, and since when it has been at its step.
    handover: Option<(Journal, Instant)>,
    fingerprint: Option<(u64, Instant)>,
    stirred: Option<Instant>,
    look: Option<(Effort, Observation)>,
    scan: Option<Scan>,
    rehearsals: Rehearsals,
}

struct Scan {
    effort: Effort,
    fingerprint: u64,
    proxy: ProxyState,
    is_blocked: bool,
}

/// One piece of work: when it ended, and the CPU time that it took.
#[derive(Clone, Copy)]
struct Effort {
    ended: Instant,
    cost: Duration,
}

/// The parts of an observation that decide what counts as residue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ProxyState {
    Absent,
    Unknown,
    Running { mode: Mode, pid: Option<i32>, backend: Option<Backend>, synced: [bool; 2] },
}

impl Monitor {
    /// Makes the next tick read everything, however recently it was read.
    pub fn hurry(&mut self) {
        (self.look, self.scan) = (None, None);
    }

    /// Keeps the node from counting as idle for a while.
    pub fn stay_alert(&mut self) {
        self.stirred = Some(Instant::now());
    }

    pub fn until_next_tick(&self) -> Duration {
        self.pace(Instant::now()).tick
    }

    fn pace(&self, now: Instant) -> &'static Pace {
        let is_idle = self.handover.is_none()
            && self.fingerprint.is_some_and(|(_, since)| now - since > IDLE_AFTER)
            && self.stirred.is_none_or(|then| now.saturating_duration_since(then) > IDLE_AFTER)
            && self.scan.as_ref().is_some_and(|scan| !scan.is_blocked)
            && self.proxy().is_some_and(|proxy| proxy.sync.latest().is_some() && proxy.process.is_some());
        if is_idle { &IDLE } else { &QUIET }
    }

    fn proxy(&self) -> Option<&KubeProxy> {
        self.look.as_ref()?.1.proxy()
    }

    pub fn tick(&mut self, host: &Host, view: &watch::Sender<View>) {
        let (fingerprint, now) = (fingerprint(host), Instant::now());
        let since = self.fingerprint.filter(|(last, _)| *last == fingerprint).map_or(now, |(_, since)| since);
        self.fingerprint = Some((fingerprint, since));
        self.follow_handover(host, view, now);
        if self.proxy().and_then(KubeProxy::process_id).is_some_and(|process| !is_alive(process)) {
            self.look = None;
            self.stay_alert();
        }
        let pace = self.pace(now);
        let busy = now - since < SETTLING || self.handover.is_some();
        let in_motion = self.handover.as_ref().is_some_and(|(_, since)| now - *since < HANDOVER_LULL);

        let wants_scan = |monitor: &Monitor, observation: &Observation| {
            (monitor.handover.is_none() && monitor.rehearsals.is_due(now))
                || monitor.scan.as_ref().is_none_or(|scan| {
                    !in_motion && scan.is_due(fingerprint, &ProxyState::of(observation), pace, now)
                })
        };
        // A scan is judged against the kube-proxy of that moment, never against an earlier look.
        if self
            .look
            .as_ref()
            .is_some_and(|(effort, seen)| !effort.look_is_due(busy, pace, now) && !wants_scan(self, seen))
        {
            return;
        }
        let ((observation, latency), effort) = Effort::of(|| host.finder.observe_with_latency());
        let mut is_move = false;
        let scan = wants_scan(self, &observation).then(|| {
            Effort::of(|| {
                let survey = host.survey(&observation, |facts| {
                    is_move = true;
                    self.rehearsals.current(host, facts, self.handover.is_none())
                });
                memory::release_unused();
                survey
            })
        });
        if let Some((survey, effort)) = &scan {
            debug!(cpu_seconds = effort.cost.as_secs_f64(), "scanned the node");
            let proxy = ProxyState::of(&observation);
            // Rehearsals have a budget of their own, and must not put scans off.
            let cost = effort.cost.saturating_sub(self.rehearsals.take_cost(is_move));
            let is_blocked = survey.preflight.verdict == Verdict::Blocked;
            self.scan = Some(Scan { effort: Effort { cost, ..*effort }, fingerprint, proxy, is_blocked });
        }
        self.look = Some((effort, observation.clone()));
        let kube_proxies = host.finder.count(&observation);
        let history = scan.as_ref().and_then(|_| host.history().ok());
        view.send_modify(|view| {
            view.record.kube_proxies = kube_proxies;
            history.into_iter().for_each(|all| view.record.history = all.for_the_api(&Default::default()));
            if view.observation.as_ref().map(ProxyState::of) != Some(ProxyState::of(&observation)) {
                log_observation(&observation);
            }
            (view.observation, view.observed_at) = (Some(observation), Some(effort.ended));
            view.last_queued = latency.as_ref().map(|seen| seen.last_queued.clone()).unwrap_or_default();
            latency.into_iter().for_each(|latency| view.latencies.absorb(latency));
            if let Some((survey, effort)) = scan {
                let before = view.residue_condition();
                view.residue = Some(survey.residue);
                view.programmed = survey.programmed;
                view.record.tables = survey.own_table.map(|name| format!("table {name} is in the kernel"));
                view.set_preflight(survey.preflight);
                view.scans += 1;
                view.scan_time += effort.cost;
                let after = view.residue_condition();
                if after.reason != before.reason {
                    info!(reason = after.reason, detail = %printable(&after.message), "residue");
                    if after.holds == Some(true) {
                        view.announce(true, after.reason, after.message);
                    }
                }
            }
        });
    }

    fn follow_handover(&mut self, host: &Host, view: &watch::Sender<View>, now: Instant) {
        let read = pending(&host.state);
        let (unreadable, handover) = (read.is_err(), read.ok().flatten());
        if handover.as_ref() != self.handover.as_ref().map(|(known, _)| known) {
            self.handover = handover.clone().map(|handover| (handover, now));
            self.look = None;
        }
        view.send_if_modified(|view| {
            let has_turned = view.handovers.pending.is_some() != handover.is_some();
            (view.handovers.pending, view.handovers.journal_unreadable) = (handover, unreadable);
            // Only scrapes read the rest, so nobody needs waking.
            has_turned
        });
    }
}

/// A command that changes the node journals it, which touches the state directory.
pub fn state_touched(host: &Host) -> Option<SystemTime> {
    std::fs::metadata(host.state.path("")).and_then(|directory| directory.modified()).ok()
}

fn fingerprint(host: &Host) -> u64 {
    let mut hasher = DefaultHasher::new();
    let next_config =
        host.split.get().and_then(|split| Some(split.running(Mode::Nftables)?.config_file()?.1.to_owned()));
    (host.fingerprint(), state_touched(host), next_config).hash(&mut hasher);
    hasher.finish()
}

impl Scan {
    fn is_due(&self, fingerprint: u64, proxy: &ProxyState, pace: &Pace, now: Instant) -> bool {
        let age = now.saturating_duration_since(self.effort.ended);
        let changed = self.fingerprint != fingerprint || self.proxy != *proxy;
        match changed {
            true => age >= BUSY_SCANS.max(self.effort.cost * SCAN_REST),
            false if self.is_blocked => age >= BLOCKED_SCANS.0.max(self.effort.cost * BLOCKED_SCANS.1),
            false => age >= QUIET_SCANS.max(self.effort.cost * pace.scan_rest),
        }
    }
}

impl Effort {
    fn of<T>(work: impl FnOnce() -> T) -> (T, Effort) {
        let (began, before) = (Instant::now(), cpu::spent_working());
        let result = work();
        let cost = before.and_then(|before| Ok(cpu::spent_working()?.saturating_sub(before)));
        (result, Effort { ended: Instant::now(), cost: cost.unwrap_or_else(|_| began.elapsed()) })
    }

    fn look_is_due(&self, busy: bool, pace: &Pace, now: Instant) -> bool {
        let quiet = (self.cost * pace.look_rest)
            .clamp(Duration::from_secs(pace.looks.0), Duration::from_secs(pace.looks.1));
        let rest = if busy { quiet.min(self.cost * BUSY_LOOK_REST) } else { quiet };
        now.saturating_duration_since(self.ended) >= rest
    }
}

impl ProxyState {
    pub fn of(observation: &Observation) -> ProxyState {
        match observation {
            Observation::Absent => ProxyState::Absent,
            Observation::Unknown(_) => ProxyState::Unknown,
            Observation::Running(proxy) => ProxyState::Running {
                mode: proxy.mode,
                pid: proxy.process.as_ref().map(|process| process.pid),
                backend: proxy.iptables_backend,
                synced: Family::ALL.map(|family| proxy.sync.last(family).is_some()),
            },
        }
    }
}

fn log_observation(observation: &Observation) {
    match observation {
        Observation::Absent => info!("no kube-proxy runs"),
        Observation::Unknown(reason) => info!(reason, "cannot tell what kube-proxy does"),
        Observation::Running(proxy) => {
            info!(mode = %proxy.mode, synced = proxy.sync.latest().is_some(), "kube-proxy runs");
        }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Form, ProxyProcess, SyncState};

    use super::*;

    /// The scans of one simulated day of one-second ticks, and their share of a core.
    fn day(cost: Duration, pace: &Pace, changing: bool) -> (u32, f64) {
        let start = Instant::now();
        let (mut last, mut scans) = (None::<Scan>, 0);
        for second in 0..86_400 {
            let (now, fingerprint) = (start + Duration::from_secs(second), if changing { second } else { 0 });
            if last.as_ref().is_none_or(|scan| scan.is_due(fingerprint, &ProxyState::Absent, pace, now)) {
                let effort = Effort { ended: now + cost, cost };
                last = Some(Scan { effort, fingerprint, proxy: ProxyState::Absent, is_blocked: false });
                scans += 1;
            }
        }
        (scans, (cost * scans).as_secs_f64() / 86_400.0)
    }

    #[test]
    fn scans_keep_to_their_share_of_a_core() {
        for cost in [20, 100, 1500].map(Duration::from_millis) {
            let ((_, busy), (quiet_scans, quiet)) = (day(cost, &QUIET, true), day(cost, &QUIET, false));
            assert!((0.003..0.015).contains(&busy), "{cost:?}: {busy}");
            assert!(quiet < 0.00042 && quiet_scans >= 23, "{cost:?}: {quiet}");
            assert!(day(cost, &IDLE, false).1 < 0.00009 && day(cost, &IDLE, true).1 == busy, "{cost:?}");
        }
    }

    #[test]
    fn only_a_node_on_which_nothing_is_awaited_is_idle() {
        let (start, synced) = (Instant::now(), SyncState::Shared { last: Some(jiff::Timestamp::UNIX_EPOCH) });
        let (now, effort) = (start + 2 * IDLE_AFTER, Effort { ended: start, cost: Duration::ZERO });
        let look = |sync, process| {
            let proxy = KubeProxy { process, ..KubeProxy::new(Mode::Iptables, sync) };
            Some((effort, Observation::Running(Box::new(proxy))))
        };
        let scan = |is_blocked| Some(Scan { effort, fingerprint: 0, proxy: ProxyState::Absent, is_blocked });
        let process = ProxyProcess { pid: 1, start_ticks: 0, form: Form::Pod, program: String::new() };
        let idle = || Monitor {
            fingerprint: Some((0, start)),
            look: look(synced.clone(), Some(process.clone())),
            scan: scan(false),
            ..Monitor::default()
        };
        assert_eq!(idle().pace(now).tick, IDLE.tick);
        for (why, monitor) in [
            ("changed", Monitor { fingerprint: Some((0, now)), ..idle() }),
            ("stirred", Monitor { stirred: Some(now), ..idle() }),
            ("blocked", Monitor { scan: scan(true), ..idle() }),
            (
                "unsynced",
                Monitor { look: look(SyncState::Shared { last: None }, Some(process.clone())), ..idle() },
            ),
            ("unseen", Monitor { look: look(synced.clone(), None), ..idle() }),
        ] {
            assert_eq!(monitor.pace(now).tick, QUIET.tick, "{why}");
        }
    }

    #[test]
    fn a_small_node_is_scanned_within_10_s_of_a_change_and_every_minute() {
        for cost in [1, 23].map(Duration::from_millis) {
            assert!(day(cost, &QUIET, true).0 >= 8640 && day(cost, &QUIET, false).0 >= 1440, "{cost:?}");
        }
    }
}
