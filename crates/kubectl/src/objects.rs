//! Changes to objects that controllers write to as well.

use std::time::Duration;

use anyhow::{Context, bail};
use proxyshift_cluster::{Error, ProxyDaemonSet, Rest};
use serde_json::Value;
use tokio::time::{Instant, sleep};

/// On the second ConfigMap, which goes last. kubeadm would erase it from the stock objects.
pub const STRATEGY_ANNOTATION: &str = "proxyshift.dev/update-strategy";
/// Beside it: the configuration as `prepare` wrote it, to tell later changes to the two ConfigMaps apart.
pub const ORIGINAL_ANNOTATION: &str = "proxyshift.dev/original-config";
const ATTEMPTS: usize = 10;

pub fn daemon_set(name: &str) -> String {
    format!("{}/{name}", ProxyDaemonSet::PATH)
}

pub fn config_map(name: &str) -> String {
    format!("{}/{name}", ProxyDaemonSet::CONFIG_MAPS)
}

pub fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Replaces the object with what `change` makes of it, and starts again if someone wrote in between.
pub async fn update(api: &Rest, path: &str, change: impl Fn(Value) -> Value) -> anyhow::Result<Value> {
    for _ in 0..ATTEMPTS {
        let object = api.get("read an object", path).await?.with_context(|| format!("{path} is gone"))?;
        let changed = change(object.clone());
        if changed == object {
            return Ok(object);
        }
        match api.replace("update an object", path, &changed).await {
            Err(Error::Refused { code: 409, .. }) => sleep(Duration::from_millis(100)).await,
            written => return Ok(written?),
        }
    }
    bail!("{path} keeps changing")
}

/// Asks until `look` finds what it waits for.
pub async fn await_that<T>(
    what: &str,
    limit: Duration,
    mut look: impl AsyncFnMut() -> Result<Option<T>, Error>,
) -> anyhow::Result<T> {
    let start = Instant::now();
    loop {
        match look().await {
            Ok(Some(found)) => return Ok(found),
            Err(error) if !error.is_transient() || start.elapsed() > limit => return Err(error.into()),
            _ if start.elapsed() > limit => {
                bail!(
                    "waited {} in vain for {what}. Run the command again to go on",
                    humantime::format_duration(limit)
                )
            }
            _ => {
                sleep((start.elapsed() / 10).clamp(Duration::from_millis(200), Duration::from_secs(5))).await
            }
        }
    }
}
