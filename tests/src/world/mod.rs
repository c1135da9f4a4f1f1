//! A world is a set of PID, mount and network namespaces with a directory, and a server that acts in them.

mod cgroups;
pub mod protocol;
mod server;
pub mod slot;
mod supervisor;
pub mod vm;

use std::{
    env,
    fs::{self, Permissions},
    io::{BufRead, BufReader},
    os::unix::{
        fs::{PermissionsExt, symlink},
        net::UnixStream,
        process::CommandExt,
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use protocol::{Call, Place, Request};
use serde::de::DeserializeOwned;
pub use server::{serve, serve_guest};
pub use supervisor::{init, supervise};

use crate::{Backend, provision};

const SOCKET: &str = "control.sock";
const READY: &str = "the lab is listening";
/// No single command of a test takes this long, even in the VM.
const LONGEST_CALL: Duration = Duration::from_secs(300);

pub struct World {
    pub dir: PathBuf,
    /// The world lasts as long as this child's standard input is open.
    supervisor: Child,
    names: AtomicUsize,
    _slot: Option<slot::Slot>,
}

impl World {
    pub fn new(slot: Option<slot::Slot>) -> Result<Self> {
        let lab = built_program("proxyshift-lab", "PROXYSHIFT_LAB_BIN")?;
        let mut dir = tempfile::Builder::new();
        // Not TMPDIR: the path must fit a socket address and a kernel command line, and lie outside /run.
        let dir =
            dir.prefix("proxyshift-lab-").permissions(Permissions::from_mode(0o700)).tempdir_in("/tmp")?;
        let mut command = Command::new(&lab);
        // Its own process group, so that it outlives a Ctrl-C and cleans up.
        command
            .arg("supervise")
            .arg(dir.path())
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let supervisor = command.spawn().with_context(|| format!("cannot start {}", lab.display()))?;
        let mut world = Self { dir: dir.keep(), supervisor, names: AtomicUsize::new(1), _slot: slot };

        let mut greeting = String::new();
        BufReader::new(world.supervisor.stdout.take().context("no pipe")?).read_line(&mut greeting)?;
        ensure!(greeting.trim() == READY, "the lab's namespaces did not come up; the cause is printed above");
        fs::create_dir(world.dir.join("logs"))?;
        world.link_iptables()?;
        Ok(world)
    }

    fn link_iptables(&self) -> Result<()> {
        for backend in Backend::ALL {
            let multi = format!("xtables-{}-multi", backend.name());
            let multi = provision::which(&multi).with_context(|| format!("{multi} is not installed"))?;
            let dir = self.iptables_dir(backend);
            fs::create_dir_all(&dir)?;
            for program in ["iptables", "ip6tables"] {
                for suffix in ["", "-save", "-restore"] {
                    symlink(&multi, dir.join(format!("{program}{suffix}")))?;
                }
            }
        }
        Ok(())
    }

    /// Puts `proxyshift` and the lab's binary on the hosts' PATH. A VM gets copies: it caches what it
    /// reads, and would mix two builds.
    pub fn add_own_programs(&self, copy: bool) -> Result<()> {
        for (name, variable) in [("proxyshift", "PROXYSHIFT_BIN"), ("proxyshift-lab", "PROXYSHIFT_LAB_BIN")] {
            let (program, place) = (built_program(name, variable)?, self.dir.join("bin").join(name));
            if copy { fs::copy(program, place).map(drop) } else { symlink(program, place) }?;
        }
        Ok(())
    }

    pub fn iptables_dir(&self, backend: Backend) -> PathBuf {
        self.dir.join("bin/backends").join(backend.name())
    }

    /// `name` with a number that no other file of this world has.
    pub fn unique(&self, name: &str) -> String {
        format!("{:02}-{name}", self.names.fetch_add(1, Ordering::Relaxed))
    }

    pub fn call(&self, place: &Place, call: Call) -> Result<Answers> {
        let mut stream = UnixStream::connect(self.dir.join(SOCKET)).context("the lab has ended")?;
        stream.set_read_timeout(Some(LONGEST_CALL))?;
        protocol::send(&mut stream, &Request { place: place.clone(), call })?;
        Ok(Answers(BufReader::new(stream)))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        drop(self.supervisor.stdin.take());
        let _ = self.supervisor.wait();
    }
}

pub struct Answers(BufReader<UnixStream>);

impl Answers {
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        let answer: Result<T, String> =
            protocol::receive(&mut self.0).with_context(|| format!("no answer within {LONGEST_CALL:?}"))?;
        answer.map_err(|error| anyhow!(error))
    }
}

/// The program that `variable` names, else the one that cargo built beside this executable.
pub fn built_program(name: &str, variable: &str) -> Result<PathBuf> {
    if let Some(path) = env::var_os(variable) {
        return fs::canonicalize(&path).with_context(|| format!("{variable}={}", path.display()));
    }
    let this = env::current_exe()?;
    let beside = this.ancestors().skip(1).take(2).map(|dir| dir.join(name)).find(|path| path.is_file());
    beside.with_context(|| format!("{name} is not built: use `cargo lab test`, or set {variable}"))
}
