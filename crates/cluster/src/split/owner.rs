//! Who applies kube-proxy's objects, and so would undo a change to them.

use serde_json::Value;

use crate::items;

/// A label or annotation, the value that it must have if any, and who sets it.
type Mark = (&'static str, Option<&'static str>, &'static str);

const PROVIDERS: [Mark; 5] = [
    ("eks.amazonaws.com/component", None, "EKS"),
    ("kubernetes.azure.com/managedby", None, "AKS"),
    ("k0s.k0sproject.io/stack", None, "k0s"),
    ("resources.gardener.cloud/managed-by", None, "Gardener"),
    ("addonmanager.kubernetes.io/mode", Some("Reconcile"), "the add-on manager"),
];
/// Helm is last, since Flux and Fleet leave its marks too.
const TOOLS: [Mark; 4] = [
    ("kustomize.toolkit.fluxcd.io/name", None, "Flux"),
    ("helm.toolkit.fluxcd.io/name", None, "Flux"),
    ("objectset.rio.cattle.io/id", None, "Fleet"),
    ("meta.helm.sh/release-name", None, "Helm"),
];

/// A distribution or cloud, which takes no files from the operator.
pub fn provider(object: &Value) -> Option<&'static str> {
    // Before 1.13, Talos leaves no mark but the name that it gives kube-proxy's kubeconfig.
    let mut volumes = items(&object["spec"]["template"]["spec"]["volumes"]);
    let is_talos = is_managed_by(object, "talos")
        || volumes.any(|one| one["configMap"]["name"] == "kubeconfig-in-cluster");
    marked(object, &PROVIDERS)
        .or(is_managed_by(object, "eks").then_some("EKS"))
        .or(is_talos.then_some("Talos"))
}

/// A tool that applies the operator's own files.
pub fn tool(object: &Value) -> Option<&'static str> {
    let metadata = &object["metadata"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    // A copy of an object keeps the annotation, which then names the original.
    let tracks_it =
        format!("/{}:{}/{}", text(&object["kind"]), text(&metadata["namespace"]), text(&metadata["name"]));
    if is_managed_by(object, "argocd-controller")
        || text(&metadata["annotations"]["argocd.argoproj.io/tracking-id"]).ends_with(&tracks_it)
    {
        return Some("Argo CD");
    }
    let is_left_alone = metadata["annotations"]["kustomize.toolkit.fluxcd.io/reconcile"] == "disabled";
    marked(object, &TOOLS).filter(|_| !is_left_alone)
}

fn marked(object: &Value, marks: &[Mark]) -> Option<&'static str> {
    let metadata = &object["metadata"];
    let has = |(key, wanted, _): &&Mark| {
        let found = metadata["labels"][key].as_str().or(metadata["annotations"][key].as_str());
        found.is_some() && (wanted.is_none() || found == *wanted)
    };
    marks.iter().find(has).map(|&(.., owner)| owner)
}

fn is_managed_by(object: &Value, manager: &str) -> bool {
    items(&object["metadata"]["managedFields"]).any(|fields| fields["manager"] == manager)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_tool_is_known_by_its_marks() {
        let (argo, flux) = ("argocd.argoproj.io/tracking-id", "kustomize.toolkit.fluxcd.io/name");
        let helm = json!({"meta.helm.sh/release-name": "proxy"});
        for (mut metadata, owner) in [
            (json!({"labels": {"app.kubernetes.io/instance": "a"}}), None),
            (json!({"annotations": {argo: "net:apps/DaemonSet:kube-system/kube-proxy"}}), Some("Argo CD")),
            (json!({"annotations": {argo: "net:apps/DaemonSet:kube-system/another"}}), None),
            (json!({"managedFields": [{"manager": "argocd-controller"}]}), Some("Argo CD")),
            (json!({"labels": {flux: "net"}}), Some("Flux")),
            (
                json!({"labels": {flux: "net"}, "annotations": {"kustomize.toolkit.fluxcd.io/reconcile": "disabled"}}),
                None,
            ),
            (json!({"labels": {"helm.toolkit.fluxcd.io/name": "net"}, "annotations": helm}), Some("Flux")),
            (
                json!({"annotations": {"objectset.rio.cattle.io/id": "a", "meta.helm.sh/release-name": "a"}}),
                Some("Fleet"),
            ),
            (json!({"annotations": helm}), Some("Helm")),
        ] {
            (metadata["name"], metadata["namespace"]) = (json!("kube-proxy"), json!("kube-system"));
            assert_eq!(tool(&json!({"kind": "DaemonSet", "metadata": metadata})), owner, "{metadata}");
        }
    }
}
