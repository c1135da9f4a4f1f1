use std::{
    env,
    fs::{self, File},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result};

/// `$LAB_CACHE`. An entry is either whole or absent, whoever else is running or was killed.
pub(crate) struct Cache(PathBuf);

impl Cache {
    pub fn open() -> Result<Self> {
        let dir = match env::var_os("LAB_CACHE").filter(|dir| !dir.is_empty()) {
            Some(dir) => path::absolute(dir)?,
            None => env::home_dir().context("set HOME or LAB_CACHE")?.join(".cache/proxyshift-lab"),
        };
        Self::at(dir)
    }

    pub(super) fn at(dir: PathBuf) -> Result<Self> {
        fs::create_dir_all(dir.join("locks"))
            .with_context(|| format!("cannot make the lab's cache in {}", dir.display()))?;
        Ok(Self(dir))
    }

    pub fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.0.join("locks").join(name);
        File::create(&path).with_context(|| format!("cannot create {}", path.display()))
    }

    /// The directory `name`. If it is missing, `fill` first makes it under another name.
    pub(super) fn entry(&self, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let entry = self.0.join(name);
        if entry.exists() {
            return Ok(entry);
        }
        let lock = self.lock_file(name)?;
        lock.lock()?;
        if !entry.exists() {
            eprintln!("lab: preparing {}", entry.display());
            let partial = self.0.join(format!("{name}.partial"));
            if partial.exists() {
                fs::remove_dir_all(&partial)?;
            }
            fill(&partial).with_context(|| format!("cannot prepare {name}"))?;
            fs::rename(&partial, &entry)?;
        }
        Ok(entry)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering},
        thread,
    };

    use super::*;

    #[test]
    fn an_entry_is_filled_once_and_a_failed_attempt_leaves_no_trace_in_it() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::at(dir.path().into()).unwrap();
        let failed = cache.entry("tool", |dir| {
            fs::create_dir_all(dir.join("half"))?;
            anyhow::bail!("interrupted")
        });
        assert!(failed.is_err());

        let fills = AtomicUsize::new(0);
        let fill = |dir: &Path| {
            fills.fetch_add(1, Ordering::SeqCst);
            Ok(fs::create_dir_all(dir.join("whole"))?)
        };
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| assert!(cache.entry("tool", fill).unwrap().join("whole").exists()));
            }
        });
        assert_eq!(fills.into_inner(), 1);
        assert!(!dir.path().join("tool/half").exists());
    }
}
