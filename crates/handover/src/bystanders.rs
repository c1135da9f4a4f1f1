//! Puts back neighbours' virtual servers, which kube-proxy flushes as it starts in nftables mode.

use std::{
    sync::mpsc::{self, RecvTimeoutError, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use proxyshift_kernel::{
    Error,
    ipvs::{Connection, VirtualServer},
};

const POLL: Duration = Duration::from_millis(2);

/// Watches until it is finished or dropped.
pub(crate) struct Guard {
    stop: Sender<()>,
    thread: JoinHandle<Result<Option<Duration>, Error>>,
}

impl Guard {
    pub fn start(servers: Vec<VirtualServer>) -> Option<Guard> {
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let (mut connection, mut last_seen, mut longest) = (Connection::open()?, Instant::now(), None);
            loop {
                let is_last_look = stopped.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout);
                let looked = Instant::now();
                // A flush takes them all. While any is left, their owner has removed the others.
                if servers.iter().try_fold(false, |any, server| {
                    Ok::<_, Error>(any || connection.exists(server.listener)?)
                })? {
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
        thread::Builder::new()
            .name("bystanders".into())
            .spawn(watch)
            .ok()
            .map(|thread| Guard { stop, thread })
    }

    /// The longest that they can have been gone, if they ever were.
    pub fn finish(self) -> Result<Option<Duration>, Error> {
        drop(self.stop);
        self.thread.join().unwrap_or(Ok(None))
    }
}
