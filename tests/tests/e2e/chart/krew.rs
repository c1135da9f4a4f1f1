//! The krew manifest that a release renders.

use std::{fs, process::Command};

use serde_json::json;

use super::{DEPLOY, objects, run};

const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));
pub const PLATFORMS: [(&str, &str, &str); 5] = [
    ("linux", "amd64", "kubectl-proxyshift"),
    ("linux", "arm64", "kubectl-proxyshift"),
    ("darwin", "amd64", "kubectl-proxyshift"),
    ("darwin", "arm64", "kubectl-proxyshift"),
    ("windows", "amd64", "kubectl-proxyshift.exe"),
];

#[test]
fn each_platform_gets_its_archive_and_checksum() {
    let dist = tempfile::Builder::new().prefix("my dist").tempdir().unwrap();
    let render =
        |base: &str| run(Command::new(format!("{DEPLOY}/krew/render.sh")).arg(base).arg(dist.path()));
    let tool =
        |argv: &[&str]| run(Command::new(argv[0]).args(&argv[1..]).current_dir(&dist)).success().stdout;
    fs::write(dist.path().join("LICENSE"), "").unwrap();

    let platforms = PLATFORMS.map(|(os, arch, program)| {
        let archive = format!("kubectl-proxyshift-{VERSION}-{os}-{arch}.tar.gz");
        assert_eq!(render("https://example.com").exits(1).says(&format!("{archive} is missing")).stdout, "");
        tool(&["tar", "-czf", &archive, "LICENSE"]);
        render("https://example.com").exits(1).says(&format!("{archive} has no {program}"));
        fs::write(dist.path().join(program), &archive).unwrap();
        tool(&["tar", "-czf", &archive, "LICENSE", program]);
        json!({
            "selector": {"matchLabels": {"os": os, "arch": arch}},
            "uri": format!("https://example.com/download/{archive}"),
            "sha256": tool(&["sha256sum", &archive])[..64],
            "bin": program,
        })
    });
    let manifest = render("https://example.com/download/").success().stdout;
    assert!(!manifest.contains('@'), "{manifest}");
    let spec = &objects(&manifest)[0]["spec"];
    assert_eq!(spec["version"], VERSION);
    assert_eq!(spec["platforms"], json!(platforms));

    for base in ["", "example.com", "https://", "https://example.com/a|b", "https://example.com/\"a\""] {
        render(base).exits(2).says("BASE_URL");
    }
}
