//! A lab's control plane, and the objects in it.

mod client;
mod kubelet;
mod relay;
mod server;
mod service;

pub use client::Response;
pub use kubelet::Kubelet;
pub(crate) use relay::bridge;
pub use relay::{Fault, Relay, Relayed};
pub use server::Api;
pub use service::{Port, Service};
