//! The API server's own address. A pod is given only the `kubernetes` Service, which is kube-proxy's work.

use proxyshift_cluster::Server;
use proxyshift_kube_proxy::Finder;
use proxyshift_state::{Document, StateDir};
use serde::{Deserialize, Serialize};
use tracing::warn;

const FILE: &str = "api-server";

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    url: String,
    tls_name: Option<String>,
}

impl Document for Remembered {
    const KIND: &'static str = "api-server";
    const VERSION: u32 = 1;
}

/// The address that kube-proxy uses now, else the last one that it was seen to use. Blocks.
pub fn find(finder: &Finder, state: &StateDir) -> Option<Server> {
    let remembered = state.read::<Remembered>(FILE).unwrap_or_else(|error| {
        warn!(%error, "cannot recall the API server's address");
        None
    });
    let current = finder.api_server().map(|found| Remembered { url: found.url, tls_name: found.tls_name });
    let current = current.filter(|current| current.server().is_some());
    if let Some(current) = current.as_ref().filter(|current| Some(*current) != remembered.as_ref())
        && let Err(error) = state.write(FILE, current)
    {
        warn!(%error, "cannot remember the API server's address");
    }
    current.or(remembered)?.server()
}

impl Remembered {
    fn server(&self) -> Option<Server> {
        let mut server: Server = self.url.parse().ok()?;
        server.tls_name = self.tls_name.clone();
        Some(server)
    }
}
