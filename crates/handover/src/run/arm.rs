//! The steps after which traffic flows whatever happens to kube-proxy.

use std::{collections::BTreeSet, sync::Arc};

use proxyshift_dataplane::Assessment;
use proxyshift_model::{Frontend, KubeProxy, Mode, Observation, counted};
use proxyshift_standby::{self as standby, Health, Options};

use super::{Run, probes::tallied};
use crate::{
    Error, Served, affinity,
    carry::{self, Carried},
    drain, health,
    keeper::Keeper,
    stuck,
    watch::process_of,
};

impl Run<'_, '_> {
    pub(super) fn serve(&mut self) -> Result<String, Error> {
        self.finish_interrupted_slice()?;
        let observation = (self.node.observe)();
        self.copy_old_rules(&observation);
        self.write_standby()?;
        let released = stuck::release_all(&self.served)?;
        let also = if released == 0 {
            String::new()
        } else {
            format!(", {} released", counted(released, "stuck connection"))
        };
        let (results, verdict) = self.probe("through the standby");
        verdict
            .map(|()| format!("{}{also}{}", counted(self.served.frontends(), "frontend"), tallied(&results)))
    }

    fn write_standby(&mut self) -> Result<(), Error> {
        self.keeper = None;
        let responder =
            self.responder.as_ref().filter(|_| !self.served.health.is_empty()).and_then(|responder| {
                responder.set(&self.served.health);
                responder.port()
            });
        let mut options = Options {
            affinity: self.served.affinity.clone(),
            health: responder.map(|responder| Health { ports: self.served.health_ports(), responder }),
            precedence: self.served.precedence.clone(),
            masquerade_host: [self.journal.from, self.journal.to].contains(&Mode::Ipvs),
        };
        match standby::serve(&self.served.maps, &options) {
            // The redirect needs two modules that nothing else here does.
            Err(error) if responder.is_some() => {
                options.health = None;
                standby::serve(&self.served.maps, &options)?;
                self.responder = None;
                self.caution(format!("health checks go unanswered while kube-proxy restarts ({error})"));
            }
            result => result?,
        }
        self.keeper = Some(Keeper::start(self.served.clone(), options)?);
        Ok(())
    }

    pub(super) fn carry(&mut self) -> Result<String, Error> {
        let assessment = self.node.assess(&(self.node.observe)());
        self.carry_from(&assessment)?;
        let report = &self.report;
        let lost =
            if report.flows_lost == 0 { String::new() } else { format!(", {} lost", report.flows_lost) };
        Ok(format!(
            "{}{lost}, held for at most {:.2} s",
            counted(report.flows_carried, "flow"),
            report.longest_hold.as_secs_f64()
        ))
    }

    fn carry_from(&mut self, assessment: &Assessment) -> Result<(), Error> {
        drain::keep_all(assessment, &self.served.health_ports())?;
        let carried = carry::carry(self.node.state, assessment, &self.served)?;
        self.count(carried);
        Ok(())
    }

    /// Its packets may still be held, and its real servers missing.
    pub(super) fn finish_interrupted_slice(&mut self) -> Result<(), Error> {
        carry::resume(self.node.state).map(|finished| self.count(finished))
    }

    fn count(&mut self, carried: Carried) {
        self.report.flows_carried += carried.flows;
        self.report.flows_lost += carried.lost.len();
        self.report.longest_hold = self.report.longest_hold.max(carried.longest_hold);
        if let Some(first) = carried.lost.first() {
            self.caution(format!(
                "{} could not be carried over, such as {first}",
                counted(carried.lost.len(), "flow")
            ));
        }
    }

    /// Keeps the standby in step with the old kube-proxy.
    pub(super) fn follow(&mut self, observation: &Observation) -> Result<(), Error> {
        if let Some((assessment, frontends)) = self.copy_old_rules(observation) {
            let was_flushed = !self.served.is_in_kernel()?;
            self.write_standby()?;
            match was_flushed {
                true => stuck::release_all(&self.served)?,
                false => stuck::release(&self.served, &frontends)?,
            };
            // A Service that was new to the standby has been served by IPVS until now.
            if self.journal.from == Mode::Ipvs && self.journal.failure.is_none() {
                self.carry_from(&assessment)?;
            }
        }
        Ok(())
    }

    /// Takes in a sync of the old mode that the copy lacks, and says which frontends it changed.
    fn copy_old_rules(&mut self, observation: &Observation) -> Option<(Assessment, BTreeSet<Frontend>)> {
        let proxy = observation
            .proxy()
            .filter(|proxy| proxy.mode == self.journal.from && proxy.sync.latest() > self.followed)?;
        let mut assessment = self.node.assess(observation);
        let next = Served::read(&mut assessment);
        // What was read counts only if no successor can have been wiping it meanwhile.
        let is_same = |now: &KubeProxy| (now.mode, process_of(now)) == (proxy.mode, process_of(proxy));
        let is_whole = assessment.live.as_ref().is_some_and(|live| {
            self.served.maps.iter().all(|(plane, _)| live.synced.contains(&plane.family))
        });
        (is_whole && (self.node.observe)().proxy().is_some_and(is_same)).then_some(())?;
        // A rule that is not understood stays so until the next sync. A reading that failed is tried again.
        if matches!(next, Ok(_) | Err(Error::Refused(_))) {
            self.followed = proxy.sync.latest();
        }
        let mut next = self.note_if_failed(next)?;
        if self.served.undo_mass_deletion(&mut next) {
            self.caution(
                "the old rules have lost most of their Services at once, and the standby still serves those"
                    .to_owned(),
            );
        }
        next.affinity = affinity::merge(self.served.affinity.iter().chain(&next.affinity).copied());
        next.health = health::record(proxy);
        self.responder.iter().for_each(|responder| responder.set(&next.health));

        let all = self.served.routes().chain(next.routes()).map(|(frontend, _)| *frontend);
        let changed: BTreeSet<Frontend> =
            all.filter(|frontend| self.served.route(frontend) != next.route(frontend)).collect();
        let is_news = next.maps != self.served.maps || next.precedence != self.served.precedence;
        self.served = Arc::new(next);
        self.journal.old_process = process_of(proxy);
        let saved = self.served.save(self.node.state);
        self.note_if_failed(saved);
        is_news.then_some((assessment, changed))
    }
}
