//! The thread that reads the node and decides every change to it. It needs nothing from the API to finish its work.

use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use proxyshift_driver::Host;
use proxyshift_handover::Event;
use proxyshift_model::{Phase, printable};
use tokio::sync::watch;
use tracing::{info, warn};

use super::{
    Message, View,
    monitor::Monitor,
    queue::Queue,
    runner::Runner,
    upkeep::{Drainer, Settler},
};

pub fn run(
    host: &Host,
    takes_requests: bool,
    mut runner: Runner,
    messages: &Receiver<Message>,
    view: &watch::Sender<View>,
) {
    let mut queue = takes_requests.then(|| Queue::open(host, view));
    let (mut monitor, mut recovery) = (Monitor::default(), Recovery::default());
    let (mut settler, mut drainer) = (Settler::default(), Drainer::new());
    let mut wait = Duration::ZERO;
    loop {
        let first = match messages.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return,
            received => received.ok(),
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            match message {
                // A handover is left to the next start.
                Message::Stop => return,
                Message::Request { value, asked_by, shown } => {
                    if let Some(queue) = &mut queue {
                        queue.offer(value, asked_by, shown.map(|shown| *shown), &runner);
                    }
                }
                Message::Progress(progress) => {
                    view.send_modify(|view| match &progress {
                        Event::Began { step, .. } => view.handovers.step = Some(*step),
                        Event::Ended(timing) => view.handovers.durations.extend([(timing.step, timing.took)]),
                        _ => {}
                    });
                    queue.iter_mut().for_each(|queue| queue.note_progress(&progress));
                }
                Message::Finished(ending) => {
                    runner.finished();
                    recovery = Recovery::default();
                    view.send_modify(|view| {
                        view.handovers.step = None;
                        ending.report.iter().for_each(|report| view.handovers.count(report));
                    });
                    match queue.as_mut().filter(|queue| queue.is_in_handover()) {
                        Some(queue) => {
                            let is_stranded =
                                ending.report.is_some_and(|report| report.phase == Phase::Failed);
                            queue.end_handover(ending.outcome, || refresh(&mut monitor, host, view));
                            if is_stranded {
                                settler.await_change(&view.borrow());
                            }
                        }
                        None => settler.finish(ending.outcome, view),
                    }
                }
            }
        }
        let may_change = !host.observe_only;
        if may_change
            && !runner.is_running()
            && let Some(recovered) = recovery.attempt(host, view)
        {
            monitor.hurry();
            queue.iter_mut().for_each(|queue| queue.note_recovery(&recovered));
        }
        let moved = queue
            .as_mut()
            .is_some_and(|queue| queue.advance(&mut runner, || refresh(&mut monitor, host, view)));
        monitor.tick(host, view);
        if may_change && !runner.is_running() && queue.as_ref().is_none_or(Queue::is_idle) {
            drainer.tick(host);
            settler.tick(host, view, &mut runner);
        }
        if !queue.as_ref().is_some_and(Queue::is_in_handover) {
            Settler::supervise(&view.borrow(), &runner);
        }
        if runner.is_running() || !queue.as_ref().is_none_or(Queue::is_idle) {
            monitor.stay_alert();
        }
        wait = if moved { Duration::ZERO } else { monitor.until_next_tick() };
    }
}

/// Whoever sees a request end also sees the node as that request left it.
fn refresh(monitor: &mut Monitor, host: &Host, view: &watch::Sender<View>) {
    monitor.hurry();
    monitor.tick(host, view);
}

/// Finishes a change that a crash interrupted, a command's too. After a failure it tries again, ever more rarely.
#[derive(Default)]
struct Recovery {
    /// Since it last found nothing wrong.
    ticks: u32,
}

impl Recovery {
    fn attempt(&mut self, host: &Host, view: &watch::Sender<View>) -> Option<String> {
        self.ticks = self.ticks.wrapping_add(1);
        if !(self.ticks.is_power_of_two() || self.ticks.is_multiple_of(64)) {
            return None;
        }
        match host.recover() {
            Ok(recovered) => {
                self.ticks = 0;
                let message = recovered?;
                info!(result = %printable(&message), "finished an interrupted change");
                view.send_modify(|view| view.announce(false, "Recovered", message.clone()));
                Some(message)
            }
            // A command is still at work.
            Err(proxyshift_cleanup::Error::State(proxyshift_state::Error::Busy(_))) => {
                self.ticks = 0;
                None
            }
            Err(error) => {
                warn!(error = %printable(&error.to_string()), "cannot yet finish an interrupted change");
                None
            }
        }
    }
}
