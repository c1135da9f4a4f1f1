//! A lab's control plane, and the objects in it.

mod client;
mod kubelet;
mod server;
mod service;

pub use client::Response;
pub use kubelet::Kubelet;
pub use server::Api;
pub use service::{Port, Service};
