//! Runs the handover's state machine on this node.

mod observe;
mod rules;
mod standby;
mod witness;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use proxyshift_carry_over as carry_over;
use proxyshift_conformance::Target;
use proxyshift_handover::{Effect, Event, Fact, Failure, Input, Now, Options, Outcome, Request, State, step};
use proxyshift_kube_proxy::ProxyWatch;
use proxyshift_model::{Observation, ProbeResult};
use proxyshift_state::Lock;

use crate::{
    Error, Host, Probes, foreign_servers,
    measure::Meter,
    records::{self, Stored},
    switch::{Slot, Switch},
};

const ABORT_POLL: Duration = Duration::from_millis(100);

/// The node, and the means to change it.
pub struct Handover<'a> {
    pub host: &'a Host,
    pub lock: &'a Lock,
    /// Restarts kube-proxy. It comes from the command line, never from a request.
    pub command: Option<&'a str>,
    /// The operator's own addresses to probe.
    pub targets: &'a [Target],
    /// Set to turn back, as Ctrl-C does.
    pub abort: &'a AtomicBool,
    pub on_event: &'a dyn Fn(Event),
}

/// What one effect leaves for the next.
#[derive(Default)]
struct Held {
    inputs: Vec<Input>,
    has_told_of_abort: bool,
    observation: Option<Observation>,
    copy: standby::LiveCopy,
    witness: Option<witness::Watching>,
    server_keeper: Option<foreign_servers::ServerKeeper>,
    /// Looked up once, so that later probes need no API.
    probes: Option<Probes>,
    meter: Meter,
    /// Chosen late, so that a handover that is taken up serves before it asks the API.
    switch: Option<Switch>,
    has_sought_switch: bool,
    slot: Option<Slot>,
    proxy_watch: ProxyWatch,
}

struct Driver<'a> {
    node: Handover<'a>,
    options: Options,
    held: Held,
}

impl Handover<'_> {
    pub fn run(self, request: Request, options: Options) -> Result<Outcome, Failure> {
        let (mut state, origin) = (State::new(request, options.clone()), Instant::now());
        let mut driver =
            Driver { node: self, options, held: Held { inputs: vec![Input::Start], ..Held::default() } };
        loop {
            let mut effects = Vec::new();
            for input in std::mem::take(&mut driver.held.inputs) {
                let more;
                (state, more) = step(state, input, Now { date: Timestamp::now(), clock: origin.elapsed() });
                effects.extend(more);
            }
            assert!(!effects.is_empty(), "the handover waits for nothing");
            let mut last = Ok(None);
            for effect in effects {
                if let Effect::Finish(result) = effect {
                    let _ = driver.node.host.state.remove(records::ABORT);
                    return *result;
                }
                last = driver.perform(effect);
                if last.is_err() {
                    break;
                }
            }
            driver.look_around();
            driver.held.inputs.extend(last.unwrap_or_else(|error| Some(Input::Failed(error.into()))));
        }
    }
}

impl Driver<'_> {
    fn perform(&mut self, effect: Effect) -> Result<Option<Input>, Error> {
        let host = self.node.host;
        match effect {
            Effect::Announce(event) => (self.node.on_event)(event),
            Effect::Try(effect) => _ = self.perform(*effect).map_err(|error| self.caution(error)),
            Effect::Wait(pause) => {
                let end = Instant::now() + pause;
                while Instant::now() < end && !self.is_abort_new() {
                    thread::sleep(ABORT_POLL.min(pause));
                }
                return Ok(Some(Input::Elapsed));
            }
            Effect::Finish(_) => {}

            Effect::Load => {
                host.state.remove(records::ABORT)?;
                let (records, routes) = records::load(&host.state)?;
                let is_pending =
                    matches!(&records.journal, Ok(Some(journal)) if journal.boot_id == records.boot_id);
                self.load_routes(routes, is_pending)?;
                return Ok(Some(Input::Loaded(Box::new(records))));
            }
            Effect::SaveJournal(journal) => host.state.write(records::JOURNAL, &Stored(*journal))?,
            Effect::RemoveJournal => host.state.remove(records::JOURNAL)?,
            Effect::SaveLastMove(history) => host.state.write(records::LAST_MOVE, &Stored(history))?,
            Effect::SaveBaseline(Some(baseline)) => host.state.write(records::BASELINE, &Stored(baseline))?,
            Effect::SaveBaseline(None) => host.state.remove(records::BASELINE)?,
            Effect::SaveRoutes => self.routes()?.save(&host.state)?,

            Effect::Observe { pause, with_rules, process } => {
                thread::sleep(pause);
                return Ok(Some(Input::Observed(self.look(with_rules, process))));
            }
            Effect::Check { to, is_rollback } => return self.check(to, is_rollback).map(Some),
            Effect::CopyRules { to } => return Ok(Some(Input::Copied(self.copy_rules(to)?))),
            Effect::Probe => return Ok(Some(Input::Probed(self.probe()))),
            Effect::Measure(span) => {
                let reading = self.held.meter.read(span, || host.finder.observe_with_latency().1);
                self.tell(Fact::Measured(reading));
            }
            Effect::Compare { modes, carry_over_waived, addresses, earlier } => {
                let comparison = self.compare(modes, carry_over_waived, &addresses, earlier.as_ref())?;
                return Ok(Some(Input::Compared(Box::new(comparison))));
            }
            Effect::WatchServices => self.watch_services()?,
            Effect::StartWitness => self.start_witness()?,
            Effect::JudgeTraffic { has_yielded } => self.judge_traffic(has_yielded)?,
            Effect::FindFelix => self.tell(Fact::Felix(observe::felix())),
            Effect::Diagnose => {
                self.tell(Fact::Diagnosed(self.held.proxy_watch.examine(&host.finder.host_root)));
                self.held.proxy_watch.start_over();
            }

            Effect::FindSwitch { is_restart } => self.find_switch(is_restart),
            Effect::TakeSlot { is_rollback } => {
                let is_needed = host.api.takes_requests && self.held.switch.is_some();
                let obstacle = if is_needed {
                    self.held.slot.get_or_insert_default().claim(host, is_rollback)?
                } else {
                    None
                };
                return Ok(Some(Input::Slot(obstacle)));
            }
            Effect::ReleaseSlot => self.held.slot.take().into_iter().for_each(|slot| slot.release(host)),
            Effect::PrepareSwitch { mode, is_way_back } => {
                let process =
                    self.held.switch.as_mut().map(|switch| switch.prepare(mode, is_way_back)).transpose()?;
                return Ok(Some(Input::SwitchPrepared(process.flatten())));
            }
            Effect::StartSwitch => self.held.switch.iter_mut().for_each(Switch::start),
            Effect::CancelSwitch => self.held.switch.iter_mut().for_each(Switch::cancel),
            Effect::KillCommand((pid, _)) => _ = killpg(Pid::from_raw(pid), Signal::SIGKILL),

            Effect::Serve { with_ipvs } => self.serve(with_ipvs)?,
            Effect::Follow { then_carry } => self.follow(then_carry)?,
            Effect::FollowApi(follows) => self.follow_api(follows),
            Effect::RemoveStandby => {
                // A move that is taken up after its switch has never looked for one, and may have a slot from before.
                if host.api.takes_requests && !self.held.has_sought_switch {
                    self.held.slot.get_or_insert_default();
                }
                self.held.copy.standby.lock().withdraw()?
            }
            Effect::CarryFlows => self.carry(&self.assess(&host.finder.observe()))?,
            Effect::FinishCarrying => self.tell(Fact::Carried(carry_over::resume(&host.state)?)),
            Effect::CarryAffinity => self.carry_affinity()?,
            Effect::Drain => self.tell(Fact::Draining(carry_over::drain()?)),
            Effect::KeepServers { servers, old_process } if self.held.server_keeper.is_none() => {
                self.held.server_keeper = Some(foreign_servers::ServerKeeper::start(servers, old_process)?);
            }
            Effect::KeepServers { .. } => {}
            Effect::LetGo => {
                self.let_go();
                let gone =
                    self.held.server_keeper.take().map(foreign_servers::ServerKeeper::finish).transpose()?;
                gone.flatten().into_iter().for_each(|gone| self.tell(Fact::ServersRestored(gone)));
            }
            Effect::Remove { mode, spared } => {
                return Ok(Some(Input::Removed(self.remove(mode, &spared).map_err(Into::into))));
            }
        }
        Ok(None)
    }

    fn tell(&mut self, fact: Fact) {
        self.held.inputs.push(Input::Fact(fact));
    }

    fn caution(&mut self, text: impl ToString) {
        self.tell(Fact::Caution(text.to_string()));
    }

    /// For what happens without any effect of ours.
    fn look_around(&mut self) {
        if self.is_abort_new() {
            self.held.has_told_of_abort = true;
            self.tell(Fact::AbortAsked);
        }
        self.mind_copy();
    }

    fn is_abort_new(&self) -> bool {
        let is_asked =
            || self.node.abort.load(Ordering::Relaxed) || self.node.host.state.path(records::ABORT).exists();
        !self.held.has_told_of_abort && is_asked()
    }

    fn find_switch(&mut self, is_restart: bool) {
        let host = self.node.host;
        if !std::mem::replace(&mut self.held.has_sought_switch, true) {
            self.held.switch = Switch::find(host, self.node.command, is_restart).unwrap_or_else(|error| {
                self.caution(format!("the label switch cannot be used ({error})"));
                None
            });
            // An earlier run of the agent may have taken one.
            self.held.slot = (host.api.takes_requests && self.held.switch.is_some()).then(Slot::default);
        }
        self.tell(Fact::Switch { can_restart: self.held.switch.is_some() });
    }

    fn probe(&mut self) -> Vec<ProbeResult> {
        let host = self.node.host;
        let probes = self.held.probes.take().unwrap_or_else(|| self.find_probes());
        self.held.probes.insert(probes).run_in_handover(host, self.node.targets)
    }

    fn find_probes(&mut self) -> Probes {
        let (host, soak) = (self.node.host, self.options.soak.map_or(Duration::ZERO, |soak| soak.period));
        let probes = Probes::find(host);
        if matches!(records::pending(&host.state), Ok(None)) {
            probes.await_rules(host);
        }
        if probes.expire_within(self.options.timeout + soak) {
            self.caution("the fixtures may expire before this ends, and their probes are then skipped");
        }
        probes
    }
}
