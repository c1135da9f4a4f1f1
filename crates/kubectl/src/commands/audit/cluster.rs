//! One context's audit. A check that cannot look stops no other.

use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest};
use proxyshift_model::Release;
use serde::Serialize;

use super::{
    check::{Check, State},
    deprecated, ingresses, metrics_api,
    pools::{self, Pool},
    proxy::{self, Source},
    replacement::{self, DaemonSets},
    services::{self, Services},
    static_pods, webhooks,
};
use crate::{connection::Connection, distribution::Distribution, fleet::Fleet, fleet::Selection};

#[derive(Debug, Default, Serialize)]
pub struct Cluster {
    pub context: String,
    /// Why nothing at all could be read.
    pub error: Option<String>,
    pub version: Option<String>,
    /// `None` if it is none that we know.
    pub distribution: Option<Distribution>,
    /// Each of these is `None` if it could not be read.
    pub kube_proxy: Option<Vec<Source>>,
    pub replacements: Option<Vec<&'static str>>,
    pub pools: Option<Vec<Pool>>,
    /// For a move to nftables mode.
    pub checks: Vec<Check>,
    /// For an upgrade to 1.37.
    pub checklist: Vec<Check>,
}

impl Cluster {
    pub async fn audit(connection: Connection, selection: &Selection) -> Cluster {
        let mut cluster = Cluster { context: connection.context_name(), ..Cluster::default() };
        cluster.error = cluster.read(&connection, selection).await.err().map(|error| error.to_string());
        cluster
    }

    pub fn all_checks(&self) -> impl Iterator<Item = &Check> {
        self.checks.iter().chain(&self.checklist)
    }

    pub fn count(&self, status: State) -> usize {
        self.all_checks().filter(|check| check.answer.status == status).count()
    }

    pub fn is_complete(&self) -> bool {
        self.error.is_none() && self.count(State::CouldNotLook) == 0
    }

    async fn read(&mut self, connection: &Connection, selection: &Selection) -> Result<(), Error> {
        let api = &connection.open().await?;
        self.version = version(api).await?;
        let (release, now) = (self.version.as_deref().and_then(Release::parse), Timestamp::now());

        let (fleet, sets, services) =
            tokio::join!(Fleet::list(api, &selection.selector), DaemonSets::list(api), Services::list(api));
        let nodes = fleet.as_ref().ok().map(|fleet| &fleet.nodes);
        self.pools = fleet.as_ref().ok().map(|fleet| Pool::all(fleet, selection, now));
        let replacements = match &sets {
            Ok(sets) => sets.replacements(api).await,
            Err(error) => Err(error.clone()),
        };
        self.replacements = replacements.clone().ok();
        let is_replaced = self.replacements.as_ref().is_some_and(|found| !found.is_empty());
        let declared = proxy::read(api, sets.as_ref().ok(), fleet.as_ref(), release).await;
        self.kube_proxy = declared.as_ref().ok().map(|declared| declared.sources.clone());
        let manager = self.kube_proxy.iter().flatten().find_map(|source| source.managed_by);
        self.distribution =
            Distribution::find(api, manager, nodes.into_iter().flat_map(|nodes| nodes.values())).await;
        let cases = services::cases(self.kube_proxy.as_deref(), self.pools.as_deref(), is_replaced);

        let changes = async { services.as_ref().map_err(Error::clone)?.changes(api, &cases, nodes).await };
        let (changes, static_pods, metrics_api, deprecated, webhooks, ingresses) = tokio::join!(
            changes,
            static_pods::check(api, nodes, now),
            metrics_api::check(api),
            deprecated::check(api),
            webhooks::check(api),
            ingresses::check(api),
        );
        let pools = fleet.as_ref().map(|_| pools::answer(self.pools.as_deref().unwrap_or_default()));
        self.checks = vec![
            Check::new("kube-proxy", "Declared mode", declared.map(|declared| declared.answer(is_replaced))),
            Check::new("replacement", "Replacement", replacements.map(|found| replacement::answer(&found))),
            Check::new("nodes", "Nodes", pools),
            Check::new("services", "Services", changes),
        ];
        self.checklist = vec![
            Check::new("external-ips", "externalIPs", services.as_ref().map(Services::external_ips)),
            Check::new("static-pods", "Static pods", static_pods),
            Check::new("metrics-api", "Metrics API", metrics_api),
            Check::new("deprecated-apis", "Deprecated APIs", deprecated),
            Check::new("webhooks", "Webhooks", webhooks),
            Check::new("ingress-nginx", "Ingress-NGINX", ingresses),
        ];
        Ok(())
    }
}

/// Fails only where every other call would too.
async fn version(api: &Rest) -> Result<Option<String>, Error> {
    match api.get("reach the API server", "/version").await {
        Ok(version) => Ok(version.and_then(|version| Some(version["gitVersion"].as_str()?.to_owned()))),
        Err(Error::Refused { code: 403, .. }) => Ok(None),
        Err(error) => Err(error),
    }
}
