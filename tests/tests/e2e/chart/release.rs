//! The scripts that the release workflow runs.

use std::{fs, process::Command};

use proxyshift_lab::provision;

use super::{DEPLOY, krew::PLATFORMS, objects, run};
use crate::agent_support::MANIFEST;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[test]
fn only_the_tag_of_the_workspaces_and_the_charts_version_is_released() {
    let check = |tag: &str| run(Command::new(format!("{DEPLOY}/release/version.sh")).arg(tag));
    assert_eq!(check(&format!("v{VERSION}")).success().stdout.trim(), VERSION);
    for tag in ["", VERSION, "v0.0.0", &format!("v{VERSION}-rc.1")] {
        assert_eq!(check(tag).exits(1).says("the tag").stdout, "");
    }
}

#[test]
fn the_workflow_builds_each_of_krews_platforms() {
    let workflow = &objects(include_str!("../../../../.github/workflows/release.yaml"))[0];
    let builds = workflow["jobs"]["plugin"]["strategy"]["matrix"]["include"].as_array().unwrap();
    let built = Vec::from_iter(builds.iter().map(|build| build["platform"].as_str().unwrap()));
    assert_eq!(built, PLATFORMS.map(|(os, arch, _)| format!("{os}-{arch}")));
}

#[test]
#[ignore = "needs actionlint: cargo lab test"]
fn the_workflows_pass_actionlint() {
    let workflows = fs::read_dir(format!("{DEPLOY}/../.github/workflows")).unwrap();
    run(Command::new(provision::actionlint().unwrap()).args(workflows.map(|file| file.unwrap().path())))
        .success();
}

#[test]
#[ignore = "needs helm: cargo lab test"]
fn a_release_names_its_image_and_sums_every_file() {
    const IMAGE: &str = "example.com:5000/team/proxyshift";
    let (helm, dist) =
        (provision::helm().unwrap(), tempfile::Builder::new().prefix("my dist").tempdir().unwrap());
    let sh = |script: &str| {
        run(Command::new("sh")
            .args(["-ec", script])
            .env("HELM", &helm)
            .env("DEPLOY", DEPLOY)
            .current_dir(&dist))
    };
    let package =
        |image| sh(&format!(r#""$DEPLOY/release/package.sh" '{image}' https://example.com "$PWD""#));
    package(IMAGE).exits(1).says("is missing");
    for (os, arch, program) in PLATFORMS {
        let archive = format!("kubectl-proxyshift-v{VERSION}-{os}-{arch}.tar.gz");
        sh(&format!("touch {program}; tar -czf {archive} {program}; rm {program}")).success();
    }
    for image in ["", "example.com/Team/proxyshift", "example.com/proxyshift:1", "a|b"] {
        package(image).exits(2).says("IMAGE");
    }

    package(IMAGE).success();
    let line = format!("image: {IMAGE}:");
    sh(&format!(r#""$HELM" template proxyshift-{VERSION}.tgz"#))
        .success()
        .says(&format!("{line}{VERSION}\n"));
    let manifest = fs::read_to_string(dist.path().join("proxyshift.yaml")).unwrap();
    assert_eq!(manifest, MANIFEST.replace("image: proxyshift:", &line));
    let summed = sh("sha256sum --check SHA256SUMS").success().says("krew.yaml: OK").stdout.lines().count();
    assert_eq!(summed + 1, fs::read_dir(&dist).unwrap().count());
}
