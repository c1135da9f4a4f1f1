use std::path::Path;

use proxyshift_model::first_document;
use serde_json::Value;

use crate::{
    launch::Launch,
    process::{Candidate, Program},
};

/// k3s passes this path in memory, so no command line shows it.
const K3S_KUBECONFIG: &str = "/var/lib/rancher/k3s/agent/kubeproxy.kubeconfig";

/// How kube-proxy reaches the API server: never through a Service, since it is what makes those work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiServer {
    pub url: String,
    /// The name to expect in its certificate, where that is not the URL's.
    pub tls_name: Option<String>,
}

pub(crate) fn api_server(candidate: &Candidate, launch: &Launch) -> Option<ApiServer> {
    if let Some(url) = &launch.master {
        return Some(ApiServer { url: url.clone(), tls_name: None });
    }
    let built_in = (candidate.program == Program::K3s).then_some(K3S_KUBECONFIG);
    let path = launch.stored.config.kubeconfig.as_deref().or(built_in)?;
    parse(&candidate.view.read(Path::new(path)).ok()?.0)
}

/// Takes the address alone: kube-proxy's credentials are not ours.
fn parse(bytes: &[u8]) -> Option<ApiServer> {
    let document = first_document(bytes).ok()??;
    let named =
        |list: &str, name: &Value| document[list].as_array()?.iter().find(|entry| entry["name"] == *name);
    let context = named("contexts", &document["current-context"])?;
    let cluster = &named("clusters", &context["context"]["cluster"])?["cluster"];
    let text = |key: &str| cluster[key].as_str().map(str::to_owned);
    Some(ApiServer { url: text("server")?, tls_name: text("tls-server-name") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_current_context_picks_the_server() {
        let text = "current-context: b
contexts: [{name: a, context: {cluster: one}}, {name: b, context: {cluster: two}}]
clusters:
- {name: one, cluster: {server: 'https://one'}}
- {name: two, cluster: {server: 'https://two', tls-server-name: api}}";
        assert_eq!(
            parse(text.as_bytes()),
            Some(ApiServer { url: "https://two".into(), tls_name: Some("api".into()) })
        );
        assert_eq!(parse(b"- not a kubeconfig"), None);
    }
}
