//! Prepares a new handover: checks the node, copies its routes, and writes the first journal.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use proxyshift_dataplane::Assessment;
use proxyshift_kernel::{ipvs::VirtualServer, sysctl};
use proxyshift_model::{KubeProxy, Mode, Observation, Phase, ProbeResult, ProbeStatus, Severity, Verdict};
use proxyshift_preflight::{Facts, Rehearsing, judge};
use proxyshift_state::Lock;

use crate::{
    Error, Event, Handover, Order, Report, Served, Step, Timing, baseline::Baseline, cautions, health,
    journal::Journal, measure, run::Run, watch::process_of,
};

impl Handover<'_> {
    pub(crate) fn begin(
        mut self,
        lock: &Lock,
        to: Mode,
        order: &Order,
        is_rollback: bool,
    ) -> Result<Report, Error> {
        let start = Instant::now();
        let observation = self.look();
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
        let mut facts = Facts::gather(self.host_root, to, observation, assessment);
        facts.is_rollback = is_rollback;
        let wants_fix = |id: &str, status| status == Severity::Block && !order.waived.contains(id);
        let how = Rehearsing {
            host_root: self.host_root,
            cluster: self.cluster,
            asked: &[],
            wants_fix: &wants_fix,
        };
        let facts = facts.rehearsing(&how);
        facts.why_not_copied().map_or(Ok(()), |reason| Err(Error::Refused(reason)))?;
        let preflight = judge(&facts, order.waived.clone());
        let ignore_masquerade = order.waived.contains("config-carry-over");
        let mut node_port_addresses = facts.kept_node_port_addresses();
        node_port_addresses.retain(|_| !order.waived.contains("nodeport-addresses"));
        drop(facts);
        let (verdict, headline) = (preflight.verdict, preflight.headline());
        report.preflight = Some(preflight);
        if verdict != Verdict::Ready {
            return Ok(report.ended(Phase::Blocked, headline));
        }

        // The way back never waits.
        if !order.dry_run && !is_rollback && self.switch.reserve()?.is_some() {
            return match self.await_turn()? {
                // What was read before the wait is stale.
                true => self.begin(lock, to, order, is_rollback),
                false => Ok(report.ended(Phase::RolledBack, "Aborted while it waited for a slot.")),
            };
        }

        // The rehearsal took seconds, in which kube-proxy has gone on.
        let observation = self.look();
        let is_same = |now: &&KubeProxy| (now.mode, process_of(now)) == (proxy.mode, process_of(&proxy));
        let Some(proxy) = observation.proxy().filter(is_same).cloned() else {
            return Err(Error::Refused("kube-proxy was restarted while the move was being checked".into()));
        };
        let mut assessment = Assessment::read(self.host_root, &observation, &[]);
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
        let journal = Journal {
            probes,
            ignore_masquerade,
            node_port_addresses,
            is_rollback,
            ..journal(&proxy, to, bystanders)?
        };
        drop(assessment);
        served.save(self.state)?;
        journal.write(self.state)?;
        Ok(Run::new(self, lock, journal, served, report).following(proxy.sync.latest()).finish(false))
    }

    fn look(&self) -> Observation {
        // A kube-proxy in a long sync may miss one question.
        let mut looks = std::iter::repeat_with(self.observe).take(3);
        let answered = looks.find(|look| look.proxy().is_some_and(|proxy| proxy.sync.latest().is_some()));
        answered.unwrap_or_else(self.observe)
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
        node_port_addresses: Vec::new(),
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
