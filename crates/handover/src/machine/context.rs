//! What every activity shares: the request, the facts so far, the report, and the effects to come.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use proxyshift_model::{
    KubeProxy, Mode, Phase, Postmortem, ProcessId, Reading, Step, VirtualServer, counted,
};

use crate::{
    Baseline, Direction, Effect, Event, Fact, Failure, Fault, Journal, Look, Now, Options, Outcome, Report,
    Request, Timing,
};

pub(super) const TRAFFIC_POLL: Duration = Duration::from_millis(250);

/// From one activity to the next.
pub(super) enum Transition {
    Move(Box<Journal>),
    Resume(Box<Journal>, Look),
    /// With what to say of the move that has arrived.
    Soak(String),
    Guard(Box<Journal>),
    End,
}

pub(super) struct Context {
    pub request: Request,
    pub options: Options,
    pub now: Now,
    pub effects: Vec<Effect>,
    pub report: Report,
    /// The request is for the mode that an unfinished handover came from.
    pub wants_way_back: bool,
    pub boot_id: String,
    pub baseline: Option<Baseline>,

    pub is_abort_asked: bool,
    pub standby_lost: Option<Fault>,
    pub can_restart: bool,
    pub has_written_standby: bool,
    /// How many stuck connections that has released.
    pub released: usize,
    /// The old kube-proxy's sync that the copy has, and that process.
    pub followed: (Option<Timestamp>, Option<ProcessId>),
    pub follows_api: Option<bool>,
    /// When the real traffic was last judged.
    traffic_judged: Duration,
    pub felix: BTreeSet<i32>,
    pub reading: Reading,
    pub postmortem: Postmortem,
}

impl Context {
    pub fn new(request: Request, options: Options) -> Context {
        Context {
            request,
            options,
            now: Now::default(),
            effects: Vec::new(),
            report: Report::new(Mode::Nftables, Mode::Nftables),
            wants_way_back: false,
            boot_id: String::new(),
            baseline: None,
            is_abort_asked: false,
            standby_lost: None,
            can_restart: false,
            has_written_standby: false,
            released: 0,
            followed: (None, None),
            follows_api: None,
            traffic_judged: Duration::ZERO,
            felix: BTreeSet::new(),
            reading: Reading::default(),
            postmortem: Postmortem::default(),
        }
    }

    pub fn note(&mut self, fact: Fact) {
        let report = &mut self.report;
        match fact {
            Fact::AbortAsked => self.is_abort_asked = true,
            Fact::Caution(text) => self.caution(text),
            Fact::StandbyLost(fault) => self.standby_lost = Some(fault),
            Fact::Switch { can_restart } => self.can_restart = can_restart,
            Fact::Serving(released) => (self.has_written_standby, self.released) = (true, released),
            Fact::Followed { sync, process } => self.followed = (sync, process),
            Fact::Carried(carried) => {
                report.flows_carried += carried.flows;
                report.flows_lost += carried.lost.len();
                report.longest_hold = report.longest_hold.max(carried.longest_hold);
                if carried.has_dropped_datagrams {
                    self.caution("this kernel cannot queue packets, so UDP datagrams sent while their flow left IPVS were lost".into());
                }
                if let Some(first) = carried.lost.first() {
                    let lost = counted(carried.lost.len(), "flow");
                    self.caution(format!("{lost} could not be carried over, such as {first}"));
                }
            }
            Fact::AffinityCarried(clients) => report.affinity_carried = clients,
            Fact::Draining(addresses) => report.draining = addresses,
            Fact::ServersRestored(gone) => report.foreign_ipvs_gone_seconds = Some(gone.as_secs_f64()),
            Fact::Felix(processes) => self.felix = processes,
            Fact::Traffic(traffic) => report.traffic = Some(traffic),
            Fact::Measured(reading) => self.reading = reading,
            Fact::Diagnosed(postmortem) => self.postmortem = postmortem,
        }
    }

    pub fn since(&self, moment: Duration) -> Duration {
        self.now.clock.saturating_sub(moment)
    }

    pub fn perform(&mut self, effects: impl IntoIterator<Item = Effect>) {
        self.effects.extend(effects);
    }

    /// For effects that give no input of their own.
    pub fn perform_and_go_on(&mut self, effects: impl IntoIterator<Item = Effect>) {
        self.perform(effects.into_iter().chain([Effect::Wait(Duration::ZERO)]));
    }

    pub fn attempt(&mut self, effect: Effect) {
        self.perform([Effect::Try(Box::new(effect))]);
    }

    pub fn observe(&mut self, with_rules: bool) {
        self.observe_after(Duration::ZERO, with_rules, None);
    }

    pub fn observe_after(&mut self, pause: Duration, with_rules: bool, process: Option<ProcessId>) {
        self.perform([Effect::Observe { pause, with_rules, process }]);
    }

    /// The copy follows the old kube-proxy's rules while that runs, and else the API.
    pub fn follow(&mut self, journal: &Journal, look: &Look) {
        let is_origin = look.observation.proxy().is_some_and(|proxy| journal.is_origin(proxy));
        self.follow_api(!is_origin || look.last_sync().is_none());
        if is_origin && look.last_sync() > self.followed.0 {
            // A Service that was new to the standby has been served by IPVS until now.
            let then_carry = journal.from == Mode::Ipvs && journal.goal() != Mode::Ipvs;
            self.perform([Effect::Follow { then_carry }]);
        }
    }

    pub fn follow_api(&mut self, follows: bool) {
        if self.follows_api.replace(follows) != Some(follows) {
            self.perform([Effect::FollowApi(follows)]);
        }
    }

    pub fn copy_rules(&mut self, to: Mode) {
        self.follows_api = None;
        self.perform([Effect::CopyRules { to }]);
    }

    /// Does nothing if the last time was only a moment ago.
    pub fn judge_traffic(&mut self, has_yielded: bool) {
        if self.since(self.traffic_judged) >= TRAFFIC_POLL {
            self.traffic_judged = self.now.clock;
            self.attempt(Effect::JudgeTraffic { has_yielded });
        }
    }

    /// Fails if the last judgement has found any.
    pub fn check_traffic(&self) -> Result<(), Failure> {
        let lost = self.report.traffic.iter().flat_map(|traffic| traffic.lost.iter().cloned());
        Some(Vec::from_iter(lost))
            .filter(|lost| !lost.is_empty())
            .map(Failure::Unanswered)
            .map_or(Ok(()), Err)
    }

    /// The cautions so far still hold.
    pub fn begin_report(&mut self, from: Mode, to: Mode) {
        self.report = Report { cautions: std::mem::take(&mut self.report.cautions), ..Report::new(from, to) };
    }

    /// For the report's two modes.
    pub fn new_journal(&self, proxy: &KubeProxy, foreign_servers: Vec<VirtualServer>) -> Journal {
        Journal {
            boot_id: self.boot_id.clone(),
            from: self.report.from,
            to: self.report.to,
            step: Step::Prepare,
            started: self.now.date,
            direction: Direction::Forward,
            switched: false,
            switch_process: None,
            old_process: proxy.process_id(),
            rejected_process: None,
            foreign_servers,
            exclude_cidrs: proxy.config.iter().flat_map(|config| config.exclude_cidrs.clone()).collect(),
            carry_over_waived: false,
            node_port_addresses: Vec::new(),
            probes: Vec::new(),
            is_rollback: false,
        }
    }

    pub fn announce(&mut self, event: Event) {
        self.perform([Effect::Announce(event)]);
    }

    pub fn notice(&mut self, text: String) {
        self.announce(Event::Notice(text));
    }

    pub fn caution(&mut self, text: String) {
        if !self.report.cautions.contains(&text) {
            self.notice(format!("Caution: {text}."));
            self.report.cautions.push(text);
        }
    }

    pub fn end_step(&mut self, step: Step, began: Duration, ok: bool, detail: String) {
        let timing = Timing { step, took: self.since(began), ok, detail };
        self.announce(Event::Ended(timing.clone()));
        self.report.steps.push(timing);
    }

    /// At worst the node is soaked once more.
    pub fn close_soak(&mut self) {
        if let Some(baseline) = self.baseline.take_if(|baseline| baseline.soak_due) {
            self.attempt(Effect::SaveBaseline(Some(Baseline { soak_due: false, ..baseline })));
        }
    }

    pub fn finish(&mut self, result: Result<Outcome, Failure>) -> Transition {
        self.perform([Effect::ReleaseSlot, Effect::Finish(Box::new(result))]);
        Transition::End
    }

    /// For a run in which no handover was begun or taken up.
    pub fn finish_plainly(&mut self, phase: Phase, message: String) -> Transition {
        self.finish(Ok(Outcome { phase, message, report: None }))
    }

    /// Arriving back is a success for whoever asked to go there.
    pub fn finish_with_report(&mut self, phase: Phase, message: String) -> Transition {
        let as_wanted =
            |is_wanted| if is_wanted && phase == Phase::RolledBack { Phase::Succeeded } else { phase };
        let report =
            Report { phase: as_wanted(self.wants_way_back), message: message.clone(), ..self.report.clone() };
        let phase = as_wanted(self.wants_way_back || matches!(self.request, Request::Abort { .. }));
        self.finish(Ok(Outcome { phase, message, report: Some(report) }))
    }
}
