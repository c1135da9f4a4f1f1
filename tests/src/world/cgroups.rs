//! Removes the cgroups that a cluster's nodes made. They are named after the world's directory.

use std::{
    ffi::OsStr,
    fs, io,
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};

pub fn remove(name: &OsStr) -> Result<()> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    for group in parents(&own).map(|parent| parent.join(name)).filter(|group| group.is_dir()) {
        // A cgroup may stay busy for a moment after its last process has been reaped.
        let mut outcome = remove_tree(&group);
        for _ in 0..100 {
            if outcome.is_ok() {
                break;
            }
            sleep(Duration::from_millis(50));
            outcome = remove_tree(&group);
        }
        outcome.with_context(|| format!("cannot remove {}", group.display()))?;
    }
    Ok(())
}

/// In each hierarchy, this process's cgroup and the top. In a container, the former may be mounted as the latter.
fn parents(own: &str) -> impl Iterator<Item = PathBuf> {
    own.lines().filter_map(|line| line.split_once(':')?.1.split_once(':')).flat_map(|(controllers, path)| {
        let top = Path::new("/sys/fs/cgroup").join(controllers.trim_start_matches("name="));
        [top.join(path.trim_start_matches('/')), top]
    })
}

fn remove_tree(group: &Path) -> io::Result<()> {
    for entry in fs::read_dir(group)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(group)
}
