use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use super::{
    Cache,
    download::{curl, fetch, go_arch},
    kubernetes::from_conda,
    run, tool,
};

const RELEASE: &str = "1.7.12";

/// The path of `actionlint`, which lints GitHub's workflows.
pub fn actionlint() -> Result<PathBuf> {
    let root = Cache::open()?.entry(&format!("actionlint-{RELEASE}"), |dir| {
        if from_conda(dir, &[format!("actionlint={RELEASE}")]) {
            return Ok(());
        }
        let site = format!("https://github.com/rhysd/actionlint/releases/download/v{RELEASE}");
        let name = format!("actionlint_{RELEASE}_linux_{}.tar.gz", go_arch());
        let sums = run(&mut curl(&format!("{site}/actionlint_{RELEASE}_checksums.txt")))?;
        let sum = sums.lines().find(|line| line.ends_with(&name));
        let (bin, archive) = (dir.join("bin"), dir.join(&name));
        fs::create_dir_all(&bin)?;
        fetch(&format!("{site}/{name}"), sum.with_context(|| format!("{name} has no checksum"))?, &archive)?;
        run(tool("tar").arg("-xzf").arg(&archive).arg("-C").arg(bin).arg("actionlint"))?;
        Ok(fs::remove_file(archive)?)
    })?;
    Ok(root.join("bin/actionlint"))
}
