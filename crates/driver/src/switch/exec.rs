//! Restarts kube-proxy by the operator's command.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use proxyshift_handover::SwitchStatus;
use proxyshift_kube_proxy::identify;
use proxyshift_model::{Mode, ProcessId, printable};
use proxyshift_state::StateDir;

use crate::Error;

/// Runs the operator's command with `$PROXYSHIFT_MODE` and `$PROXYSHIFT_DIRECTION` set.
pub struct Exec {
    command: String,
    log: PathBuf,
    child: Option<Child>,
}

/// The command waits for `start`, by when its pid is in the journal. If we die before
/// that, it never does: nobody could know to wait for it.
const GATE: &str = r#"read -r _ && exec sh -c -- "$0" </dev/null"#;

/// How long a command may go on once the opposite one is due.
const GRACE: Duration = Duration::from_secs(5);

impl Exec {
    pub fn new(command: &str, state: &StateDir) -> Exec {
        Exec { command: command.to_owned(), log: state.path("switch.log"), child: None }
    }

    /// Two commands must not edit kube-proxy's configuration at once.
    fn end_previous(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        drop(child.stdin.take());
        let start = Instant::now();
        while matches!(child.try_wait(), Ok(None)) {
            if start.elapsed() > GRACE {
                let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
            }
            thread::sleep(Duration::from_millis(20));
        }
    }

    fn last_words(&self) -> String {
        let is_short = fs::metadata(&self.log).is_ok_and(|log| log.len() < 1 << 20);
        let log = is_short.then(|| fs::read(&self.log).ok()).flatten().unwrap_or_default();
        let line = String::from_utf8_lossy(&log)
            .lines()
            .rfind(|line| !line.trim().is_empty())
            .map(|line| proxyshift_model::clipped(line, 200));
        line.map_or(String::new(), |line| format!(": {}", printable(&line)))
    }

    pub fn prepare(&mut self, mode: Mode, is_way_back: bool) -> Result<Option<ProcessId>, Error> {
        self.end_previous();
        // What it leaves running must neither hold our output open nor get our Ctrl-C. On a full
        // disk its output is lost, but it still runs: this may be the way back.
        let _ = fs::remove_file(&self.log);
        let log = || {
            File::options()
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&self.log)
                .map_or(Stdio::null(), Stdio::from)
        };
        let mut shell = Command::new("sh");
        shell.args(["-c", GATE, &self.command]).env("PROXYSHIFT_MODE", mode.as_str()).process_group(0);
        shell.env("PROXYSHIFT_DIRECTION", if is_way_back { "back" } else { "forward" });
        let child = shell.stdin(Stdio::piped()).stdout(log()).stderr(log()).spawn();
        Ok(identify(self.child.insert(child.map_err(Error::CommandNotStarted)?).id() as i32))
    }

    pub fn start(&mut self) {
        if let Some(mut gate) = self.child.as_mut().and_then(|child| child.stdin.take()) {
            // If the shell has ended, its status says why.
            let _ = gate.write_all(b"\n");
        }
    }

    pub fn status(&mut self) -> SwitchStatus {
        match self.child.as_mut().map(Child::try_wait) {
            Some(Ok(None)) => SwitchStatus::Working,
            Some(Ok(Some(status))) if !status.success() => {
                SwitchStatus::Failed(Error::CommandFailed { status, last_words: self.last_words() }.into())
            }
            _ => SwitchStatus::Done,
        }
    }
}
