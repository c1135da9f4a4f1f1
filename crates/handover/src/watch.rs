//! Tells, from one look after another, that a restarted kube-proxy is not going to sync.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use proxyshift_model::{KubeProxy, Mode, Observation};

/// After the switch has done its part, a kube-proxy has so long to appear, and to come back.
const TO_APPEAR: Duration = Duration::from_secs(30);
const TO_COME_BACK: Duration = Duration::from_secs(5);
const MOST_STARTS: usize = 3;

pub(crate) type ProcessId = (i32, u64);

pub(crate) fn process_of(proxy: &KubeProxy) -> Option<ProcessId> {
    proxy.process.as_ref().map(|process| (process.pid, process.start_ticks))
}

/// `None` once it has ended.
pub(crate) fn identify(pid: i32) -> Option<ProcessId> {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat()).ok()?;
    (stat.state != 'Z').then_some((pid, stat.starttime))
}

pub(crate) fn is_alive(process: ProcessId) -> bool {
    identify(process.0) == Some(process)
}

pub(crate) struct Startup {
    goal: Mode,
    starts: BTreeSet<Option<ProcessId>>,
    absent_since: Option<Instant>,
}

impl Startup {
    pub fn new(goal: Mode) -> Startup {
        Startup { goal, starts: BTreeSet::new(), absent_since: None }
    }

    /// The reason to give up, if there is one by now. `switch_done` is false while it may still act.
    pub fn judge(&mut self, observation: &Observation, switch_done: bool, now: Instant) -> Option<String> {
        let goal = self.goal;
        if *observation != Observation::Absent || !switch_done {
            self.absent_since = None;
        }
        match observation {
            Observation::Running(proxy) if proxy.mode != goal => {
                switch_done.then(|| format!("kube-proxy came back in {} mode, not {goal}", proxy.mode))
            }
            Observation::Running(proxy) => {
                self.starts.insert(process_of(proxy));
                (self.starts.len() > MOST_STARTS)
                    .then(|| format!("kube-proxy keeps restarting in {goal} mode"))
            }
            Observation::Absent if switch_done => {
                let absent = now - *self.absent_since.get_or_insert(now);
                match self.starts.is_empty() {
                    true => (absent > TO_APPEAR).then(|| format!("no kube-proxy has started in {goal} mode")),
                    false => (absent > TO_COME_BACK).then(|| {
                        format!("kube-proxy started in {goal} mode and ended before its first sync")
                    }),
                }
            }
            Observation::Absent | Observation::Unknown(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Form, ProxyProcess, SyncState};

    use super::*;

    /// One look a second: `.` is none, `?` unknown, `i` iptables mode, and a digit is a pid in nftables mode.
    fn gives_up_at(looks: &str, switch_done: bool) -> Option<usize> {
        let (mut startup, start) = (Startup::new(Mode::Nftables), Instant::now());
        looks.chars().enumerate().position(|(second, look)| {
            let process = look.to_digit(10).map(|pid| ProxyProcess {
                pid: pid as i32,
                start_ticks: 0,
                form: Form::Process,
                program: String::new(),
            });
            let running = |mode| {
                Observation::Running(Box::new(KubeProxy {
                    process,
                    ..KubeProxy::new(mode, SyncState::Shared { last: None })
                }))
            };
            let observation = match look {
                '.' => Observation::Absent,
                '?' => Observation::Unknown(String::new()),
                'i' => running(Mode::Iptables),
                _ => running(Mode::Nftables),
            };
            startup.judge(&observation, switch_done, start + Duration::from_secs(second as u64)).is_some()
        })
    }

    #[test]
    fn a_start_is_given_up_only_on_evidence() {
        assert_eq!(gives_up_at(&".".repeat(40), true), Some(31));
        assert_eq!(gives_up_at(&".".repeat(40), false), None);
        assert_eq!(gives_up_at("..1........", true), Some(9));
        assert_eq!(gives_up_at("..1....2222222222????????", true), None);
        assert_eq!(gives_up_at("1.2.3.4.", true), Some(6));
        assert_eq!(gives_up_at("..i", true), Some(2));
    }
}
