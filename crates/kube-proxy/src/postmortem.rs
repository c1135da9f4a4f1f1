//! Why a kube-proxy failed that is no child of ours: how it ended, and what it said.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
    process::ExitStatus,
    sync::{Arc, OnceLock},
    thread,
    time::SystemTime,
};

use proxyshift_model::{Postmortem, ProcessId, clipped, printable};

use crate::ProcessView;

const MOST_BYTES: u64 = 64 << 10;
const MOST_LINES: usize = 4;
const POD_LOGS: &str = "/var/log/containers";

/// Follows one kube-proxy after another.
#[derive(Default)]
pub struct ProxyWatch {
    current: Option<ProcessId>,
    /// Of each but the first, which was meant to end.
    endings: Vec<Arc<OnceLock<ExitStatus>>>,
    /// Where its standard error leads, as we can name that after its end.
    log: Option<Log>,
    /// When the first was last seen.
    since: Option<SystemTime>,
}

enum Log {
    /// With the inode and the length that it had while the first kube-proxy ran.
    File(PathBuf, (u64, u64)),
    Journal,
    Pipe,
}

impl ProxyWatch {
    /// Call it with each kube-proxy that is seen.
    pub fn watch(&mut self, process: Option<ProcessId>) {
        let Some((pid, _)) = process else { return };
        if self.current.is_some() && self.current != process {
            let ending = Arc::new(OnceLock::new());
            self.endings.push(ending.clone());
            let _ = thread::Builder::new()
                .spawn(move || proxyshift_kernel::exit::await_end(pid).map(|one| ending.set(one)));
        }
        self.current = process;
        if self.endings.is_empty() {
            (self.log, self.since) = (Log::of(pid).or(self.log.take()), Some(SystemTime::now()));
        }
    }

    /// The one that was seen last counts as the first from now on.
    pub fn start_over(&mut self) {
        self.endings.clear();
    }

    /// Of those that came after the first.
    pub fn examine(&self, host_root: &Path) -> Postmortem {
        let ending = self.endings.iter().rev().find_map(|one| one.get()).map(ToString::to_string);
        let (text, log_command) = match &self.log {
            Some(Log::File(path, (inode, length))) => {
                let file = open(host_root, path);
                let is_same = |now: fs::Metadata| now.ino() == *inode && now.len() >= *length;
                let start =
                    file.as_ref().is_some_and(|file| file.metadata().is_ok_and(is_same)).then_some(*length);
                (file.map(|file| tail(&file, start.unwrap_or(0))), None)
            }
            Some(Log::Pipe) => (self.pod_log(host_root), None),
            Some(Log::Journal) => (None, Some("journalctl --lines 20 _COMM=kube-proxy".to_owned())),
            None => (None, None),
        };
        Postmortem { ending, log: text.as_deref().map(last_errors).unwrap_or_default(), log_command }
    }

    /// The kubelet links each container's log by its pod's name. A line is `TIME STREAM FLAG TEXT`.
    fn pod_log(&self, host_root: &Path) -> Option<String> {
        let directory = fs::read_dir(host_root.join(&POD_LOGS[1..])).ok()?;
        let names = directory.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let own =
            names.filter(|name| name.starts_with("kube-proxy") && name.contains("_kube-system_kube-proxy-"));
        let files = own.filter_map(|name| open(host_root, &Path::new(POD_LOGS).join(name)));
        let written = files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file)));
        let (_, latest) =
            written.filter(|(when, _)| Some(*when) > self.since).max_by_key(|(when, _)| *when)?;
        Some(
            Vec::from_iter(tail(&latest, 0).lines().filter_map(|line| line.splitn(4, ' ').nth(3))).join("\n"),
        )
    }
}

/// The end of a running kube-proxy's log. `None` for one in the journal.
pub fn recent_log(host_root: &Path, pid: i32) -> Option<String> {
    match Log::of(pid)? {
        Log::File(path, _) => Some(tail(&open(host_root, &path)?, 0)),
        Log::Pipe => ProxyWatch::default().pod_log(host_root),
        Log::Journal => None,
    }
}

impl Log {
    fn of(pid: i32) -> Option<Log> {
        let descriptor = format!("/proc/{pid}/fd/2");
        let (target, file) = (fs::read_link(&descriptor).ok()?, fs::metadata(&descriptor).ok()?);
        Some(match file.file_type().is_socket() {
            _ if file.is_file() => Log::File(target, (file.ino(), file.len())),
            true => Log::Journal,
            false => Log::Pipe,
        })
    }
}

fn open(host_root: &Path, path: &Path) -> Option<File> {
    ProcessView::of_root(host_root).ok()?.open_plain(path).ok()
}

fn tail(file: &File, earliest: u64) -> String {
    let length = file.metadata().map_or(0, |metadata| metadata.len());
    let start = length.saturating_sub(MOST_BYTES).max(earliest).min(length);
    let mut bytes = vec![0; (length - start) as usize];
    let read = file.read_at(&mut bytes, start).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..read]).into_owned()
}

/// The last errors of a log, each on one line. Without any, its last line.
pub fn last_errors(log: &str) -> Vec<String> {
    let mut entries: Vec<(bool, String)> = Vec::new();
    for line in log.lines().filter(|line| !line.trim().is_empty()) {
        match (line.as_bytes(), line.split_once("] "), entries.last_mut()) {
            ([level @ b'A'..=b'Z', b'0'..=b'9', ..], Some((_, text)), _) => {
                entries.push((b"EF".contains(level), text.into()))
            }
            ([b' ' | b'\t', ..], _, Some((_, text))) => *text += &format!(" {}", line.trim()),
            _ => entries.push((false, line.to_owned())),
        }
    }
    // The error that tells most may come in a line that is only for information.
    let mut seen = BTreeSet::new();
    let errors = entries.iter().rev().filter(|(is_error, text)| {
        let error = text.split_once(" err=").or(text.split_once(" error=")).map(|(_, error)| error);
        (*is_error || error.is_some()) && seen.insert(error.unwrap_or(text))
    });
    let errors: Vec<_> = errors.take(MOST_LINES).collect();
    let chosen = if errors.is_empty() { Vec::from_iter(entries.last()) } else { errors };
    chosen.into_iter().map(|(_, text)| printable(&clipped(text, 500)).into_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_gives_its_last_errors_on_one_line_each() {
        let log = "I1230 1 a.go:1] \"fine\"\nE1230 1 b.go:2] \"sync failed\" err=<\n\tno \u{1b}[1mtable\n >\nI1230 1 a.go:1] \"retry\"\n";
        assert_eq!(last_errors(log), ["\"sync failed\" err=< no \\u{1b}[1mtable >"]);
        assert_eq!(last_errors("Usage:\nunknown flag: --x\n"), ["unknown flag: --x"]);
        assert_eq!(last_errors(""), [""; 0]);
    }
}
