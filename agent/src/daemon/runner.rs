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

use proxyshift_handover::{Event, Handover, Soak, Step, Timing, pending, soak_due};
use proxyshift_model::{Phase, printable};
use proxyshift_state::Lock;
use tracing::{info, warn};

use super::Message;
use crate::{
    host::Host,
    requests::{
        ended,
        handover::{Course, Ending},
    },
    switching::Switching,
};

pub enum Progress {
    /// There is no course until the handover has a journal.
    Began(Step, Option<Course>),
    Ended(Timing),
    Notice(String),
    TurnedBack(String),
}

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
        soak: Option<Duration>,
        work: impl FnOnce(Handover<'_>, &Lock) -> Ending + Send + 'static,
    ) {
        let (host, switching, inbox) = (self.host.clone(), self.switching.clone(), self.inbox.clone());
        let soak = Some(Soak { period: soak.unwrap_or(self.soak.period), ..self.soak });
        let abort = self.running.insert(Arc::default()).clone();
        let failed = |message| Ending::from(ended(Phase::Failed, message));
        let spawned = thread::Builder::new().name("handover".into()).spawn(move || {
            let on_event = |event: Event<'_>| drop(inbox.send(Message::Progress(progress(&host, &event))));
            let run =
                || switching.with_handover(&host, soak, &abort, &on_event, |handover| work(handover, &lock));
            let ending = catch_unwind(AssertUnwindSafe(run))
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

fn progress(host: &Host, event: &Event<'_>) -> Progress {
    match *event {
        Event::Began(Step::Soak) => Progress::Began(Step::Soak, soak_due(&host.state).map(Course::of_soak)),
        Event::Began(step) => {
            Progress::Began(step, pending(&host.state).ok().flatten().as_ref().map(Course::of))
        }
        Event::Ended(timing) => {
            let (seconds, detail) = (timing.took.as_secs_f64(), printable(&timing.detail));
            info!(step = %timing.step, ok = timing.ok, seconds, %detail, "handover step");
            Progress::Ended(timing.clone())
        }
        Event::Notice(text) => {
            info!("{}", printable(text));
            Progress::Notice(text.to_owned())
        }
        Event::TurnedBack(reason) => {
            warn!(reason = %printable(reason), "the handover turns back");
            Progress::TurnedBack(format!("Turning back: {reason}."))
        }
    }
}
