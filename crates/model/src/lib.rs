//! Plain data that every other crate shares. Nothing here touches a node or a cluster.

mod config;
mod declared;
mod explain;
mod finding;
mod fixtures;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod history;
mod mode;
mod net;
mod parity;
mod period;
mod prediction;
mod probe;
mod proxy;
mod record;
mod release;
mod request;
mod residue;
mod service_map;
mod signals;
mod status;
mod step;
mod tally;
mod text;
mod traffic;
mod virtual_server;
mod yaml;

pub use config::{
    ConfigError, DetectLocal, Flags, IpvsTimeouts, ModeSettings, ProxyConfig, Setting, Translation,
};
pub use declared::{Claims, Declared, DeclaredEndpoint, DeclaredRoute, ServiceEvent};
pub use explain::{UnknownId, explanations, finding_ids, known_id, parse_waivers};
pub use finding::{Finding, FlowCount, Preflight, Severity, Verdict};
pub use fixtures::{
    BRIEF_AFFINITY, ECHO_PORT, EchoPod, EchoService, FIXTURES_NAMESPACE, Fixtures, OWN_LOOPBACK,
    ServiceAddresses,
};
pub use history::{History, HistoryEntry, TimedStep};
pub use mode::{Backend, Mode, UnknownMode};
pub use net::{Family, Protocol};
pub use parity::{Comparison, Parity};
pub use period::{PeriodError, period};
pub use prediction::Predictor;
pub use probe::{ProbeResult, ProbeStatus};
pub use proxy::{
    ClusterNetwork, ConfiguredMode, Form, KubeProxy, LONGEST_PORT_NAME, Observation, Postmortem, ProcessId,
    ProxyProcess, StoredConfig, SyncState,
};
pub use record::{ComparedSignal, Ended, Move, NodeRecord, Raised, Verification};
pub use release::Release;
pub use request::{Action, InvalidRequest, Request};
pub use residue::{ObjectKind, ResidueCount};
pub use service_map::{
    Client, Frontend, FrontendAddress, Handling, NodePortAddresses, PodTraffic, Route, ServiceMap,
};
pub use signals::{ConntrackUse, Criteria, P99, Reading, SHORTEST_RATE, Signal, SignalVerdict};
pub use status::{Phase, RequestStep, Status, keys};
pub use step::Step;
pub use tally::ProbeTally;
pub use text::{clipped, counted, printable};
pub use traffic::{Count, Counts, Suspect, Traffic, Witness};
pub use virtual_server::{Listener, RealServer, VirtualServer};
pub use yaml::{SyntaxError, first_document};
