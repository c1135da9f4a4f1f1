//! Static pods that refer to API objects, which the kubelet refuses.

use std::path::Path;

use proxyshift_model::{Finding, clipped, printable};
use serde_json::Value;

use super::{notice, shown};
use crate::{Facts, facts::host::kubelet::Manifest};

/// These pass, unless they have a `secretRef`.
const SELF_CONTAINED_VOLUMES: &str = "awsElasticBlockStore azureDisk cephfs cinder downwardAPI emptyDir fc flexVolume \
    flocker gcePersistentDisk gitRepo hostPath image iscsi nfs photonPersistentDisk portworxVolume quobyte rbd \
    scaleIO storageos vsphereVolume";

const FIX: &str = "\
# Put what each needs in a file on the node, and mount that as a hostPath volume; or make it a DaemonSet.
# Keep backups outside the manifest directory: the kubelet reads every file there.";

pub(super) fn check(facts: &Facts) -> Finding {
    let pods = &facts.host.static_pods;
    let parts = pods.iter().map(|pod| match pod {
        Ok((path, Manifest::Pod(pod))) => judge(path, &pod["spec"]),
        Ok((path, Manifest::Other)) => notice(format!("{} is no Pod, so the kubelet skips it", shown(path))),
        // At worst it holds a reference, and that only warns.
        Ok((_, Manifest::Unread(problem))) => {
            Finding::warn("a file among the static pods could not be judged")
                .evidence([problem])
                .fix("# Mend it if it is a Pod, or else move it out of the manifest directory.")
        }
        Err(problem) => Finding::unknown("the static pods could not be listed").evidence([problem]),
    });
    let read = pods.iter().filter(|pod| matches!(pod, Ok((_, Manifest::Pod(_))))).count();
    Finding::combine(parts, &format!("no static pod refers to an API object ({read} read)"))
}

fn judge(path: &Path, spec: &Value) -> Finding {
    let found = references(spec);
    if found.is_empty() {
        return Finding::pass("");
    }
    Finding::warn("static pods refer to API objects: the kubelet refuses them by default from 1.34, and always from 1.37")
        .evidence(found.iter().map(|field| format!("{}: spec.{}", shown(path), printable(&clipped(field, 200)))))
        .fix(FIX)
}

/// Each item of the list `name`, with its path.
fn items<'a>(parent: &'a Value, name: &'a str) -> impl Iterator<Item = (String, &'a Value)> {
    parent[name]
        .as_array()
        .into_iter()
        .flatten()
        .enumerate()
        .map(move |(index, item)| (format!("{name}[{index}]"), item))
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
}

/// The paths of the fields that refer to an API object.
fn references(spec: &Value) -> Vec<String> {
    let is_given = |value: &Value| !value.is_null() && value != "";
    let accounts = ["serviceAccountName", "serviceAccount"].into_iter().filter(|name| is_given(&spec[name]));
    let mut found: Vec<String> = accounts.map(str::to_owned).collect();
    found.extend(
        items(spec, "imagePullSecrets").filter(|(_, secret)| is_given(&secret["name"])).map(|(at, _)| at),
    );
    found.extend(items(spec, "resourceClaims").map(|(at, _)| at));
    for (container_at, container) in
        ["initContainers", "containers", "ephemeralContainers"].into_iter().flat_map(|list| items(spec, list))
    {
        let variables =
            items(container, "env").map(|(at, variable)| (at + ".valueFrom", &variable["valueFrom"]));
        for (at, source) in variables.chain(items(container, "envFrom")) {
            let keys = ["secretRef", "configMapRef", "secretKeyRef", "configMapKeyRef"];
            found.extend(
                keys.into_iter()
                    .filter(|key| is_given(&source[key]))
                    .map(|key| format!("{container_at}.{at}.{key}")),
            );
        }
    }
    for (at, volume) in items(spec, "volumes") {
        found.extend(
            members(volume)
                .flat_map(|(kind, source)| in_volume(kind, source))
                .map(|field| format!("{at}.{field}")),
        );
    }
    found
}

fn in_volume(kind: &str, source: &Value) -> Vec<String> {
    match kind {
        "name" => Vec::new(),
        "projected" => items(source, "sources")
            .flat_map(|(at, source)| {
                members(source)
                    .filter(|(kind, _)| *kind != "downwardAPI")
                    .map(move |(kind, _)| format!("projected.{at}.{kind}"))
            })
            .collect(),
        _ if !SELF_CONTAINED_VOLUMES.split_whitespace().any(|known| known == kind) => vec![kind.to_owned()],
        _ => Vec::from_iter((!source["secretRef"].is_null()).then(|| format!("{kind}.secretRef"))),
    }
}

#[cfg(test)]
mod tests {
    use proxyshift_model::{Mode, Severity::*};

    use super::*;
    use crate::facts::host::tests::moving;

    const REFERS: &str = "kind: Pod\nspec:\n  containers: []\n  serviceAccountName: a\n";

    fn judged(files: &[(&str, impl AsRef<[u8]>)]) -> Finding {
        check(&moving(Mode::Iptables, Mode::Nftables, files))
    }

    #[test]
    fn each_kind_of_reference_is_found_and_lookalikes_are_not() {
        for (spec, expected) in [
            ("serviceAccount: a", "serviceAccount"),
            ("serviceAccountName: '' # secretRef: a", ""),
            ("imagePullSecrets: [{name: a}]", "imagePullSecrets[0]"),
            ("resourceClaims: [{name: a}]", "resourceClaims[0]"),
            (
                "initContainers: [{envFrom: [{configMapRef: {name: a}}]}]",
                "initContainers[0].envFrom[0].configMapRef",
            ),
            (
                "containers: [{env: [{valueFrom: {secretKeyRef: {name: a}}}]}]",
                "containers[0].env[0].valueFrom.secretKeyRef",
            ),
            ("containers: [{env: [{name: secretRef, valueFrom: {fieldRef: {}}}]}]", ""),
            ("volumes: [{name: secret, hostPath: {path: /configMap}, secret: null}, {name: b}]", ""),
            ("volumes: [{emptyDir: {}}, {csi: {}}]", "volumes[1].csi"),
            ("volumes: [{rbd: {secretRef: {name: a}}}, {rbd: {}}]", "volumes[0].rbd.secretRef"),
            (
                "volumes: [{projected: {sources: [{downwardAPI: {}}, {podCertificate: {}}]}}]",
                "volumes[0].projected.sources[1].podCertificate",
            ),
        ] {
            assert_eq!(references(&serde_saphyr::from_str(spec).unwrap()).join(" "), expected);
        }
    }

    #[test]
    fn files_are_read_as_the_kubelet_reads_them() {
        let utf16: Vec<u8> = format!("\u{feff}{REFERS}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        let json = r#"{"kind": "Pod", "spec": {"containers": [], "serviceAccountName": "a"}}"#;
        for (name, contents, expected) in [
            ("a.yaml.bak", REFERS.into(), Warn),
            ("a", json.into(), Warn),
            ("a", utf16, Warn),
            ("a", format!("\u{feff}---\n{REFERS}").replace('\n', "\r\n").into(), Warn),
            ("a", format!("kind: Pod\nspec: {{containers: []}}\n---\n{REFERS}").into(), Pass),
            (".a.yaml", REFERS.into(), Pass),
            ("old/a.yaml", REFERS.into(), Pass),
            ("a", "kind: Service\nspec: {containers: [], serviceAccountName: a}".into(), Pass),
            ("a", "kind: Pod".into(), Pass),
            ("a", "- a list".into(), Pass),
            ("a", "notes: [\n".into(), Pass),
            ("a", Vec::new(), Pass),
            ("a.tar.gz", vec![0x1f, 0x8b, 0, 0xff], Pass),
        ] {
            let finding = judged(&[(&format!("etc/kubernetes/manifests/{name}"), contents)]);
            assert_eq!(finding.status, expected, "{name}: {finding:?}");
        }
    }

    #[test]
    fn a_malformed_file_is_named_and_hides_no_other() {
        let finding = judged(&[
            ("etc/kubernetes/manifests/a", "kind: Pod\nspec: [\n"),
            ("etc/kubernetes/manifests/b", REFERS),
        ]);
        assert_eq!(finding.status, Warn);
        assert!(finding.evidence[0].starts_with("cannot read /etc/kubernetes/manifests/a: "));
        assert_eq!(finding.evidence[1], "/etc/kubernetes/manifests/b: spec.serviceAccountName");
    }
}
