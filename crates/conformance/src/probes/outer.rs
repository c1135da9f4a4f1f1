//! NodePorts, load-balancer IPs and external IPs.

use proxyshift_model::{EchoPod, EchoService};

use super::{
    Outcome, Scene, Stop,
    scene::{A, B, Client, OUTSIDE, require, tcp},
};
use crate::{client::Reply, threads::side_by_side};

pub(super) fn node_port(scene: &Scene<'_>) -> Outcome {
    let addresses = scene.on_node(scene.service(EchoService::All)?.node_port)?;
    side_by_side(addresses.clone(), |address| scene.answer(Client::Host, tcp(address)))
        .into_iter()
        .collect::<Result<Vec<_>, _>>()?;
    Ok(format!(
        "the host reaches {}",
        addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    ))
}

pub(super) fn node_port_from_outside(scene: &Scene<'_>) -> Outcome {
    let address = scene.on_node(scene.service(EchoService::All)?.node_port)?[0];
    scene.reaches(OUTSIDE, tcp(address), &scene.backends(EchoService::All), 1)
}

/// Traffic to a NodePort must reach its backend from an address of this node, or a backend on
/// another node would answer the client directly.
pub(super) fn masquerade(scene: &Scene<'_>) -> Outcome {
    let address = scene.on_node(scene.service(EchoService::All)?.node_port)?[0];
    let client = if scene.pod(EchoPod::Outside).is_ok() { OUTSIDE } else { B };
    for _ in 0..8 {
        let (backend, source) = scene.answer(client, tcp(address))?;
        require(scene.suite.node_addresses.contains(&source), || {
            format!("from {client} to {address}, pod {backend} saw {source}, which is not this node's")
        })?;
    }
    Ok(format!("from {client} to {address}, endpoints see this node"))
}

pub(super) fn load_balancer(scene: &Scene<'_>) -> Outcome {
    scene.reaches(A, tcp(scene.outer_ip(EchoService::Ranged)?), &["a"].into(), 1)
}

pub(super) fn source_ranges(scene: &Scene<'_>) -> Outcome {
    let address = scene.outer_ip(EchoService::Ranged)?;
    // Silence proves nothing about a load balancer that answers nobody.
    scene.answer(A, tcp(address))?;
    match scene.ask(B, tcp(address))? {
        Reply::Silence => Ok(format!("{address} admits pod a, and drops pod b")),
        other => Err(Stop::Fail(format!("pod b is outside the ranges of {address}, but {other}"))),
    }
}

pub(super) fn external_ip(scene: &Scene<'_>) -> Outcome {
    scene.reaches(B, tcp(scene.outer_ip(EchoService::ExternalIp)?), &["a"].into(), 1)
}
