//! Runs a program of another root where it can neither see nor change the node's rules.

use std::{
    ffi::CString,
    io::{self, ErrorKind, Read},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Command, ExitStatus, Stdio},
    thread,
    time::{Duration, Instant},
};

use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, killpg},
    unistd::{Pid, chdir, chroot},
};

const MOST_OUTPUT: u64 = 4096;

/// Runs `command` in `root` and a scratch network namespace. Returns the start of all that it printed.
#[allow(unsafe_code)]
pub fn run(mut command: Command, root: &Path, limit: Duration) -> io::Result<(ExitStatus, String)> {
    let root = CString::new(root.as_os_str().as_bytes())?;
    let (reader, writer) = UnixStream::pair()?;
    let writer = OwnedFd::from(writer);
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).process_group(0);
    let confine = move || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        chroot(root.as_c_str())?;
        Ok(chdir(c"/")?)
    };
    // SAFETY: between fork and exec, `confine` makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(confine) };

    let (mut child, deadline) = (command.spawn()?, Instant::now() + limit);
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            None => {
                killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)?;
                // One that hangs on a dead file system does not end even now.
                thread::spawn(move || child.wait());
                return Err(io::Error::new(ErrorKind::TimedOut, format!("it did not end within {limit:?}")));
            }
        }
    };
    reader.set_nonblocking(true)?;
    let mut output = Vec::new();
    match reader.take(MOST_OUTPUT).read_to_end(&mut output) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Ok((status, String::from_utf8_lossy(&output).into_owned())),
    }
}
