//! Probes that change a Service's endpoints, and watch kube-proxy follow.

use std::{
    thread,
    time::{Duration, Instant},
};

use proxyshift_model::{EchoPod, EchoService};

use super::{
    Outcome, Scene, Stop,
    scene::{B, tcp, udp},
};
use crate::client::Question;

/// kube-proxy syncs at most once in `minSyncPeriod`, which large clusters set to several seconds.
const PATIENCE: Duration = Duration::from_secs(6);
/// Below the ephemeral range, so that nothing else in the pod has it.
const FLOW_PORT: u16 = 19252;

pub(super) fn replaced_endpoint(scene: &Scene<'_>) -> Outcome {
    let flow = Question { source_port: FLOW_PORT, ..udp(scene.cluster_ip(EchoService::Moving)?) };
    with_endpoints(scene, EchoService::Moving, flow, |took| {
        Ok(format!("a UDP flow reached the new endpoint {} ms after the change", took.as_millis()))
    })
}

/// Pod a is hinted for this node's zone, and pod b for another.
pub(super) fn same_zone(scene: &Scene<'_>) -> Outcome {
    let question = tcp(scene.cluster_ip(EchoService::Zoned)?);
    with_endpoints(scene, EchoService::Zoned, question, |took| {
        Ok(format!(
            "traffic stays in its zone, and spilled over {} ms after that zone's endpoint went",
            took.as_millis()
        ))
    })
}

/// Sees pod a alone answer, leaves the Service only pod b, waits for that to answer, and undoes it.
fn with_endpoints(
    scene: &Scene<'_>,
    service: EchoService,
    question: Question,
    describe: fn(Duration) -> Outcome,
) -> Outcome {
    let endpoints = scene.suite.endpoints.ok_or_else(|| {
        Stop::Skip(
            "changing endpoints needs an operator's credentials: run proxyshift verify with them".to_owned(),
        )
    })?;
    let set = |pods| {
        endpoints
            .set(service, pods)
            .map_err(|error| Stop::Skip(format!("its endpoints cannot be changed: {error}")))
    };
    // The other IP family's turn may have only just put them back.
    until(|| scene.reaches(B, question, &["a"].into(), 20))?;
    let start = Instant::now();
    set(&[EchoPod::B])?;
    let moved = until(|| scene.reaches(B, question, &["b"].into(), 1)).map(|()| start.elapsed());
    set(service.backends())?;
    describe(moved?)
}

fn until(attempt: impl Fn() -> Outcome) -> Result<(), Stop> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(Stop::Fail(_)) if start.elapsed() < PATIENCE => thread::sleep(Duration::from_millis(20)),
            Err(Stop::Fail(seen)) => {
                return Err(Stop::Fail(format!("after {} s still: {seen}", PATIENCE.as_secs())));
            }
            other => return other.map(drop),
        }
    }
}
