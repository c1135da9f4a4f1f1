//! Blocking calls to the API, for commands and for the daemon's worker threads.

use proxyshift_cluster::{Credentials, Rest};
use proxyshift_model::{ClusterNetwork, Declared};

use crate::{Error, Host, runtime::block_on, server_address};

/// For calls about this node.
#[derive(Clone)]
pub(crate) struct NodeApi {
    pub rest: Rest,
    pub node: String,
}

impl Host {
    /// Sends nothing yet.
    pub(crate) fn rest(&self) -> Result<Rest, Error> {
        if self.api.standalone {
            return Err(Error::Standalone);
        }
        let credentials = block_on(Credentials::load())?;
        let own_address =
            || credentials.depend_on_kube_proxy().then(|| server_address::find(&self.finder, &self.state))?;
        let server = self.api.server.clone().or_else(own_address);
        Ok(block_on(async { credentials.rest(server.as_ref()) })?)
    }

    pub(crate) fn node_api(&self) -> Result<NodeApi, Error> {
        Ok(NodeApi { rest: self.rest()?, node: self.node_name().ok_or(Error::NoNodeName)? })
    }

    /// What the API says this node should route.
    pub fn declared(&self) -> Result<Declared, Error> {
        Ok(block_on(self.rest()?.declared(self.node_name().as_deref()))?)
    }

    /// Without the API, the last reading must do.
    pub fn refresh_split(&self) {
        let _ = self.rest().map(|rest| block_on(self.split.refresh(&rest)));
    }

    /// With no credentials of our own, asks with kube-proxy's, which may read exactly this.
    pub(crate) fn cluster_network(&self) -> Option<ClusterNetwork> {
        let borrowed =
            |kubeconfig| block_on(async { Credentials::of_kubeconfig(kubeconfig).await?.rest(None) });
        let rest = match self.rest() {
            Err(Error::Api(_)) => borrowed(self.finder.kubeconfig()?).ok()?,
            own => own.ok()?,
        };
        block_on(rest.network(&self.likely_node_name()?)).ok()?
    }

    /// The host name is no fallback here: a wrong name would make every Local policy look wrong.
    fn node_name(&self) -> Option<String> {
        (self.api.node_name.clone())
            .or_else(|| clean(std::env::var("NODE_NAME").ok()?))
            .or_else(|| clean(self.finder.observe().proxy()?.config.as_ref()?.hostname_override.clone()?))
    }

    /// A wrong guess only finds no such Node.
    pub(crate) fn likely_node_name(&self) -> Option<String> {
        self.node_name().or_else(|| clean(std::fs::read_to_string("/proc/sys/kernel/hostname").ok()?))
    }
}

fn clean(name: String) -> Option<String> {
    Some(name.trim().to_ascii_lowercase()).filter(|name| !name.is_empty())
}
