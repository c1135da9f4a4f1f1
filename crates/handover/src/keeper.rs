//! Writes the standby again if something flushes it, however long the handover's own step blocks.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use proxyshift_standby::{self as standby, Options};

use crate::{Error, Served, stuck};

const POLL: Duration = Duration::from_millis(100);

/// Writes nothing once it has been dropped.
pub(crate) struct Keeper {
    stop: Sender<()>,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Keeper {
    pub fn start(served: Arc<Served>, options: Options) -> Result<Keeper, Error> {
        let (stop, stopped) = mpsc::channel();
        let keep = move || {
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if !served.is_in_kernel()? {
                    standby::serve(&served.maps, &options)?;
                    stuck::release_all(&served)?;
                }
            }
            Ok(())
        };
        match thread::Builder::new().name("keeper".into()).spawn(keep) {
            Ok(thread) => Ok(Keeper { stop, thread: Some(thread) }),
            Err(error) => Err(Error::Failed(format!("cannot start a thread to watch the standby: {error}"))),
        }
    }

    /// Fails, once, if it has given up.
    pub fn check(&mut self) -> Result<(), Error> {
        match self.thread.take_if(|thread| thread.is_finished()).map(JoinHandle::join) {
            None => Ok(()),
            Some(Ok(Err(error))) => Err(Error::Failed(format!("cannot keep the standby in place: {error}"))),
            Some(_) => Err(Error::Failed("the thread that watches the standby has ended".into())),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
