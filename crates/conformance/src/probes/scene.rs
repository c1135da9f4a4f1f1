//! The words that probes are written in.

use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, SocketAddr},
};

use proxyshift_model::{ECHO_PORT, EchoPod, EchoService, Family, Fixtures, Protocol, ServiceAddresses};

use super::Stop;
use crate::{
    Suite,
    client::{Question, Reply},
};

/// With three backends, one is missed by chance in fewer than one run in a billion.
const MOST_TRIES: usize = 60;

/// The fixtures, in one IP family.
pub(crate) struct Scene<'a> {
    pub suite: &'a Suite<'a>,
    pub fixtures: &'a Fixtures,
    pub family: Family,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Client {
    Host,
    Pod(EchoPod),
}

pub(super) const A: Client = Client::Pod(EchoPod::A);
pub(super) const B: Client = Client::Pod(EchoPod::B);
pub(super) const OUTSIDE: Client = Client::Pod(EchoPod::Outside);

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Client::Host => f.write_str("the host"),
            Client::Pod(EchoPod::Outside) => f.write_str("another node"),
            Client::Pod(pod) => write!(f, "pod {}", pod.name()),
        }
    }
}

pub(super) fn tcp(to: SocketAddr) -> Question {
    Question { protocol: Protocol::Tcp, to, source_port: 0 }
}

pub(super) fn udp(to: SocketAddr) -> Question {
    Question { protocol: Protocol::Udp, ..tcp(to) }
}

pub(super) fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), Stop> {
    if holds { Ok(()) } else { Err(Stop::Fail(otherwise())) }
}

impl Scene<'_> {
    pub(super) fn own(&self, addresses: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
        addresses.iter().copied().filter(|address| Family::of(*address) == self.family)
    }

    fn lacking(&self, what: &str, name: &str) -> Stop {
        Stop::Skip(
            self.fixtures
                .missing
                .get(name)
                .cloned()
                .unwrap_or_else(|| format!("{what} {name} has no {} address", self.family)),
        )
    }

    pub(super) fn pod(&self, pod: EchoPod) -> Result<IpAddr, Stop> {
        self.fixtures
            .pods
            .get(&pod)
            .and_then(|addresses| self.own(addresses).next())
            .ok_or_else(|| self.lacking("pod", pod.name()))
    }

    pub(super) fn service(&self, service: EchoService) -> Result<&ServiceAddresses, Stop> {
        self.fixtures.services.get(&service).ok_or_else(|| self.lacking("Service", &service.name()))
    }

    pub(super) fn cluster_ip(&self, service: EchoService) -> Result<SocketAddr, Stop> {
        self.echo_at(service, &self.service(service)?.cluster_ips)
    }

    pub(super) fn outer_ip(&self, service: EchoService) -> Result<SocketAddr, Stop> {
        self.echo_at(service, &self.service(service)?.outer_ips)
    }

    fn echo_at(&self, service: EchoService, addresses: &[IpAddr]) -> Result<SocketAddr, Stop> {
        self.own(addresses)
            .next()
            .map(|address| SocketAddr::new(address, ECHO_PORT))
            .ok_or_else(|| self.lacking("Service", &service.name()))
    }

    /// A port on each address that NodePorts answer on, the node's main one first.
    pub(super) fn on_node(&self, port: Option<u16>) -> Result<Vec<SocketAddr>, Stop> {
        let addresses: Vec<_> = self
            .own(self.suite.node_port_addresses)
            .filter_map(|address| Some(SocketAddr::new(address, port?)))
            .collect();
        if addresses.is_empty() {
            Err(Stop::Skip(format!("no {} address of this node serves NodePorts", self.family)))
        } else {
            Ok(addresses)
        }
    }

    /// The names of a Service's backends that exist.
    pub(super) fn backends(&self, service: EchoService) -> BTreeSet<&'static str> {
        service.backends().iter().filter(|pod| self.pod(**pod).is_ok()).map(|pod| pod.name()).collect()
    }

    /// Whether a pod on the other node has stopped answering at its own address, which no Service is needed for.
    pub(crate) fn has_lost_other_node(&self) -> bool {
        [EchoPod::Far, EchoPod::Outside].into_iter().any(|pod| {
            let address = self.pod(pod).map(|ip| SocketAddr::new(ip, self.fixtures.port_of(pod)));
            address.is_ok_and(|address| !matches!(tcp(address).ask(), Reply::Answer { .. }))
        })
    }

    /// A pod that the host cannot reach is a failure: it could when the fixtures were made.
    pub(super) fn ask(&self, client: Client, question: Question) -> Result<Reply, Stop> {
        let Client::Pod(pod) = client else { return Ok(question.ask()) };
        let relay = SocketAddr::new(self.pod(pod)?, self.fixtures.port_of(pod));
        question
            .ask_through(relay)
            .map_err(|error| Stop::Fail(format!("{client} cannot be reached at {relay}: {error}")))
    }

    /// The backend that answered, and the address that it saw.
    pub(super) fn answer(&self, client: Client, question: Question) -> Result<(String, IpAddr), Stop> {
        match self.ask(client, question)? {
            Reply::Answer { backend, source } => Ok((backend, source)),
            other => {
                Err(Stop::Fail(format!("from {client} to {}/{}, {other}", question.to, question.protocol)))
            }
        }
    }

    /// Asks until each of `expected` has answered, and at least `least` times. Any other backend is a failure.
    pub(super) fn reaches(
        &self,
        client: Client,
        question: Question,
        expected: &BTreeSet<&str>,
        least: usize,
    ) -> Result<String, Stop> {
        let mut unseen = expected.clone();
        for attempt in 1..=MOST_TRIES {
            let (backend, _) = self.answer(client, question)?;
            require(expected.contains(&*backend), || {
                format!("from {client} to {}, pod {backend} answered, and should not", question.to)
            })?;
            unseen.remove(&*backend);
            if !self.suite.spreads && !unseen.is_empty() && attempt >= least {
                return Ok(format!(
                    "{client} reaches {backend} at {}; this IPVS scheduler need not use others",
                    question.to
                ));
            }
            if unseen.is_empty() && attempt >= least {
                return Ok(format!(
                    "{client} reaches {} at {}",
                    Vec::from_iter(expected.iter().copied()).join(", "),
                    question.to
                ));
            }
        }
        Err(Stop::Fail(format!(
            "from {client} to {}, pod {} never answered in {MOST_TRIES} tries",
            question.to,
            Vec::from_iter(unseen).join(", ")
        )))
    }
}
