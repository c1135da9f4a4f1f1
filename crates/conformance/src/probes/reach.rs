//! ClusterIPs, from inside the node.

use std::net::{IpAddr, SocketAddr};

use proxyshift_model::{ECHO_PORT, EchoPod, EchoService};

use super::{
    Outcome, Scene, Stop,
    scene::{A, B, Client, require, tcp, udp},
};
use crate::client::{PATIENCE, exchange};

pub(super) fn tcp_from_pod(scene: &Scene<'_>) -> Outcome {
    scene.reaches(B, tcp(scene.cluster_ip(EchoService::All)?), &scene.backends(EchoService::All), 1)
}

pub(super) fn udp_from_pod(scene: &Scene<'_>) -> Outcome {
    scene.reaches(B, udp(scene.cluster_ip(EchoService::All)?), &scene.backends(EchoService::All), 1)
}

pub(super) fn from_host(scene: &Scene<'_>) -> Outcome {
    let (address, backends) = (scene.cluster_ip(EchoService::All)?, scene.backends(EchoService::All));
    scene.reaches(Client::Host, udp(address), &backends, 1)?;
    scene.reaches(Client::Host, tcp(address), &backends, 1)
}

/// On a bridge this needs `bridge-nf-call-iptables`, or the answer goes back untranslated.
pub(super) fn same_node(scene: &Scene<'_>) -> Outcome {
    let (backend, source) = scene.answer(B, tcp(scene.cluster_ip(EchoService::Single)?))?;
    require(backend == "a", || format!("pod {backend} answered in place of pod a"))?;
    Ok(format!("pod b reaches pod a, which saw {source}"))
}

pub(super) fn hairpin(scene: &Scene<'_>) -> Outcome {
    let (backend, source) = scene.answer(A, tcp(scene.cluster_ip(EchoService::Single)?))?;
    require(backend == "a", || format!("pod {backend} answered in place of pod a"))?;
    Ok(format!("pod a reaches itself, and saw {source}"))
}

pub(super) fn headless(scene: &Scene<'_>) -> Outcome {
    let name = scene
        .fixtures
        .dns_name
        .as_ref()
        .ok_or_else(|| Stop::Skip("the cluster has no DNS Service".to_owned()))?;
    let (a, b) = (scene.pod(EchoPod::A)?, scene.pod(EchoPod::B)?);
    // A resolver waits 5 s for a server that does not answer.
    let line = exchange(SocketAddr::new(b, ECHO_PORT), "resolve", 5 * PATIENCE)
        .map_err(|error| Stop::Fail(format!("pod b could not resolve {name}: {error}")))?;
    let found: Vec<IpAddr> = line.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    require(found.contains(&a) && found.contains(&b), || {
        format!("{name} resolves to {found:?}, not to pods a and b")
    })?;
    scene.answer(B, tcp(SocketAddr::new(a, ECHO_PORT)))?;
    Ok(format!("{name} resolves to both pods, which reach each other"))
}
