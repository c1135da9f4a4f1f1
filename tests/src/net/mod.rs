//! The echo server and its two clients. A server answers whatever arrives with `NAME SOURCE\n`.

mod ask;
mod deployment;
mod echo;
mod generator;
mod traffic;

pub use ask::{Question, Reply, tcp, udp};
pub use deployment::{Deployment, RunningDeployment, deploy};
pub use echo::echo;
pub use generator::generate;
pub use traffic::{RunningTraffic, Traffic, TrafficReport};

pub const TCP_PORT: u16 = 8080;
pub const UDP_PORT: u16 = 5353;
/// Asks for one answer.
const ONCE: &[u8] = b"?";
/// Asks for an answer every 50 ms from now on, even after a half-close.
const STREAM: &[u8] = b"*";
/// What the server and the generator print once they can be relied on.
const READY: &str = "ready";
