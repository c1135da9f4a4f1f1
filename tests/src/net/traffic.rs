use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{READY, ask::address};
use crate::{Host, Process, eventually};

/// Steady traffic to echo servers, for [`Host::traffic`]. Change it with `Traffic { idle: 0, ..traffic }`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub tcp: SocketAddr,
    /// One flow that asks every 100 ms.
    pub udp: Option<SocketAddr>,
    pub new_per_second: u32,
    /// A new connection fails if it is not made in this time, and a datagram is lost if not answered in it.
    /// The default, 0.9 s, ends just before a lost SYN is sent again.
    pub deadline: Duration,
    /// An open connection is broken if an answer takes longer.
    pub silence: Duration,
    /// Connections that ask every 100 ms.
    pub busy: usize,
    /// Connections that ask only at the start and at the end.
    pub idle: usize,
    /// Connections on which the server sends unasked, every 50 ms.
    pub streamed: usize,
    /// The same, with the client's side closed.
    pub half_closed: usize,
    /// It stops by itself after this time. With none, it lasts as long as any soak.
    pub limit: Option<Duration>,
}

impl Traffic {
    /// The pause between the questions of a busy connection, and of the UDP flow.
    pub const TICK: Duration = Duration::from_millis(100);

    /// Nobody sends a datagram again, so waiting out a long deadline would only stall the flow.
    pub const LONGEST_UDP_WAIT: Duration = Duration::from_secs(15);

    /// 50 new connections a second, and 8 busy and 8 idle ones.
    #[track_caller]
    pub fn to(tcp: &str) -> Self {
        Self {
            tcp: address(tcp),
            udp: None,
            new_per_second: 50,
            deadline: Duration::from_millis(900),
            silence: Duration::from_secs(15),
            busy: 8,
            idle: 8,
            streamed: 0,
            half_closed: 0,
            limit: None,
        }
    }

    /// TCP and UDP to [`crate::Service::probe`].
    pub fn probe() -> Self {
        Self::to("10.96.0.100:80").with_udp("10.96.0.100:53")
    }

    #[track_caller]
    pub fn with_udp(self, to: &str) -> Self {
        Self { udp: Some(address(to)), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrafficReport {
    pub new: u32,
    pub new_failed: u32,
    /// When each of those began, in Unix time, and how it failed.
    pub failures: Vec<(Duration, String)>,
    pub established: u32,
    /// Established connections that failed, stayed silent, or changed backend.
    pub broken: u32,
    /// The longest wait for an answer that came, on an established connection.
    pub longest_pause_seconds: f64,
    pub udp_sent: u32,
    pub udp_lost: u32,
    /// How many backends answered the one UDP flow.
    pub udp_backends: usize,
}

#[must_use = "dropping it ends the traffic"]
pub struct RunningTraffic(Process);

impl Host {
    /// Starts traffic from this host, and returns once every lasting connection has had an answer.
    #[track_caller]
    pub fn traffic(&self, traffic: Traffic) -> RunningTraffic {
        let json = serde_json::to_string(&traffic).expect("traffic is plain data");
        let process = self.spawn_program("traffic", &["proxyshift-lab", "traffic", &json]);
        eventually("traffic flows", || process.stderr().starts_with(READY) || !process.is_running());
        assert!(process.stderr().starts_with(READY), "traffic did not start: {}", process.stderr());
        RunningTraffic(process)
    }
}

impl RunningTraffic {
    /// Ends the traffic now, with a last exchange on every connection.
    #[track_caller]
    pub fn stop(self) -> TrafficReport {
        self.0.signal(crate::Signal::SIGTERM);
        self.wait()
    }

    /// Waits for [`Traffic::limit`].
    #[track_caller]
    pub fn wait(self) -> TrafficReport {
        serde_json::from_value(self.0.wait().success().json()).expect("the generator prints its report")
    }
}
