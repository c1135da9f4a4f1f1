//! The one thread that reads and changes the node. It needs nothing from the API to finish its work.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use proxyshift_model::{Status, printable};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{View, monitor::Monitor, queue::Queue};
use crate::host::Host;

const TICK: Duration = Duration::from_secs(2);

pub enum Message {
    /// The request annotation has a new value. `shown` is the status that the Node carried with it.
    Request {
        value: String,
        shown: Option<Box<Status>>,
    },
    Stop,
}

pub fn run(host: Host, takes_requests: bool, messages: &Receiver<Message>, view: watch::Sender<View>) {
    let mut queue = takes_requests.then(|| Queue::open(&host, &view));
    let mut monitor = Monitor::default();
    let mut recovery = Recovery::default();
    let mut wait = Duration::ZERO;
    loop {
        let first = match messages.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            match (message, &mut queue) {
                (Message::Stop, _) => return,
                (Message::Request { value, shown }, Some(queue)) => {
                    queue.offer(value, shown.map(|shown| *shown))
                }
                (Message::Request { .. }, None) => {}
            }
        }
        if let Some(recovered) = recovery.attempt(&host, &view) {
            monitor.hurry();
            queue.iter_mut().for_each(|queue| queue.note_recovery(&recovered));
        }
        // Whoever sees a request end also sees the node as that request left it.
        let refresh = || {
            monitor.hurry();
            monitor.tick(&host, &view);
        };
        let moved = queue.as_mut().is_some_and(|queue| queue.advance(refresh));
        monitor.tick(&host, &view);
        wait = if moved { Duration::ZERO } else { TICK };
    }
}

/// Finishes a change that a crash interrupted. After a failure it tries again, ever more rarely.
#[derive(Default)]
struct Recovery {
    done: bool,
    ticks: u32,
}

impl Recovery {
    fn attempt(&mut self, host: &Host, view: &watch::Sender<View>) -> Option<String> {
        self.ticks = self.ticks.wrapping_add(1);
        if self.done || !(self.ticks.is_power_of_two() || self.ticks.is_multiple_of(64)) {
            return None;
        }
        match host.recover() {
            Ok(recovered) => {
                self.done = true;
                let message = recovered?;
                info!(result = %printable(&message), "finished an interrupted change");
                view.send_modify(|view| view.announce(false, "Recovered", message.clone()));
                Some(message)
            }
            Err(error) => {
                warn!(error = %printable(&format!("{error:#}")), "cannot yet finish an interrupted change");
                None
            }
        }
    }
}
