//! How kube-proxy gets restarted in another mode: the one step that depends on the distribution.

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
use proxyshift_model::{Mode, StoredConfig, printable};
use proxyshift_state::StateDir;

use crate::Error;

pub trait Switch {
    /// Whether it restarts kube-proxy itself. If not, the node is only armed, and cannot go back alone.
    fn acts(&self) -> bool;

    /// Refuses a mode that it cannot bring about. Returns the configuration that kube-proxy would
    /// start with, where that is not its present one.
    fn vet(&mut self, _mode: Mode) -> Result<Option<StoredConfig>, Error> {
        Ok(None)
    }

    /// Asks for this node's turn. `None` once it has that; else what it waits for.
    fn reserve(&mut self) -> Result<Option<String>, Error> {
        Ok(None)
    }

    /// Ends this node's turn.
    fn release(&mut self) {}

    /// Asks for a restart in `mode`, without waiting for it. Returns the pid of a process group
    /// that works on it, which would outlive a crash of ours.
    fn request(&mut self, mode: Mode) -> Result<Option<i32>, Error>;

    /// Whether the last request has been carried out, as far as the switch can tell.
    fn is_done(&mut self) -> Result<bool, Error>;
}

/// Leaves the restart to someone else.
pub struct Wait;

impl Switch for Wait {
    fn acts(&self) -> bool {
        false
    }

    fn request(&mut self, _: Mode) -> Result<Option<i32>, Error> {
        Ok(None)
    }

    fn is_done(&mut self) -> Result<bool, Error> {
        Ok(true)
    }
}

/// Runs the operator's command with `$PROXYSHIFT_MODE` set.
pub struct Exec {
    command: String,
    log: PathBuf,
    child: Option<Child>,
}

/// The command starts at the first `is_done`, by when its pid is in the journal. If we die before
/// that, it never does: nobody could know to wait for it.
const GATE: &str = r#"read -r _ && exec sh -c -- "$0" </dev/null"#;

/// How long a command may go on once the opposite one is due.
pub(crate) const GRACE: Duration = Duration::from_secs(5);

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
}

impl Switch for Exec {
    fn acts(&self) -> bool {
        true
    }

    fn request(&mut self, mode: Mode) -> Result<Option<i32>, Error> {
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
        let child = shell.stdin(Stdio::piped()).stdout(log()).stderr(log()).spawn();
        self.child = Some(
            child.map_err(|error| Error::Failed(format!("the switch command cannot be started: {error}")))?,
        );
        Ok(self.child.as_ref().map(|child| child.id() as i32))
    }

    fn is_done(&mut self) -> Result<bool, Error> {
        if let Some(mut gate) = self.child.as_mut().and_then(|child| child.stdin.take()) {
            // If the shell has ended, its status says why.
            let _ = gate.write_all(b"\n");
        }
        match self.child.as_mut().map(Child::try_wait) {
            Some(Ok(None)) => Ok(false),
            Some(Ok(Some(status))) if !status.success() => {
                Err(Error::Failed(format!("the switch command failed ({status}){}", self.last_words())))
            }
            _ => Ok(true),
        }
    }
}
