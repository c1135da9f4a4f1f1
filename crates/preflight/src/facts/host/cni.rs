//! The container runtime's network configurations.

use std::path::PathBuf;

use proxyshift_kube_proxy::ProcessView;
use serde_json::Value;

use super::{Read, files};

const DIRECTORIES: [&str; 2] = ["/etc/cni/net.d", "/var/lib/rancher/k3s/agent/etc/cni/net.d"];

#[derive(Debug)]
pub(crate) struct Network {
    pub path: PathBuf,
    /// New pods are attached with it.
    pub in_use: bool,
    /// The nat chains that its plugins jump to, and expect another program to make.
    pub borrowed_chains: Vec<String>,
}

/// A runtime takes the first configuration by name. Multus passes the pod on to the next.
pub(super) fn networks(root: &ProcessView) -> Vec<Read<Network>> {
    let mut networks = Vec::new();
    for directory in DIRECTORIES {
        let mut paths = files::list(root, directory).unwrap_or_else(|problem| {
            networks.push(Err(problem));
            Vec::new()
        });
        paths.retain(|path| {
            files::has_extension(path, &["conf", "conflist", "json"]) && !files::is_special(root, path)
        });
        let mut in_use = true;
        for path in paths {
            match files::document(root, &path) {
                Ok(Some(config)) if config.is_object() => {
                    let kind = member(&config, "type").or(member(&config["plugins"][0], "type"));
                    networks.push(Ok(Network { path, in_use, borrowed_chains: borrowed_chains(&config) }));
                    in_use &= kind.and_then(Value::as_str).is_some_and(|kind| kind.starts_with("multus"));
                }
                Ok(Some(_)) if in_use => {
                    networks.push(Err(files::unreadable(&path, "it is not a JSON object")))
                }
                Err(problem) if in_use => networks.push(Err(problem)),
                _ => {}
            }
        }
    }
    networks
}

/// Go's decoder ignores the case of keys.
fn member<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    object.as_object()?.iter().find_map(|(key, value)| key.eq_ignore_ascii_case(name).then_some(value))
}

fn borrowed_chains(config: &Value) -> Vec<String> {
    match config {
        Value::Array(items) => items.iter().flat_map(borrowed_chains).collect(),
        Value::Object(members) => {
            let masquerades = member(config, "snat") != Some(&Value::Bool(false));
            let own = member(config, "externalSetMarkChain").and_then(Value::as_str).filter(|_| masquerades);
            own.map(str::to_owned).into_iter().chain(members.values().flat_map(borrowed_chains)).collect()
        }
        _ => Vec::new(),
    }
}
