//! The ways into a handover: a new one, the way back, and one that a crash left.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{ipvs::VirtualServer, sysctl};
use proxyshift_kube_proxy::Latency;
use proxyshift_model::{
    Declared, KubeProxy, Mode, Observation, Phase, ProbeResult, ProbeStatus, Severity, Verdict,
};
use proxyshift_preflight::{Facts, judge};
use proxyshift_state::{Lock, StateDir};

use crate::{
    Error, Event, Pending, Report, Served, Soak, Step, Switch, Timing, abort,
    baseline::Baseline,
    carry, cautions, drain, health,
    journal::{History, Journal},
    measure,
    run::Run,
    served::last_served,
    standby,
    watch::process_of,
};

/// The node, and the means to change it.
pub struct Handover<'a> {
    pub host_root: &'a Path,
    pub state: &'a StateDir,
    pub observe: &'a dyn Fn() -> Observation,
    /// What the API says the Services are. Asked only when the new rules differ from the old.
    pub declared: &'a dyn Fn() -> Result<Declared, String>,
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

    pub(crate) fn is_abort_asked(&self) -> bool {
        self.abort.load(Ordering::Relaxed) || abort::is_requested(self.state)
    }

    /// Leads a move that had arrived back, behind a new standby. No finding or probe stops that.
    pub(crate) fn turn_back(self, lock: &Lock, report: Report, reason: String) -> Result<Report, Error> {
        let observation = (self.observe)();
        let proxy = observation
            .proxy()
            .filter(|proxy| proxy.mode == report.to)
            .ok_or_else(|| Error::Refused("there are no live rules to copy".into()))?;
        let mut assessment = Assessment::read(self.host_root, &observation, &[]);
        let served = prepare(&mut assessment, proxy)?;
        (self.on_event)(Event::TurnedBack(&reason));
        let journal = Journal {
            from: report.from,
            failure: Some(reason),
            switched: true,
            ..journal(proxy, report.to, bystanders(&assessment))?
        };
        drop(assessment);
        served.save(self.state)?;
        journal.write(self.state)?;
        Ok(Run::new(self, lock, journal, served, report).finish(false))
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
        let assessment = Assessment::read(self.host_root, &(self.observe)(), &[]);
        if dry_run || assessment.live.is_none_or(|live| live.synced.is_empty()) {
            return Err(Error::Unchecked(format!(
                "{damage}. Any standby goes on serving: run `proxyshift abort` once kube-proxy has synced"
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

    /// False if it was aborted first.
    fn await_turn(&mut self) -> Result<bool, Error> {
        let mut announced = String::new();
        while let Some(obstacle) = self.switch.reserve()? {
            if self.is_abort_asked() {
                return Ok(false);
            }
            if obstacle != announced {
                (self.on_event)(Event::Notice(&format!("Waiting for {obstacle}.")));
                announced = obstacle;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(true)
    }

    fn begin(mut self, lock: &Lock, to: Mode, order: &Order, is_rollback: bool) -> Result<Report, Error> {
        let start = Instant::now();
        // A kube-proxy in a long sync may miss one question.
        let mut looks = std::iter::repeat_with(self.observe).take(3);
        let answered = looks.find(|look| look.proxy().is_some_and(|proxy| proxy.sync.latest().is_some()));
        let observation = answered.unwrap_or_else(self.observe);
        let proxy = match &observation {
            Observation::Running(proxy) => (**proxy).clone(),
            Observation::Absent => {
                return Err(Error::Refused(
                    "no kube-proxy is running, so there is nothing to hand over".into(),
                ));
            }
            Observation::Unknown(reason) => return Err(Error::Unchecked(reason.clone())),
        };
        let mut report = Report::new(proxy.mode, to);
        if proxy.mode == to {
            return Ok(report.ended(Phase::Succeeded, format!("kube-proxy already runs in {to} mode.")));
        }

        (self.on_event)(Event::Began(Step::Prepare));
        let observation = observation.restarting_with(self.switch.vet(to)?);
        let assessment = Assessment::read(self.host_root, &observation, &[]);
        let facts = Facts::gather(self.host_root, to, observation, assessment);
        let preflight = judge(&facts, order.waived.clone());
        let ignore_masquerade =
            preflight.with_status(Severity::Waived).any(|finding| finding.id == "config-carry-over");
        let (verdict, headline) = (preflight.verdict, preflight.headline());
        report.preflight = Some(preflight);
        if verdict != Verdict::Ready {
            return Ok(report.ended(Phase::Blocked, headline));
        }

        // The way back never waits.
        if !order.dry_run && !is_rollback && self.switch.reserve()?.is_some() {
            drop(facts);
            return match self.await_turn()? {
                // What was read before the wait is stale.
                true => self.begin(lock, to, order, is_rollback),
                false => Ok(report.ended(Phase::RolledBack, "Aborted while it waited for a slot.")),
            };
        }

        let mut assessment = facts.into_assessment();
        let served = prepare(&mut assessment, &proxy)?;
        let bystanders = bystanders(&assessment);
        report.frontends_before = served.frontends();
        report.cautions = cautions::foresee(&proxy, to, &served, &bystanders);
        report.probes_before = (self.probe)();
        // Only a probe that passes now can show later that something broke.
        let probes: Vec<_> =
            report.probes_before.iter().filter(|probe| probe.status == ProbeStatus::Pass).cloned().collect();
        let probed = match &report.probes_before {
            all if all.iter().all(|probe| probe.status == ProbeStatus::Skipped) => "no probes".to_owned(),
            all if all.iter().all(|probe| probe.family.is_none()) => {
                format!("no fixtures, probes: {}", ProbeResult::tally(all))
            }
            all => format!("probes: {}", ProbeResult::tally(all)),
        };
        let detail =
            format!("{verdict}, {}, {probed}", proxyshift_model::counted(served.frontends(), "frontend"));
        let timing = Timing { step: Step::Prepare, took: start.elapsed(), ok: true, detail };
        (self.on_event)(Event::Ended(&timing));
        report.steps.push(timing);
        report
            .cautions
            .iter()
            .for_each(|caution| (self.on_event)(Event::Notice(&format!("Caution: {caution}."))));
        if order.dry_run {
            return Ok(report.ended(Phase::Succeeded, "Nothing was changed."));
        }

        match self.soak.filter(|_| !is_rollback) {
            Some(soak) => {
                let reading = measure::so_far((self.latency)(), report.probes_before.clone());
                Baseline { from: proxy.mode, to, reading, soak_due: !soak.period.is_zero() }
                    .write(self.state)?;
            }
            None => Baseline::remove(self.state)?,
        }
        let journal = Journal { probes, ignore_masquerade, is_rollback, ..journal(&proxy, to, bystanders)? };
        drop(assessment);
        served.save(self.state)?;
        journal.write(self.state)?;
        Ok(Run::new(self, lock, journal, served, report).following(proxy.sync.latest()).finish(false))
    }
}

fn journal(proxy: &KubeProxy, to: Mode, bystanders: Vec<VirtualServer>) -> Result<Journal, Error> {
    Ok(Journal {
        boot_id: sysctl::boot_id()?,
        from: proxy.mode,
        to,
        step: Step::Prepare,
        started: Timestamp::now(),
        failure: None,
        switched: false,
        probes: Vec::new(),
        switch_process: None,
        old_process: process_of(proxy),
        bystanders,
        exclude_cidrs: proxy.config.as_ref().map(|config| config.exclude_cidrs.clone()).unwrap_or_default(),
        ignore_masquerade: false,
        is_rollback: false,
    })
}

fn bystanders(assessment: &Assessment) -> Vec<VirtualServer> {
    assessment.virtual_servers().filter(|(_, own)| !own).map(|(server, _)| server.clone()).collect()
}

/// No waiver reaches this: without whole rules to copy there can be no standby.
fn prepare(assessment: &mut Assessment, proxy: &KubeProxy) -> Result<Served, Error> {
    if let Some(problem) = assessment.problems.first() {
        return Err(Error::Unchecked(problem.clone()));
    }
    if assessment.live.as_ref().is_none_or(|live| live.synced.is_empty()) {
        return Err(Error::Refused(format!(
            "kube-proxy has not completed a sync in {} mode, so there are no rules to copy",
            proxy.mode
        )));
    }
    Ok(Served { health: health::record(proxy), ..Served::read(assessment)? })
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
