//! Keeps the standby current and in the kernel, however long the handover's own step blocks.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use proxyshift_model::ServiceEvent;

use crate::{Error, Standby, stuck};

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Standby>>);

impl Shared {
    pub fn lock(&self) -> MutexGuard<'_, Standby> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Writes nothing once it has been dropped.
pub struct Keeper {
    /// `None` stops it.
    inbox: Sender<Option<ServiceEvent>>,
    failures: Receiver<Error>,
    thread: Option<JoinHandle<()>>,
}

impl Keeper {
    pub fn start(standby: Shared) -> std::io::Result<Keeper> {
        let ((inbox, messages), (failed, failures)) = (mpsc::channel(), mpsc::sync_channel(1));
        let ((keep_sweeping, ended), swept) = (mpsc::channel(), standby.clone());
        let sweeper = thread::Builder::new().name("sweeper".into()).spawn(move || sweep(&swept, &ended))?;
        let keep = move || {
            loop {
                let first = messages.recv_timeout(POLL);
                let mut standby = standby.lock();
                for message in first.into_iter().chain(messages.try_iter()) {
                    let Some(event) = message else {
                        drop((standby, keep_sweeping));
                        return drop(sweeper.join());
                    };
                    standby.hear(event);
                }
                standby.catch_up().unwrap_or_else(|error| drop(failed.try_send(error)));
            }
        };
        Ok(Keeper {
            inbox,
            failures,
            thread: Some(thread::Builder::new().name("keeper".into()).spawn(keep)?),
        })
    }

    pub fn listener(&self) -> impl Fn(ServiceEvent) + use<> {
        let inbox = self.inbox.clone();
        move |event| drop(inbox.send(Some(event)))
    }

    /// Fails if a write has since the last call.
    pub fn check(&mut self) -> Result<(), Error> {
        if self.thread.take_if(|thread| thread.is_finished()).is_some() {
            return Err(Error::Unwatched);
        }
        self.failures.try_recv().map_or(Ok(()), |error| Err(Error::Lost(Box::new(error))))
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.inbox.send(None);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A look through conntrack takes as long as its table is large, so it has a thread of its own, and rests between.
fn sweep(standby: &Shared, ended: &Receiver<()>) {
    let mut rest = Duration::ZERO;
    while ended.recv_timeout(rest.max(POLL / 2)) == Err(RecvTimeoutError::Timeout) {
        let (start, frontends) = (Instant::now(), std::mem::take(&mut standby.lock().unswept));
        if !frontends.is_empty()
            && stuck::release(&frontends, |frontend, backend| standby.lock().serves(frontend, backend))
                .is_err()
        {
            standby.lock().unswept.extend(frontends);
        }
        rest = 3 * start.elapsed();
    }
}
