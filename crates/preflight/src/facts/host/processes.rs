//! Root's processes in our network namespace.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

pub(super) struct Process {
    /// Leads to the files that it sees.
    pub root: PathBuf,
    pub arguments: Vec<String>,
}

impl Process {
    pub fn variable(&self, name: &str) -> Option<String> {
        let all = fs::read(self.root.with_file_name("environ")).ok()?;
        String::from_utf8_lossy(&all)
            .split('\0')
            .find_map(|one| Some(one.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }
}

pub(super) fn named(name: &str) -> impl Iterator<Item = Process> {
    let network = |process: &Path| fs::read_link(process.join("ns/net")).ok();
    let ours = network(Path::new("/proc/thread-self"));
    let is_wanted = move |process: &PathBuf| {
        fs::read(process.join("comm")).is_ok_and(|found| found.strip_suffix(b"\n") == Some(name.as_bytes()))
            && process.metadata().is_ok_and(|owner| owner.uid() == 0)
            && network(process) == ours
    };
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path());
    processes.filter(is_wanted).filter_map(|process| {
        let line = fs::read(process.join("cmdline")).ok()?;
        let arguments = String::from_utf8_lossy(&line).split_terminator('\0').map(str::to_owned).collect();
        Some(Process { root: process.join("root"), arguments })
    })
}
