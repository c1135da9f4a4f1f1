//! The ways into a handover: a new one, the way back, and one that a crash left.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use proxyshift_dataplane::{Assessment, Summary};
use proxyshift_kernel::Snapshot;
use proxyshift_kube_proxy::Latency;
use proxyshift_model::{ClusterNetwork, Declared, Family, KubeProxy, Mode, Observation, Phase, ProbeResult};
use proxyshift_standby as standby;
use proxyshift_state::{Lock, StateDir};

use crate::{
    Error, Event, Pending, Report, Soak, Switch, abort,
    baseline::Baseline,
    carry, drain,
    journal::{History, Journal},
    run::Run,
    served::last_served,
};

/// The node, and the means to change it.
pub struct Handover<'a> {
    pub host_root: &'a Path,
    pub state: &'a StateDir,
    pub observe: &'a dyn Fn() -> Observation,
    /// What the API says the Services are. Asked only when the new rules differ from the old.
    pub declared: &'a dyn Fn() -> Result<Declared, String>,
    /// `None` if the API cannot be asked.
    pub cluster: &'a dyn Fn() -> Option<ClusterNetwork>,
    /// Runs the quick traffic probes.
    pub probe: &'a dyn Fn() -> Vec<ProbeResult>,
    pub latency: &'a dyn Fn() -> Option<Latency>,
    /// What a move is judged by. With none, it is not.
    pub soak: Option<Soak>,
    pub switch: &'a mut dyn Switch,
    pub on_event: &'a dyn Fn(Event<'_>),
    /// Set to turn back, as Ctrl-C does.
    pub abort: &'a AtomicBool,
    /// For the switch and the first sync together. The way back gets as long again, and two minutes at least.
    pub timeout: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Order {
    pub waived: BTreeSet<String>,
    /// Prepare, and stop there.
    pub dry_run: bool,
}

impl Handover<'_> {
    /// Moves the node to `to`. With an unfinished handover, continues that or leads it back.
    pub fn migrate(self, lock: &Lock, to: Mode, order: &Order) -> Result<Report, Error> {
        match self.unfinished(order.dry_run)? {
            Some(journal) if order.dry_run => Err(unfinished(&journal)),
            Some(journal) if journal.to == to => self.resume(lock, Journal { failure: None, ..journal }),
            Some(journal) if journal.from == to => {
                self.resume_back(lock, journal, "a move back was asked for").map(as_asked)
            }
            Some(journal) => Err(unfinished(&journal)),
            None => match Baseline::if_due(self.state).filter(|baseline| baseline.to == to && !order.dry_run)
            {
                Some(baseline) if (self.observe)().running_mode() == Some(to) => {
                    let report =
                        Report { probes_before: baseline.reading.probes, ..Report::new(baseline.from, to) };
                    let message = format!("kube-proxy had moved from {} to {to} mode.", baseline.from);
                    Ok(self.judge(lock, report.ended(Phase::Succeeded, message)))
                }
                _ => self.begin(lock, to, order, false),
            },
        }
    }

    /// Moves the node to the mode that it had before the last handover.
    pub fn rollback(self, lock: &Lock, order: &Order) -> Result<Report, Error> {
        let journal = self.unfinished(order.dry_run)?;
        let running = journal.is_none().then(self.observe).and_then(|observation| observation.running_mode());
        match (journal, History::read(self.state, running)?) {
            (Some(journal), _) if order.dry_run => Err(unfinished(&journal)),
            (Some(journal), _) if journal.is_rollback => {
                self.resume(lock, Journal { failure: None, ..journal })
            }
            (Some(journal), _) => self.resume_back(lock, journal, "a rollback was asked for").map(as_asked),
            (None, Some(last)) => {
                self.begin(lock, if last.is_rollback { last.to } else { last.from }, order, true)
            }
            (None, None) => Err(Error::Refused(
                "no handover has moved this node: name the mode, with migrate --to".into(),
            )),
        }
    }

    /// Leads an unfinished handover back. `None` if there is none.
    pub fn abort(self, lock: &Lock) -> Result<Option<Report>, Error> {
        self.unfinished(false)?.map(|journal| self.resume_back(lock, journal, "aborted")).transpose()
    }

    /// Ends a handover that nobody runs any more, in whichever of its two modes kube-proxy has
    /// synced. With neither, a switch that acts leads it back; otherwise the standby goes on serving.
    pub fn settle(mut self, lock: &Lock) -> Result<Option<Report>, Error> {
        let Some(journal) = self.unfinished(false)? else { return Ok(None) };
        let observation = (self.observe)();
        let synced =
            observation.proxy().filter(|proxy| proxy.sync.latest().is_some()).map(|proxy| proxy.mode);
        if !self.switch.acts() {
            // Should kube-proxy be replaced just now, nobody has asked for the node to stay armed.
            self.timeout = self.timeout.min(Duration::from_secs(5));
        }
        // The soak is left to whoever asked for it.
        self.soak = None;
        let must_leave = journal.failure.is_some() && self.switch.acts();
        match synced {
            Some(mode) if mode == journal.to && !must_leave => {
                self.resume(lock, Journal { failure: None, ..journal }).map(Some)
            }
            Some(mode) if mode == journal.from => {
                self.resume_back(lock, journal, "it was interrupted").map(Some)
            }
            _ if self.switch.acts() => self.resume_back(lock, journal, "it was interrupted").map(Some),
            _ => Err(unfinished(&journal)),
        }
    }

    /// Waits for kube-proxy to sync, in `mode`, each family that had Services in the last handover. False at
    /// the timeout, on an abort, or once another mode runs.
    pub fn await_sync(&self, mode: Mode) -> bool {
        let families = last_served(self.state).ok().flatten().unwrap_or_default().families();
        let start = Instant::now();
        loop {
            let observation = (self.observe)();
            if self.is_synced(&observation, mode, &families) {
                return true;
            }
            let runs_another = observation.running_mode().is_some_and(|running| running != mode);
            if runs_another || start.elapsed() > self.timeout || self.is_abort_asked() {
                return false;
            }
            thread::sleep(Duration::from_secs(1));
        }
    }

    /// Whether kube-proxy has synced in `mode`, each of `families` included, and those rules are still there.
    pub(crate) fn is_synced(&self, observation: &Observation, mode: Mode, families: &[Family]) -> bool {
        let claims = |proxy: &KubeProxy| {
            proxy.mode == mode
                && proxy.sync.latest().is_some()
                && families.iter().all(|&family| proxy.sync.last(family).is_some())
        };
        observation.proxy().is_some_and(claims)
            && self.assess(observation).live.is_some_and(|live| {
                !live.synced.is_empty() && families.iter().all(|family| live.synced.contains(family))
            })
    }

    pub(crate) fn assess(&self, observation: &Observation) -> Assessment {
        Assessment::of(Snapshot::read(self.host_root, &Summary), observation, &[])
    }

    pub(crate) fn is_abort_asked(&self) -> bool {
        self.abort.load(Ordering::Relaxed) || abort::is_requested(self.state)
    }

    fn unfinished(&self, dry_run: bool) -> Result<Option<Journal>, Error> {
        abort::clear(self.state)?;
        let damage = match Journal::read(self.state)
            .and_then(|journal| journal.map(|journal| Ok((journal, last_served(self.state)?))).transpose())
        {
            Ok(None) => return Ok(None),
            Ok(Some((journal, Some(_)))) => return Ok(Some(journal)),
            Ok(Some((_, None))) => "the unfinished handover's routes are missing".to_owned(),
            Err(Error::State(damage @ proxyshift_state::Error::Damaged { .. })) => damage.to_string(),
            Err(error) => return Err(error),
        };
        // It cannot be taken up, but a synced kube-proxy needs no standby.
        let (observation, families) = ((self.observe)(), standby::families()?);
        if dry_run
            || !observation.running_mode().is_some_and(|mode| self.is_synced(&observation, mode, &families))
        {
            return Err(Error::Unchecked(format!(
                "{damage}. Any standby goes on serving: run `proxyshift abort` once kube-proxy has synced each IP family"
            )));
        }
        (self.on_event)(Event::Notice(&format!(
            "Removing the standby beside the synced kube-proxy, as {damage}."
        )));
        carry::resume(self.state)?;
        standby::remove()?;
        drain()?;
        Journal::end(self.state).map(|()| None)
    }

    fn resume_back(self, lock: &Lock, journal: Journal, why: &str) -> Result<Report, Error> {
        let failure = journal.failure.clone().or_else(|| Some(why.to_owned()));
        self.resume(lock, Journal { failure, ..journal })
    }

    fn resume(self, lock: &Lock, journal: Journal) -> Result<Report, Error> {
        (self.on_event)(Event::Notice(&format!(
            "Taking up the handover from {} to {}, which stopped at {}.",
            journal.from, journal.to, journal.step
        )));
        let served = last_served(self.state)?
            .ok_or_else(|| Error::Unchecked("the unfinished handover's routes are missing".into()))?;
        let report = Report {
            frontends_before: served.frontends(),
            probes_before: journal.probes.clone(),
            ..Report::new(journal.from, journal.to)
        };
        Ok(Run::new(self, lock, journal, served, report).finish(true))
    }
}

fn unfinished(journal: &Journal) -> Error {
    Error::Refused(Pending::from(journal).to_string())
}

/// Arriving back is a success for whoever asked to go there.
fn as_asked(report: Report) -> Report {
    Report {
        phase: if report.phase == Phase::RolledBack { Phase::Succeeded } else { report.phase },
        ..report
    }
}
