//! Images without a registry or a builder: one layer each, in the archive that `docker save` writes.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Host, provision};

const DOCKERFILE: &str = include_str!("../../../Dockerfile");
const ASSEMBLE: &str = include_str!("../../../deploy/image/assemble.sh");

/// Builds every image that a cluster starts with, and gives the archives.
#[track_caller]
pub(super) fn build(host: &Host, release: &str) -> Vec<PathBuf> {
    host.run(&["bash", "-c", include_str!("images.sh")], "").success();
    let binary = host.path("bin/proxyshift");
    host.run(&["bash", "-c", ASSEMBLE, "assemble.sh", "images/proxyshift", &binary.to_string_lossy()], "")
        .success();
    let runs = |command: &[&str]| json!({"Cmd": command, "Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"]});
    [
        ("pause", "lab.invalid/pause:1", runs(&["sleep", "inf"])),
        ("echo", "lab.invalid/echo:1", runs(&["proxyshift-lab"])),
        ("kube-proxy", &format!("lab.invalid/kube-proxy:{release}"), runs(&["kube-proxy"])),
        ("proxyshift", super::Cluster::IMAGE, last_stage(DOCKERFILE)),
    ]
    .map(|(dir, tag, config)| pack(host, &host.path("images").join(dir), tag, config))
    .into()
}

#[track_caller]
fn pack(host: &Host, root: &Path, tag: &str, config: Value) -> PathBuf {
    let host = host.env("ROOT", root);
    let sum = host.sh(r#"tar -C "$ROOT" -cf - . | tee layer.tar | openssl dgst -sha256 -r"#);
    let layer = format!("sha256:{}", sum.split(' ').next().unwrap_or_default());
    let config = json!({
        "architecture": provision::go_arch(),
        "os": "linux",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [layer]},
    });
    host.write("config.json", config.to_string());
    let manifest = json!([{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]);
    host.write("manifest.json", manifest.to_string());
    host.sh(r#"tar --remove-files -cf "$ROOT.tar" layer.tar config.json manifest.json; rm -r "$ROOT""#);
    root.with_extension("tar")
}

/// The `ENV`, `ENTRYPOINT` and `CMD` of a Dockerfile's last stage, as an image's configuration.
fn last_stage(dockerfile: &str) -> Value {
    let stage = dockerfile.rsplit("\nFROM ").next().unwrap_or_default();
    let arguments = |word| stage.lines().filter_map(move |line| line.strip_prefix(word));
    let list = |word| {
        let text = arguments(word).next_back().unwrap_or("null");
        serde_json::from_str::<Value>(text).expect("the Dockerfile gives its commands as JSON")
    };
    let env: Vec<_> = arguments("ENV ").flat_map(str::split_whitespace).collect();
    json!({"Env": env, "Entrypoint": list("ENTRYPOINT "), "Cmd": list("CMD ")})
}
