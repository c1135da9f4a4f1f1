//! Leases that limit how many nodes are in a handover at once.

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Status, keys};
use serde_json::{Value, json};

use crate::{Error, NodeState, Rest};

const DURATION: SignedDuration = SignedDuration::from_secs(60);

/// One node's view of the slots. They are numbered from 0, and an agent may not list them.
#[derive(Clone)]
pub struct Slots {
    pub api: Rest,
    pub namespace: String,
    pub node: String,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Claim {
    Held,
    AllTaken(Vec<Holder>),
    /// The cluster has no slots, or none that this agent may use.
    NoSlots,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Holder {
    pub node: String,
    pub lease: String,
    /// It no longer renews the slot, so only it or a person can free that.
    pub is_silent: bool,
}

impl Slots {
    /// Takes a slot, or renews the one that this node holds.
    pub async fn claim(&self) -> Result<Claim, Error> {
        let leases = self.read().await?;
        // A conflict on its own slot must not send a node for a second one.
        let own = leases.iter().find(|lease| holder(lease) == Some(&self.node));
        let mut holders = Vec::new();
        for lease in own.map_or(&leases[..], std::slice::from_ref) {
            let (node, is_silent) = match holder(lease).filter(|other| *other != self.node) {
                Some(other) if !is_expired(lease, Timestamp::now()) => (other, false),
                Some(other) if !has_finished(self.api.node(other).read().await?.as_ref(), lease) => {
                    (other, true)
                }
                _ if self.write(lease, true).await? => return Ok(Claim::Held),
                _ => ("another node", false),
            };
            holders.push(Holder { node: node.to_owned(), lease: name(lease).to_owned(), is_silent });
        }
        Ok(if leases.is_empty() { Claim::NoSlots } else { Claim::AllTaken(holders) })
    }

    /// Without a slot it does nothing.
    pub async fn renew(&self) -> Result<(), Error> {
        for lease in self.read().await?.iter().filter(|lease| holder(lease) == Some(&self.node)) {
            self.write(lease, true).await?;
        }
        Ok(())
    }

    /// Gives up this node's slot, unless it has been claimed again since `ended`. False after a conflict.
    pub async fn release(&self, ended: Timestamp) -> Result<bool, Error> {
        let mut is_free = true;
        for lease in self.read().await?.iter().filter(|lease| holder(lease) == Some(&self.node)) {
            if renewed(lease).is_none_or(|renewed| renewed <= ended) {
                is_free &= self.write(lease, false).await?;
            }
        }
        Ok(is_free)
    }

    async fn read(&self) -> Result<Vec<Value>, Error> {
        let mut leases = Vec::new();
        loop {
            match self.api.get("read a slot", &self.path(&format!("proxyshift-slot-{}", leases.len()))).await
            {
                Ok(Some(lease)) => leases.push(lease),
                Ok(None) | Err(Error::Refused { code: 403, .. }) => return Ok(leases),
                Err(error) => return Err(error),
            }
        }
    }

    /// False if someone else wrote first.
    async fn write(&self, lease: &Value, hold: bool) -> Result<bool, Error> {
        let (now, mut lease) = (json!(format!("{:.6}", Timestamp::now())), lease.clone());
        let since = if holder(&lease) == Some(&self.node) {
            lease["spec"]["acquireTime"].take()
        } else {
            now.clone()
        };
        lease["spec"] = match hold {
            true => json!({
                "holderIdentity": self.node,
                "leaseDurationSeconds": DURATION.as_secs(),
                "acquireTime": since,
                "renewTime": now,
            }),
            false => json!({}),
        };
        let path = self.path(name(&lease));
        match self.api.replace("update a slot", &path, &lease).await {
            Err(Error::Refused { code: 409, .. }) => Ok(false),
            written => written.map(|_| true),
        }
    }

    fn path(&self, name: &str) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/{name}", self.namespace)
    }
}

/// Who holds this Lease, if anyone does.
pub fn holder(lease: &Value) -> Option<&str> {
    lease["spec"]["holderIdentity"].as_str().filter(|name| !name.is_empty())
}

fn name(lease: &Value) -> &str {
    lease["metadata"]["name"].as_str().unwrap_or_default()
}

fn renewed(lease: &Value) -> Option<Timestamp> {
    lease["spec"]["renewTime"].as_str()?.parse().ok()
}

/// A holder whose clock ran ahead must not keep its slot until that time comes.
fn is_expired(lease: &Value, now: Timestamp) -> bool {
    renewed(lease).is_none_or(|renewed| now.duration_since(renewed).abs() >= DURATION)
}

/// Expiry alone proves nothing: a node that has lost the API may be in the middle of its handover.
fn has_finished(holder: Option<&NodeState>, lease: &Value) -> bool {
    let Some(holder) = holder else { return true };
    let Some(text) = holder.annotations.get(keys::STATUS_ANNOTATION) else {
        // A Node that was made again says nothing until its agent has written to it.
        return holder.annotations.contains_key(keys::AGENT_ANNOTATION);
    };
    // An outcome from before the last renewal is an earlier request's. Both times are by the holder's clock.
    Status::from_annotation(text).is_some_and(|status| {
        status.phase.is_final() && Some(status.finished.unwrap_or(status.started)) >= renewed(lease)
    })
}

#[cfg(test)]
mod tests {
    use proxyshift_model::Phase;

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn lease() -> Value {
        json!({"spec": {"renewTime": at(1000)}})
    }

    #[test]
    fn a_slot_expires_a_minute_either_side_of_its_renewal() {
        for (now, expired) in [(940, true), (999, false), (1059, false), (1060, true)] {
            assert_eq!(is_expired(&lease(), at(now)), expired, "{now}");
        }
    }

    #[test]
    fn an_expired_slot_passes_on_only_on_proof_that_its_handover_is_over() {
        let running = Status::begin("migrate", at(900));
        let ended = |second| running.clone().finish(Phase::Failed, String::new(), json!({}), at(second));
        assert!(has_finished(None, &lease()));
        for (key, value, finished) in [
            (keys::STATUS_ANNOTATION, ended(1001).to_annotation(), true),
            (keys::STATUS_ANNOTATION, ended(999).to_annotation(), false),
            (keys::STATUS_ANNOTATION, running.to_annotation(), false),
            (keys::STATUS_ANNOTATION, r#"{"schema":2}"#.into(), false),
            (keys::AGENT_ANNOTATION, "{}".into(), true),
            ("foreign", String::new(), false),
        ] {
            let node =
                NodeState { annotations: [(key.into(), value.clone())].into(), ..NodeState::default() };
            assert_eq!(has_finished(Some(&node), &lease()), finished, "{key}={value}");
        }
    }
}
