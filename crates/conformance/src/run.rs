//! Runs a suite's probes.

use std::{thread, time::Instant};

use proxyshift_model::{ProbeResult, ProbeStatus};

use crate::{
    Depth, Suite, Target,
    probes::{self, Outcome, Scene, Stop},
    threads::{join, side_by_side},
};

impl Suite<'_> {
    /// The probes run side by side, and come back in a fixed order.
    pub fn run(&self, depth: Depth) -> Vec<ProbeResult> {
        let chosen = || probes::ALL.iter().filter(|probe| probe.depth <= depth);
        thread::scope(|scope| {
            let mut running = Vec::new();
            for probe in chosen() {
                // One probe's families run in turn: they share its Service, which it may change.
                running.push(scope.spawn(move || match self.fixtures {
                    Err(reason) => vec![timed(probe.id, None, || Err(Stop::Skip(reason.to_string())))],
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
                timed(&target.to_string(), None, || {
                    target.try_once().map_err(|error| Stop::Fail(error.to_string()))
                })
            });
            running.into_iter().flat_map(join).chain(own).collect()
        })
    }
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
