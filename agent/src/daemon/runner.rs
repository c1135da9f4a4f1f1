//! Runs one handover at a time on a thread of its own, as an armed node may wait for hours.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc::Sender,
    },
    thread,
    time::Duration,
};

use proxyshift_driver::{Handover, Host};
use proxyshift_handover::{Event, Options, Request, Soak};
use proxyshift_model::{Phase, printable};
use proxyshift_state::Lock;
use tracing::{info, warn};

use super::Message;
use crate::{
    guarding,
    requests::{ended, handover::Ending},
    switching::Switching,
};

pub struct Runner {
    host: Host,
    switching: Switching,
    soak: Soak,
    inbox: Sender<Message>,
    /// The running handover's abort flag.
    running: Option<Arc<AtomicBool>>,
}

impl Runner {
    pub fn new(host: Host, switching: Switching, soak: Soak, inbox: Sender<Message>) -> Runner {
        Runner { host, switching, soak, inbox, running: None }
    }

    /// Its progress and its end arrive as messages, the end once the lock is free again. `soak` replaces
    /// the agent's own period.
    pub fn start(
        &mut self,
        lock: Lock,
        request: Request,
        options: Options,
        soak: Option<Duration>,
        room: usize,
        asked_by: String,
    ) {
        let (host, switching, inbox) = (self.host.clone(), self.switching.clone(), self.inbox.clone());
        let soak = Some(soak.map_or(self.soak, |period| self.soak.lasting(Some(period))));
        let options = Options { timeout: switching.timeout, soak, ..options };
        let abort = self.running.insert(Arc::default()).clone();
        let failed = |message| Ending::from(ended(Phase::Failed, message));
        let spawned = thread::Builder::new().name("handover".into()).spawn(move || {
            let on_event = &|event| {
                log(&event);
                let _ = inbox.send(Message::Progress(event));
            };
            let (command, targets) = (switching.exec.as_deref(), &host.targets);
            let handover = Handover { host: &host, lock: &lock, command, targets, abort: &abort, on_event };
            let ending = catch_unwind(AssertUnwindSafe(|| {
                Ending::of(guarding::run(handover, request, options, &asked_by), room)
            }))
            .unwrap_or_else(|_| failed("The handover crashed: see the agent's log".into()));
            drop(lock);
            let _ = inbox.send(Message::Finished(Box::new(ending)));
        });
        if let Err(error) = spawned {
            let _ = self.inbox.send(Message::Finished(Box::new(failed(format!("no thread: {error}")))));
        }
    }

    pub fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub fn abort(&self) {
        self.running.iter().for_each(|abort| abort.store(true, Ordering::Relaxed));
    }

    pub fn finished(&mut self) {
        self.running = None;
    }
}

fn log(event: &Event) {
    match event {
        Event::Began { .. } => {}
        Event::Ended(timing) => {
            let (seconds, detail) = (timing.took.as_secs_f64(), printable(&timing.detail));
            info!(step = %timing.step, ok = timing.ok, seconds, %detail, "handover step");
        }
        Event::Notice(text) | Event::Armed { instructions: text, .. } => info!("{}", printable(text)),
        Event::TurnedBack(reason) => {
            warn!(reason = %printable(&reason.to_string()), "the handover turns back")
        }
    }
}
