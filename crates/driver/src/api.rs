//! Blocking calls to the API, for commands and for the daemon's worker threads.

use std::time::Duration;

use proxyshift_cluster::{Credentials, Rest, Viewer};
use proxyshift_model::{ClusterNetwork, Declared};

use crate::{Error, Host, runtime::block_on, server_address};

/// For calls about this node.
#[derive(Clone)]
pub(crate) struct NodeApi {
    pub rest: Rest,
    pub node: String,
}

pub(crate) struct Reader {
    pub rest: Rest,
    pub viewer: Viewer,
    pub found_by: &'static str,
}

impl Reader {
    /// What the API says this node should route.
    pub fn declared(&self, limit: Duration) -> Result<Declared, Error> {
        Ok(block_on(self.rest.declared(&self.viewer, limit))?)
    }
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

    /// For reading what kube-proxy reads. With no credentials of our own, it asks with kube-proxy's.
    pub(crate) fn reader(&self) -> Result<Reader, Error> {
        let borrowed =
            |kubeconfig| block_on(async { Credentials::of_kubeconfig(kubeconfig).await?.rest(None) }).ok();
        let (rest, found_by) = match self.rest() {
            Err(error @ Error::Api(_)) => {
                (self.finder.kubeconfig().and_then(borrowed).ok_or(error)?, "kube-proxy's own kubeconfig")
            }
            own if Credentials::are_the_pods() => (own?, "this pod's service account"),
            own => (own?, "KUBECONFIG"),
        };
        let release = self.finder.observe().proxy().and_then(|proxy| proxy.release);
        Ok(Reader { rest, viewer: Viewer { node: self.likely_node_name(), release }, found_by })
    }

    /// Without the API, the last reading must do.
    pub fn refresh_split(&self) {
        let _ = self.rest().map(|rest| block_on(self.split.refresh(&rest)));
    }

    pub(crate) fn cluster_network(&self) -> Option<ClusterNetwork> {
        let Reader { rest, viewer, .. } = self.reader().ok()?;
        block_on(rest.network(&viewer.node?)).ok()?
    }

    /// The host name is no fallback here: the Node of that name may be another machine's.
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
