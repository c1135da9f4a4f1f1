//! Runs what a Node's annotation asks for.

mod check;
pub mod handover;
mod verify;
mod waivers;

use proxyshift_cleanup::{Cleanup, Error, Plan, Selection};
use proxyshift_driver::Host;
use proxyshift_model::{Action, Mode, Phase, Request};
use serde_json::{Value, json};

use crate::commands::{cleanup, restore};
pub use waivers::Waivers;

/// More would not fit in the status annotation.
const KEPT_SHOWN: usize = 8;

/// What a request runs with.
pub struct Context<'a> {
    pub host: &'a Host,
    pub waivers: &'a Waivers,
    pub asked_by: &'a str,
    /// Bytes of JSON that the outcome's message and summary can share.
    pub room: usize,
}

pub enum Try {
    Done(Conclusion),
    /// Another change holds the node's lock.
    Busy,
}

pub struct Conclusion {
    pub phase: Phase,
    pub message: String,
    pub summary: Value,
}

/// Runs any request but a [`handover`]. Safe to repeat after a crash.
pub fn run(context: &Context<'_>, request: &Request) -> Try {
    let host = context.host;
    let selection = Selection { modes: request.mode.into_iter().collect(), ..Selection::default() };
    let result = host.with_cleaner(|cleaner| match request.action {
        Action::Check => {
            host.refresh_split();
            let report = host.check(request.mode.unwrap_or(Mode::Nftables), context.waivers.ids.clone());
            Ok(check::outcome(&report, context.room))
        }
        Action::Plan => cleaner.plan(&selection).map(|plan| Conclusion {
            phase: Phase::Succeeded,
            message: cleanup::previewed(&plan),
            summary: summary(&plan),
        }),
        Action::Cleanup => cleanup::apply(host, &selection, context.asked_by).map(|done| cleaned(&done)),
        Action::Restore => restore::apply(host, None, context.asked_by).map(|done| Conclusion {
            phase: Phase::Succeeded,
            message: restore::restored(&done),
            summary: json!({ "backup": done.backup, "restored": done.restored }),
        }),
        Action::Verify => Ok(verify::outcome(host)),
        Action::Migrate | Action::Restart | Action::Rollback | Action::Abort => {
            Ok(ended(Phase::Failed, format!("{request} must run as a handover")))
        }
    });
    Try::Done(match result {
        Ok(outcome) => outcome,
        Err(Error::State(proxyshift_state::Error::Busy(_))) => return Try::Busy,
        Err(error) => ended(cleanup::phase_after(&error), error.to_string()),
    })
}

pub fn ended(phase: Phase, message: String) -> Conclusion {
    Conclusion { phase, message, summary: json!({}) }
}

fn cleaned(done: &Cleanup) -> Conclusion {
    let mut summary = summary(&done.plan);
    summary["backup"] = json!(done.backup);
    summary["conntrack_deleted"] = json!(done.conntrack_deleted);
    Conclusion { phase: cleanup::phase(done), message: cleanup::applied(done), summary }
}

fn summary(plan: &Plan) -> Value {
    let kept: Vec<String> = plan.kept_lines().into_iter().take(KEPT_SHOWN).collect();
    json!({ "remove": plan.remove.len(), "keep": plan.keep.len(), "totals": cleanup::totals(plan), "kept": kept, "cautions": plan.cautions })
}
