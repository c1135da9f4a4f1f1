use proxyshift_model::Severity;
use proxyshift_rehearsal::{Cause, Change, Effect, Flow, Origin};

use super::Facts;

pub(crate) const REHEARSAL: &str = "rehearsal";

/// The finding that a change belongs to, and the status that it gives it.
pub(crate) fn grade(facts: &Facts, flow: &Flow, change: &Change) -> (&'static str, Severity) {
    let id = match change.cause {
        Cause::ForwardFirewall => "forward-policy",
        Cause::InputFirewall => "input-policy",
        Cause::NatOrder => "hook-order",
        Cause::Masquerade | Cause::LocalFallback => "config-carry-over",
        Cause::NodePortAddresses => "nodeport-addresses",
        Cause::LoopbackNodePorts => "localhost-nodeports",
        Cause::HostAtLocal => "known-bugs",
        Cause::Residue => "residue",
        Cause::ServiceRange | Cause::Mode | Cause::Other => REHEARSAL,
    };
    let is_in_use = flow.origin != Origin::Chosen;
    let status = match (change.cause, change.effect) {
        (Cause::Mode, _) => Severity::Pass,
        // The settings themselves say whether masquerading is lost.
        (Cause::Masquerade | Cause::Residue, _) | (_, Effect::OtherLink) => Severity::Warn,
        (
            Cause::NodePortAddresses | Cause::LoopbackNodePorts | Cause::LocalFallback | Cause::HostAtLocal,
            Effect::Opens,
        ) => Severity::Warn,
        // To open again what the move closed is what a rollback is for.
        (_, Effect::Opens) if facts.is_rollback => Severity::Warn,
        (_, Effect::Opens) => Severity::Block,
        (Cause::NodePortAddresses | Cause::HostAtLocal, _) if !is_in_use => Severity::Warn,
        _ if flow.is_unlikely => Severity::Warn,
        _ => Severity::Block,
    };
    (id, status)
}
