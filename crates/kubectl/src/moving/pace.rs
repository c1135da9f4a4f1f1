//! What else in the cluster has a say in when nodes move.

use anyhow::bail;
use proxyshift_cluster::{Error, Rest};
use proxyshift_fleet::{ProxyRollout, ROLLOUTS};
use serde_json::Value;

/// One at a time where the slots cannot be counted.
pub async fn slots(api: &Rest) -> Result<usize, Error> {
    let is_slot = |lease: &&Value| crate::objects::name_of(lease).starts_with("proxyshift-slot-");
    match api.list("list the slots", "/apis/coordination.k8s.io/v1/leases", crate::OWN_OBJECTS).await {
        Err(Error::Refused { code: 403, .. }) => Ok(1),
        leases => Ok(leases?.iter().filter(is_slot).count().max(1)),
    }
}

/// Two planners would undo each other's work. A rollout that is complete would move a node that has gone back.
pub async fn refuse_beside_controller(api: &Rest) -> anyhow::Result<()> {
    let all: Vec<ProxyRollout> = match api.list("list ProxyRollouts", ROLLOUTS, "").await {
        Err(Error::Refused { code: 403 | 404, .. }) => return Ok(()),
        all => all?,
    };
    match ProxyRollout::active(&all).filter(|active| active.spec["paused"] != true) {
        Some(active) => bail!(
            "ProxyRollout {} decides which nodes move here. Commit a change to its target, or `rollBack: true`; or pause it first",
            active.name()
        ),
        None => Ok(()),
    }
}
