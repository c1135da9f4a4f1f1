//! What a test says to the server inside its world: one request a connection, as a line of JSON.

use std::{
    collections::BTreeMap,
    io::{BufRead, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::Question;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// The server's own network namespace.
    Here,
    /// A namespace made by `ip netns add`.
    Namespace(String),
    /// All that a cluster's node sees, by the id of its first process.
    Node(i32),
    /// A place inside the VM.
    Guest(Box<Place>),
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub place: Place,
    pub call: Call,
}

/// Each answer is a `Result<_, String>`.
#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Answers with the process id, and later with an [`Exit`].
    Start(Start),
    /// Answers whether there was such a process. A negative id names a group; no signal only checks.
    Signal { pid: i32, signal: Option<i32> },
    /// Answers with a [`crate::Reply`].
    Ask(Question),
    /// Answers with the status and the body.
    HttpGet(String),
}

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub stdin: String,
    /// Files that take the standard output and error as they come.
    pub logs: Option<[PathBuf; 2]>,
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub fn send(stream: &mut impl Write, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(stream.write_all(&line)?)
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> Result<T> {
    let mut line = String::new();
    ensure!(stream.read_line(&mut line)? > 0, "the other side has gone");
    Ok(serde_json::from_str(&line)?)
}
