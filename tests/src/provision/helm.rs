use std::{fs, path::PathBuf};

use anyhow::Result;

use super::{
    Cache,
    download::{curl, fetch, go_arch},
    kubernetes::from_conda,
    run, tool,
};

const RELEASE: &str = "4.2.0";

/// The path of `helm`. One on PATH is not used: the manifest is compared with what this release renders.
pub fn helm() -> Result<PathBuf> {
    let root = Cache::open()?.entry(&format!("helm-{RELEASE}"), |dir| {
        if from_conda(dir, &[format!("kubernetes-helm={RELEASE}")]) {
            return Ok(());
        }
        let (bin, archive, folder) =
            (dir.join("bin"), dir.join("helm.tar.gz"), format!("linux-{}", go_arch()));
        fs::create_dir_all(&bin)?;
        let url = format!("https://get.helm.sh/helm-v{RELEASE}-{folder}.tar.gz");
        fetch(&url, &run(&mut curl(&format!("{url}.sha256sum")))?, &archive)?;
        let member = format!("{folder}/helm");
        run(tool("tar")
            .arg("-xzf")
            .arg(&archive)
            .arg("-C")
            .arg(bin)
            .args(["--strip-components=1", &member]))?;
        Ok(fs::remove_file(archive)?)
    })?;
    Ok(root.join("bin/helm"))
}
