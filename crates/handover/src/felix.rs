//! Calico's Felix restarts when kube-proxy's nftables table or `kube-ipvs0` comes or goes.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

/// It looks every 15 s, and some of its settings never restart it.
const PATIENCE: Duration = Duration::from_secs(20);

pub(crate) fn processes() -> BTreeSet<i32> {
    let is_felix = |process: &procfs::process::Process| {
        process.stat().is_ok_and(|stat| stat.comm.starts_with("calico"))
            && process.cmdline().is_ok_and(|words| words.iter().any(|word| word.ends_with("felix")))
    };
    procfs::process::all_processes()
        .into_iter()
        .flatten()
        .flatten()
        .filter(is_felix)
        .map(|process| process.pid)
        .collect()
}

/// Returns at once where no Felix ran.
pub(crate) fn await_restart(before: &BTreeSet<i32>) {
    let start = Instant::now();
    while !before.is_empty() && start.elapsed() < PATIENCE && processes().is_subset(before) {
        thread::sleep(Duration::from_millis(500));
    }
}
