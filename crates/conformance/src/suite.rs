use std::{net::IpAddr, thread, time::Instant};

use proxyshift_model::{EchoPod, EchoService, Fixtures, Mode, ProbeResult, ProbeStatus};

use crate::{
    Target,
    probes::{self, Outcome, Scene, Stop},
};

/// Changes a fixture's endpoints, which only an operator's credentials may.
pub trait Endpoints: Sync {
    fn set(&self, service: EchoService, pods: &[EchoPod]) -> Result<(), String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Those that end within 3 s and change nothing: a handover runs these.
    Quick,
    Full,
}

pub struct Suite<'a> {
    /// The error says why there are none.
    pub fixtures: Result<&'a Fixtures, &'a str>,
    pub endpoints: Option<&'a dyn Endpoints>,
    pub targets: &'a [Target],
    /// The mode whose known differences are expected.
    pub mode: Mode,
    /// Whether one client's connections reach every backend, as they do unless an IPVS scheduler hashes.
    pub spreads: bool,
    /// Where kube-proxy's rules say that NodePorts answer.
    pub node_port_addresses: &'a [IpAddr],
    pub node_addresses: &'a [IpAddr],
}

impl Suite<'_> {
    /// The probes run side by side, and come back in a fixed order.
    pub fn run(&self, depth: Depth) -> Vec<ProbeResult> {
        let chosen = || probes::ALL.iter().filter(|probe| probe.depth <= depth);
        thread::scope(|scope| {
            let mut running = Vec::new();
            for probe in chosen() {
                // One probe's families run in turn: they share its Service, which it may change.
                running.push(scope.spawn(move || match self.fixtures {
                    Err(reason) => vec![timed(probe.id, None, || Err(Stop::Skip(reason.to_owned())))],
                    Ok(fixtures) => {
                        let one = |family| {
                            timed(probe.id, Some(family), || {
                                let scene = Scene { suite: self, fixtures, family };
                                if depth == Depth::Quick {
                                    probe.run_in_handover(&scene)
                                } else {
                                    (probe.run)(&scene)
                                }
                            })
                        };
                        match probe.depth {
                            Depth::Full => fixtures.families().into_iter().map(one).collect(),
                            Depth::Quick => side_by_side(fixtures.families(), one),
                        }
                    }
                }));
            }
            let own = side_by_side(self.targets.iter().collect(), |target: &Target| {
                timed(&target.to_string(), None, || target.try_once().map_err(Stop::Fail))
            });
            running.into_iter().flat_map(join).chain(own).collect()
        })
    }
}

pub(crate) fn side_by_side<T: Send, R: Send>(inputs: Vec<T>, work: impl Fn(T) -> R + Sync) -> Vec<R> {
    thread::scope(|scope| {
        let running: Vec<_> = inputs.into_iter().map(|input| scope.spawn(|| work(input))).collect();
        running.into_iter().map(join).collect()
    })
}

fn join<R>(thread: thread::ScopedJoinHandle<'_, R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn timed(id: &str, family: Option<proxyshift_model::Family>, run: impl FnOnce() -> Outcome) -> ProbeResult {
    let start = Instant::now();
    let (status, detail) = match run() {
        Ok(detail) => (ProbeStatus::Pass, detail),
        Err(Stop::Fail(detail)) => (ProbeStatus::Fail, detail),
        Err(Stop::Skip(detail)) => (ProbeStatus::Skipped, detail),
    };
    ProbeResult {
        id: id.to_owned(),
        family,
        status,
        detail,
        seconds: start.elapsed().as_millis() as f64 / 1e3,
    }
}
