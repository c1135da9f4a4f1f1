use std::{
    fmt,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use serde::{Deserialize, Serialize};

use super::milliseconds;
use crate::Host;

/// What a command took, its children included. The memory is that of the largest process.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Cost {
    pub cpu: Duration,
    /// The part of `cpu` that the kernel took.
    pub system: Duration,
    pub wall: Duration,
    pub peak_kib: i64,
}

impl Cost {
    /// `command` is shell words, and must succeed.
    #[track_caller]
    pub fn of(host: &Host, command: &str) -> Cost {
        serde_json::from_str(&host.sh(&format!("proxyshift-lab measure -- {command}"))).expect("a cost")
    }

    pub fn median(runs: usize, run: impl FnMut() -> Cost) -> Cost {
        let mut costs: Vec<Cost> = std::iter::repeat_with(run).take(runs).collect();
        costs.sort_by_key(|cost| cost.cpu);
        costs[costs.len() / 2]
    }

    /// CPU ms, wall ms and MiB, for a table.
    pub fn cells(&self) -> String {
        format!("{} | {} | {}", milliseconds(self.cpu), milliseconds(self.wall), self.peak_kib / 1024)
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} ms of CPU, {} ms, {} MiB",
            milliseconds(self.cpu),
            milliseconds(self.wall),
            self.peak_kib / 1024
        )
    }
}

/// Runs inside the node, as a process of its own, so that the command is its only child.
pub(crate) fn measure(command: &[String]) -> Result<()> {
    let start = Instant::now();
    let status = Command::new(&command[0]).args(&command[1..]).stdout(Stdio::null()).status()?;
    let (wall, usage) = (start.elapsed(), getrusage(UsageWho::RUSAGE_CHILDREN)?);
    ensure!(status.success(), "{} failed ({status})", command[0]);
    let cpu = Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64);
    let system = Duration::from_micros(usage.system_time().num_microseconds() as u64);
    println!("{}", serde_json::to_string(&Cost { cpu, system, wall, peak_kib: usage.max_rss() })?);
    Ok(())
}
