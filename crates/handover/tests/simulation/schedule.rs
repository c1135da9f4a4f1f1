//! All that is left to chance in one simulation.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use fastrand::Rng;
use proxyshift_handover::{Options, Request, Soak};
use proxyshift_model::Mode;

use crate::node::{Happening, LASTING, Temper};

const TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Clone, Debug)]
pub struct Schedule {
    pub from: Mode,
    pub to: Mode,
    pub switch: Switch,
    pub operator_acts: bool,
    pub command_lag: Duration,
    pub delay: Duration,
    pub tempers: BTreeMap<Mode, Temper>,
    pub api: Api,
    pub changes: Vec<(Duration, Happening)>,
    pub soak: Duration,
    /// Other nodes hold every slot until then.
    pub slots_free_at: Duration,
    /// Each before the effect with this number, counted over all runs.
    pub interruptions: Vec<(usize, Interruption)>,
    /// One just after each start of a switch.
    pub after_switches: VecDeque<Interruption>,
    pub is_standby_broken: bool,
    /// So many times each guard fails to write or remove the standby, before it can.
    pub guard_hiccups: u8,
    /// What is asked after each kill. `None` is the agent taking its own request up.
    pub sequels: Vec<Option<Request>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    Command,
    /// These three work on the way back.
    Fails,
    /// It restarts kube-proxy, and fails some time later.
    FailsLate,
    DoesNothing,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Answers,
    Slow,
    Absent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interruption {
    Abort,
    Kill,
    /// In the middle of the effect, where that makes a difference.
    KillWithin,
    /// A kill, after which the journal cannot be read.
    KillAndDamage,
    Reboot,
    FillDisk,
    BreakStandby,
    /// A neighbour deletes it, and it cannot be written again.
    LoseStandby,
}

impl Schedule {
    pub fn plain(from: Mode, to: Mode, switch: Switch) -> Schedule {
        Schedule {
            from,
            to,
            switch,
            operator_acts: true,
            command_lag: Duration::from_millis(200),
            delay: Duration::from_millis(300),
            tempers: BTreeMap::new(),
            api: Api::Answers,
            changes: Vec::new(),
            soak: Duration::ZERO,
            slots_free_at: Duration::ZERO,
            interruptions: Vec::new(),
            after_switches: VecDeque::new(),
            is_standby_broken: false,
            guard_hiccups: 0,
            sequels: Vec::new(),
        }
    }

    pub fn random(seed: u64) -> Schedule {
        use {Interruption::*, Switch::*, Temper::*};
        let rng = &mut Rng::with_seed(seed);
        let mut modes = Mode::ALL;
        rng.shuffle(&mut modes);
        let (from, to) = (modes[0], modes[usize::from(rng.u8(..5) > 0)]);
        let millis = |rng: &mut Rng, most| Duration::from_millis(rng.u64(..most));
        let temper = pick(
            rng,
            &[Dies, CrashLoops, Hangs, SyncsOneFamily, Misroutes, FailsProbes, FailsClients, DiesLater],
        );
        let tempers = [(to, temper, 2), (from, pick(rng, &[Dies, Hangs]), 20)];
        // The first stands for the `kubernetes` Service.
        let change = |rng: &mut Rng| match rng.u8(..4) {
            0 => Happening::Delete(LASTING.end + rng.u8(..4)),
            1 => Happening::Create(LASTING.end + rng.u8(..4)),
            _ => Happening::ChangeBackend(rng.u8(LASTING.start + 1..LASTING.end)),
        };
        let interruption = |rng: &mut Rng| {
            let most = pick(rng, &[60, 120, 400]);
            let usual = [Abort, Abort, Kill, Kill, Kill, KillWithin];
            let rare = [KillAndDamage, Reboot, FillDisk, BreakStandby, LoseStandby];
            (rng.usize(1..most), pick(rng, &[&usual[..], &rare].concat()))
        };
        let schedule = Schedule {
            guard_hiccups: pick(rng, &[0, 0, 0, 0, 1]),
            slots_free_at: Duration::from_secs(pick(rng, &[0, 0, 0, 6])),
            operator_acts: rng.u8(..5) > 0,
            command_lag: millis(rng, 3000),
            delay: Duration::from_millis(100) + millis(rng, 2000),
            tempers: tempers
                .into_iter()
                .filter(|(.., odds)| rng.u8(..*odds) == 0)
                .map(|(mode, temper, _)| (mode, temper))
                .collect(),
            api: pick(rng, &[Api::Answers, Api::Answers, Api::Slow, Api::Absent]),
            changes: (0..rng.usize(..20)).map(|_| (millis(rng, 15_000), change(rng))).collect(),
            soak: Duration::from_secs(pick(rng, &[0, 0, 6])),
            interruptions: (0..pick(rng, &[0, 1, 1, 2, 3])).map(|_| interruption(rng)).collect(),
            sequels: (0..3).map(|_| pick(rng, &sequels(from, to))).collect(),
            ..Schedule::plain(
                from,
                to,
                pick(rng, &[Command, Command, Command, Operator, Operator, Fails, FailsLate, DoesNothing]),
            )
        };
        match rng.u8(..20) {
            0 => schedule.failing_its_soak(),
            1..3 => schedule.crashing(rng),
            _ => schedule,
        }
    }

    /// Each time with a restart still to come, which chance alone seldom brings about twice.
    fn crashing(self, rng: &mut Rng) -> Schedule {
        let first = pick(rng, &[Interruption::Kill, Interruption::FillDisk]);
        Schedule { switch: Switch::Command, after_switches: [first, Interruption::Kill].into(), ..self }
    }

    /// With Services that go on changing through the way back.
    pub fn failing_its_soak(mut self) -> Schedule {
        let change =
            |n: u8| (Duration::from_secs(n.into()), Happening::ChangeBackend(LASTING.start + 1 + n % 5));
        self.changes.extend((15..35).map(change));
        self.tempers.insert(self.to, Temper::FailsProbesLater);
        Schedule { soak: Duration::from_secs(20), ..self }
    }

    pub fn is_restart(&self) -> bool {
        self.from == self.to
    }

    pub fn request(&self) -> Request {
        if self.is_restart() { Request::Restart } else { Request::Migrate(self.to) }
    }

    /// Nothing is wrong with the node, whatever its Services and the API do.
    pub fn is_healthy(&self) -> bool {
        let is_switched =
            self.switch == Switch::Command || (self.switch == Switch::Operator && self.operator_acts);
        let dies = self.changes.iter().any(|(_, one)| matches!(one, Happening::Die(_)));
        is_switched && !dies && self.tempers.is_empty() && self.interruptions.is_empty()
    }

    pub fn options(&self) -> Options {
        let soak = Soak { breach_for: Duration::from_secs(2), ..Soak::default() }
            .lasting(Some(self.soak).filter(|soak| !soak.is_zero()));
        Options { timeout: TIMEOUT, soak: Some(soak), ..Options::default() }
    }

    /// The slot, the way there, the soak, the way back, and a minute for all that is not waiting.
    pub fn longest_run(&self) -> Duration {
        self.slots_free_at + TIMEOUT + self.soak + Duration::from_secs(120 + 60)
    }
}

pub fn sequels(from: Mode, to: Mode) -> [Option<Request>; 6] {
    use Request::*;
    [
        None,
        Some(if from == to { Restart } else { Migrate(to) }),
        Some(Migrate(from)),
        Some(Rollback),
        Some(Abort { interrupted: None }),
        Some(Settle),
    ]
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
