//! Puts back neighbours' virtual servers, which kube-proxy flushes as it starts in nftables mode.

use std::{
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use proxyshift_kernel::ipvs::{Connection, VirtualServer};
use proxyshift_kube_proxy::is_alive;
use proxyshift_model::ProcessId;

use crate::Error;

const POLL: Duration = Duration::from_millis(5);
const OVERLAP: Duration = Duration::from_secs(10);

/// Watches until it is finished or dropped.
pub(crate) struct ServerKeeper {
    stop: Sender<()>,
    thread: JoinHandle<Result<Option<Duration>, Error>>,
}

impl ServerKeeper {
    /// No successor flushes while `old_process` lives, so until then all changes are their owner's.
    pub fn start(
        mut servers: Vec<VirtualServer>,
        old_process: Option<ProcessId>,
    ) -> Result<ServerKeeper, Error> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (mut connection, mut last_seen, mut longest) = (Connection::open()?, Instant::now(), None);
            loop {
                let is_last_look = stopped.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout);
                let looked = Instant::now();
                let present: Vec<_> = servers
                    .iter()
                    .filter_map(|server| connection.get(server.listener).transpose())
                    .collect::<Result<_, _>>()?;
                if old_process.is_some_and(is_alive) {
                    // Two kube-proxies can overlap for a moment, so an empty table is believed only when it lasts.
                    if !present.is_empty() || last_seen.elapsed() > OVERLAP {
                        (servers, last_seen) = (present, looked);
                    }
                } else if present.len() == servers.len() {
                    last_seen = looked;
                } else {
                    connection.create(&servers)?;
                    longest = longest.max(Some(last_seen.elapsed()));
                    last_seen = Instant::now();
                }
                if is_last_look {
                    return Ok(longest);
                }
            }
        };
        Ok(ServerKeeper {
            stop,
            thread: thread::Builder::new()
                .name("virtual-servers".into())
                .spawn(watch)
                .map_err(Error::Thread)?,
        })
    }

    /// The longest that they can have been gone, if they ever were.
    pub fn finish(self) -> Result<Option<Duration>, Error> {
        drop(self.stop);
        self.thread.join().unwrap_or(Ok(None))
    }
}
