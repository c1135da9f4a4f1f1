//! Reaches the API through `kubectl proxy`, for the credentials and certificates that only kubectl can use.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioIo},
};
use kube::{Client, Config, client::ConfigExt};
use tokio::{net::UnixStream, task::spawn_blocking, time::timeout};
use tower::{Layer, service_fn};

/// The socket lies in a private directory. Both go when standard input closes, which it does however we end.
const SCRIPT: &str = r#"
    trap '' HUP INT TERM
    directory=$(mktemp -d) || exit
    "$@" --unix-socket "$directory/api" </dev/null &
    exec >&-
    read -r _
    kill -s KILL $!
    rm -r "$directory""#;

/// `kubectl` has the flags that choose the cluster. `None` if it does not start.
pub async fn client(kubectl: &Command, server: &str, limit: Duration) -> Option<Client> {
    let mut shell = Command::new("sh");
    // With the server named, a kubectl that reads other files than we did cannot lead to another cluster.
    shell.args(["-c", SCRIPT, "sh", "kubectl"]).args(kubectl.get_args()).args(["--server", server, "proxy"]);
    shell.envs(kubectl.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut child = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    let mut lines = BufReader::new(child.stdout.take()?).lines();
    let greeting = timeout(limit, spawn_blocking(move || lines.next())).await.ok()?.ok()??.ok()?;
    let proxy = Arc::new((greeting[greeting.find('/')?..].to_owned(), child));
    let connect = service_fn(move |_| {
        let proxy = proxy.clone();
        Box::pin(async move { UnixStream::connect(&proxy.0).await.map(TokioIo::new) })
    });
    let http = legacy::Client::builder(TokioExecutor::new()).build(connect);
    Some(Client::new(Config::new("http://localhost".parse().ok()?).base_uri_layer().layer(http), "default"))
}
