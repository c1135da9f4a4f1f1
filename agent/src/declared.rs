//! Asks the API what this node should route.

use proxyshift_cluster::{Credentials, Server};
use proxyshift_model::Declared;

use crate::{daemon::server_address, host::Host};

/// What the daemon's command line says about the API. A command has the default.
#[derive(Clone, Default)]
pub struct ApiAccess {
    pub standalone: bool,
    pub server: Option<Server>,
    pub node_name: Option<String>,
}

/// Blocks, so it must not be called inside an async runtime.
pub fn ask(host: &Host) -> anyhow::Result<Declared> {
    anyhow::ensure!(!host.api.standalone, "the agent runs with --standalone");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let declared = runtime.block_on(async {
        let credentials = Credentials::load().await?;
        let own_address = || credentials.depend_on_kube_proxy().then(|| server_address::find(host))?;
        let server = host.api.server.clone().or_else(own_address);
        credentials.declared(node_name(host).as_deref(), server.as_ref()).await
    });
    // A name lookup that hangs must not outlast the time limit.
    runtime.shutdown_background();
    Ok(declared?)
}

/// The host name is no fallback: a wrong name would make every Local policy look wrong.
fn node_name(host: &Host) -> Option<String> {
    let clean = |name: String| Some(name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty());
    (host.api.node_name.clone())
        .or_else(|| clean(std::env::var("NODE_NAME").ok()?))
        .or_else(|| clean(host.finder.observe().proxy()?.config.as_ref()?.hostname_override.clone()?))
}
