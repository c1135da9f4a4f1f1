//! Writes the standby again if something flushes it, however long the handover's own step blocks.

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crate::{Error, Options, Routes, stuck};

const POLL: Duration = Duration::from_millis(100);

/// Writes nothing once it has been dropped.
pub struct Keeper {
    stop: Sender<()>,
    thread: Option<JoinHandle<Result<(), Error>>>,
}

impl Keeper {
    pub fn start(routes: Arc<Routes>, options: Options) -> std::io::Result<Keeper> {
        let (stop, stopped) = mpsc::channel();
        let keep = move || {
            while stopped.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if !routes.is_in_kernel()? {
                    crate::serve(&routes.maps, &options)?;
                    stuck::release_all(&routes)?;
                }
            }
            Ok(())
        };
        Ok(Keeper { stop, thread: Some(thread::Builder::new().name("keeper".into()).spawn(keep)?) })
    }

    /// Fails, once, if it has given up.
    pub fn check(&mut self) -> Result<(), Error> {
        match self.thread.take_if(|thread| thread.is_finished()).map(JoinHandle::join) {
            None => Ok(()),
            Some(Ok(Err(error))) => Err(Error::Lost(Box::new(error))),
            Some(_) => Err(Error::Unwatched),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
