//! Runs inside a world, and inside its VM, and does what the test asks.

use std::{
    fs::File,
    io::{self, BufReader, Read, Seek, Write},
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener, TcpStream},
    os::unix::{
        net::UnixListener,
        process::{CommandExt, ExitStatusExt},
    },
    path::Path,
    process::Command,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde::Serialize;

use super::protocol::{Call, Exit, Place, Request, Start, receive, send};

const GUEST: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::new(192, 168, 70, 2), 2222));

/// Serves until the standard input closes, which it does however the test ends.
pub fn serve(dir: &Path) -> Result<()> {
    let listener = UnixListener::bind(dir.join(super::SOCKET))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            thread::spawn(|| handle(stream));
        }
    });
    println!("{}", super::READY);
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

pub fn serve_guest() -> Result<()> {
    let bind = thread::spawn(|| enter("control").and_then(|()| Ok(TcpListener::bind(GUEST)?)));
    let listener = bind.join().map_err(|_| anyhow!("cannot listen"))??;
    println!("{}", super::READY);
    for stream in listener.incoming().flatten() {
        stream.set_nodelay(true)?;
        thread::spawn(|| handle(stream));
    }
    Ok(())
}

/// Moves this thread, and so what it starts, into a network namespace.
fn enter(name: &str) -> Result<()> {
    let namespace =
        File::open(Path::new("/run/netns").join(name)).with_context(|| format!("no host {name}"))?;
    Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?)
}

/// Only a program enters more than the network: a thread that has chosen a PID namespace can start no threads.
fn enter_node(pid: i32, for_program: bool) -> Result<()> {
    let kinds: &[&str] = if for_program { &["net", "uts", "ipc", "pid", "mnt"] } else { &["net"] };
    // Threads share their root directory until they part with it.
    unshare(CloneFlags::CLONE_FS)?;
    for kind in kinds {
        let namespace = File::open(format!("/proc/{pid}/ns/{kind}")).context("the node has ended")?;
        setns(namespace, CloneFlags::empty())?;
    }
    Ok(())
}

fn handle(mut stream: impl Read + Write) {
    let request = receive(&mut BufReader::new(&mut stream));
    if let Err(error) = request.and_then(|request| perform(request, &mut stream)) {
        // If this fails too, nobody is left to tell.
        let _ = send(&mut stream, &Err::<(), _>(format!("{error:#}")));
    }
}

fn answer(stream: &mut impl Write, value: impl Serialize) -> Result<()> {
    send(stream, &Ok::<_, String>(value))
}

fn perform(Request { place, call }: Request, stream: &mut impl Write) -> Result<()> {
    match place {
        Place::Here => {}
        Place::Namespace(name) => enter(&name)?,
        Place::Node(pid) => enter_node(pid, matches!(call, Call::Start(_)))?,
        Place::Guest(place) => {
            let mut guest = TcpStream::connect_timeout(&GUEST, Duration::from_secs(60)).context("no VM")?;
            send(&mut guest, &Request { place: *place, call })?;
            io::copy(&mut guest, stream)?;
            return Ok(());
        }
    }
    match call {
        Call::Start(start) => run(start, stream),
        Call::Signal { pid, signal } => {
            answer(stream, kill(Pid::from_raw(pid), signal.map(Signal::try_from).transpose()?).is_ok())
        }
        Call::Ask(question) => answer(stream, question.put()),
        Call::HttpGet(url) => {
            let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
            let agent = config.timeout_global(Some(Duration::from_secs(30))).build().new_agent();
            let mut response = agent.get(url).call()?;
            answer(stream, (response.status().as_u16(), response.body_mut().read_to_string()?))
        }
    }
}

fn run(Start { argv, env, stdin, logs }: Start, stream: &mut impl Write) -> Result<()> {
    // Files, not pipes: a command has ended even if something that it left running still holds them.
    let scratch = || tempfile::tempfile_in("/run");
    let log = |path| File::options().read(true).append(true).create(true).open(path);
    let (stdout, stderr) = match logs {
        Some([stdout, stderr]) => (log(stdout)?, log(stderr)?),
        None => (scratch()?, scratch()?),
    };
    let mut input = scratch()?;
    input.write_all(stdin.as_bytes())?;
    input.rewind()?;

    let (program, args) = argv.split_first().context("no program to run")?;
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(&env).process_group(0);
    command.current_dir(env.get("HOME").map_or("/", String::as_str));
    command.stdin(input).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
    let told = answer(stream, child.id());
    let status = child.wait()?;
    told?;
    let code = status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0));
    answer(stream, Exit { code, stdout: text(stdout)?, stderr: text(stderr)? })
}

fn text(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
