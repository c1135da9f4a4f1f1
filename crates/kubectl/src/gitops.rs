//! kube-proxy's objects as files to commit, for a cluster in which a tool applies them.

use anyhow::bail;
use proxyshift_cluster::ProxyDaemonSet;
use proxyshift_terminal::Format;
use serde_json::{Value, json};

pub fn refuse_if_owned(stock: &ProxyDaemonSet, command: &str) -> anyhow::Result<()> {
    match stock.gitops_tool() {
        Some(tool) => bail!(
            "{tool} applies kube-proxy's DaemonSet or ConfigMap, and would undo this. \
             Commit what `kubectl proxyshift {command} --print` prints instead"
        ),
        None => Ok(()),
    }
}

pub fn print(format: Format, objects: impl IntoIterator<Item = Value>) {
    let items = Vec::from_iter(objects.into_iter().map(manifest));
    match format {
        Format::Json => format.print_document(&json!({ "apiVersion": "v1", "kind": "List", "items": items })),
        _ => items.iter().for_each(|item| format.print_document(item)),
    }
}

/// Without what the API server and the tools add.
fn manifest(mut object: Value) -> Value {
    object.as_object_mut().map(|fields| fields.remove("status"));
    if let Some(metadata) = object["metadata"].as_object_mut() {
        metadata.retain(|name, _| ["name", "namespace", "labels", "annotations"].contains(&name.as_str()));
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            let added = ["deprecated.", "kubectl.", "argocd.argoproj.io/tracking-id"];
            annotations.retain(|name, _| !added.iter().any(|prefix| name.starts_with(prefix)));
        }
    }
    object
}
