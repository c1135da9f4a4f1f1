use std::{fs, path::PathBuf};

use crate::{
    Host, Output, Signal,
    world::{
        Answers,
        protocol::{Call, Exit},
    },
};

/// A program in the background. Dropping this kills it and its process group.
#[must_use = "dropping a Process kills it"]
pub struct Process {
    host: Host,
    command: String,
    pid: i32,
    logs: [PathBuf; 2],
    exit: Answers,
    detached: bool,
}

impl Process {
    #[track_caller]
    pub(crate) fn spawn(host: &Host, name: &str, argv: &[&str]) -> Self {
        let name = host.world.unique(name);
        let logs = ["out", "err"].map(|stream| host.path(&format!("logs/{name}.{stream}")));
        let command = argv.join(" ");
        match host.start(argv, "", Some(logs.clone())) {
            Ok((pid, exit)) => Self { host: host.clone(), command, pid, logs, exit, detached: false },
            Err(error) => panic!("`{command}`: {error:#}"),
        }
    }

    /// Lets it run until the lab ends.
    pub fn detach(mut self) {
        self.detached = true;
    }

    /// Its id as its own host sees it.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        self.log(0)
    }

    pub fn stderr(&self) -> String {
        self.log(1)
    }

    fn log(&self, stream: usize) -> String {
        String::from_utf8_lossy(&fs::read(&self.logs[stream]).unwrap_or_default()).into_owned()
    }

    pub fn is_running(&self) -> bool {
        self.host.signal(self.pid, None)
    }

    /// Does nothing if it has ended.
    pub fn signal(&self, signal: Signal) {
        self.host.signal(self.pid, Some(signal));
    }

    #[track_caller]
    pub fn wait(mut self) -> Output {
        let command = self.command.clone();
        match self.exit.next() {
            Ok(Exit { code, stdout, stderr }) => Output { command, code, stdout, stderr },
            Err(error) => panic!("`{command}` did not end: {error:#}"),
        }
    }

    /// SIGTERM, then waits.
    #[track_caller]
    pub fn stop(self) -> Output {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    /// SIGKILL, then waits.
    #[track_caller]
    pub fn kill(self) -> Output {
        self.signal(Signal::SIGKILL);
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Only if it is still there: what a finished command left behind, such as a kube-proxy, stays.
        if !self.detached && self.is_running() {
            self.host.signal(-self.pid, Some(Signal::SIGKILL));
            let _ = self.exit.next::<Exit>();
        }
    }
}

impl Host {
    pub(crate) fn signal(&self, pid: i32, signal: Option<Signal>) -> bool {
        self.call(Call::Signal { pid, signal: signal.map(|signal| signal as i32) }).unwrap_or(false)
    }
}
