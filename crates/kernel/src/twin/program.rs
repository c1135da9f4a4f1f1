//! Runs a program in the twin, with the files, the user and at most the powers of a process of the node.
//!
//! It has a PID namespace of its own, so whatever it starts ends with it, and it ends with us.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{fs::FileExt, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::Duration,
};

use nix::{
    errno::Errno,
    mount::{MsFlags, mount},
    sched::{CloneFlags, setns, unshare},
    sys::{
        memfd::{MFdFlags, memfd_create},
        prctl,
        signal::Signal,
    },
    unistd::{Gid, Uid, chdir, chroot, fchdir, setgid, setgroups, setuid},
};

use super::Inside;
use crate::Error;

const MOST_OUTPUT: u64 = 64 << 10;
const NET_ADMIN: u32 = 12;
const NET_RAW: u32 = 13;
const SYS_MODULE: u32 = 16;

/// It finds `input` at [`Program::INPUT`].
pub struct Program {
    /// The process whose mounts, root and directory it gets.
    pub beside: i32,
    pub user: (u32, u32),
    /// A path in that root; `None` for the very file that the process runs.
    pub path: Option<PathBuf>,
    /// From its own name on.
    pub arguments: Vec<OsString>,
    pub environment: Vec<(String, String)>,
    pub input: Vec<u8>,
}

/// Killed when it is dropped.
pub struct Running {
    stop: Option<Sender<()>>,
    keeper: Option<JoinHandle<io::Result<ExitStatus>>>,
    output: File,
}

impl Program {
    pub const INPUT: &str = "/proc/1/fd/0";
}

impl Inside<'_> {
    pub fn start(&self, program: Program) -> Result<Running, Error> {
        let start = || -> io::Result<Running> {
            let output = File::from(memfd_create("output", MFdFlags::MFD_CLOEXEC)?);
            let (log, (stop, stopped)) = (output.try_clone()?, mpsc::channel::<()>());
            // The kernel kills the child when the thread that made it ends.
            let keeper = thread::Builder::new().spawn(move || {
                let mut child = spawn(&program, log)?;
                while stopped.recv_timeout(Duration::from_millis(2)) == Err(RecvTimeoutError::Timeout) {
                    if let Some(status) = child.try_wait()? {
                        return Ok(status);
                    }
                }
                child.kill().and_then(|()| child.wait())
            })?;
            Ok(Running { stop: Some(stop), keeper: Some(keeper), output })
        };
        start().map_err(|cause| Error::io("start a program in the twin", &cause))
    }
}

impl Running {
    /// Says once how it ended. An error means that it never began.
    pub fn ended(&mut self) -> Result<Option<ExitStatus>, Error> {
        let Some(keeper) = self.keeper.take_if(|keeper| keeper.is_finished()) else { return Ok(None) };
        let status = keeper.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause));
        status.map(Some).map_err(|cause| Error::io("start a program in the twin", &cause))
    }

    /// The end of what it has printed.
    pub fn output(&self) -> String {
        let length = self.output.metadata().map_or(0, |metadata| metadata.len());
        let mut bytes = vec![0; length.min(MOST_OUTPUT) as usize];
        let _ = self.output.read_exact_at(&mut bytes, length.saturating_sub(MOST_OUTPUT));
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

/// Leaves the calling thread in the program's root.
#[allow(unsafe_code)]
fn spawn(program: &Program, output: File) -> io::Result<Child> {
    let process = PathBuf::from(format!("/proc/{}", program.beside));
    let open = |name| File::open(process.join(name));
    let (mounts, root, executable) = (open("ns/mnt")?, open("root")?, open("exe")?);
    let (root_name, directory) = (fs::read_link(process.join("root"))?, fs::read_link(process.join("cwd"))?);
    let mut input = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC)?);
    input.write_all(&program.input)?;

    let none = None::<&str>;
    unshare(CloneFlags::CLONE_FS)?;
    setns(mounts, CloneFlags::CLONE_NEWNS)?;
    fchdir(root)?;
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)?;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none)?;
    chroot(".")?;
    match mount(none, "/", none, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY, none) {
        // A root that is only a directory.
        Ok(()) | Err(Errno::EINVAL) => {}
        Err(errno) => return Err(errno.into()),
    }
    // Its directory may have been deleted.
    let _ = chdir(directory.strip_prefix(root_name).unwrap_or(&directory));

    // Run by its descriptor, it takes no name by which anyone would mistake it for the node's own.
    let by_descriptor = || format!("/proc/self/fd/{}", executable.as_raw_fd()).into();
    let mut command = Command::new(program.path.clone().unwrap_or_else(by_descriptor));
    if let [name, arguments @ ..] = &program.arguments[..] {
        command.arg0(name).args(arguments);
    }
    command.env_clear().envs(program.environment.iter().cloned()).env("XTABLES_LOCKFILE", Program::INPUT);
    command.stdin(input).stdout(output.try_clone()?).stderr(output).process_group(0);
    let user = program.user;
    // SAFETY: between fork and exec, `confine` only makes system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || Ok(confine(user)?)) };
    command.spawn()
}

#[allow(unsafe_code)]
fn confine((user, group): (u32, u32)) -> Result<(), Errno> {
    let control = |option: i32, first: u32, second: u32| {
        let [first, second, zero] = [first, second, 0].map(libc::c_ulong::from);
        // SAFETY: these options take only numbers.
        Errno::result(unsafe { libc::prctl(option, first, second, zero, zero) }).map(drop)
    };
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    mount(Some(c"proc"), c"/proc", Some(c"proc"), MsFlags::empty(), None::<&str>)?;
    control(libc::PR_CAPBSET_DROP, SYS_MODULE, 0)?;
    if user == 0 {
        return Ok(());
    }
    prctl::set_keepcaps(true)?;
    setgroups(&[])?;
    setgid(Gid::from_raw(group))?;
    setuid(Uid::from_raw(user))?;
    // Version 3 and this process; then effective, permitted and inheritable, in two halves.
    let kept: u32 = 1 << NET_ADMIN | 1 << NET_RAW;
    let (mut header, sets) = ([0x2008_0522_u32, 0], [kept, kept, kept, 0, 0, 0]);
    // SAFETY: both arrays have the size and layout of what `capset` takes.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) })?;
    for capability in [NET_ADMIN, NET_RAW] {
        control(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_RAISE as u32, capability)?;
    }
    // A change of user clears it.
    prctl::set_pdeathsig(Signal::SIGKILL)
}
