//! Tells, from one look after another, that a restarted kube-proxy is not going to sync.

use std::{collections::BTreeSet, time::Duration};

use proxyshift_model::{Form, Mode, Observation, ProcessId};

use crate::Failure;

/// After the switch has done its part, a kube-proxy has so long to appear, and to come back.
const TO_APPEAR: Duration = Duration::from_secs(30);
/// The old pod must go before the next is scheduled, and a program that embeds kube-proxy starts much else first.
const TO_APPEAR_SLOWLY: Duration = Duration::from_secs(150);
const TO_COME_BACK: Duration = Duration::from_secs(5);
const MOST_STARTS: usize = 3;

pub(crate) struct Startup {
    goal: Mode,
    to_appear: Duration,
    starts: BTreeSet<Option<ProcessId>>,
    absent_since: Option<Duration>,
}

impl Startup {
    /// `form` is that of the kube-proxy before, where it was seen.
    pub fn new(goal: Mode, form: Option<Form>) -> Startup {
        let to_appear = if matches!(form, None | Some(Form::Pod | Form::Embedded)) {
            TO_APPEAR_SLOWLY
        } else {
            TO_APPEAR
        };
        Startup { goal, to_appear, starts: BTreeSet::new(), absent_since: None }
    }

    /// Fails once there is reason to give up. `is_switch_done` is false while the switch may still act.
    pub fn judge(
        &mut self,
        observation: &Observation,
        is_switch_done: bool,
        now: Duration,
    ) -> Result<(), Failure> {
        let (goal, is_absent) = (self.goal, *observation == Observation::Absent && is_switch_done);
        self.absent_since = is_absent.then(|| self.absent_since.unwrap_or(now));
        self.starts
            .extend(observation.proxy().filter(|proxy| proxy.mode == goal).map(|proxy| proxy.process_id()));
        match (observation.running_mode(), self.absent_since.map(|since| now - since)) {
            (Some(found), _) if found != goal && is_switch_done => Err(Failure::WrongMode { found, goal }),
            _ if self.starts.len() > MOST_STARTS => Err(Failure::CrashLoop(goal)),
            (_, Some(absent)) if absent > TO_COME_BACK && !self.starts.is_empty() => {
                Err(Failure::EndedEarly(goal))
            }
            (_, Some(absent)) if absent > self.to_appear => Err(Failure::NeverStarted(goal)),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{KubeProxy, ProxyProcess, SyncState};

    use super::*;

    /// One look a second: `.` is none, `?` unknown, `i` iptables mode, and a digit is a pid in nftables mode.
    fn gives_up_at(looks: &str, switch_done: bool) -> Option<usize> {
        let mut startup = Startup::new(Mode::Nftables, Some(Form::Process));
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
            startup.judge(&observation, switch_done, Duration::from_secs(second as u64)).is_err()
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
        let mut pod = Startup::new(Mode::Nftables, Some(Form::Pod));
        let gives_up =
            |second: &u64| pod.judge(&Observation::Absent, true, Duration::from_secs(*second)).is_err();
        assert_eq!((0..200).find(gives_up), Some(151));
    }
}
