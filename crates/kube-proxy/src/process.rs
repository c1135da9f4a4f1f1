//! The processes of our network namespace that are, or may hold, a kube-proxy.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

use procfs::{Current, ProcError, Uptime, process::Process};
use proxyshift_model::{Flags, Form, ProcessId, ProxyProcess};

use crate::ProcessView;
use crate::error::Error;

const CAP_NET_ADMIN: u64 = 1 << 12;
const INITIAL_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Program {
    KubeProxy,
    K3s,
    Kubelite,
}

#[derive(Debug)]
pub struct Candidate {
    pub process: ProxyProcess,
    pub program: Program,
    pub arguments: Vec<String>,
    pub view: ProcessView,
    parent: i32,
}

impl Candidate {
    /// The inodes of its sockets, lowest descriptor first.
    pub fn sockets(&self) -> impl Iterator<Item = u64> {
        crate::listener::sockets_of(self.process.pid)
    }

    pub fn started_after(&self, moment: SystemTime) -> bool {
        // Both clocks below count in hundredths, and kube-proxy takes longer than this to open its file.
        const ROUNDING: Duration = Duration::from_millis(25);
        let now = SystemTime::now();
        let Ok(uptime) = Uptime::current() else { return false };
        let start = Duration::from_millis(self.process.start_ticks * 1000 / procfs::ticks_per_second());
        let age = uptime.uptime_duration().saturating_sub(start);
        now.checked_sub(age).is_some_and(|started| moment <= started + ROUNDING)
    }
}

pub fn candidates() -> Result<Vec<Candidate>, Error> {
    if !nix::unistd::geteuid().is_root() {
        return Err(Error::NotRoot);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir("/proc").map_err(|error| Error::List("/proc", error))?.flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        // One short read a process keeps this cheap on a full node.
        let mut name = [0; 16];
        let read = fs::File::open(entry.path().join("comm")).and_then(|mut file| file.read(&mut name));
        if read.is_err() || !["kube-proxy", "k3s", "kubelite"].iter().any(|p| name.starts_with(p.as_bytes()))
        {
            continue;
        }
        match examine(pid) {
            Ok(candidate) => found.extend(candidate),
            Err(_) if has_ended(pid) => {}
            Err(error) => {
                return Err(Error::Examine(pid, error.into()));
            }
        }
    }
    // Between fork and exec, each `iptables` that kube-proxy starts looks like a second kube-proxy.
    let parents: Vec<_> = found.iter().map(|one| (one.process.pid, one.program)).collect();
    found.retain(|one| one.program != Program::KubeProxy || !parents.contains(&(one.parent, one.program)));
    Ok(found)
}

fn has_ended(pid: i32) -> bool {
    // A process loses its command line early in its exit, before its root and its namespaces.
    match Process::new(pid).and_then(|process| process.cmdline()) {
        Ok(arguments) => arguments.is_empty(),
        Err(error) => !matches!(error, ProcError::PermissionDenied(_)),
    }
}

fn examine(pid: i32) -> io::Result<Option<Candidate>> {
    let base = format!("/proc/{pid}");
    let line = fs::read(format!("{base}/cmdline"))?;
    let arguments = split_command_line(&String::from_utf8_lossy(&line));
    let Some((program, name)) = recognise(&arguments) else { return Ok(None) };
    let process = Process::new(pid).map_err(io::Error::other)?;
    let status = process.status().map_err(io::Error::other)?;
    let shares = |kind| io::Result::Ok(namespace(&base, kind)? == namespace("/proc/thread-self", kind)?);
    // After `--init-only`, kube-proxy can run as any user that has CAP_NET_ADMIN.
    let privileged = match (status.ruid, status.euid) {
        (real, 0) => real == 0,
        _ => status.capeff & CAP_NET_ADMIN != 0 && shares("user")?,
    };
    if !privileged || !shares("net")? {
        return Ok(None);
    }
    let stat = process.stat().map_err(io::Error::other)?;
    let mut process = ProxyProcess { pid, start_ticks: stat.starttime, form: Form::Embedded, program: name };
    let view = ProcessView::open(&process)?;
    if program == Program::KubeProxy {
        let in_pod = view.variable("KUBERNETES_SERVICE_HOST").is_some()
            || fs::read_to_string(format!("{base}/cgroup")).is_ok_and(|groups| groups.contains("kubepods"));
        process.form = if in_pod { Form::Pod } else { Form::Process };
    }
    Ok(Some(Candidate { process, program, arguments, view, parent: stat.ppid }))
}

/// k3s overwrites its arguments with one title, such as `/usr/local/bin/k3s server`.
fn split_command_line(line: &str) -> Vec<String> {
    let line = line.trim_end_matches('\0');
    let is_title = !line.contains('\0') && (line.ends_with(" server") || line.ends_with(" agent"));
    line.split(if is_title { ' ' } else { '\0' }).map(str::to_owned).collect()
}

fn recognise(arguments: &[String]) -> Option<(Program, String)> {
    let name = Path::new(arguments.first()?).file_name()?.to_str()?;
    let flags = Flags::parse(arguments);
    let has = |word: &str| arguments.iter().any(|argument| argument == word);
    let program = match name {
        "k3s" if has("server") || has("agent") => Program::K3s,
        "k3s-server" | "k3s-agent" => Program::K3s,
        "kubelite" if flags.switch("start-proxy") != Some(false) => Program::Kubelite,
        _ => {
            let version = name.strip_prefix("kube-proxy")?.trim_start_matches(['-', '_', '.', 'v']);
            let exits =
                ["cleanup", "init-only", "help", "version"].iter().any(|f| flags.switch(f) == Some(true))
                    || flags.value("write-config-to").is_some();
            if exits || version.starts_with(|c: char| !c.is_ascii_digit()) {
                return None;
            }
            Program::KubeProxy
        }
    };
    Some((program, name.to_owned()))
}

fn namespace(process: impl AsRef<Path>, kind: &str) -> io::Result<u64> {
    Ok(fs::metadata(process.as_ref().join("ns").join(kind))?.ino())
}

/// Whether we run in a container without the host's PID namespace. A node may itself be a container,
/// as in kind, so not being in the initial namespace proves nothing.
pub fn host_is_hidden(host_root: &Path) -> bool {
    let Ok(ours) = namespace("/proc/self", "pid") else { return true };
    let in_pod_of_our_own = || {
        std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
            && namespace("/proc/1", "mnt").ok() == namespace("/proc/self", "mnt").ok()
    };
    ours != INITIAL_PID_NAMESPACE
        && (std::process::id() == 1
            || namespace(host_root.join("proc/1"), "pid").is_ok_and(|hosts| hosts != ours)
            || in_pod_of_our_own())
}

/// `None` once it has ended.
pub fn identify(pid: i32) -> Option<ProcessId> {
    let stat = procfs::process::Process::new(pid).and_then(|process| process.stat()).ok()?;
    (stat.state != 'Z').then_some((pid, stat.starttime))
}

pub fn is_alive(process: ProcessId) -> bool {
    identify(process.0) == Some(process)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_proxies_is_recognised() {
        for (line, expected) in [
            ("/usr/local/bin/kube-proxy\0--config=/c\0", Some(Program::KubeProxy)),
            ("kube-proxy-v1.31.4\0--cleanup=false\0", Some(Program::KubeProxy)),
            ("/usr/local/bin/k3s server\0\0\0\0", Some(Program::K3s)),
            ("k3s\0agent\0--kube-proxy-arg\0proxy-mode=ipvs\0", Some(Program::K3s)),
            ("/snap/microk8s/1/kubelite\0--proxy-args-file=/a\0", Some(Program::Kubelite)),
            ("kubelite\0--start-proxy=false\0", None),
            ("k3s\0kubectl\0get\0pods\0", None),
            ("kube-proxy\0--cleanup\0", None),
            ("kube-proxy\0--config\0/c\0--init-only\0", None),
            ("kube-proxy-exporter\0", None),
            ("/bin/sh\0/usr/bin/kube-proxy\0", None),
            ("", None),
        ] {
            assert_eq!(
                recognise(&split_command_line(line)).map(|(program, _)| program),
                expected,
                "{line:?}"
            );
        }
    }
}
