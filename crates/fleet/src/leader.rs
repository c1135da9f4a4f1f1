//! One writer among the controller's replicas. The Lease is renewed only for a write, so it lapses at rest.

use std::time::Duration;

use jiff::Timestamp;
use proxyshift_cluster::{Error, Rest, holder};
use serde_json::{Value, json};
use tokio::time::Instant;

/// Another's Lease is taken once it has stood still for so long, by our own clock.
const DURATION: Duration = Duration::from_secs(15);
/// A write may begin so long after a renewal, which leaves it the rest to land.
const FRESH: Duration = Duration::from_secs(5);
const LOOK_AGAIN: Duration = Duration::from_secs(1);

pub struct Leader {
    api: Rest,
    path: String,
    identity: String,
    renewed: Option<Instant>,
    rival: Option<Rival>,
}

struct Rival {
    version: Value,
    since: Instant,
    seen: Instant,
}

impl Leader {
    pub fn new(api: &Rest, namespace: &str, identity: String) -> Leader {
        let path =
            format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/proxyshift-controller");
        Leader { api: api.clone(), path, identity, renewed: None, rival: None }
    }

    pub(crate) async fn may_write(&mut self) -> Result<bool, Error> {
        let now = Instant::now();
        if self.renewed.is_some_and(|renewed| now - renewed < FRESH) {
            return Ok(true);
        }
        if self.rival.as_ref().is_some_and(|rival| now - rival.seen < LOOK_AGAIN) {
            return Ok(false);
        }
        let mut lease = self.read().await?;
        if holder(&lease).is_some_and(|holder| holder != self.identity) {
            let version = lease["metadata"]["resourceVersion"].clone();
            let same = self.rival.take().filter(|rival| rival.version == version);
            let since = same.map_or(Instant::now(), |rival| rival.since);
            self.rival = Some(Rival { version, since, seen: now });
            if since.elapsed() < DURATION {
                return Ok(false);
            }
        }
        lease["spec"] = json!({
            "holderIdentity": self.identity,
            "leaseDurationSeconds": DURATION.as_secs(),
            "renewTime": format!("{:.6}", Timestamp::now()),
        });
        match self.api.replace("renew the controller's Lease", &self.path, &lease).await {
            Err(Error::Refused { code: 409, .. }) => return Ok(false),
            written => written?,
        };
        (self.renewed, self.rival) = (Some(now), None);
        Ok(now.elapsed() < FRESH)
    }

    /// So that the next one need not wait.
    pub async fn resign(&mut self) -> Result<(), Error> {
        let mut lease = self.read().await?;
        if holder(&lease) == Some(&self.identity) {
            lease["spec"] = json!({});
            self.api.replace("give up the controller's Lease", &self.path, &lease).await?;
        }
        Ok(())
    }

    async fn read(&self) -> Result<Value, Error> {
        let action = "read the controller's Lease";
        let message = "it is missing: install the chart again".into();
        let missing = Error::Refused { action, code: 404, message, retry_after: Duration::ZERO };
        self.api.get(action, &self.path).await?.ok_or(missing)
    }
}
