//! Registries that the container runtime reaches on loopback.

use std::{
    io::ErrorKind,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use proxyshift_kube_proxy::ProcessView;
use proxyshift_model::{clipped, first_document, printable};
use serde_json::Value;

/// A `*` stands for every name in a directory that has the ending after it.
const FILES: [&str; 10] = [
    "/etc/containerd/config.toml",
    "/etc/containerd/conf.d/*.toml",
    "/etc/containerd/certs.d/*/hosts.toml",
    "/etc/cri/conf.d/hosts/*/hosts.toml",
    "/var/snap/microk8s/current/args/certs.d/*/hosts.toml",
    "/etc/containers/registries.conf",
    "/etc/containers/registries.conf.d/*.conf",
    "/etc/docker/daemon.json",
    "/etc/rancher/k3s/registries.yaml",
    "/etc/rancher/rke2/registries.yaml",
];

/// The keys whose values are places to pull from.
const KEYS: [&str; 5] = ["endpoint", "location", "server", "registry-mirrors", "insecure-registries"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Mirror {
    pub file: PathBuf,
    /// `localhost` or an address, as the file spells it.
    pub host: String,
    pub port: u16,
}

/// Also returns what could not be read.
pub(super) fn on_loopback(host: &ProcessView) -> (Vec<Mirror>, Vec<String>) {
    let (mut mirrors, mut problems) = (Vec::new(), Vec::new());
    let mut note = |path: &Path, problem: String| {
        problems.push(printable(&format!("{}: {}", path.display(), clipped(&problem, 200))).into_owned())
    };
    let is_missing =
        |error: &std::io::Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
    let mut files = Vec::new();
    for pattern in FILES {
        let Some((directory, rest)) = pattern.split_once('*') else {
            files.push(PathBuf::from(pattern));
            continue;
        };
        let directory = Path::new(directory);
        match host.list(directory) {
            Ok(names) => files.extend(names.iter().filter_map(|name| match rest.strip_prefix('/') {
                Some(inner) => Some(directory.join(name).join(inner)),
                None => name.to_string_lossy().ends_with(rest).then(|| directory.join(name)),
            })),
            Err(error) if is_missing(&error) => {}
            Err(error) => note(directory, error.to_string()),
        }
    }
    for file in files {
        match host.read(&file).map(|(bytes, _)| parse(&file, &bytes)) {
            Ok(Ok(document)) => {
                let found = places(&document).into_iter().filter_map(loopback);
                mirrors.extend(found.map(|(host, port)| Mirror { file: file.clone(), host, port }));
            }
            Ok(Err(problem)) => note(&file, problem.to_string()),
            Err(error) if is_missing(&error) => {}
            Err(error) => note(&file, error.to_string()),
        }
    }
    mirrors.sort();
    mirrors.dedup();
    (mirrors, problems)
}

#[derive(Debug, thiserror::Error)]
enum Malformed {
    #[error(transparent)]
    Yaml(#[from] proxyshift_model::SyntaxError),
    #[error("{}", .0.message())]
    Toml(#[from] toml::de::Error),
}

fn parse(file: &Path, bytes: &[u8]) -> Result<Value, Malformed> {
    match file.extension().is_some_and(|ending| ending == "json" || ending == "yaml") {
        true => Ok(first_document(bytes)?.unwrap_or_default()),
        false => Ok(toml::from_slice(bytes)?),
    }
}

fn places(document: &Value) -> Vec<&str> {
    let in_field = |(key, value)| -> Vec<&str> {
        let (key, value): (&String, &Value) = (key, value);
        match value {
            Value::Object(hosts) if key == "host" => hosts.keys().map(String::as_str).collect(),
            // containerd turns to `server` only when every `host` has failed.
            _ if key == "server" && document.get("host").is_some() => Vec::new(),
            Value::String(place) if KEYS.contains(&&**key) => vec![place],
            Value::Array(list) if KEYS.contains(&&**key) => list.iter().filter_map(Value::as_str).collect(),
            inner => places(inner),
        }
    };
    match document {
        Value::Object(fields) => fields.iter().flat_map(in_field).collect(),
        Value::Array(items) => items.iter().flat_map(places).collect(),
        _ => Vec::new(),
    }
}

fn loopback(place: &str) -> Option<(String, u16)> {
    let authority = place.split_once("://").map_or(place, |(_, rest)| rest).split('/').next()?;
    let (host, port) = authority.trim().rsplit_once(':')?;
    let is_loopback = host.eq_ignore_ascii_case("localhost")
        || host.parse::<Ipv4Addr>().is_ok_and(|address| address.is_loopback());
    is_loopback.then_some((host.to_owned(), port.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn read(file: &str, text: &str) -> (Vec<u16>, Vec<String>) {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("etc").join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        let (mirrors, problems) = on_loopback(&ProcessView::of_root(root.path()).unwrap());
        (mirrors.iter().map(|mirror| mirror.port).collect(), problems)
    }

    #[test]
    fn each_runtimes_mirrors_are_found_however_the_file_was_saved() {
        for (file, text) in [
            (
                "containerd/config.toml",
                "[metrics]\naddress = '127.0.0.1:1'\n[plugins.cri.registry.mirrors.'localhost:2']\nendpoint = ['http://127.0.0.1:31999']\n",
            ),
            (
                "containerd/certs.d/docker.io/hosts.toml",
                "server = 'http://localhost:1'\n# [host.'http://localhost:2']\n[host.'http://LocalHost:31999/v2']\n",
            ),
            (
                "containers/registries.conf.d/a.conf",
                "[[registry]]\nlocation = 'quay.io'\n[[registry.mirror]]\nlocation = 'localhost:31999/quay'\n",
            ),
            (
                "docker/daemon.json",
                "{\n\t\"registry-mirrors\": [\"http://127.0.0.1:31999\", \"http://10.0.0.1:2\"]\n}\n",
            ),
            (
                "rancher/k3s/registries.yaml",
                "mirrors:\n  docker.io:\n    endpoint:\n      - http://localhost:31999\n",
            ),
        ] {
            for text in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
                assert_eq!(read(file, &text), (vec![31999], vec![]), "{text}");
            }
            assert_eq!(read(file, ""), (vec![], vec![]), "empty {file}");
        }
    }

    #[test]
    fn a_malformed_file_is_named() {
        let (_, problems) = read("containerd/config.toml", "[plugins");
        assert!(problems[0].starts_with("/etc/containerd/config.toml: "), "{problems:?}");
    }
}
