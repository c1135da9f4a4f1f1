//! The kubelet's static pods, found as it finds them.

use std::path::{Path, PathBuf};

use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::Flags;
use serde_json::Value;

use super::{Read, files, processes};

const USUAL_CONFIG: &str = "/var/lib/kubelet/config.yaml";
const PATH_KEY: &str = "staticPodPath";
/// kubeadm's, and that of k3s, whose kubelet has no command line.
const USUAL_DIRECTORIES: [&str; 2] =
    ["/etc/kubernetes/manifests", "/var/lib/rancher/k3s/agent/pod-manifests"];

/// What one file of the static pod directory holds.
#[derive(Debug)]
pub(crate) enum Manifest {
    Pod(Value),
    /// The kubelet logs it and goes on.
    Other,
    /// Why it could not be told.
    Unread(super::Unreadable),
}

/// The command line of the kubelet in our network namespace; empty if there is none.
pub(super) fn arguments() -> Vec<String> {
    processes::named("kubelet").next().map(|kubelet| kubelet.arguments).unwrap_or_default()
}

pub(super) fn static_pods(root: &ProcessView, arguments: &[String]) -> Vec<Read<(PathBuf, Manifest)>> {
    let mut pods = Vec::new();
    let configured = configured_path(root, arguments).unwrap_or_else(|problem| {
        pods.push(Err(problem));
        None
    });
    for place in configured.map_or(USUAL_DIRECTORIES.map(PathBuf::from).into(), |path| vec![path]) {
        match manifests(root, place) {
            Ok(paths) => pods.extend(paths.into_iter().map(|path| Ok((path.clone(), manifest(root, &path))))),
            Err(problem) => pods.push(Err(problem)),
        }
    }
    pods
}

/// The flag wins over drop-in files, and those over the configuration file.
fn configured_path(root: &ProcessView, arguments: &[String]) -> Read<Option<PathBuf>> {
    let flags = Flags::parse(arguments);
    let flag = |name| flags.value(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(path) = flag("pod-manifest-path") {
        return Ok(Some(path));
    }
    let mut configs = Vec::from_iter(flag("config").or(arguments.is_empty().then(|| USUAL_CONFIG.into())));
    if let Some(directory) = flag("config-dir") {
        configs.extend(
            files::list(root, directory)?.into_iter().filter(|path| files::has_extension(path, &["conf"])),
        );
    }
    for config in configs.iter().rev() {
        let settings = files::document(root, config)?.unwrap_or_default();
        if let Some(path) = settings[PATH_KEY].as_str() {
            return Ok(config.parent().filter(|_| !path.is_empty()).map(|directory| directory.join(path)));
        }
        let mut keys = settings.as_object().into_iter().flat_map(|settings| settings.keys());
        if let Some(key) = keys.find(|key| *key != PATH_KEY && key.trim().eq_ignore_ascii_case(PATH_KEY)) {
            let cause = format!("the kubelet ignores \"{}\"; it takes {PATH_KEY}", key.escape_default());
            return Err(files::unreadable(config, cause));
        }
    }
    Ok(None)
}

fn manifests(root: &ProcessView, place: PathBuf) -> Read<Vec<PathBuf>> {
    if files::is_file(root, &place) {
        return Ok(vec![place]);
    }
    let is_hidden =
        |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    let mut paths = files::list(root, place)?;
    paths.retain(|path| !is_hidden(path) && !files::is_special(root, path));
    Ok(paths)
}

fn manifest(root: &ProcessView, path: &Path) -> Manifest {
    // The zeros are those of UTF-16.
    let never_says_pod = || {
        files::text(root, path).is_ok_and(|text| !text.unwrap_or_default().replace('\0', "").contains("Pod"))
    };
    match files::document(root, path) {
        Ok(Some(pod)) if pod["kind"] == "Pod" && pod["spec"]["containers"].is_array() => Manifest::Pod(pod),
        Err(problem) if !never_says_pod() => Manifest::Unread(problem),
        _ => Manifest::Other,
    }
}

/// For programs that keep nothing in the kernel: each pod has a directory `NAMESPACE_NAME_UID` for its logs.
pub(super) fn runs_pod(root: &ProcessView, words: &[&str]) -> bool {
    let pods = root.list(Path::new("/var/log/pods")).unwrap_or_default();
    pods.iter().any(|name| words.iter().all(|word| name.to_string_lossy().contains(word)))
}

#[cfg(test)]
mod tests {
    use super::{super::tests::root_with, *};

    #[test]
    fn the_directory_is_the_one_that_the_kubelet_reads() {
        let pod = "{kind: Pod, spec: {containers: []}}";
        let root = root_with(&[
            ("var/lib/kubelet/config.yaml", "staticPodPath: /usual"),
            ("k/config", r#"{"staticPodPath": "relative"}"#),
            ("k/d/10.conf", "staticPodPath: /dropped"),
            ("k/d/20.conf.old", "staticPodPath: /usual"),
            ("usual/p", pod),
            ("k/relative/p", pod),
            ("dropped/p", pod),
            ("etc/kubernetes/manifests/p", pod),
        ]);
        let root = ProcessView::of_root(root.path()).unwrap();
        for (line, expected) in [
            ("", "/usual/p"),
            ("kubelet", "/etc/kubernetes/manifests/p"),
            ("kubelet --config /k/config", "/k/relative/p"),
            ("kubelet --config=/k/config --config-dir=/k/d", "/dropped/p"),
            ("kubelet --config=/k/config --pod-manifest-path=/usual/p", "/usual/p"),
        ] {
            let arguments: Vec<_> = line.split_whitespace().map(str::to_owned).collect();
            let found: Vec<_> =
                static_pods(&root, &arguments).into_iter().map(|pod| pod.unwrap().0).collect();
            assert_eq!(found, [Path::new(expected)], "{line}");
        }
    }

    #[test]
    fn a_key_that_only_looks_right_is_named() {
        for (key, shown) in
            [("staticPodPath\u{a0}", "staticPodPath\\u{a0}"), ("StaticPodPath", "StaticPodPath")]
        {
            let root = root_with(&[("var/lib/kubelet/config.yaml", &format!("{key}: /usual"))]);
            let problem = configured_path(&ProcessView::of_root(root.path()).unwrap(), &[]).unwrap_err();
            assert!(problem.to_string().contains(&format!("ignores \"{shown}\"")), "{problem}");
        }
    }
}
