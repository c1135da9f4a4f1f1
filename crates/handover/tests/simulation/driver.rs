//! Performs the machine's effects on the model, as the real driver does on a node.

use std::time::Duration;

use proxyshift_handover::*;
use proxyshift_model::{
    self as model, Count, Declared, DeclaredEndpoint, DeclaredRoute, Family, Frontend, Handling, Mode,
    Parity, Postmortem, Preflight, ProbeResult, ProbeStatus, Protocol, Reading, Route, ServiceMap, Traffic,
};

use crate::{
    node::{Happening, LAST_WORDS, Node, Services, Temper},
    schedule::{Api, Interruption, Schedule, Switch},
};

/// Enough for the effects between a diagnosis and its announcement.
const MOMENT: Duration = Duration::from_millis(50);
/// By then a kube-proxy that dies at its start has done so.
const LATE: Duration = Duration::from_secs(1);

/// The node, and what outlives a run around it.
pub struct World {
    pub node: Node,
    pub schedule: Schedule,
    /// Of all runs together.
    pub effects: usize,
    /// When the switch command ends, and the mode that it brings.
    command: Option<(Duration, Mode)>,
    /// Of the latest one. Each has its own, below kube-proxy's.
    command_pid: i32,
    /// What the agent's status would keep of the request.
    pub attempt: Option<Attempt>,
    pub log: Option<Vec<String>>,
}

/// What ends with the process.
#[derive(Default)]
struct Process {
    began: Duration,
    hiccups: u8,
    facts: Vec<Fact>,
    /// Since when the witness has seen the new rules leave clients unanswered.
    unanswered_since: Option<Duration>,
    has_baseline: bool,
    saw_standby: bool,
    /// With whether it is for the way back.
    prepared: Option<(Mode, bool)>,
    has_failed_switch: bool,
    has_started_switch: bool,
    holds_slot: bool,
    has_missed_api: bool,
    cautions: Vec<String>,
}

pub enum End {
    Finished(Box<Result<Outcome, Failure>>),
    Killed,
}

fn fault(message: &str) -> Fault {
    Fault { kind: FaultKind::Failed, message: message.into() }
}

impl World {
    pub fn new(schedule: Schedule, keeps_log: bool) -> World {
        let mut node = Node::serving_in(schedule.from, schedule.delay);
        node.tempers = schedule.tempers.clone();
        schedule.changes.iter().for_each(|&(after, change)| node.schedule(after, change));
        World {
            node,
            schedule,
            effects: 0,
            command: None,
            command_pid: 0,
            attempt: None,
            log: keeps_log.then(Vec::new),
        }
    }

    /// One process, from its start to its end.
    pub fn run(&mut self, request: Request, options: Options) -> Result<End, String> {
        let end = self.run_process(request, options, None);
        self.node.end_process();
        end
    }

    /// What follows each end of a process, until the next takes over.
    pub fn guard(&mut self, period: Duration) -> Result<(), String> {
        let (until, journal) = (self.node.clock + period, self.node.disk.journal.clone());
        let (effects, interruptions) = (self.effects, std::mem::take(&mut self.schedule.interruptions));
        self.run_process(Request::Guard, self.schedule.options(), Some(until))?;
        (self.effects, self.schedule.interruptions) = (effects, interruptions);
        self.node.end_process();
        self.node.pass(until.saturating_sub(self.node.clock));
        if self.node.disk.journal == journal {
            Ok(())
        } else {
            Err("the guard has changed the journal".into())
        }
    }

    fn run_process(
        &mut self,
        request: Request,
        options: Options,
        until: Option<Duration>,
    ) -> Result<End, String> {
        let limit = self.node.clock + self.schedule.longest_run();
        let hiccups = if request == Request::Guard { self.schedule.guard_hiccups } else { 0 };
        let mut process = Process { began: self.node.clock, hiccups, ..Process::default() };
        let (mut state, mut next) = (State::new(request, options), Input::Start);
        loop {
            let mut effects = Vec::new();
            process.facts.extend(until.filter(|until| self.node.clock > *until).map(|_| Fact::AbortAsked));
            for input in std::mem::take(&mut process.facts).into_iter().map(Input::Fact).chain([next]) {
                if let Input::Fact(Fact::Caution(text)) = &input {
                    process.cautions.push(text.clone());
                }
                let more;
                (state, more) = step(state, input, self.node.now());
                effects.extend(more);
            }
            if self.node.clock > limit {
                return Err("the run has not ended within its timeouts".into());
            }
            let mut given = None;
            for effect in effects {
                self.log.iter_mut().for_each(|log| log.push(format!("{:.2?} {effect:?}", self.node.clock)));
                if given.is_some() {
                    return Err(format!("{effect:?} follows an effect that gives an input"));
                }
                if let Effect::Finish(result) = effect {
                    if process.holds_slot {
                        return Err("it has kept its slot".into());
                    }
                    let report = result.as_ref().as_ref().ok().and_then(|outcome| outcome.report.as_ref());
                    if report.is_some_and(|report| {
                        process.cautions.iter().any(|one| !report.cautions.contains(one))
                    }) {
                        return Err("its report lacks a caution".into());
                    }
                    return Ok(End::Finished(result));
                }
                if self.is_interrupted(&effect, &mut process) {
                    return Ok(End::Killed);
                }
                if matches!(effect, Effect::SaveJournal(_)) && self.node.clock < self.schedule.slots_free_at {
                    return Err("it has begun without a slot".into());
                }
                let is_slow =
                    matches!(effect, Effect::Observe { .. } | Effect::Wait(_) | Effect::Check { .. });
                if is_slow && self.node.holds_packets {
                    return Err(format!("packets are still held at {effect:?}"));
                }
                let death =
                    self.node.died_at.filter(|at| *at > process.began && *at + MOMENT < self.node.clock);
                if let (Effect::Announce(Event::TurnedBack(cause)), Some(_)) = (&effect, death)
                    && !cause.to_string().contains(LAST_WORDS)
                {
                    return Err("it has lost kube-proxy's last words".into());
                }
                let is_removal = matches!(effect, Effect::Remove { .. } | Effect::RemoveStandby);
                // A standby that has gone since the machine's last look is not its fault.
                let served = self.node.serves() && process.saw_standby == self.node.standby.is_some();
                let was_needed = self.node.standby.is_some() && self.node.awaits_restart();
                let result = self.perform(effect, &mut process);
                if is_removal && served && !self.node.serves() {
                    return Err("an effect has removed what served".into());
                }
                if was_needed && self.node.standby.is_none() && !self.node.may_have_a_gap() {
                    return Err("the standby has gone with a restart still to come".into());
                }
                self.node.pass(Duration::from_millis(5));
                given = result.unwrap_or_else(|fault| Some(Input::Failed(fault)));
                if matches!(given, Some(Input::Failed(_))) {
                    break;
                }
            }
            next = given.ok_or("the machine waits for nothing")?;
        }
    }

    /// Whether the process ends before this effect is complete.
    fn is_interrupted(&mut self, effect: &Effect, process: &mut Process) -> bool {
        self.effects += 1;
        let due = self.schedule.interruptions.iter().filter(|(at, _)| *at == self.effects);
        let mut ends = false;
        for (_, interruption) in due {
            match interruption {
                _ if ends => {}
                Interruption::Abort => process.facts.push(Fact::AbortAsked),
                Interruption::Kill => ends = true,
                Interruption::KillWithin => {
                    let carries = matches!(effect, Effect::CarryFlows | Effect::Follow { then_carry: true });
                    (self.node.holds_packets, ends) = (self.node.holds_packets || carries, true);
                }
                Interruption::KillAndDamage => {
                    self.node.disk.is_journal_damaged = self.node.unfinished().is_some();
                    self.node.is_restart_forgotten |=
                        self.node.disk.is_journal_damaged && self.node.awaits_restart();
                    ends = true;
                }
                Interruption::Reboot => {
                    self.node.reboot();
                    (self.command, ends) = (None, true);
                }
                Interruption::FillDisk => self.node.disk.is_full = true,
                Interruption::BreakStandby => self.schedule.is_standby_broken = true,
                Interruption::LoseStandby if self.node.standby.is_some() => {
                    (self.node.standby, self.node.is_exposed, self.schedule.is_standby_broken) =
                        (None, true, true);
                }
                Interruption::LoseStandby => {}
            }
        }
        ends
    }

    fn write(&mut self, change: impl FnOnce(&mut crate::node::Disk)) -> Result<(), Fault> {
        if self.node.disk.is_full {
            return Err(fault("no space left"));
        }
        change(&mut self.node.disk);
        Ok(())
    }

    fn save_routes(&mut self) -> Result<(), Fault> {
        let copy = self.node.copy.clone();
        self.write(|disk| disk.routes = copy)
    }

    fn perform(&mut self, effect: Effect, process: &mut Process) -> Result<Option<Input>, Fault> {
        let (node, can_restart) = (&mut self.node, self.schedule.switch != Switch::Operator);
        match effect {
            Effect::Announce(Event::Began { attempt, .. }) => self.attempt = self.attempt.or(attempt),
            // The operator is quicker than anything that could disarm the node.
            Effect::Announce(Event::Armed { .. }) if self.schedule.operator_acts => {
                node.schedule(Duration::ZERO, Happening::Restart(self.schedule.to));
                self.schedule.operator_acts = false;
            }
            Effect::Try(effect) => {
                let failed = self.perform(*effect, process).err();
                process.facts.extend(failed.map(|fault| Fact::Caution(fault.message)));
            }
            Effect::Wait(pause) => {
                node.pass(pause);
                return Ok(Some(Input::Elapsed));
            }
            Effect::Load => {
                let is_whole = !node.disk.is_journal_damaged;
                node.copy = node.unfinished().filter(|_| is_whole).and(node.disk.routes.clone());
                let journal = is_whole.then(|| node.disk.journal.clone()).ok_or(fault("a wrong checksum"));
                let history = Ok(node.disk.history);
                let (boot_id, baseline) = (node.boots.to_string(), node.disk.baseline.clone());
                return Ok(Some(Input::Loaded(Box::new(Records {
                    boot_id,
                    journal,
                    history,
                    baseline,
                    frontends: 8,
                }))));
            }
            Effect::SaveJournal(journal) => self.write(|disk| disk.journal = Some(*journal))?,
            Effect::RemoveJournal => (node.disk.journal, node.disk.is_journal_damaged) = (None, false),
            Effect::SaveLastMove(history) => self.write(|disk| disk.history = Some(history))?,
            Effect::SaveBaseline(baseline) => self.write(|disk| disk.baseline = baseline)?,
            Effect::SaveRoutes => self.save_routes()?,
            Effect::WatchServices if self.schedule.api == Api::Answers && !node.is_api_watched => {
                let differs = |service: &u8| {
                    node.copy.as_ref().is_some_and(|copy| copy.get(service) != node.api.get(service))
                };
                (node.changed, node.is_api_watched) = ((0..16).filter(differs).collect(), true);
            }
            Effect::WatchServices if self.schedule.api == Api::Absent && !process.has_missed_api => {
                process.has_missed_api = true;
                process.facts.push(Fact::Caution("there is no API".into()));
            }
            Effect::FollowApi(follows) => node.follows_api = follows,
            Effect::JudgeTraffic { has_yielded } => {
                let is_answered = node.standby.is_some() || node.temper() != Some(Temper::FailsClients);
                process.has_baseline |= is_answered && !has_yielded;
                process.unanswered_since = (!is_answered && process.has_baseline)
                    .then(|| process.unanswered_since.unwrap_or(node.clock));
                let is_lost = process
                    .unanswered_since
                    .is_some_and(|since| node.clock - since >= Duration::from_secs(3));
                process.facts.push(Fact::Traffic(Traffic {
                    before: Count { asked: 9, answered: if process.has_baseline { 9 } else { 0 } },
                    lost: Vec::from_iter(is_lost.then(|| "a frontend".to_owned())),
                    is_in_doubt: process.unanswered_since.is_some(),
                    ..Traffic::default()
                }));
            }
            Effect::Observe { pause, with_rules, process: asked } => {
                node.pass(pause);
                process.saw_standby = node.standby.is_some();
                return Ok(Some(Input::Observed(self.look(with_rules, asked.map(|(pid, _)| pid), process))));
            }
            Effect::Check { to, .. } => {
                node.pass(Duration::from_secs(2));
                return Ok(Some(Input::Checked(
                    Preflight::new(to, Vec::new(), Default::default(), true),
                    Vec::new(),
                )));
            }
            Effect::CopyRules { to } => {
                node.earlier_temper = node.temper();
                (node.copy, node.follows_api) = (Some(node.live_rules()).filter(|_| node.is_synced()), false);
                node.copy.as_ref().ok_or(fault("no rules to copy"))?;
                let cautions = vec![format!("{to} mode lacks something")];
                process.cautions.extend(cautions.clone());
                return Ok(Some(Input::Copied(Copied { cautions, ..Copied::default() })));
            }
            Effect::Probe => {
                let status = if node.fails_probes() { ProbeStatus::Fail } else { ProbeStatus::Pass };
                let probe = ProbeResult {
                    id: "a".into(),
                    family: Some(Family::V4),
                    status,
                    detail: String::new(),
                    seconds: 0.0,
                };
                return Ok(Some(Input::Probed(vec![probe])));
            }
            Effect::Measure(_) => process.facts.push(Fact::Measured(Reading::default())),
            Effect::Compare { modes, earlier, .. } => {
                return Ok(Some(Input::Compared(Box::new(self.compare(modes, earlier.as_ref())))));
            }
            Effect::Diagnose => {
                let log = Vec::from_iter(node.died_at.map(|_| LAST_WORDS.to_owned()));
                let ending =
                    node.died_at.filter(|at| *at > process.began).map(|_| "exit status: 1".to_owned());
                process.facts.push(Fact::Diagnosed(Postmortem { ending, log, log_command: None }));
            }
            Effect::FindSwitch { .. } => process.facts.push(Fact::Switch { can_restart }),
            Effect::TakeSlot { .. } => {
                process.holds_slot = node.clock >= self.schedule.slots_free_at;
                return Ok(Some(Input::Slot((!process.holds_slot).then(|| "another node".into()))));
            }
            Effect::ReleaseSlot => process.holds_slot = false,
            Effect::PrepareSwitch { mode, is_way_back } => {
                // It waits for this process's own earlier command.
                let earlier = self.command.filter(|_| process.has_started_switch);
                node.pass(earlier.map_or(Duration::ZERO, |(end, _)| end.saturating_sub(node.clock)));
                process.prepared = Some((mode, is_way_back));
                return Ok(Some(Input::SwitchPrepared(Some((self.command_pid + 1, 0)))));
            }
            Effect::StartSwitch => self.start_switch(process),
            Effect::KillCommand(_) => {
                self.command.take().into_iter().for_each(|(_, mode)| node.cancel(Happening::Restart(mode)))
            }
            Effect::Serve { .. } if self.schedule.is_standby_broken => {
                return Err(fault("nf_tables refuses"));
            }
            Effect::Serve { .. } | Effect::RemoveStandby if process.hiccups > 0 => {
                (process.hiccups, node.keeps_standby) = (process.hiccups - 1, false);
                return Err(fault("nf_tables is busy"));
            }
            Effect::Serve { .. } => {
                (node.standby, node.keeps_standby) = (node.copy.clone(), true);
                process.facts.push(Fact::Serving(0));
            }
            Effect::Follow { .. } if node.is_synced() => {
                let proxy = node.proxy.as_ref();
                let (sync, pid) =
                    (proxy.and_then(|proxy| proxy.synced[0]), proxy.map(|proxy| (proxy.pid, 0)));
                process.facts.push(Fact::Followed { sync, process: pid });
                node.follow_rules();
                let _ = self.save_routes();
            }
            Effect::RemoveStandby => (node.standby, node.keeps_standby) = (None, false),
            Effect::FinishCarrying => node.holds_packets = false,
            // A named mode goes on the machine's word alone, which is more than the real guard allows.
            Effect::Remove { mode, .. } => {
                let live = node.mode().filter(|_| node.is_synced());
                node.rules.retain(|(of, _), _| {
                    mode.map_or(live.is_none_or(|live| live == *of), |mode| mode != *of)
                });
                return Ok(Some(Input::Removed(Ok(Removal::default()))));
            }
            _ => {}
        }
        Ok(None)
    }

    fn start_switch(&mut self, process: &mut Process) {
        let Some((mode, is_way_back)) = process.prepared.take() else { return };
        self.command_pid += 1;
        let interruption = self.schedule.after_switches.pop_front();
        self.schedule.interruptions.extend(interruption.map(|one| (self.effects + 1, one)));
        let lag = self.schedule.command_lag;
        let is_late = self.schedule.switch == Switch::FailsLate && mode == self.schedule.to;
        let end = self.node.clock + lag + if is_late { self.node.delay + LATE } else { Duration::ZERO };
        (self.command, process.has_started_switch) = (Some((end, mode)), true);
        process.has_failed_switch =
            is_late || (self.schedule.switch == Switch::Fails && mode == self.schedule.to);
        if self.schedule.is_restart() && is_way_back {
            // The command puts the earlier image or configuration back.
            (self.node.tempers, process.has_failed_switch) = Default::default();
        }
        match self.schedule.switch {
            Switch::Fails | Switch::DoesNothing
                if mode == self.schedule.to && !(self.schedule.is_restart() && is_way_back) => {}
            _ => self.node.schedule(lag, Happening::Restart(mode)),
        }
    }

    fn look(&self, with_rules: bool, pid: Option<i32>, process: &Process) -> Look {
        let command = self.command.filter(|(end, _)| self.node.clock < *end);
        let switch = match self.command.filter(|_| process.has_started_switch) {
            Some(_) if command.is_some() => SwitchStatus::Working,
            Some(_) if process.has_failed_switch => SwitchStatus::Failed(fault("no such unit")),
            _ => SwitchStatus::Done,
        };
        let is_alive = if pid == Some(self.command_pid) {
            command.is_some()
        } else {
            self.node.proxy.as_ref().is_some_and(|proxy| Some(proxy.pid) == pid)
        };
        Look {
            observation: self.node.observe(),
            is_synced: with_rules && self.node.is_synced(),
            families: Family::ALL.into(),
            has_standby: self.node.standby.is_some(),
            is_dark: with_rules && !self.node.serves(),
            is_alive,
            switch,
        }
    }

    /// With the product's own parity.
    fn compare(&mut self, (old_mode, new_mode): (Mode, Mode), earlier: Option<&Parity>) -> Compared {
        let (old, new) = (map(&self.node.copy.clone().unwrap_or_default()), map(&self.node.live_rules()));
        let changed = &self.node.changed.iter().copied().map(frontend).collect();
        let compare = |declared| {
            let mut parity = Parity::default();
            parity.compare(
                &old,
                &new,
                model::Comparison {
                    declared,
                    changed,
                    earlier,
                    ..model::Comparison::between(old_mode, new_mode)
                },
            );
            parity
        };
        let declared = declared(&self.node.api);
        let parity = compare(Some(&declared).filter(|_| self.schedule.api == Api::Answers));
        let sync = self.node.observe().proxy().map(|proxy| proxy.sync.clone());
        if self.schedule.api == Api::Slow && parity.wrong + parity.unconfirmed > 0 {
            self.node.pass(Duration::from_millis(1500));
        }
        Compared { parity, sync, ..Compared::default() }
    }
}

fn frontend(service: u8) -> Frontend {
    Frontend::at(([10, 96, 0, service], 80).into(), Protocol::Tcp)
}

fn map(services: &Services) -> ServiceMap {
    let route = |backend: u8| {
        let handling =
            || Handling::Forward { backends: [([10, 244, 0, backend], 80).into()].into(), masquerade: false };
        Route {
            from_pod: handling(),
            from_host: handling(),
            from_outside: handling(),
            allowed_sources: None,
            affinity: None,
        }
    };
    ServiceMap {
        routes: services.iter().map(|(&service, &backend)| (frontend(service), route(backend))).collect(),
        ..ServiceMap::default()
    }
}

fn declared(services: &Services) -> Declared {
    let claim = |backend: u8| DeclaredRoute {
        endpoints: vec![DeclaredEndpoint {
            address: ([10, 244, 0, backend], 80).into(),
            ready: true,
            on_this_node: Some(true),
        }],
        ..DeclaredRoute::default()
    };
    Declared {
        frontends: services
            .iter()
            .map(|(&service, &backend)| (frontend(service), vec![claim(backend)]))
            .collect(),
    }
}
