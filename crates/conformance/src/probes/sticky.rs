//! ClientIP affinity.

use std::{thread, time::Duration};

use proxyshift_model::{BRIEF_AFFINITY, EchoService, Mode};

use super::{
    Outcome, Scene, Stop,
    scene::{A, B, Client, tcp},
};

/// Three clients move at random each round: with two backends none does in one run in sixteen million.
const ROUNDS: usize = 8;

pub(super) fn holds(scene: &Scene<'_>) -> Outcome {
    let question = tcp(scene.cluster_ip(EchoService::Sticky)?);
    let (backend, _) = scene.answer(B, question)?;
    scene
        .reaches(B, question, &[&*backend].into(), 20)
        .map(|_| format!("pod b stays with pod {backend} for 20 connections"))
}

pub(super) fn expires(scene: &Scene<'_>) -> Outcome {
    if scene.suite.mode == Mode::Ipvs {
        return Err(Stop::Skip(
            "IPVS keeps a client for as long as it remembers any of its connections, which is minutes"
                .to_owned(),
        ));
    }
    let question = tcp(scene.cluster_ip(EchoService::Brief)?);
    let backends = || {
        [A, B, Client::Host]
            .into_iter()
            .map(|client| Ok(scene.answer(client, question)?.0))
            .collect::<Result<Vec<_>, Stop>>()
    };
    let first = backends()?;
    for _ in 0..ROUNDS {
        thread::sleep(Duration::from_secs(BRIEF_AFFINITY.into()) + Duration::from_millis(200));
        if backends()? != first {
            return Ok(format!("a client moves once it has been quiet for {BRIEF_AFFINITY} s"));
        }
    }
    Err(Stop::Fail(format!("no client moved in {ROUNDS} pauses longer than timeoutSeconds")))
}
