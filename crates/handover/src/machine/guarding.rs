//! Minds the standby of a handover that nobody runs. A frozen one would hide a healthy kube-proxy.

use std::time::Duration;

use proxyshift_model::{Mode, Phase, Step};

use super::context::{Context, Transition};
use crate::{Effect, Input, Journal, Look};

const POLL: Duration = Duration::from_millis(100);
/// One that failed is tried again.
const AFTER_A_WRITE: Duration = Duration::from_millis(300);
/// While a switch command runs, or after it has been called off, the restart that it asked for may still come.
const LAST_RESTART: Duration = Duration::from_secs(15);

pub(super) struct Guarding {
    journal: Journal,
    began: Duration,
    has_tried_to_yield: bool,
    has_read_rules: bool,
    /// A way back needs no disk, so beside a full one the journal may not tell of it.
    is_disk_full: bool,
}

impl Guarding {
    pub fn begin(journal: Journal, cx: &mut Context) -> Box<Guarding> {
        cx.perform([Effect::SaveRoutes]);
        cx.observe_after(Duration::ZERO, true, journal.switch_process);
        Box::new(Guarding {
            journal,
            began: cx.now.clock,
            has_tried_to_yield: false,
            has_read_rules: true,
            is_disk_full: false,
        })
    }

    pub fn on(&mut self, input: Input, cx: &mut Context) -> Option<Transition> {
        if cx.is_abort_asked {
            return Some(cx.finish_plainly(Phase::Succeeded, "Another process has the handover.".into()));
        }
        let (mut needs_rules, mut pause) = (false, POLL);
        match input {
            Input::Elapsed => return Some(cx.finish_plainly(Phase::Succeeded, "kube-proxy serves.".into())),
            // The standby that would not go is no longer kept current.
            Input::Failed(_) if self.has_tried_to_yield => cx.has_written_standby = false,
            Input::Failed(_) => self.is_disk_full = true,
            Input::Observed(look) => {
                cx.follow(&self.journal, &look);
                // The rules take long to read on a large node.
                needs_rules = self.may_yield_to(&look, cx);
                self.has_tried_to_yield = needs_rules && look.is_synced;
                if self.has_tried_to_yield {
                    cx.attempt(Effect::CarryAffinity);
                    cx.perform_and_go_on([Effect::RemoveStandby]);
                    return None;
                }
                if !cx.has_written_standby {
                    cx.attempt(Effect::Serve { with_ipvs: self.journal.involves(Mode::Ipvs) });
                    pause = AFTER_A_WRITE;
                } else if needs_rules && self.has_read_rules {
                    pause = 10 * POLL;
                }
            }
            _ => {}
        }
        self.has_read_rules = needs_rules;
        cx.observe_after(pause, needs_rules, self.journal.switch_process);
        None
    }

    /// In front of the old kube-proxy the standby follows its rules, and the node stays armed for as long as was asked.
    fn may_yield_to(&self, look: &Look, cx: &Context) -> bool {
        let Some(proxy) = look.observation.proxy().filter(|proxy| proxy.sync.latest().is_some()) else {
            return false;
        };
        match (self.journal.is_turning_back(), self.journal.is_goal(proxy)) {
            // Only a comparison shows that a restart has been undone.
            (true, _)
                if self.journal.is_restart() && self.journal.switched && self.journal.step < Step::Yield =>
            {
                false
            }
            (true, is_goal) => is_goal && cx.since(self.began) > LAST_RESTART,
            (false, true) if self.is_disk_full || look.is_alive => cx.since(self.began) > LAST_RESTART,
            (false, is_goal) => is_goal || cx.since(self.began) > cx.options.timeout,
        }
    }
}
