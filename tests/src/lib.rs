//! Real kernels, kube-proxy and an API server for the end-to-end tests and the demo.
//!
//! A [`Sandbox`] is one empty node. A [`Lab`] adds pods, an outside host and a control plane. Both
//! dereference to their node's [`Host`], and vanish when dropped or when their process dies. A [`Cluster`]
//! has two nodes with real kubelets, and dereferences to its operator's host.
//!
//! Everything here panics on failure, with the command and its output, so that a test reads as a story.

mod bench;
mod cluster;
mod crash;
mod demo;
mod dump;
mod effort;
mod host;
mod kubeadm;
mod lab;
mod net;
mod output;
mod process;
pub mod provision;
mod proxy;
mod role;
mod sandbox;
mod switching;
mod topology;
mod wait;
mod world;

pub use bench::Bench;
pub use cluster::{Api, Fault, Kubelet, Port, Relay, Relayed, Response, Service};
pub use demo::demo;
pub use dump::Dump;
pub use effort::{LONG, is_long, seeds, seeds_of};
pub use host::{Backend, Host};
pub use kubeadm::{Cluster, Workload};
pub use lab::Lab;
pub use net::{
    Deployment, Question, Reply, RunningDeployment, RunningTraffic, Traffic, TrafficReport, tcp, udp,
};
pub use nix::sys::signal::Signal;
pub use output::Output;
pub use process::Process;
pub use proxy::Proxy;
pub use role::Role;
pub use sandbox::{Capture, Kernel, Sandbox, fixture};
pub use topology::{NODE_IP, NODE_NAME, Pod};
pub use wait::{eventually, eventually_within};
