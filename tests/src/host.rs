use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use serde::de::DeserializeOwned;

use crate::{
    Output, Process, Question, Reply,
    provision::SYSTEM_PATH,
    world::{
        Answers, World,
        protocol::{Call, Exit, Place, Start},
    },
};

/// Which iptables the plain `iptables` commands are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Legacy,
    Nft,
}

impl Backend {
    pub const ALL: [Backend; 2] = [Backend::Legacy, Backend::Nft];

    /// As in `iptables-legacy` and `iptables-nft`.
    pub fn name(self) -> &'static str {
        match self {
            Backend::Legacy => "legacy",
            Backend::Nft => "nft",
        }
    }
}

/// A place to run commands and send packets from: the node, a pod, or the outside.
///
/// Commands start in [`Host::dir`], with `proxyshift` on PATH and `$STATE_DIR` and `$FIXTURES` set.
#[derive(Clone)]
pub struct Host {
    pub(crate) world: Arc<World>,
    pub(crate) place: Place,
    pub(crate) backend: Backend,
    env: BTreeMap<String, String>,
}

impl Host {
    pub(crate) fn new(world: Arc<World>) -> Self {
        let host = Self { world, place: Place::Here, backend: Backend::Nft, env: BTreeMap::new() };
        host.env("HOME", host.dir())
            .env("TMPDIR", "/run")
            .env("XTABLES_LOCKFILE", "/run/xtables.lock")
            .env("STATE_DIR", host.state_dir())
            .env("FIXTURES", crate::fixture(""))
    }

    pub(crate) fn at(&self, place: Place) -> Self {
        Self { place, ..self.clone() }
    }

    /// A place on the same kernel.
    pub(crate) fn beside(&self, place: Place) -> Self {
        self.at(if self.in_vm() { Place::Guest(Box::new(place)) } else { place })
    }

    pub fn in_vm(&self) -> bool {
        matches!(self.place, Place::Guest(_))
    }

    /// The same host, with this backend first on PATH. The default is [`Backend::Nft`].
    pub fn backend(&self, backend: Backend) -> Self {
        Self { backend, ..self.clone() }
    }

    /// The same host, with one more environment variable.
    pub fn env(&self, name: &str, value: impl AsRef<OsStr>) -> Self {
        let mut host = self.clone();
        host.env.insert(name.into(), value.as_ref().to_string_lossy().into_owned());
        host
    }

    /// A directory that the test and all hosts see under the same path.
    pub fn dir(&self) -> &Path {
        &self.world.dir
    }

    /// `name` within [`Host::dir`].
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir().join(name)
    }

    /// Writes a file within [`Host::dir`] and gives its path.
    #[track_caller]
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(self.dir())).expect("cannot make the directory");
        fs::write(&path, content).expect("cannot write the file");
        path
    }

    /// The `--state-dir` that `proxyshift` gets. The lab does not create it.
    pub fn state_dir(&self) -> PathBuf {
        self.path("state")
    }

    /// Runs a script with `sh -e`, asserts success, and gives its standard output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.try_sh(script).success().stdout
    }

    /// Runs a script with `sh -e`, whatever its exit code.
    #[track_caller]
    pub fn try_sh(&self, script: &str) -> Output {
        self.run(&["sh", "-ec", script], "")
    }

    /// Runs a program without a shell, whatever its exit code.
    #[track_caller]
    pub fn run(&self, argv: &[&str], stdin: &str) -> Output {
        let command = argv.join(" ");
        match self.start(argv, stdin, None).and_then(|(_, mut answers)| answers.next()) {
            Ok(Exit { code, stdout, stderr }) => Output { command, code, stdout, stderr },
            Err(error) => panic!("`{command}`: {error:#}"),
        }
    }

    /// Starts a script in the background. Begin it with `exec` for signals to reach the program.
    #[track_caller]
    pub fn spawn(&self, script: &str) -> Process {
        self.spawn_program("sh", &["sh", "-ec", script])
    }

    /// Starts a program in the background, with logs called `name`.
    #[track_caller]
    pub fn spawn_program(&self, name: &str, argv: &[&str]) -> Process {
        Process::spawn(self, name, argv)
    }

    /// Runs `proxyshift ARGS`, whatever its exit code. `args` are shell words, so quotes work. Unless they
    /// hold a `--state-dir`, it gets [`Host::state_dir`].
    #[track_caller]
    pub fn proxyshift(&self, args: &str) -> Output {
        self.try_sh(&proxyshift_command(args))
    }

    /// [`Host::proxyshift`] in the background.
    #[track_caller]
    pub fn spawn_proxyshift(&self, args: &str) -> Process {
        self.spawn_program("proxyshift", &["sh", "-ec", &proxyshift_command(args)])
    }

    /// Asks an echo server one question; see [`crate::tcp`] and [`crate::udp`].
    #[track_caller]
    pub fn ask(&self, question: Question) -> Reply {
        self.call(Call::Ask(question)).expect("cannot ask")
    }

    /// The status and body of a plain HTTP GET, or `None` if no server answers.
    pub fn http_get(&self, url: &str) -> Option<(u16, String)> {
        self.call(Call::HttpGet(url.into())).ok()
    }

    /// Runs lines of `ip` commands.
    #[track_caller]
    pub(crate) fn ip(&self, lines: &str) {
        self.run(&["ip", "-batch", "-"], lines).success();
    }

    pub(crate) fn search_path(&self) -> String {
        format!(
            "{}:{}:{SYSTEM_PATH}",
            self.world.iptables_dir(self.backend).display(),
            self.path("bin").display()
        )
    }

    pub(crate) fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        self.world.call(&self.place, call)?.next()
    }

    pub(crate) fn start(
        &self,
        argv: &[&str],
        stdin: &str,
        logs: Option<[PathBuf; 2]>,
    ) -> Result<(i32, Answers)> {
        let mut env = self.env.clone();
        env.entry("PATH".into()).or_insert_with(|| self.search_path());
        let argv = argv.iter().map(|word| word.to_string()).collect();
        let mut answers =
            self.world.call(&self.place, Call::Start(Start { argv, env, stdin: stdin.into(), logs }))?;
        Ok((answers.next()?, answers))
    }
}

fn proxyshift_command(args: &str) -> String {
    let state = if args.contains("--state-dir") { "" } else { "--state-dir \"$STATE_DIR\" " };
    format!("exec proxyshift {state}{args}")
}
