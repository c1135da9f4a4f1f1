//! The entry point for `fuzz/`. It says whether it understood its input, and does not reach the kernel.

use proxyshift_model::printable;
use proxyshift_state::Document;

use crate::{
    backup::{Backup, edits},
    placement::place,
};

/// A backup's line of JSON, up to the places that its jumps would return to.
pub fn backup(json: &[u8]) -> bool {
    let Ok(Backup { plan, built_in_chains, .. }) = Backup::upgrade(Backup::VERSION, json) else {
        return false;
    };
    for text in plan.objects().map(ToString::to_string) {
        assert_eq!(printable(&text), text);
    }
    let _ = (edits(&plan), plan.planes(), plan.totals(), plan.kept_lines());
    for chain in built_in_chains {
        let staying = chain.slots.iter().filter(|slot| slot.removed.is_none());
        let now: Vec<_> = staying.map(|slot| slot.text.clone()).collect();
        assert!(place(&chain.slots, &now).iter().all(|(_, before)| *before <= now.len()));
    }
    true
}

#[cfg(test)]
#[path = "../../../fuzz/replay.rs"]
mod replay;

#[test]
fn backup_survives_mutation() {
    replay::replay("backup", backup);
}
