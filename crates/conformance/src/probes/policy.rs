//! Traffic policies, and Services with nowhere to go.

use proxyshift_model::{EchoPod, EchoService, Mode};

use super::{
    Outcome, Scene, Stop,
    scene::{B, OUTSIDE, require, tcp},
};
use crate::{client::Reply, target};

/// With two backends, a wrong one stays unseen in one run in a million.
const TRIES: usize = 20;

pub(super) fn external_local(scene: &Scene<'_>) -> Outcome {
    let address = scene.on_node(scene.service(EchoService::Local)?.node_port)?[0];
    scene.reaches(OUTSIDE, tcp(address), &["a"].into(), TRIES)?;
    let (_, source) = scene.answer(OUTSIDE, tcp(address))?;
    require(!scene.suite.node_addresses.contains(&source), || {
        format!("pod a saw {source}, this node's address, in place of the client's")
    })?;
    Ok(format!("another node reaches only the local pod, which saw {source}"))
}

pub(super) fn health_check(scene: &Scene<'_>) -> Outcome {
    for (service, expected) in [(EchoService::Local, 200), (EchoService::Elsewhere, 503)] {
        let address = scene.on_node(scene.service(service)?.health_port)?[0];
        let status = target::get(&format!("http://{address}/healthz"))
            .map_err(|error| Stop::Fail(format!("{address}: {error}")))?;
        require(status == expected, || format!("{address} says {status} in place of {expected}"))?;
        // The host's own request does not meet the firewall as a load balancer's does.
        if scene.pod(EchoPod::Outside).is_ok() {
            let reply = scene.ask(OUTSIDE, tcp(address))?;
            require(matches!(reply, Reply::Other(_)), || format!("from another node to {address}, {reply}"))?;
        }
    }
    Ok("200 with a local endpoint, and 503 without".to_owned())
}

pub(super) fn internal_local(scene: &Scene<'_>) -> Outcome {
    // With no endpoint elsewhere, it could not fail.
    scene.pod(EchoPod::Far)?;
    scene.reaches(B, tcp(scene.cluster_ip(EchoService::Local)?), &["a"].into(), TRIES)
}

pub(super) fn no_endpoints(scene: &Scene<'_>) -> Outcome {
    let address = scene.cluster_ip(EchoService::Empty)?;
    // The kernel limits its rate of ICMP errors, and other probes cause some.
    let mut replies = (0..4).map(|_| scene.ask(B, tcp(address)));
    match replies.find(|reply| !matches!(reply, Ok(Reply::Silence))).unwrap_or(Ok(Reply::Silence))? {
        Reply::Refused => Ok(format!("{address} is refused")),
        other => Err(Stop::Fail(format!("{address} has no endpoints and should be refused, but {other}"))),
    }
}

pub(super) fn no_local_endpoints(scene: &Scene<'_>) -> Outcome {
    scene.pod(EchoPod::Far)?;
    let address = scene.cluster_ip(EchoService::Elsewhere)?;
    match (scene.ask(B, tcp(address))?, scene.suite.mode) {
        (Reply::Answer { .. }, Mode::Ipvs) => {
            Ok(format!("{address} falls back to another node, as ipvs mode does"))
        }
        (Reply::Silence, Mode::Iptables | Mode::Nftables) => Ok(format!("{address} is dropped")),
        (other, _) => Err(Stop::Fail(format!(
            "{address} has its one endpoint elsewhere under a Local policy, and {other}"
        ))),
    }
}
