//! Faults between a client on the node and the real API server.
//!
//! ```text
//! client -- bridge, on the node's loopback -- the relay, in the test -- kubectl proxy -- the API server
//! ```

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Ipv4Addr, Shutdown, TcpListener},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Instant,
};

use serde_json::json;

use crate::{Host, Process, eventually};

const PORT: u16 = 8001;
const NEAR: &str = "relay.socket";
const FAR: &str = "kubectl-proxy.socket";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A `Status` with this code.
    Answer(u16),
    /// 429 as an overloaded server sends it: plain text, with these seconds in `Retry-After`.
    Throttle(u32),
    /// A watch that starts, and then says that its version is too old.
    Expire,
    /// The server acts, and its answer is lost.
    LoseAnswer,
    /// No answer until [`Relay::heal`].
    Hang,
}

/// A request that reached the relay.
#[derive(Clone, Debug)]
pub struct Relayed {
    /// Such as `GET /api/v1/nodes?watch=true HTTP/1.1`.
    pub line: String,
    pub at: Instant,
    pub fault: Option<Fault>,
}

#[derive(Default)]
struct Script {
    /// Text of the request line, how many more times, and what happens.
    rules: Vec<(String, usize, Fault)>,
    calls: Vec<Relayed>,
    hung: Vec<UnixStream>,
    watches: Vec<UnixStream>,
}

pub struct Relay {
    /// The host that the relay was given, with a `KUBECONFIG` that leads through it.
    pub host: Host,
    script: Arc<Mutex<Script>>,
    _ends: [Process; 2],
}

impl Relay {
    /// Calls reach the server with the credentials of `host`'s `KUBECONFIG`.
    #[track_caller]
    pub fn new(host: &Host) -> Relay {
        let (script, far) = (Arc::<Mutex<Script>>::default(), host.path(FAR));
        let listener = UnixListener::bind(host.path(NEAR)).expect("cannot listen");
        let shared = script.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (script, far) = (shared.clone(), far.clone());
                thread::spawn(move || relay(client, &far, &script));
            }
        });
        let ends = [
            host.spawn_program("kubectl-proxy", &["kubectl", "proxy", "--unix-socket", FAR]),
            host.spawn_program("bridge", &["proxyshift-lab", "bridge", NEAR]),
        ];
        let server = format!("http://127.0.0.1:{PORT}");
        eventually("the relay works", || host.http_get(&format!("{server}/version")).is_some());
        let config = json!({
            "current-context": "relay",
            "clusters": [{"name": "relay", "cluster": {"server": server}}],
            "contexts": [{"name": "relay", "context": {"cluster": "relay"}}],
        });
        let host = host.env("KUBECONFIG", host.write("relay.kubeconfig", config.to_string()));
        Relay { host, script, _ends: ends }
    }

    /// For the next `times` requests whose line holds `text`. The oldest rule that matches applies.
    pub fn inject(&self, text: &str, times: usize, fault: Fault) {
        lock(&self.script).rules.push((text.into(), times, fault));
    }

    /// Whether each rule has applied as many times as it was meant to.
    pub fn is_spent(&self) -> bool {
        lock(&self.script).rules.iter().all(|(_, times, _)| *times == 0)
    }

    /// Drops the rules for exactly this `text`, and the connections that hang.
    pub fn heal(&self, text: &str) {
        let mut script = lock(&self.script);
        script.rules.retain(|(own, ..)| own != text);
        script.hung.clear();
    }

    pub fn cut_watches(&self) {
        lock(&self.script).watches.drain(..).for_each(|watch| drop(watch.shutdown(Shutdown::Both)));
    }

    /// The requests so far whose line holds `text`.
    pub fn calls(&self, text: &str) -> Vec<Relayed> {
        lock(&self.script).calls.iter().filter(|call| call.line.contains(text)).cloned().collect()
    }
}

fn lock(script: &Mutex<Script>) -> MutexGuard<'_, Script> {
    script.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One request a connection, so that the answer needs no parsing.
fn relay(mut client: UnixStream, far: &Path, script: &Mutex<Script>) -> io::Result<()> {
    let mut reader = BufReader::new(&client);
    let head = (&mut reader).lines().take_while(|line| line.as_ref().is_ok_and(|line| !line.is_empty()));
    let head: Vec<String> = head.collect::<io::Result<_>>()?;
    let length =
        head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let Some(line) = head.first() else { return Ok(()) };

    let mut script = lock(script);
    let rule = script.rules.iter_mut().find(|(text, times, _)| *times > 0 && line.contains(text));
    let fault = rule.map(|(_, times, fault)| {
        *times -= 1;
        *fault
    });
    script.calls.push(Relayed { line: line.clone(), at: Instant::now(), fault });
    match fault {
        Some(Fault::Hang) => script.hung.push(client.try_clone()?),
        None if line.contains("watch=true") => script.watches.push(client.try_clone()?),
        _ => {}
    }
    drop(script);

    let status = |code| json!({"kind": "Status", "status": "Failure", "code": code, "message": "injected"});
    let (code, header, text) = match fault {
        Some(Fault::Hang) => return Ok(()),
        Some(Fault::Answer(code)) => (code, String::new(), status(code).to_string()),
        Some(Fault::Throttle(seconds)) => {
            (429, format!("Retry-After: {seconds}\r\n"), "Too many requests".into())
        }
        Some(Fault::Expire) => {
            (200, String::new(), json!({"type": "ERROR", "object": status(410)}).to_string())
        }
        Some(Fault::LoseAnswer) | None => {
            let mut server = UnixStream::connect(far)?;
            write!(server, "{}\r\nConnection: close\r\n\r\n", head.join("\r\n"))?;
            server.write_all(&body)?;
            match fault {
                None => io::copy(&mut server, &mut client)?,
                Some(_) => io::copy(&mut server, &mut io::sink())?,
            };
            return client.shutdown(Shutdown::Both);
        }
    };
    writeln!(client, "HTTP/1.1 {code} \r\n{header}Connection: close\r\n\r\n{text}")
}

/// Runs inside the node, whose network the test's own process cannot listen on.
pub(crate) fn bridge(socket: PathBuf) -> anyhow::Result<()> {
    for client in TcpListener::bind((Ipv4Addr::LOCALHOST, PORT))?.incoming() {
        let (client, relay) = (client?, UnixStream::connect(&socket)?);
        thread::spawn(move || {
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &client, &mut &relay));
                let _ = io::copy(&mut &relay, &mut &client);
                let _ = client.shutdown(Shutdown::Both);
            });
        });
    }
    Ok(())
}
