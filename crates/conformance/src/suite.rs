use std::{error::Error, net::IpAddr};

use proxyshift_model::{EchoPod, EchoService, Fixtures, Mode};

use crate::Target;

/// Changes a fixture's endpoints, which only an operator's credentials may.
pub trait Endpoints: Sync {
    fn set(&self, service: EchoService, pods: &[EchoPod]) -> Result<(), Box<dyn Error>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// Those that end within 3 s and change nothing: a handover runs these.
    Quick,
    Full,
}

pub struct Suite<'a> {
    /// The error says why there are none.
    pub fixtures: Result<&'a Fixtures, &'a (dyn Error + Sync)>,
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
