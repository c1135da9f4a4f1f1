//! Blocking calls to the API, for commands and for the daemon's worker threads.

use anyhow::Context;
use proxyshift_cluster::{Credentials, FixtureSet, Rest, Server};
use proxyshift_model::{ClusterNetwork, Declared};
use tokio::runtime::{Builder, Runtime};

use crate::{daemon::server_address, host::Host};

/// What the daemon's command line says about the API. A command has the default.
#[derive(Clone, Default)]
pub struct ApiAccess {
    pub standalone: bool,
    pub server: Option<Server>,
    pub node_name: Option<String>,
    /// Only the daemon flips the label and takes slots.
    pub takes_requests: bool,
    /// Where slots must exist.
    pub slots_namespace: Option<String>,
}

/// Must not be used inside an async runtime.
pub struct Session(Option<Runtime>);

impl Session {
    pub fn open(host: &Host) -> anyhow::Result<Session> {
        anyhow::ensure!(!host.api.standalone, "the agent runs with --standalone");
        Ok(Session(Some(Builder::new_current_thread().enable_all().build()?)))
    }

    pub fn block_on<F: Future>(&self, work: F) -> F::Output {
        self.0.as_ref().expect("it is taken only on drop").block_on(work)
    }

    /// What this node should route.
    pub fn declared(&self, host: &Host) -> anyhow::Result<Declared> {
        self.block_on(async {
            let (credentials, server) = connect(host).await?;
            Ok(credentials.declared(node_name(host).as_deref(), server.as_ref()).await?)
        })
    }

    /// With no credentials of our own, asks with kube-proxy's, which may read exactly this.
    pub fn network(&self, host: &Host) -> Option<ClusterNetwork> {
        self.block_on(async {
            let (credentials, server) = match connect(host).await {
                Ok(own) => own,
                Err(_) => (Credentials::of_kubeconfig(host.finder.kubeconfig()?).await.ok()?, None),
            };
            credentials.rest(server.as_ref()).ok()?.network(&likely_node_name(host)?).await.ok()?
        })
    }

    pub fn fixtures(&self, host: &Host) -> anyhow::Result<FixtureSet> {
        self.block_on(async {
            let (credentials, server) = connect(host).await?;
            let name = likely_node_name(host).context("this node's name is not known: set NODE_NAME")?;
            Ok(credentials.fixtures(&name, server.as_ref())?)
        })
    }
}

/// A session, for calls about this node.
pub struct NodeApi {
    pub rest: Rest,
    pub node: String,
    session: Session,
}

impl NodeApi {
    pub fn open(host: &Host) -> anyhow::Result<NodeApi> {
        let session = Session::open(host)?;
        let rest = session.block_on(async {
            let (credentials, server) = connect(host).await?;
            anyhow::Ok(credentials.rest(server.as_ref())?)
        })?;
        Ok(NodeApi {
            rest,
            node: node_name(host).context("this node's name is not known: set NODE_NAME")?,
            session,
        })
    }

    pub fn block_on<F: Future>(&self, work: F) -> F::Output {
        self.session.block_on(work)
    }
}

impl Drop for Session {
    /// A name lookup that hangs must not outlast the time limit.
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

async fn connect(host: &Host) -> anyhow::Result<(Credentials, Option<Server>)> {
    let credentials = Credentials::load().await?;
    let own_address = || credentials.depend_on_kube_proxy().then(|| server_address::find(host))?;
    let server = host.api.server.clone().or_else(own_address);
    Ok((credentials, server))
}

/// The host name is no fallback here: a wrong name would make every Local policy look wrong.
fn node_name(host: &Host) -> Option<String> {
    (host.api.node_name.clone())
        .or_else(|| clean(std::env::var("NODE_NAME").ok()?))
        .or_else(|| clean(host.finder.observe().proxy()?.config.as_ref()?.hostname_override.clone()?))
}

/// A wrong guess only finds no such Node.
fn likely_node_name(host: &Host) -> Option<String> {
    node_name(host).or_else(|| clean(std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?))
}

fn clean(name: String) -> Option<String> {
    Some(name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty())
}
