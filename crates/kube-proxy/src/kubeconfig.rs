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
    parse(&read(candidate, launch)?)
}

/// kube-proxy's kubeconfig, with the files that it names as we can open them, and no program to run.
pub(crate) fn borrowed(candidate: &Candidate, launch: &Launch) -> Option<Value> {
    let mut document = first_document(&read(candidate, launch)?).ok()??;
    let directory = Path::new(path(candidate, launch)?).parent()?;
    for (list, entry) in [("clusters", "cluster"), ("users", "user")] {
        let entries = document.get_mut(list)?.as_array_mut()?.iter_mut();
        for fields in entries.filter_map(|one| one.get_mut(entry)?.as_object_mut()) {
            fields.retain(|name, _| name != "exec" && name != "auth-provider");
            for (name, value) in fields {
                if ["certificate-authority", "client-certificate", "client-key", "tokenFile"]
                    .contains(&name.as_str())
                {
                    let found = candidate.view.resolve(&directory.join(value.as_str()?)).ok()?;
                    *value = format!("/proc/{}/root{}", candidate.process.pid, found.path.to_str()?).into();
                } else if let ("server", Some(master)) = (name.as_str(), &launch.master) {
                    *value = master.as_str().into();
                }
            }
        }
    }
    Some(document)
}

fn read(candidate: &Candidate, launch: &Launch) -> Option<Vec<u8>> {
    Some(candidate.view.read(Path::new(path(candidate, launch)?)).ok()?.0)
}

fn path<'a>(candidate: &Candidate, launch: &'a Launch) -> Option<&'a str> {
    let built_in = (candidate.program == Program::K3s).then_some(K3S_KUBECONFIG);
    launch.stored.config.kubeconfig.as_deref().or(built_in)
}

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
