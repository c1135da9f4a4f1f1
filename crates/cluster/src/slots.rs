//! Leases that limit how many nodes are in a handover at once.

use jiff::{SignedDuration, Timestamp};
use proxyshift_model::{Status, keys};
use serde_json::{Value, json};

use crate::{Error, Rest};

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
    /// By these nodes.
    AllTaken(Vec<String>),
    /// The cluster has no slots, or none that this agent may use.
    NoSlots,
}

impl Slots {
    /// Takes a slot, or renews the one that this node holds.
    pub async fn claim(&self) -> Result<Claim, Error> {
        let leases = self.read().await?;
        let own = leases.iter().find(|lease| holder(lease) == Some(&self.node));
        let mut holders = Vec::new();
        for lease in own.into_iter().chain(&leases) {
            match holder(lease) {
                Some(other) if other != self.node && !self.is_abandoned(lease, other).await? => {
                    holders.push(other.to_owned());
                }
                _ if self.write(lease, true).await? => return Ok(Claim::Held),
                _ => holders.push("another node".to_owned()),
            }
        }
        Ok(if leases.is_empty() { Claim::NoSlots } else { Claim::AllTaken(holders) })
    }

    /// Renews this node's slot, or gives it up. Without one it does nothing.
    pub async fn keep(&self, keep: bool) -> Result<(), Error> {
        for lease in self.read().await?.iter().filter(|lease| holder(lease) == Some(&self.node)) {
            self.write(lease, keep).await?;
        }
        Ok(())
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

    /// Expiry alone proves nothing: a node that has lost the API may be in the middle of its handover.
    async fn is_abandoned(&self, lease: &Value, holder: &str) -> Result<bool, Error> {
        let renewed = lease["spec"]["renewTime"].as_str().and_then(|time| time.parse().ok());
        if renewed.is_some_and(|renewed| Timestamp::now().duration_since(renewed) < DURATION) {
            return Ok(false);
        }
        let node = self.api.node(holder).read().await?;
        let status =
            node.and_then(|node| Status::from_annotation(node.annotations.get(keys::STATUS_ANNOTATION)?));
        Ok(status.is_none_or(|status| status.phase.is_final()))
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
        let path = self.path(lease["metadata"]["name"].as_str().unwrap_or_default());
        match self.api.replace("update a slot", &path, &lease).await {
            Err(Error::Refused { code: 409, .. }) => Ok(false),
            written => written.map(|_| true),
        }
    }

    fn path(&self, name: &str) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases/{name}", self.namespace)
    }
}

fn holder(lease: &Value) -> Option<&str> {
    lease["spec"]["holderIdentity"].as_str().filter(|name| !name.is_empty())
}
